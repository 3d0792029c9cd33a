"""Space to depth: a convolution of few channels, as one of stride 1 over blocks of pixels, which has many.

A block is a stride high and `span` strides wide, and gives `span` neighbouring outputs side by side. Those lie in
memory just as the plain convolution's output does. The filter is cut into the same blocks, once for each of them.
"""

import math
import struct
from typing import NamedTuple, Self

from pycudnn import dtypes
from pycudnn.array import DeviceArray
from pycudnn.codegen.source import index_type, kernel, pack_divisor, pack_strided
from pycudnn.layout import Shape
from pycudnn.ops.call import Argument, Call, ceil_div, operator
from pycudnn.ops.staging import readable, typed, writable
from pycudnn.window import Window


class Cut(NamedTuple):
    """How an array (N, C, H, W) is cut into blocks."""

    block: Shape
    #: Zeros above and to the left.
    padding: Shape
    #: The batch is repeated, each time `shift` pixels further to the right.
    copies: int = 1
    shift: int = 0


class Blocked(NamedTuple):
    """A convolution over blocks: the shapes of its operands, its window, and how x and w are cut."""

    x: Shape
    w: Shape
    y: Shape
    window: Window
    #: None leaves x as it is.
    x_cut: Cut | None
    w_cut: Cut

    @classmethod
    def of(cls, x: Shape, y: Shape, window: Window, span: int) -> Self:
        (stride_h, stride_w), (height, width) = window.stride, window.size
        block = stride_h, stride_w * span
        size = ceil_div(height, block[0]), ceil_div(width + (span - 1) * stride_w, block[1])
        depth, out = ceil_div(math.prod(block) * x[1], 8) * 8, (y[2], y[3] // span)
        return cls(
            (x[0], depth, out[0] + size[0] - 1, out[1] + size[1] - 1),
            (span * y[1], depth, *size),
            (y[0], span * y[1], *out),
            Window(size, (1, 1), (0, 0), (1, 1)),
            Cut(block, window.padding),
            Cut(block, (0, 0), span, stride_w),
        )

    @classmethod
    def strided(cls, x: Shape, y: Shape, window: Window, span: int) -> Self:
        """For few planes. A wider window with `span` times the stride gives those outputs from x as it lies."""
        (stride_h, stride_w), (height, width) = window.stride, window.size
        size = height, width + (span - 1) * stride_w
        return cls(
            x,
            (span * y[1], x[1], *size),
            (y[0], span * y[1], y[2], y[3] // span),
            Window(size, (stride_h, stride_w * span), window.padding, (1, 1)),
            None,
            Cut((1, 1), (0, 0), span, stride_w),
        )


@operator(outputs=1)
def to_blocks(call: Call, blocks: DeviceArray, image: DeviceArray, cut: Cut) -> None:
    blocks, image = writable(call, blocks), typed(call, image)
    _launch(call, "to_blocks", blocks, image, cut, False, blocks, pack_strided(image))


@operator(outputs=1)
def from_blocks(
    call: Call, image: DeviceArray, blocks: DeviceArray, bias: DeviceArray | None, cut: Cut, scale: float | None
) -> None:
    """image = the adjoint of `to_blocks`, plus the bias. With a scale, that many times it is added to the image."""
    blocks = readable(call, blocks)
    arguments = pack_strided(image), blocks, readable(call, bias, dtypes.float32), float(scale or 0)
    _launch(call, "from_blocks", blocks, image, cut, scale is not None, *arguments)


def _launch(
    call: Call, name: str, blocks: DeviceArray, image: DeviceArray, cut: Cut, adds: bool, *rest: Argument
) -> None:
    images, channels, *size = image.shape
    places, count = (blocks.shape[2:], blocks.size // 8) if name == "to_blocks" else (size, image.size // channels)
    sizes = b"".join(map(pack_divisor, places[::-1])) + struct.pack(
        "7i", images, *size, *cut.padding, *blocks.shape[2:]
    )
    macros = {"CHANNELS": channels, "DEPTH": blocks.shape[1], "BH": cut.block[0], "BW": cut.block[1]}
    macros |= {"COPIES": cut.copies, "SHIFT": cut.shift, "ADDS": adds}
    source = kernel("blocks.cu", name, T=blocks.dtype, PIXEL=image.dtype, I=index_type(blocks, image), **macros)
    call.launch(source, (ceil_div(count, 256), channels if adds else 1), 256, count, sizes, *rest)
