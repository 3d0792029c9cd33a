"""Max and average pooling of (N, C, H, W) arrays."""

import math
import struct

import numpy as np

from pycudnn import dtypes
from pycudnn.array import DeviceArray
from pycudnn.dtypes import DType
from pycudnn.ops.call import Call, ceil_div, expect_shape, operator
from pycudnn.ops.source import index_type, kernel, vector_width
from pycudnn.ops.staging import readable, writable
from pycudnn.window import Window

#: The most pixels whose sums a backward thread keeps in registers.
_LARGEST_PATCH = 9


def winner_type(window: Window) -> DType:
    """The type in which max pooling saves a place in this window."""
    return np.dtype(np.uint8 if math.prod(window.size) <= 256 else np.int32)


@operator(outputs=2)
def max_pool_forward(call: Call, y: DeviceArray, winners: DeviceArray, x: DeviceArray, window: Window) -> None:
    """A window's winner is its first NaN, or else its first largest value. Taps are numbered by rows."""
    x, y, winners = (readable(call, x), writable(call, y, x.dtype), writable(call, winners, winner_type(window)))
    expect_shape("winners", winners, y.shape)
    _launch(call, "pool_forward", "MAX", x, y, window, y, winners, x)


@operator(outputs=1)
def max_pool_backward(call: Call, dx: DeviceArray, dy: DeviceArray, winners: DeviceArray, window: Window) -> None:
    dy, winners, dx = (readable(call, dy, dx.dtype), readable(call, winners, winner_type(window)), writable(call, dx))
    expect_shape("winners", winners, dy.shape)
    _launch(call, "pool_backward", "MAX", dx, dy, window, dx, dy, winners)


@operator(outputs=1)
def average_pool_forward(call: Call, y: DeviceArray, x: DeviceArray, window: Window, count_padding: bool) -> None:
    x, y = readable(call, x), writable(call, y, x.dtype)
    _launch(call, "pool_forward", _average(count_padding), x, y, window, y, None, x)


@operator(outputs=1)
def average_pool_backward(call: Call, dx: DeviceArray, dy: DeviceArray, window: Window, count_padding: bool) -> None:
    dy, dx = readable(call, dy, dx.dtype), writable(call, dx)
    _launch(call, "pool_backward", _average(count_padding), dx, dy, window, dx, dy, None)


def _average(count_padding: bool) -> str:
    return "AVERAGE_WITH_PADDING" if count_padding else "AVERAGE_WITHOUT_PADDING"


def _launch(
    call: Call, name: str, mode: str, x: DeviceArray, y: DeviceArray, window: Window, *arrays: DeviceArray | None
) -> None:
    images, channels, *image = x.shape
    expect_shape("a pooled array", y, (images, channels, *window.output_size(x.shape[2:])))
    patch = window.stride if math.prod(window.stride) <= _LARGEST_PATCH else (1, 1)
    places = y.shape[2:]
    if name == "pool_backward":
        places = tuple(ceil_div(n + pad, p) - pad // p for n, pad, p in zip(image, window.padding, patch))
    width = vector_width(channels, x.dtype)
    count = images * math.prod(places) * channels // width
    pairs = zip(("K", "S", "P", "D", "PATCH_"), (*window[:4], patch))
    macros = {prefix + axis: value for prefix, pair in pairs for axis, value in zip("HW", pair)}
    types = {"T": x.dtype, "A": dtypes.accumulator(x.dtype), "WINNER": winner_type(window)}
    source = kernel("pooling.cu", name, MODE=mode, WIDTH=width, I=index_type(x, y), **types, **macros)
    call.launch(source, ceil_div(count, 256), 256, count, struct.pack("5i", *x.shape[1:], *y.shape[2:]), *arrays)
