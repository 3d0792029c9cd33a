"""Device time, by CUDA events."""

import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from pycudnn.errors import CudaError
from pycudnn.runtime.driver import cu
from pycudnn.runtime.kernel import Kernel, Launch
from pycudnn.runtime.stream import Stream

#: A multiprocessor's clock cycles in a second, or somewhat more.
_CYCLES = 2e9
STALL = Kernel(
    'extern "C" __global__ void stall(long long cycles) { for (auto start = clock64(); clock64() - start < cycles;); }',
    "stall",
)


class Laps:
    """The times between marks on a stream.

    The stream first stands still for `head_start` seconds, so that the host can queue the work and its own time
    stays out of the figures.
    """

    def __init__(self, stream: Stream, head_start: float = 0.0) -> None:
        self._handle, self._events = stream.queue.handle, list[Any]()
        if head_start:
            Launch(STALL, stream.device, (1, 1), 1, [struct.pack("q", int(head_start * _CYCLES))], early=False)(
                self._handle
            )
        self.mark()

    def mark(self) -> None:
        self._events.append(cu.cuEventCreate(0))
        cu.cuEventRecord(self._events[-1], self._handle)

    def times(self) -> list[float]:
        """Wait for the last mark, and return the microseconds up to each one."""
        cu.cuEventSynchronize(self._events[-1])
        return [1000 * cu.cuEventElapsedTime(start, end) for start, end in pairwise(self._events)]

    def __del__(self) -> None:
        with suppress(CudaError):
            for event in self._events:
                cu.cuEventDestroy(event)


def time_each(jobs: Sequence[Callable[[], object]], stream: Stream, head_start: float = 0.0) -> list[float]:
    """Run the jobs back to back, wait for them, and return the microseconds that each took."""
    laps = Laps(stream, head_start)
    for job in jobs:
        job()
        laps.mark()
    return laps.times()
