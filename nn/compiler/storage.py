"""Memory that outlives a plan, so that another shape or mode takes no more."""

from weakref import WeakSet

import numpy as np

from nn.arrays import Array, Device
from nn.compiler.program import Program
from nn.component import Component
from pycudnn import dtypes


class Tenant(Program):
    """A program that runs in a storage's blocks."""

    def leave(self) -> None:
        """Let go of them until the next run."""
        self._blocks, self._jobs = (None, None), []


class Storage(Component):
    """All those of one net have the same `tenants`."""

    def __init__(self, device: Device, tenants: WeakSet[Tenant]) -> None:
        self._place, self.tenants = (device, dtypes.float32), tenants

    def block(self, name: str, size: int) -> Array:
        block = self._buffers.get(name)
        if block is not None and block.size >= size:
            return block
        for tenant in () if block is None else self.tenants:  # or each plan would keep the block of its day
            tenant.leave()
        return self._buffer(name, (size,), np.dtype(np.uint8))
