"""Exports of the operators of recurrent layers, LookupTable, criteria and optimisers."""

from pycudnn.ops.classes import cross_entropy_backward, cross_entropy_forward
from pycudnn.ops.lookup import lookup_backward, lookup_forward, lookup_renorm
from pycudnn.ops.optimizers import adaptive_step
from pycudnn.ops.rnn import rnn_backward_data, rnn_backward_weight, rnn_forward, rnn_reserve

__all__ = [
    "adaptive_step",
    "cross_entropy_backward",
    "cross_entropy_forward",
    "lookup_backward",
    "lookup_forward",
    "lookup_renorm",
    "rnn_backward_data",
    "rnn_backward_weight",
    "rnn_forward",
    "rnn_reserve",
]
