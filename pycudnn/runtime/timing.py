"""Device time, by CUDA events."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from pycudnn.runtime.driver import cu


def time_each(jobs: Sequence[Callable[[], object]], stream: Any) -> list[float]:
    """Run the jobs back to back, wait for them, and return the microseconds that each took on `stream`."""
    events = [cu.cuEventCreate(0) for _ in range(len(jobs) + 1)]
    try:
        cu.cuEventRecord(events[0], stream)
        for job, event in zip(jobs, events[1:]):
            job()
            cu.cuEventRecord(event, stream)
        cu.cuEventSynchronize(events[-1])
        return [1000 * cu.cuEventElapsedTime(start, end) for start, end in pairwise(events)]
    finally:
        for event in events:
            cu.cuEventDestroy(event)
