"""cuDNN's own deterministic max pooling, through its fixed-function calls."""

import ctypes
from ctypes import c_int, c_void_p
from functools import cache
from typing import Any

from pycudnn.cudnn.convolution import DATA_TYPES
from pycudnn.cudnn.enums import PROPAGATE_NAN
from pycudnn.cudnn.fixed import FixedDescriptor, lifecycle
from pycudnn.cudnn.library import declare, handle
from pycudnn.layout import Shape
from pycudnn.window import Window

_NHWC, _MAX_DETERMINISTIC = 1, 3


@cache
def _library() -> ctypes.CDLL:
    return declare(
        {
            **lifecycle("Tensor", "Pooling"),
            "cudnnSetTensor4dDescriptor": (c_void_p, *[c_int] * 6),
            "cudnnSetPooling2dDescriptor": (c_void_p, *[c_int] * 8),
            "cudnnPoolingForward": (c_void_p,) * 8,
            "cudnnPoolingBackward": (c_void_p,) * 12,
        }
    )


class MaxPooling:
    """One problem, on packed channels-last arrays. Its methods give functions of a CUDA stream."""

    def __init__(self, dtype: str, x: Shape, y: Shape, window: Window) -> None:
        lib, settings = _library(), (_MAX_DETERMINISTIC, PROPAGATE_NAN, *window.size, *window.padding, *window.stride)
        self._pooling = FixedDescriptor(lib, "Pooling", "cudnnSetPooling2dDescriptor", *settings)
        self._x, self._y = (
            FixedDescriptor(lib, "Tensor", "cudnnSetTensor4dDescriptor", _NHWC, DATA_TYPES[dtype], *shape)
            for shape in (x, y)
        )
        scalar = ctypes.c_double if dtype == "float64" else ctypes.c_float
        self._one, self._zero = ctypes.byref(scalar(1)), ctypes.byref(scalar(0))

    def forward(self, device: int, y: int, x: int) -> Any:
        return self._step(_library().cudnnPoolingForward, device, self._x, x, self._zero, self._y, y)

    def backward(self, device: int, dx: int, dy: int, y: int, x: int) -> Any:
        inputs = (self._y, y, self._y, dy, self._x, x)
        return self._step(_library().cudnnPoolingBackward, device, *inputs, self._zero, self._x, dx)

    def _step(self, function: Any, device: int, *arguments: Any) -> Any:
        return lambda stream: function(handle(device).on(int(stream)), self._pooling, self._one, *arguments)
