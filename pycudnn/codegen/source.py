"""Kernel source: a .cu file beside its Python, specialised by macros.

Only this package's own constants and numbers go into a source text. Users' values are kernel arguments.
"""

import math
import re
import struct
from functools import cache
from pathlib import Path

import numpy as np

from pycudnn import dtypes, layout
from pycudnn.array import DeviceArray
from pycudnn.dtypes import DType
from pycudnn.runtime.kernel import Kernel
from pycudnn.window import Window

#: The widest access that one thread can make, in bytes.
VECTOR_BYTES = 16
#: A .cu or .cuh file is named without its folder, so each has a name of its own.
_PACKAGE = Path(__file__).parent.parent


@cache
def _text(file: str) -> str:
    """The file with its includes pasted in, each once, so that the cubin cache's key covers them."""
    seen = set()

    def pasted(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        (path,) = _PACKAGE.rglob(name)
        text = path.read_text(encoding="utf-8")
        return re.sub(r'^#include "(.+)"$', lambda match: pasted(match[1]), text, flags=re.MULTILINE)

    return pasted(file)


def kernel(file: str, name: str, generated: str = "", /, **macros: str | int | DType) -> Kernel:
    """`generated` takes the place of a skeleton's line GENERATED."""

    def spelled(value: str | int | DType) -> str | int:
        if isinstance(value, np.dtype):
            return dtypes.C_NAMES[value]
        return value if isinstance(value, str) else int(value)

    header = "".join(f"#define {macro} {spelled(value)}\n" for macro, value in macros.items())
    return Kernel(header + _text(file).replace("\nGENERATED\n", f"\n{generated}"), name)


def vector_width(count: int, *types: DType) -> int:
    """How many of `count` adjacent elements a thread should take at once, for the widest of these types."""
    return math.gcd(count, VECTOR_BYTES // max(dtype.itemsize for dtype in types))


def index_type(*arrays: DeviceArray) -> str:
    """32-bit offsets are quicker to divide. The margin covers threads that start beyond the end."""
    spans = ((array.size, *layout.extent(array.shape, array._steps)) for array in arrays)
    reach = max(max(size, high - low) for size, low, high in spans)
    return "int" if reach < 2**31 - 2**24 else "i64"


def pack_strided(array: DeviceArray | None, rank: int = 4) -> bytes:
    """A `Strided` of strided.cuh; a null one for None."""
    return struct.pack(f"{rank + 1}q", *((0,) * (rank + 1) if array is None else (array._address, *array._steps)))


def pack_integers(code: str, *integers: int) -> bytes:
    return struct.pack(f"{len(integers)}{code}", *integers)


def pack_divisor(size: int) -> bytes:
    """A `Divisor` of common.cuh (Granlund and Montgomery, "Division by Invariant Integers", 1994)."""
    shift = (size - 1).bit_length()
    return struct.pack("3I", size, (2**32 * (2**shift - size)) // size + 1, shift)


def aligned_width(array: DeviceArray, axis: int) -> int:
    """How many elements along this axis one aligned access can take, wherever it is on the other axes."""
    if array._steps[axis] != 1:
        return 1
    others = (step for other, step in enumerate(array._steps) if other != axis and array.shape[other] > 1)
    return math.gcd(vector_width(array.shape[axis], array.dtype), array._address // array.dtype.itemsize, *others)


def has_inner_channels(array: DeviceArray) -> bool:
    """Whether neighbours along axis 1 lie closer in memory than neighbours along the last axis."""
    return array.shape[1] > 1 and (array.shape[-1] == 1 or abs(array._steps[1]) < abs(array._steps[-1]))


def window_macros(window: Window) -> dict[str, int]:
    """KH, KW for the size; SH, SW for the stride; PH, PW for the padding; DH, DW for the dilation. KT... in 3-D."""
    axes = "THW"[-len(window.size) :]
    return {prefix + axis: value for prefix, field in zip("KSPD", window[:4]) for axis, value in zip(axes, field)}
