"""Log softmax over axis 1, and the negative log likelihood. A bad target raises at once."""

import numpy as np
from numpy import ndarray

from nn.reference.elementwise import quiet, wide
from pycudnn.ops.classes import target_expectation


@quiet
def log_softmax_forward(y: ndarray, x: ndarray) -> None:
    shifted = wide(x) - wide(x).max(1, keepdims=True)
    y[...] = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


@quiet
def log_softmax_backward(dx: ndarray, dy: ndarray, y: ndarray) -> None:
    dy = wide(dy, y.dtype)
    dx[...] = dy - np.exp(wide(y)) * dy.sum(1, keepdims=True)


def _picks(
    classes: int, targets: ndarray, weights: ndarray | None, ignored: int | None, average: bool, caller: str
) -> tuple[tuple[ndarray, ndarray], ndarray]:
    """The rows and columns that count, and the derivative of the loss at each."""
    values = targets.astype(np.float64)
    (rows,) = np.nonzero(values != ignored)
    values = values[rows]
    bad = ~((values >= 0) & (values < classes) & (values == np.floor(values)))
    if bad.any():
        raise ValueError(f"{target_expectation(caller, classes)}, got {values[bad][0]:.15g}")
    columns = values.astype(np.intp)
    factors = np.ones(len(rows)) if weights is None else weights[columns].astype(np.float64)
    return (rows, columns), -factors / (factors.sum() if average and factors.sum() else 1)


@quiet
def nll_forward(
    loss: ndarray,
    x: ndarray,
    targets: ndarray,
    weights: ndarray | None,
    ignored: int | None,
    average: bool,
    caller: str,
) -> None:
    places, slopes = _picks(x.shape[1], targets, weights, ignored, average, caller)
    loss[...] = slopes @ wide(x[places])


@quiet
def nll_backward(
    dx: ndarray, targets: ndarray, weights: ndarray | None, ignored: int | None, average: bool, caller: str
) -> None:
    places, slopes = _picks(dx.shape[1], targets, weights, ignored, average, caller)
    dx[...] = 0
    dx[places] = slopes
