"""Criteria whose targets are classes."""

import math
from typing import Any

from nn.arguments import flag, whole
from nn.arrays import Array, operators
from nn.criteria.criterion import Criterion
from nn.fields import Stored
from pycudnn import dtypes


class Classification(Criterion):
    weights = Stored(least=dtypes.float32)

    def __init__(self, weights: Any = None, sizeAverage: bool = True, ignoreIndex: int = -100) -> None:
        self.weights = weights
        self.sizeAverage = flag("sizeAverage", sizeAverage, True)
        self.ignoreIndex = whole("ignoreIndex", ignoreIndex, least=-math.inf, default=-100)

    def _operands(self, input: Array, target: Any) -> tuple[Any, ...]:
        """The scores as a batch, then the rest of what the operators take."""
        target = self._target(input, target)
        if input.ndim not in (1, 2):
            raise self._error(f"expected an input of shape (N, C) or (C,), got {input.shape}")
        x = input if input.ndim == 2 else input[None]
        rows, classes = x.shape
        if target.size != rows:
            raise self._error(f"expected {rows} targets for an input of shape {input.shape}, got shape {target.shape}")
        if self.weights is not None and self.weights.shape != (classes,):
            raise self._error(f"expected a weight for each of {classes} classes, got shape {self.weights.shape}")
        return x, target.reshape(rows), self.weights, self.ignoreIndex, self.sizeAverage, self._label()

    def _log_probabilities(self, x: Array) -> Array:
        return x

    def _differentiate(self, dx: Array, x: Array, labels: list[Any]) -> None:
        operators(x).nll_backward(dx, *labels)

    def updateOutput(self, input: Array, target: Any) -> Any:
        x, *labels = self._operands(input, target)
        loss = self._new_loss(x)
        operators(x).nll_forward(loss, self._log_probabilities(x), *labels)
        return self._keep_loss(loss)

    def updateGradInput(self, input: Array, target: Any) -> Array:
        if self.gradInput is None:
            return None
        x, *labels = self._operands(input, target)
        dx = self._buffer("gradInput", x.shape, x.dtype, x)
        self._differentiate(dx, x, labels)
        self.gradInput = dx if x is input else dx[0]
        return self.gradInput


class ClassNLLCriterion(Classification):
    """-weights[target] * x[target], from log-probabilities (N, C) or (C,) and targets from 0 to C - 1.

    With `sizeAverage` the sum is divided by that of the targets' weights. Targets equal to `ignoreIndex`
    count for nothing. Any other target that is no class raises ValueError: on the GPU, at the next host read.
    """


class CrossEntropyCriterion(Classification):
    """LogSoftMax, then ClassNLLCriterion: it takes raw scores."""

    def _log_probabilities(self, x: Array) -> Array:
        y = self._buffer("log_probabilities", x.shape, dtypes.accumulator(x.dtype))
        operators(x).log_softmax_forward(y, x)
        return y

    def _differentiate(self, dx: Array, x: Array, labels: list[Any]) -> None:
        y = self._log_probabilities(x)
        dy = self._buffer("gradient", y.shape, y.dtype)
        operators(x).nll_backward(dy, *labels)
        operators(x).log_softmax_backward(dx, dy, y)
