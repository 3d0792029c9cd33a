"""Exports of the operators of recurrent layers, LookupTable, criteria and optimisers."""

from pycudnn.ops.rnn import rnn_backward_data, rnn_backward_weight, rnn_forward, rnn_reserve

__all__ = ["rnn_backward_data", "rnn_backward_weight", "rnn_forward", "rnn_reserve"]
