"""Kernel source: a .cu file beside its Python, specialised by macros.

Only this package's own constants and numbers go into a source text. Users' values are kernel arguments.
"""

import math
import re
from functools import cache
from importlib.resources import files

import numpy as np

from pycudnn import dtypes
from pycudnn.array import DeviceArray
from pycudnn.dtypes import DType
from pycudnn.runtime.kernel import Kernel

#: The widest access that one thread can make, in bytes.
VECTOR_BYTES = 16


@cache
def _text(file: str) -> str:
    """The file with its includes pasted in, so that the cubin cache's key covers them."""
    text = files(__package__).joinpath(file).read_text(encoding="utf-8")
    return re.sub(r'^#include "(.+)"$', lambda match: _text(match[1]), text, flags=re.MULTILINE)


def kernel(file: str, name: str, **macros: str | int | DType) -> Kernel:
    def spelled(value: str | int | DType) -> str | int:
        if isinstance(value, np.dtype):
            return dtypes.C_NAMES[value]
        return value if isinstance(value, str) else int(value)

    header = "".join(f"#define {macro} {spelled(value)}\n" for macro, value in macros.items())
    return Kernel(header + _text(file), name)


def vector_width(count: int, *types: DType) -> int:
    """How many of `count` adjacent elements a thread should take at once, for the widest of these types."""
    return math.gcd(count, VECTOR_BYTES // max(dtype.itemsize for dtype in types))


def index_type(*arrays: DeviceArray) -> str:
    """32-bit offsets are quicker to divide. The margin covers threads that start beyond the end."""
    reach = max(max(a.size, (a._bytes()[1] - a._bytes()[0]) // a.dtype.itemsize) for a in arrays)
    return "int" if reach < 2**31 - 2**24 else "i64"
