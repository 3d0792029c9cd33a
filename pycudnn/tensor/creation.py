"""Making Tensors."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from pycudnn import dtypes, layout
from pycudnn.tensor import exchange, transfer
from pycudnn.tensor.tensor import Tensor


def asarray(source: Any, dtype: Any = None) -> Tensor:
    """Upload host data, or wrap a GPU array of PyTorch, CuPy or another library without copying it.

    A Tensor is returned as it is. If `dtype` differs from the source's type, the result is a converted copy.
    """
    if not isinstance(source, Tensor):
        if not exchange.is_foreign(source):
            host = np.asarray(source, dtype)
            tensor = empty(host.shape, host.dtype.newbyteorder("=") if not host.dtype.isnative else host.dtype)
            transfer.upload(tensor, host)
            return tensor
        source = exchange.wrap(Tensor, source)
    return source if dtype is None else source.astype(dtype, copy=False)


def empty(shape: int | Iterable[int], dtype: Any = np.float32) -> Tensor:
    """An uninitialised Tensor in C order, on the current device."""
    sizes = layout.as_shape(shape)
    if min(sizes, default=0) < 0:
        raise ValueError(f"a shape cannot have negative sizes, got {sizes}")
    return Tensor._allocate(sizes, layout.packed(sizes), dtypes.supported(dtype))


def full(shape: int | Iterable[int], value: Any, dtype: Any = np.float32) -> Tensor:
    tensor = empty(shape, dtype)
    tensor[...] = value
    return tensor


def zeros(shape: int | Iterable[int], dtype: Any = np.float32) -> Tensor:
    return full(shape, 0, dtype)


def ones(shape: int | Iterable[int], dtype: Any = np.float32) -> Tensor:
    return full(shape, 1, dtype)
