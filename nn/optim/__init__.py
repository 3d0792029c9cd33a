"""Torch7's optimisers: `method(feval, x, config, state=None)` updates x in place and returns `(x, [fx])`.

`feval(x)` returns the loss and its gradient. With no `state`, the state lives in `config`.
"""

from nn.optim.check import checkgrad
from nn.optim.confusion import ConfusionMatrix
from nn.optim.logger import Logger
from nn.optim.methods import adadelta, adagrad, adam, rmsprop, sgd
from nn.optim.quasi_newton import lbfgs
from nn.optim.scaler import LossScaler

__all__ = [
    "ConfusionMatrix",
    "Logger",
    "LossScaler",
    "adadelta",
    "adagrad",
    "adam",
    "checkgrad",
    "lbfgs",
    "rmsprop",
    "sgd",
]
