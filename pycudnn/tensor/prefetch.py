"""Uploads that overlap the work on the batch before."""

import ctypes
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import cycle
from typing import Any

import numpy as np

from pycudnn.errors import CudaError
from pycudnn.runtime.driver import cu
from pycudnn.runtime.queue import EVENT_WITHOUT_TIMING, Queue
from pycudnn.runtime.stream import current_stream, refuse_in_capture
from pycudnn.tensor.creation import empty

#: The batch in use, the one on its way, and one that the host may fill without waiting for either.
_SLOTS = 3


class _Pinned:
    """Host memory that the GPU can read by itself."""

    def __init__(self, size: int) -> None:
        self.size, self.address = size, 0
        self.address = int(cu.cuMemHostAlloc(max(size, 1), 0))

    def array(self, like: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return np.ndarray(like.shape, dtype, memoryview((ctypes.c_char * self.size).from_address(self.address)))

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if self.address and not finalizing():
            with suppress(CudaError):
                cu.cuMemFreeHost(self.address)


class _Slot:
    """The pinned copy of one batch."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._pinned = queue, dict[int, _Pinned]()
        self.arrived = cu.cuEventCreate(EVENT_WITHOUT_TIMING)

    def send(self, batch: Any) -> Any:
        cu.cuEventSynchronize(self.arrived)
        pairs: list[tuple[np.ndarray, Any]] = []

        def allocated(item: Any) -> Any:
            if isinstance(item, np.ndarray):
                pairs.append(
                    (item, empty(item.shape, item.dtype if item.dtype.isnative else item.dtype.newbyteorder()))
                )
                return pairs[-1][1]
            if isinstance(item, dict):
                return {key: allocated(value) for key, value in item.items()}
            return getattr(item, "_make", type(item))(map(allocated, item)) if isinstance(item, list | tuple) else item

        tensors = allocated(batch)
        self._queue.wait_for(current_stream().queue.handle)  # where their memory may have been in use until now
        for number, (array, tensor) in enumerate(pairs):
            if number not in self._pinned or self._pinned[number].size < array.nbytes:
                self._pinned[number] = _Pinned(array.nbytes)
            self._pinned[number].array(array, tensor.dtype)[...] = array
            if array.size:
                cu.cuMemcpyHtoDAsync(tensor._address, self._pinned[number].address, array.nbytes, self._queue.handle)
        cu.cuEventRecord(self.arrived, self._queue.handle)
        return tensors


def prefetch(batches: Iterable[Any]) -> Iterator[Any]:
    """The batches, with a new Tensor in the place of each NumPy array, also within lists, tuples and dicts.

    It reads one batch ahead, and uploads that from pinned memory on a stream of its own, while the GPU works on
    the batch before. The arrays are copied at once, so `batches` may fill the same ones again. An error
    in reading a batch is raised in that batch's turn.
    """
    refuse_in_capture("prefetching")
    queue = Queue(current_stream().device)
    slots, ahead = [_Slot(queue) for _ in range(_SLOTS)], list[tuple[_Slot, Any]]()

    def arrived() -> Any:
        slot, tensors = ahead.pop(0)
        cu.cuStreamWaitEvent(current_stream().queue.handle, slot.arrived, 0)
        return tensors

    try:
        try:
            for slot, batch in zip(cycle(slots), batches):
                ahead.append((slot, slot.send(batch)))
                if len(ahead) > 1:
                    yield arrived()
        except Exception:
            if ahead:
                yield arrived()
            raise
        if ahead:
            yield arrived()
    finally:
        with suppress(CudaError), queue.device.current():
            cu.cuStreamSynchronize(queue.handle)  # before the memory at either end goes
            for slot in slots:
                cu.cuEventDestroy(slot.arrived)
