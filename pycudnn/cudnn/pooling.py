"""cuDNN's own deterministic max pooling, through its fixed-function calls."""

import ctypes
import sys
from ctypes import c_int, c_void_p
from functools import cache
from typing import Any

from pycudnn.cudnn.convolution import DATA_TYPES
from pycudnn.cudnn.library import declare, handle
from pycudnn.layout import Shape
from pycudnn.window import Window

_NHWC, _PROPAGATE_NAN, _MAX_DETERMINISTIC = 1, 1, 3


@cache
def _library() -> ctypes.CDLL:
    kinds = [f"{verb}{kind}Descriptor" for verb in ("Create", "Destroy") for kind in ("Tensor", "Pooling")]
    return declare(
        {
            **{f"cudnn{name}": (c_void_p,) for name in kinds},
            "cudnnSetTensor4dDescriptor": (c_void_p, *[c_int] * 6),
            "cudnnSetPooling2dDescriptor": (c_void_p, *[c_int] * 8),
            "cudnnPoolingForward": (c_void_p,) * 8,
            "cudnnPoolingBackward": (c_void_p,) * 12,
        }
    )


class _Descriptor:
    def __init__(self, kind: str, setter: str, *values: int) -> None:
        self._as_parameter_ = c_void_p()
        self._destroy = getattr(_library(), f"cudnnDestroy{kind}Descriptor")
        getattr(_library(), f"cudnnCreate{kind}Descriptor")(ctypes.byref(self._as_parameter_))
        getattr(_library(), f"cudnnSet{setter}Descriptor")(self, *values)

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if self._as_parameter_ and not finalizing():
            self._destroy(self)


class MaxPooling:
    """One problem, on packed channels-last arrays. Its methods give functions of a CUDA stream."""

    def __init__(self, dtype: str, x: Shape, y: Shape, window: Window) -> None:
        mode = (_MAX_DETERMINISTIC, _PROPAGATE_NAN)
        self._pooling = _Descriptor("Pooling", "Pooling2d", *mode, *window.size, *window.padding, *window.stride)
        self._x, self._y = (_Descriptor("Tensor", "Tensor4d", _NHWC, DATA_TYPES[dtype], *shape) for shape in (x, y))
        scalar = ctypes.c_double if dtype == "float64" else ctypes.c_float
        self._one, self._zero = ctypes.byref(scalar(1)), ctypes.byref(scalar(0))

    def forward(self, device: int, y: int, x: int) -> Any:
        return self._step(_library().cudnnPoolingForward, device, self._x, x, self._zero, self._y, y)

    def backward(self, device: int, dx: int, dy: int, y: int, x: int) -> Any:
        inputs = (self._y, y, self._y, dy, self._x, x)
        return self._step(_library().cudnnPoolingBackward, device, *inputs, self._zero, self._x, dx)

    def _step(self, function: Any, device: int, *arguments: Any) -> Any:
        return lambda stream: function(handle(device).on(int(stream)), self._pooling, self._one, *arguments)
