"""Where a strided array lies in device memory. Operators work on this; Tensor adds NumPy's manners."""

import math
from typing import Self

from pycudnn import layout
from pycudnn.dtypes import DType
from pycudnn.layout import Shape
from pycudnn.runtime.memory import Allocation, Memory
from pycudnn.runtime.stream import current_stream


class DeviceArray:
    """Its address, shape, steps and type never change, so `_key` stands for it in caches."""

    __slots__ = ("__weakref__", "_address", "_key", "_memory", "_steps", "base", "dtype", "shape")

    def __init__(
        self, memory: Memory, address: int, shape: Shape, steps: Shape, dtype: DType, base: Self | None = None
    ) -> None:
        self._memory = memory
        self._address = address
        self._steps = steps
        self._key = (address, shape, steps, dtype, memory.writable)
        self.shape = shape
        self.dtype = dtype
        #: The array that this is a view of, or None.
        self.base = base

    @classmethod
    def _allocate(cls, shape: Shape, steps: Shape, dtype: DType) -> Self:
        """An uninitialised array on the current device. `steps` must leave no gaps."""
        memory = Allocation(math.prod(shape) * dtype.itemsize, current_stream().queue)
        return cls(memory, memory.address, shape, steps, dtype)

    def _view(self, shape: Shape, steps: Shape, offset: int = 0) -> Self:
        address = self._address + offset * self.dtype.itemsize
        base = self if self.base is None else self.base
        return type(self)(self._memory, address, shape, steps, self.dtype, base)

    def _bytes(self) -> tuple[int, int]:
        """The first address, and the one past the last."""
        low, high = layout.extent(self.shape, self._steps)
        return self._address + low * self.dtype.itemsize, self._address + high * self.dtype.itemsize

    def _overlaps(self, other: "DeviceArray") -> bool:
        (low, high), (other_low, other_high) = self._bytes(), other._bytes()
        return max(low, other_low) < min(high, other_high)

    @property
    def _writable(self) -> bool:
        repeats = 0 in self._steps and any(n > 1 and not step for n, step in zip(self.shape, self._steps))
        return self._memory.writable and not repeats

    @property
    def strides(self) -> Shape:
        """In bytes, as in NumPy."""
        return tuple(step * self.dtype.itemsize for step in self._steps)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def device(self) -> int:
        """The index of the GPU that holds it."""
        return self._memory.device
