"""Work that runs beside the current stream's, in a CUDA graph too."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pycudnn.runtime.driver import cu
from pycudnn.runtime.queue import EVENT_WITHOUT_TIMING, order
from pycudnn.runtime.stream import Stream, current_stream, make_current, thread


def _handle(stream: Stream) -> Any:
    return stream.queue.handle if thread.recording is None else thread.recording.handle(stream)


class Side:
    """Jobs on a side stream, by default the current stream's own. Leave what a job touches alone until it is joined."""

    def __init__(self, stream: Stream | None = None) -> None:
        self._main = current_stream()
        self._side = stream or self._main._side_stream()
        self._ends: list[Any] = []

    @contextmanager
    def job(self) -> Iterator[None]:
        """Operators in the block start after the work so far, and later work does not wait for them."""
        order(_handle(self._main), _handle(self._side))
        outer = thread.stream
        make_current(self._side)
        try:
            yield
        finally:
            make_current(outer)
            self._ends.append(cu.cuEventCreate(EVENT_WITHOUT_TIMING))
            cu.cuEventRecord(self._ends[-1], _handle(self._side))

    def follow(self, other: "Side") -> None:
        """Make later jobs wait for the other's so far too. It must have started one."""
        order(_handle(other._side), _handle(self._side))

    def join(self, leaving: int = 0) -> None:
        """Make later work wait for all but this many of the latest jobs."""
        while len(self._ends) > leaving:
            end = self._ends.pop(0)
            cu.cuStreamWaitEvent(_handle(self._main), end, 0)
            cu.cuEventDestroy(end)
        if not leaving and thread.recording is not None:  # the graph will use what the second stream has allocated
            self._main.queue.wait_for(self._side.queue.handle)


@contextmanager
def beside() -> Iterator[None]:
    """One job on the second stream, which later work waits for."""
    side = Side()
    try:
        with side.job():
            yield
    finally:
        side.join()
