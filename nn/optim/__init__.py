"""Torch7's optimisers: `method(feval, x, config, state=None)` updates x in place and returns `(x, [fx])`.

`feval(x)` returns the loss and its gradient. With no `state`, the state lives in `config`.
"""

from nn.optim.methods import adam, sgd
from nn.optim.scaler import LossScaler

__all__ = ["LossScaler", "adam", "sgd"]
