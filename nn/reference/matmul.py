"""The passes of a linear layer."""

from numpy import ndarray

from nn.reference.elementwise import quiet, wide
from pycudnn.dtypes import DType


@quiet
def linear_forward(y: ndarray, x: ndarray, w: ndarray, bias: ndarray | None, dtype: DType) -> None:
    y[...] = wide(x, dtype) @ wide(w, dtype).T + (0 if bias is None else wide(bias))


@quiet
def linear_backward_data(dx: ndarray, dy: ndarray, w: ndarray, dtype: DType) -> None:
    dx[...] = wide(dy, dtype) @ wide(w, dtype)


@quiet
def linear_backward_weight(dw: ndarray, x: ndarray, dy: ndarray, scale: float, dtype: DType) -> None:
    dw[...] = wide(dw) + scale * (wide(dy, dtype).T @ wide(x, dtype))
