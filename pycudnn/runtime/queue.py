"""A bare CUDA stream, and what each thread is doing."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pycudnn.runtime.device import Device
from pycudnn.runtime.driver import cu

if TYPE_CHECKING:
    from pycudnn.runtime.graph import Recording
    from pycudnn.runtime.stream import Stream

Purpose = Literal["default", "work", "capture"]

#: The handle of CUDA's default stream, to the driver, DLPack and the CUDA array interface alike.
LEGACY_STREAM = 1
_NON_BLOCKING = 1
EVENT_WITHOUT_TIMING = 2


class Queue:
    """A CUDA stream and nothing else, so that allocations can refer to it without making a cycle.

    The stream is never destroyed, only kept for the next Queue. The garbage collector finalises objects in
    any order, so an allocation may be freed on it after the Queue has gone.
    """

    _idle: ClassVar[dict[tuple[int, Purpose], list[Any]]] = {}

    def __init__(self, device: Device, purpose: Purpose = "work") -> None:
        self.device = device
        self._home = self._idle.setdefault((device.index, purpose), [])
        try:
            self.handle = self._home.pop()
        except IndexError:
            self.handle = cu.CUstream(LEGACY_STREAM) if purpose == "default" else cu.cuStreamCreate(_NON_BLOCKING)

    @classmethod
    def borrowed(cls, device: Device, handle: int) -> Queue:
        """Another library's stream, which no later Queue inherits."""
        queue = cls.__new__(cls)
        queue.device, queue._home, queue.handle = device, [], cu.CUstream(handle)
        return queue

    def __del__(self) -> None:
        if hasattr(self, "handle"):
            self._home.append(self.handle)

    def wait_for(self, other: Any) -> None:
        order(other, self.handle)


def order(first: Any, then: Any) -> None:
    """Make later work on the stream `then` wait for what has been sent to `first`. The host does not wait."""
    if int(first) != int(then):
        event = cu.cuEventCreate(EVENT_WITHOUT_TIMING)
        try:
            cu.cuEventRecord(event, cu.CUstream(int(first)))
            cu.cuStreamWaitEvent(cu.CUstream(int(then)), event, 0)
        finally:
            cu.cuEventDestroy(event)


class _Thread(threading.local):
    #: Where this thread's operators run; None until it first uses the GPU.
    stream: Stream | None = None
    #: The step that this thread is rehearsing or capturing, if any.
    recording: Recording | None = None


thread = _Thread()
