"""Padding with an array's own values, and resizing, of (N, C, W), (N, C, H, W) and (N, C, T, H, W) arrays."""

import math
import struct
from typing import Any, Literal, NamedTuple

import numpy as np

from pycudnn import dtypes
from pycudnn.array import DeviceArray
from pycudnn.codegen.source import index_type, kernel, pack_divisor, vector_width
from pycudnn.dtypes import DType
from pycudnn.layout import Shape
from pycudnn.ops.call import Call, ceil_div, operator
from pycudnn.ops.spatial.pixels import pitch, readable_pixels, writable_pixels
from pycudnn.ops.staging import writable

Method = Literal["REFLECT", "REPLICATE", "CIRCULAR", "NEAREST", "LINEAR", "CUBIC"]
#: The inputs that make one output along an axis, for the methods that resize.
TAPS = {"NEAREST": 1, "LINEAR": 2, "CUBIC": 4}
#: A gradient with more terms than this for each pixel is summed one axis at a time.
_MOST_TERMS = 64


class Sampling(NamedTuple):
    """How the outputs are taken from the inputs. The two arrays' shapes say the rest."""

    method: Method
    #: The padding at the start of each axis. A negative one crops.
    before: Shape = ()
    #: Where an output lies among the inputs, by ONNX's names.
    grid: Literal["half_pixel", "align_corners", "asymmetric"] = "half_pixel"
    #: The outputs to an input along each axis, if that is not the ratio of the sizes.
    factors: tuple[float, ...] = ()
    #: The type that positions are rounded to, if it is not that of the arithmetic.
    precision: Literal["float32", "float64"] | None = None

    def axes(self, x: Shape, y: Shape, dtype: DType) -> list["Axis"]:
        """The axes after N and C. This checks the rules of both passes, on either device."""
        if not 3 <= len(x) == len(y) <= 5 or x[:2] != y[:2] or 0 in x + y or max(x[2:] + y[2:]) > 2**30:
            raise ValueError(
                f"expected two non-empty arrays with the same N and C, and 1 to 3 further axes of at most 2^30; "
                f"got shapes {x} and {y}"
            )
        precision = np.dtype(self.precision or dtypes.accumulator(dtype))
        axes = []
        for number, (n, m) in enumerate(zip(x[2:], y[2:])):
            before = self.before[number] if self.before else 0
            ratio = 1 / self.factors[number] if self.factors and (n != m or self.method == "CUBIC") else n / m
            if self.grid == "align_corners":
                ratio = (n - 1) / (m - 1) if m > 1 else 0
            axis = Axis(n, m, before, m - n - before, precision.type(ratio), 0.5 * (self.grid == "half_pixel"))
            if self.method == "REFLECT" and max(before, axis.after) >= n:
                raise ValueError(f"reflection needs each padding to be less than the image's size, which is {x[2:]}")
            if self.method == "CIRCULAR" and max(before, axis.after) > axis.period:
                raise ValueError(f"circular padding can wrap around only once, and the image's size is {x[2:]}")
            axes.append(axis)
        return axes


class Axis(NamedTuple):
    inputs: int
    outputs: int
    before: int
    after: int
    #: The inputs to an output, in the type of positions.
    ratio: np.floating[Any]
    shift: float

    @property
    def period(self) -> int:
        """The inputs that are left after cropping."""
        return self.inputs + min(self.before, 0) + min(self.after, 0)

    def taps(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The `count` inputs of each output, as (count, outputs), and how far each output lies past a whole input."""
        positions = self.ratio * (np.arange(self.outputs).astype(self.ratio.dtype) + self.shift)
        positions -= self.shift * (count > 1)
        wholes = np.floor(positions)
        places = wholes.astype(int) + np.arange(count)[:, None] - (count - 1) // 2
        return places.clip(0, self.inputs - 1), positions - wholes

    def reach(self, count: int) -> int:
        """The most outputs that one input is part of."""
        places, inputs = self.taps(count)[0], np.arange(self.inputs)
        return int((places[0].searchsorted(inputs, "right") - places[-1].searchsorted(inputs)).max())

    def pack(self) -> bytes:
        inverse = 1 / self.ratio if self.ratio else 0
        return struct.pack("4i2fd", *self[:4], inverse, self.shift, self.ratio)


@operator(outputs=1)
def resample_forward(call: Call, y: DeviceArray, x: DeviceArray, sampling: Sampling) -> None:
    """y's shape gives the new size."""
    x, y = readable_pixels(call, x), writable_pixels(call, y, x.dtype)
    _launch(call, False, x, y, sampling, sampling.axes(x.shape, y.shape, x.dtype))


@operator(outputs=1)
def resample_backward(call: Call, dx: DeviceArray, dy: DeviceArray, sampling: Sampling) -> None:
    axes, taps = sampling.axes(dx.shape, dy.shape, dx.dtype), TAPS.get(sampling.method, 0)
    dy = readable_pixels(call, dy, dx.dtype)
    if not (len(axes) == 2 and taps and math.prod(axis.reach(taps) for axis in axes) > _MOST_TERMS):
        _launch(call, True, writable_pixels(call, dx), dy, sampling, axes)
        return
    # Along the rows, and then down the columns, where a whole row stands for a pixel.
    (images, channels, height, width), tall = dx.shape, dy.shape[2]
    narrow = call.scratch((images * tall, channels, 1, width), dtypes.accumulator(dx.dtype))
    _launch(call, True, narrow, _lines(dy, images * tall, channels, dy.shape[3], pitch(dy)), sampling, axes[1:])
    row = width * channels
    dx, narrow = _lines(writable(call, dx), images, row, height, row), _lines(narrow, images, row, tall, row)
    _launch(call, True, dx, narrow, sampling, axes[:1])


def _lines(array: DeviceArray, images: int, channels: int, length: int, step: int) -> DeviceArray:
    """Its memory as images of one row."""
    return array._view((images, channels, 1, length), (length * step, 1, length * step, step))


def _launch(call: Call, adjoint: bool, x: DeviceArray, y: DeviceArray, sampling: Sampling, axes: list[Axis]) -> None:
    taps, (out, source) = TAPS.get(sampling.method, 0), (x, y) if adjoint else (y, x)
    channels = x.shape[1] if x.ndim > 3 else 1  # an array of three axes lies in C order
    width = 3 if channels == 3 else vector_width(channels, x.dtype, y.dtype)
    frames, rows, columns = (1, 1, *out.shape[2:])[-3:]
    patch = 2 if taps in (1, 2) and not adjoint and rows % 2 == columns % 2 == 0 else 1
    doubling = all(axis.outputs == 2 * axis.inputs and axis.ratio == 0.5 for axis in axes)
    doubling &= taps == 1 or (taps == 2 and sampling.grid == "half_pixel")
    reaches = [1, 1, *(axis.reach(taps) if adjoint and taps and not doubling else 1 for axis in axes)][-3:]
    macros: dict[str, Any] = {"T": out.dtype, "S": source.dtype, "A": dtypes.accumulator(x.dtype)}
    macros |= {
        "P": axes[0].ratio.dtype,
        "METHOD": sampling.method,
        "ADJOINT": adjoint,
        "AXES": len(axes),
        "DOUBLING": doubling,
    }
    macros |= dict(zip(("REACH_T", "REACH_H", "REACH_W"), reaches))
    program = kernel("resampling.cu", "resample", I=index_type(x, y), J="int", WIDTH=width, PATCH=patch, **macros)
    count = math.prod(out.shape) // (width * patch**2)
    grid = b"".join(map(pack_divisor, (channels // width, columns // patch, rows // patch)))
    absent = Axis(1, 1, 0, 0, np.float32(1), 0.0)
    sizes = (grid, pack_divisor(frames), *(axis.pack() for axis in [absent, absent, *axes][-3:]))
    call.launch(program, ceil_div(count, 256), 256, count, *sizes, out, pitch(out), source, pitch(source))
