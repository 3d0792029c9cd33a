"""A GPU: its properties, its primary context and its memory pool."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from pycudnn.errors import UnavailableError
from pycudnn.runtime.driver import cu
from pycudnn.runtime.faults import FaultRecord


class Device:
    """Get one from `device(index)`."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._handle = cu.cuDeviceGet(index)
        self.name: str = cu.cuDeviceGetName(256, self._handle).partition(b"\0")[0].decode().strip()
        self.total_memory: int = cu.cuDeviceTotalMem(self._handle)
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.architecture = 10 * major + minor
        self.context = cu.cuDevicePrimaryCtxRetain(self._handle)
        with self.current():
            self.pool = self._make_pool()
            self.faults = FaultRecord()

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return cu.cuDeviceGetAttribute(attribute, self._handle)

    def _make_pool(self) -> Any:
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.index
        pool = cu.cuMemPoolCreate(properties)
        # Otherwise the pool hands its free memory back to the driver at every synchronisation.
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(2**64 - 1))
        return pool

    @cached_property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can be started while the one before it drains (Hopper and later)."""
        return self.architecture >= 90

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make driver calls on this device, whichever one the thread is using."""
        cu.cuCtxPushCurrent(self.context)
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()


_devices: dict[int, Device] = {}
_lock = threading.Lock()


def device(index: int) -> Device:
    with _lock:
        if index not in _devices:
            count = cu.cuDeviceGetCount()
            if not isinstance(index, int) or not 0 <= index < count:
                raise ValueError(f"there is no device {index!r}: this process sees {count}, numbered from 0")
            _devices[index] = Device(index)
        return _devices[index]


def device_count() -> int:
    """How many GPUs can be used: 0 if the driver or cuda-python is missing."""
    try:
        return cu.cuDeviceGetCount()
    except UnavailableError:
        return 0
