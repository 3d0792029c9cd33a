"""A bare CUDA stream, and what each thread is doing."""

from __future__ import annotations

import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pycudnn.errors import CudaError
from pycudnn.runtime.device import Device
from pycudnn.runtime.driver import cu

if TYPE_CHECKING:
    from pycudnn.runtime.graph import Recording
    from pycudnn.runtime.stream import Stream

#: The handle of CUDA's default stream, to the driver, DLPack and the CUDA array interface alike.
LEGACY_STREAM = 1
_NON_BLOCKING = 1
_EVENT_WITHOUT_TIMING = 2


class Queue:
    """A CUDA stream and nothing else, so that allocations can refer to it without making a cycle."""

    _owned = False

    def __init__(self, device: Device, default: bool = False) -> None:
        self.device = device
        self.handle = cu.CUstream(LEGACY_STREAM) if default else cu.cuStreamCreate(_NON_BLOCKING)
        self._owned = not default

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if self._owned and not finalizing():
            with suppress(CudaError):
                cu.cuStreamDestroy(self.handle)

    def wait_for(self, other: Any) -> None:
        order(other, self.handle)


def order(first: Any, then: Any) -> None:
    """Make later work on the stream `then` wait for what has been sent to `first`. The host does not wait."""
    if int(first) != int(then):
        event = cu.cuEventCreate(_EVENT_WITHOUT_TIMING)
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
