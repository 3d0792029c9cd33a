"""Streams with the buffers that their operators share, and each thread's current stream and recording."""

import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from pycudnn.errors import CaptureError, OutOfMemoryError
from pycudnn.runtime.device import FIRST_WITH_BFLOAT16, Device, device
from pycudnn.runtime.driver import cu
from pycudnn.runtime.memory import Allocation, Memory, pool_counter, require_headroom
from pycudnn.runtime.queue import LEGACY_STREAM, Queue, current

#: One launch, ready to be sent to the CUDA stream that it is given.
Launcher = Callable[[Any], None]

#: How many counters a stream has for kernels whose last block finishes the job (`is_last` in common.cuh).
TICKETS = 1024
#: The seconds for which a workspace that could not be had is not asked for again.
_RETRY_SECONDS = 30.0
#: What a workspace must leave free, for kernels that have yet to be loaded.
_HEADROOM = 16 << 20


class Prepared(list[Launcher]):
    """The launches of one operator call."""

    __slots__ = ("buffers",)

    def __init__(self) -> None:
        #: The names of the stream's buffers that they hold addresses in.
        self.buffers: set[str] = set()


class Stream:
    """A CUDA stream on the current device, with a workspace of its own.

    Inside `with stream:` this thread's operators run on it. Its work starts after what the thread sent
    before the block, and the thread's later work starts after the block's. The host never waits.
    """

    _numbers = itertools.count(1)

    def __init__(self) -> None:
        self._open(Queue(current_stream().device), next(self._numbers))

    @classmethod
    def _existing(cls, device: Device, handle: int) -> Self:
        stream = cls.__new__(cls)
        if handle == LEGACY_STREAM:
            stream._open(Queue(device, "default"), 0)
        else:
            stream._open(Queue.borrowed(device, handle), next(cls._numbers))
        return stream

    def _open(self, queue: Queue, number: int) -> None:
        self.queue = queue
        self.device = queue.device
        self.number = number
        #: Held while an operator's steps are sent, since they talk to each other through the buffers below.
        self.lock = threading.RLock()
        #: Each goes when a buffer that it uses moves.
        self.calls: dict[Hashable, Prepared] = {}
        #: The cuDNN plans that the prepared calls keep alive.
        self.plans: set[object] = set()
        #: How often a buffer has moved.
        self.moves = 0
        self._refused_size, self._retry_time = 0, 0.0
        #: "workspace" is for cuDNN and cuBLASLt; the others are for partial sums and repacked operands.
        self.buffers = {name: Allocation(0, queue) for name in ("workspace", "scratch", "small scratch")}
        self.tickets = Allocation(4 * TICKETS, queue)
        cu.cuMemsetD32Async(self.tickets.address, 0, TICKETS, queue.handle)
        self.random_state = Allocation(16, queue)
        self.random_epoch = -1
        #: How many calls have drawn from that state, replays included.
        self.random_calls = 0
        queue.free_spare_memory = partial(_drop_workspace, weakref.ref(self))
        self._outer: dict[int, list[Stream]] = {}
        self._second: Stream | None = None

    def _side_stream(self) -> "Stream":
        """A second stream, for work beside this one's (side.py)."""
        self._second = self._second or Stream()
        return self._second

    def _reserve(self, name: str, size: int) -> int:
        """The address of a shared buffer, grown to at least `size` bytes."""
        if size > self.buffers[name].size:
            self._release(name)
            self.buffers[name] = Allocation(size, self.queue)
        return self.buffers[name].address

    def _offers_workspace(self, size: int) -> bool:
        """Grow the workspace if there is room. A refusal is remembered, since it drops prepared calls."""
        if size <= self.buffers["workspace"].size:
            return True
        if size >= self._refused_size and not self._may_have_room():
            return False
        try:
            self._reserve("workspace", size)
            require_headroom(_HEADROOM, self.queue)
        except OutOfMemoryError:
            self._release("workspace")
            self._refused_size, self._retry_time = size, time.monotonic() + _RETRY_SECONDS
            return False
        return True

    def _may_have_room(self) -> bool:
        return time.monotonic() >= self._retry_time

    def _forget_calls(self, buffer: str) -> None:
        self.calls = {key: steps for key, steps in self.calls.items() if buffer not in steps.buffers}
        if buffer == "workspace":  # which every plan is given
            self.plans.clear()

    def _release(self, name: str) -> None:
        self._forget_calls(name)
        self.moves += 1
        self.buffers[name] = Allocation(0, self.queue)

    def _write(self, address: int, data: bytes) -> None:
        """Copy a few bytes to the device, in stream order and outside any capture, without waiting."""
        cu.cuMemcpyHtoDAsync(address, data, len(data), self.queue.handle)

    def synchronize(self) -> None:
        """Wait for the stream, then raise if one of the device's kernels has met a bad index."""
        refuse_in_capture("waiting for the GPU or reading a Tensor from the host")
        cu.cuStreamSynchronize(self.queue.handle)
        self.device.faults.check()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self.queue.handle)

    def __enter__(self) -> Self:
        refuse_in_capture("changing stream")
        outer = current_stream()
        _switch(outer, self)
        self._outer.setdefault(threading.get_ident(), []).append(outer)
        return self

    def __exit__(self, *error: object) -> None:
        outers = self._outer[threading.get_ident()]
        _switch(self, outers.pop())
        if not outers:
            del self._outer[threading.get_ident()]


class Recording:
    """What a function did on the GPU. By itself this is the warm-up run of a capture: the work runs as usual."""

    def __init__(self) -> None:
        self.used_gpu = False
        self.used_host = False
        #: A hash of each host array that was uploaded.
        self.uploads: list[int] = []
        #: `id` of each Memory that was written.
        self.written: set[int] = set()
        #: Each says whether something that the recorded work relies on still holds.
        self.conditions: list[Callable[[], bool]] = []
        #: Run before each replay, to bring values in device memory up to date.
        self.refreshers: list[Callable[[], None]] = []

    def record(self, stream: Stream, steps: list[Launcher], used: Iterable[Memory]) -> Any:
        """Note an operator call, and return the CUDA stream that its steps should be sent to."""
        self.used_gpu = True
        return self.handle(stream)

    def handle(self, stream: Stream) -> Any:
        return stream.queue.handle

    @contextmanager
    def active(self) -> Iterator[None]:
        thread.recording = self
        try:
            yield
        finally:
            thread.recording = None


class _Thread(threading.local):
    #: Where this thread's operators run; None until it first uses the GPU. `make_current` sets it.
    stream: Stream | None = None
    #: Set while this thread warms up or captures a function.
    recording: Recording | None = None


thread = _Thread()


def make_current(stream: Stream | None) -> None:
    """Send this thread's operators and frees to a stream. It orders nothing, and leaves the CUDA context alone."""
    thread.stream, current.queue = stream, None if stream is None else stream.queue


# A forked child must meet the driver's refusal before it replays a prepared call of cuDNN's.
os.register_at_fork(after_in_child=partial(make_current, None))


def _drop_workspace(reference: weakref.ref[Stream]) -> None:
    if (stream := reference()) is not None:
        with stream.lock:
            if stream.buffers["workspace"].size:
                stream._release("workspace")  # convolutions can do with less


def _switch(old: Stream, new: Stream) -> None:
    if old.device is new.device:
        new.queue.wait_for(old.queue.handle)
    _activate(new)


def _activate(stream: Stream) -> None:
    cu.cuCtxSetCurrent(stream.device.context)
    make_current(stream)


#: The default streams, and those of other libraries, by device and handle.
_existing: dict[tuple[int, int], Stream] = {}
_existing_lock = threading.Lock()


def _stream_for(index: int, handle: int) -> Stream:
    chosen = device(index)
    with _existing_lock:
        if (index, handle) not in _existing:
            with chosen.current():
                _existing[index, handle] = Stream._existing(chosen, handle)
        return _existing[index, handle]


def set_device(index: int) -> None:
    """Choose this thread's GPU, and go to its default stream. A thread starts on device 0."""
    _activate(_stream_for(index, LEGACY_STREAM))


@contextmanager
def borrowed_stream(index: int, handle: int) -> Iterator[Stream]:
    """Run a block on another library's stream, which must last as long as the process. 0 is the default stream.

    It is not ordered with this thread's own stream, and that library's choice of device is left as it was.
    """
    refuse_in_capture("running on another library's stream")
    outer, stream = thread.stream, _stream_for(index, handle or LEGACY_STREAM)
    with stream.device.current():
        make_current(stream)
        try:
            yield stream
        finally:
            make_current(outer)


def get_device() -> int:
    """The index of this thread's GPU."""
    return current_stream().device.index


def has_bfloat16() -> bool:
    """Whether this thread's GPU has convolutions in bfloat16, as Ampere (sm_80) and later cards do."""
    return current_stream().device.architecture >= FIRST_WITH_BFLOAT16


def device_name() -> str:
    """The name of this thread's GPU."""
    return current_stream().device.name


def current_stream() -> Stream:
    if thread.stream is None:
        set_device(0)
    return thread.stream  # type: ignore[return-value]


@contextmanager
def on_device(index: int) -> Iterator[Stream]:
    """The current stream if it is on that device; otherwise that device's default stream, for a block."""
    outer = current_stream()
    if outer.device.index != index:
        set_device(index)
    try:
        yield current_stream()
    finally:
        if thread.stream is not outer:
            _activate(outer)


def refuse_in_capture(action: str) -> None:
    if thread.recording is not None:
        raise CaptureError(
            f"{action} is not possible inside nn.capture, since a CUDA graph cannot replay it. "
            "Do it outside the captured function, which can return Tensors."
        )


def synchronize() -> None:
    """Wait for this thread's stream, then raise if a kernel has met a bad index. Nothing if it has none."""
    if thread.stream is not None:
        thread.stream.synchronize()


@dataclass(frozen=True)
class MemoryStats:
    """Bytes on the current device."""

    #: In Tensors, workspaces and captured graphs' buffers.
    used: int
    #: The largest `used` since the last reset.
    peak: int
    #: Taken from the driver: `used`, and what the pool keeps for later.
    reserved: int
    #: The current stream's workspace, which is part of `used`.
    workspace: int


def memory_stats(reset_peak: bool = False) -> MemoryStats:
    """What pycudnn holds on the current device. `reset_peak` starts a new peak after this reading."""
    stream = current_stream()
    used = pool_counter(stream.queue, "USED_MEM_CURRENT")
    peak = pool_counter(stream.queue, "USED_MEM_HIGH", reset_peak)
    reserved = pool_counter(stream.queue, "RESERVED_MEM_CURRENT")
    return MemoryStats(used, max(used, peak), reserved, stream.buffers["workspace"].size)


def trim_memory() -> None:
    """Give the pool's free memory back, with the workspaces of the current stream, the default one and PyTorch's."""
    stream = current_stream()
    streams = dict.fromkeys([stream, *(other for other in list(_existing.values()) if other.device is stream.device)])
    for own in filter(None, (each for main in streams for each in (main._second, main))):
        with own.lock:
            for name in own.buffers:
                own._release(name)
            own.calls.clear()
            own._retry_time = 0.0
        own.synchronize()
    cu.cuMemPoolTrimTo(stream.device.pool, 0)
