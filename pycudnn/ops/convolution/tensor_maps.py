"""Tensor maps, by which Hopper's copy engine cuts a 16-bit image, with pixels `pitch` apart, into swizzled tiles.

The driver makes each description, so these give kernel arguments that are worked out at the launch.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

from pycudnn.array import DeviceArray
from pycudnn.ops.call import Argument
from pycudnn.runtime.driver import cu

#: The channels in a line of a tile.
LINE = 64


def rows(image: DeviceArray, pitch: int, at_once: int) -> Argument:
    """A matrix with a row for each pixel."""
    return _tiles(image, (image.shape[1], image.size // image.shape[1]), [pitch], (LINE, at_once))


def patches(image: DeviceArray, pitch: int, patch: Sequence[int]) -> Argument:
    """A patch has this many images, rows and columns."""
    return _tiles(image, *_axes(image, pitch), (LINE, *patch[::-1]))


def pixels(image: DeviceArray, pitch: int, stride: int, at_once: int) -> Argument:
    """The matrix of every `stride`-th pixel of every `stride`-th row."""
    box = [[0, 0], [0, 0], LINE, at_once]
    return lambda: _encoded(cu.cuTensorMapEncodeIm2col, image, *_axes(image, pitch), box, (1, stride, stride, 1))


def _axes(image: DeviceArray, pitch: int) -> tuple[Sequence[int], Sequence[int]]:
    images, channels, height, width = image.shape
    return (channels, width, height, images), (pitch, width * pitch, height * width * pitch)


def _tiles(array: DeviceArray, sizes: Sequence[int], steps: Sequence[int], box: Sequence[int]) -> Argument:
    """Axes are listed innermost first, and that one has no step."""
    return cache(
        lambda: _encoded(cu.cuTensorMapEncodeTiled, array, sizes, steps, [[*map(cu.cuuint32_t, box)]], [1] * len(sizes))
    )


def _encoded(
    encode: Any, array: DeviceArray, sizes: Sequence[int], steps: Sequence[int], box: list[Any], strides: Sequence[int]
) -> bytes:
    described = encode(
        cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        len(sizes),
        array._address,
        [*map(cu.cuuint64_t, sizes)],
        [cu.cuuint64_t(2 * step) for step in steps],
        *box,
        [*map(cu.cuuint32_t, strides)],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(described.getPtr(), 128)
