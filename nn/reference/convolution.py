"""Convolution as one matrix product for each group, over unrolled windows."""

import math

import numpy as np
from numpy import ndarray

from nn.reference.channels import column
from nn.reference.elementwise import quiet, wide
from nn.reference.windows import canvas, padded, taps
from pycudnn.cudnn.convolution import Operation
from pycudnn.dtypes import DType
from pycudnn.layout import Shape
from pycudnn.tuning.entry import Entry
from pycudnn.tuning.find import Policy
from pycudnn.window import Window


def _columns(x: ndarray, window: Window, groups: int) -> ndarray:
    """(groups, windows, taps x channels of a group)."""
    counts, rank = window.output_size(x.shape[2:]), x.ndim - 2
    source = padded(x, window, 0)
    image, *pixel, channel = source.strides
    width = x.shape[1] // groups
    strides = [s * step for s, step in zip(window.stride, pixel)] + [
        d * step for d, step in zip(window.dilation, pixel)
    ]
    view = np.lib.stride_tricks.as_strided(
        source, (groups, len(x), *counts, *window.size, width), (width * channel, image, *strides, channel)
    )
    return view.reshape(groups, math.prod(view.shape[1 : rank + 2]), -1)


def _filters(w: ndarray, groups: int) -> ndarray:
    """(groups, planes of a group, taps x channels of a group)."""
    return np.moveaxis(w, 1, -1).reshape(groups, len(w) // groups, -1)


def _rows(y: ndarray, groups: int) -> ndarray:
    """(groups, windows, planes of a group)."""
    return np.moveaxis(y, 1, -1).reshape(-1, groups, y.shape[1] // groups).swapaxes(0, 1)


def _store(out: ndarray, result: ndarray, bias: ndarray | None) -> None:
    out[...] = result if bias is None else result + column(bias, out)


@quiet
def convolution_forward(
    y: ndarray, x: ndarray, w: ndarray, bias: ndarray | None, window: Window, dtype: DType, policy: Policy
) -> None:
    groups = x.shape[1] // w.shape[1]
    rows = _columns(wide(x, dtype), window, groups) @ _filters(wide(w, dtype), groups).swapaxes(1, 2)
    _store(y, np.moveaxis(rows.swapaxes(0, 1).reshape(len(y), *y.shape[2:], -1), -1, 1), bias)


@quiet
def convolution_backward_data(
    dx: ndarray, dy: ndarray, w: ndarray, bias: ndarray | None, window: Window, dtype: DType, policy: Policy
) -> None:
    groups = dx.shape[1] // w.shape[1]
    columns = _rows(wide(dy, dtype), groups) @ _filters(wide(w, dtype), groups)
    by_tap = np.moveaxis(columns.reshape(groups, len(dy), *dy.shape[2:], -1, w.shape[1]), (-2, 0), (0, -2))
    sums, inner = canvas(dx.shape, window, 0, columns.dtype)
    for target, part in zip(taps(sums, window, dy.shape[2:]), by_tap):
        target += part.reshape(target.shape)
    _store(dx, inner, bias)


@quiet
def convolution_backward_filter(
    dw: ndarray, x: ndarray, dy: ndarray, scale: float, window: Window, dtype: DType, policy: Policy
) -> None:
    groups = x.shape[1] // dw.shape[1]
    filters = _rows(wide(dy, dtype), groups).swapaxes(1, 2) @ _columns(wide(x, dtype), window, groups)
    dw[...] = wide(dw) + scale * np.moveaxis(filters.reshape(len(dw), *window.size, -1), -1, 1)


def convolution_plan(
    operation: Operation, x: Shape, w: Shape, y: Shape, window: Window, dtype: DType, policy: Policy
) -> Entry | None:
    """NumPy has only one algorithm."""
    return None
