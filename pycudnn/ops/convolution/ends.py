"""What is fused into one of our own convolutions: a prologue on what it reads, and an epilogue on what it makes.

Both are `Fusion`s over pixels and then channels, in which the operand `CONVOLVED` is the convolution's own.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from pycudnn import dtypes
from pycudnn.array import DeviceArray
from pycudnn.codegen import expression as ex
from pycudnn.codegen.body import Body, Walk
from pycudnn.codegen.formula import add_scaled, composed
from pycudnn.codegen.fusion import RETURNED, Fusion, Given, Sums, across_blocks, strided_operands, with_joined_axes
from pycudnn.codegen.source import VECTOR_BYTES
from pycudnn.dtypes import DType
from pycudnn.layout import Shape, same_steps
from pycudnn.ops.arithmetic.loop import add_totals
from pycudnn.ops.call import Call
from pycudnn.ops.staging import readable

CONVOLVED = Given(0)
#: Our kernels count elements in 32 bits.
TOO_MANY = 2**31 - 2**24

_ITSELF = ex.operand(CONVOLVED, dtypes.float32)


def channels_inside(array: DeviceArray) -> DeviceArray:
    """(N, C, H, W) as (N, H, W, C)."""
    shape, steps = ((sizes[0], *sizes[2:], sizes[1]) for sizes in (array.shape, array._steps))
    return array._view(shape, steps)


def pitch_of(shape: Shape, steps: Shape) -> int | None:
    """The step between pixels, if this is a channels-last image or some adjacent channels of one."""
    _, channels, height, width = shape
    pitch = next((steps[axis] for axis in (3, 2, 0) if shape[axis] > 1), channels)
    fits = same_steps(shape, steps, (height * width * pitch, 1, width * pitch, pitch)) and pitch >= channels
    return pitch if fits and pitch % 8 == 0 and math.prod(shape) // channels * pitch < TOO_MANY else None


def pitched(call: Call, image: DeviceArray, dtype: DType) -> tuple[DeviceArray, int]:
    """The image and its pitch, or those of a copy if it has none."""
    pitch = pitch_of(image.shape, image._steps)
    if pitch and image.dtype == dtype and image._address % VECTOR_BYTES == 0:
        return image, pitch
    return readable(call, image, dtype), image.shape[1]


class Prologue(NamedTuple):
    #: None leaves the input as it is.
    fusion: Fusion | None = None
    inputs: Sequence[Any] = ()

    def body(self) -> Body:
        fusion = self.fusion or Fusion((1,), (_ITSELF,))
        walk = Walk(fusion.shape, (), tuple(range(len(fusion.shape) - 1)), len(fusion.shape) - 1, 8)
        inputs = strided_operands(fusion, [None, *self.inputs])[1:]
        return Body("Prologue", walk, [(RETURNED, fusion.results[0])], inputs, None, fusion.approximate)


class Epilogue:
    def __init__(self, outputs: Sequence[DeviceArray], fusion: Fusion, inputs: Sequence[Any], planes: int = 0) -> None:
        """The result's `planes` may be several of the fusion's axes, as in a pixel shuffle. By default they are one."""
        last = max(axis for axis in range(len(fusion.shape)) if math.prod(fusion.shape[axis:]) >= planes)
        shape, items = with_joined_axes(fusion.shape, strided_operands(fusion, [*outputs, *inputs]), last)
        self._targets, self._sources = items[: len(outputs)], items[len(outputs) :]
        # In 16 bits, float32 sums about zero lose less to a large mean than storing the result does.
        reduced, self._sums = across_blocks(fusion, self._targets, pivoted=False)
        #: Whether its sums are over each image's pixels, rather than over all.
        self.per_image = 0 < len(reduced) < last
        self._walk = Walk(shape, (0,) * self.per_image, tuple(range(self.per_image, last)), last, 8)
        results = [pair for k, pair in enumerate(zip(self._targets, fusion.results)) if k not in self._sums.finals]
        self.body = Body("Epilogue", self._walk, results, self._sources, self._sums, fusion.approximate)

    @classmethod
    def plain(cls, out: DeviceArray, bias: DeviceArray | None = None) -> Self:
        out = channels_inside(out)
        if bias is None:
            return cls([out], Fusion(out.shape, (_ITSELF,)), [])
        result = composed(np.add, dtypes.float32, _ITSELF, ex.operand(0, dtypes.float32))
        return cls([out], Fusion(out.shape, (result,)), [bias._view((1, 1, 1, *bias.shape), (0, 0, 0, *bias._steps))])

    def partials(self, call: Call, shares: int) -> DeviceArray | None:
        count = shares * self.body.sums * self._walk.size(self._walk.outer) * self._walk.columns
        return call.scratch((count,), dtypes.float32) if count else None

    def finish(self, call: Call, partials: DeviceArray | None) -> None:
        if partials is not None:
            add_totals(call, self._walk, self._sums, self._targets, self._sources, partials)


def add_filter_gradient(call: Call, dw: DeviceArray, partials: DeviceArray, scale: float | None) -> None:
    """dw += scale times the sum of the partial gradients, which are channels-last. With no scale, dw = that sum."""
    dw, (old, factor) = channels_inside(dw), (ex.operand(place, dtypes.float32) for place in range(2))
    result = _ITSELF if scale is None else composed(add_scaled, dtypes.float32, old, _ITSELF, factor)
    target, *sources = strided_operands(Fusion(dw.shape, ()), [dw, dw, scale])
    add_totals(call, Walk(dw.shape, (0, 1, 2), (), 3), Sums([_ITSELF], [], {0: result}), [target], sources, partials)
