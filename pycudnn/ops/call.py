"""Prepared calls: what an operator works out once and replays on every repeat.

An operator is a function that is given a `Call` and its operands, outputs first, and adds launches to the
call. `@operator` remembers those launches under the operands' addresses and layouts, so a repeated call
costs one lookup.
"""

import math
import struct
import threading
from collections.abc import Callable, Hashable
from functools import wraps
from types import SimpleNamespace
from typing import Any, Concatenate, ParamSpec

from pycudnn import layout
from pycudnn.array import DeviceArray
from pycudnn.dtypes import DType
from pycudnn.layout import Shape
from pycudnn.runtime.kernel import Kernel, Launch
from pycudnn.runtime.memory import Memory
from pycudnn.runtime.stream import Launcher, Prepared, Stream, current_stream, thread
from pycudnn.settings import config
from pycudnn.tuning.cache import cache

P = ParamSpec("P")

#: A kernel argument: an array or None is a pointer, an int a 64-bit integer, a float a double, bytes a struct.
#: A function gives a struct that only the driver can make.
Argument = DeviceArray | int | float | bytes | Callable[[], bytes] | None

_MOST_CALLS = 8192
_SCRATCH_ALIGNMENT = 256
#: When a buffer grows, the calls that use it are prepared again. So small arrays have one of a fixed size, and the
#: other grows in powers of two at first.
_SMALL_SCRATCH, _MOST_ROUNDED_SCRATCH = 1 << 20, 16 << 20


class Call:
    """The launches of one operator call, while they are being worked out."""

    def __init__(self, stream: Stream, outputs: list[DeviceArray], key: Hashable = None) -> None:
        self.stream = stream
        #: Its place in `stream.calls`. A step that takes it out has the next call prepared afresh.
        self.key = key
        self.outputs = outputs
        self.multiprocessors = stream.device.multiprocessors
        self.steps = Prepared()
        #: To be added once the operator is done: copies from scratch into outputs of an awkward layout.
        self.afterwards: list[Callable[[], None]] = []
        #: The bytes that it has taken of each scratch buffer.
        self.scratch_used = {"small scratch": 0, "scratch": 0}

    def launch(
        self, kernel: Kernel, grid: int | tuple[int, int], threads: int, *arguments: Argument, shared: int = 0
    ) -> None:
        grid = grid if isinstance(grid, tuple) else (grid, 1)
        if all(grid):
            packed = [*map(_pack, arguments)]
            self.steps.append(Launch(kernel, self.stream.device, grid, threads, packed, shared=shared))

    def scratch(self, shape: Shape, dtype: DType) -> DeviceArray:
        """A packed channels-last array that lasts as long as the call."""
        size = ceil_div(math.prod(shape) * dtype.itemsize, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        small = self.scratch_used["small scratch"] + size <= _SMALL_SCRATCH
        buffer = "small scratch" if small else "scratch"
        start = self.scratch_used[buffer]
        end = self.scratch_used[buffer] = start + size
        room = _SMALL_SCRATCH if small else max(end, power_of_two(end, _MOST_ROUNDED_SCRATCH))
        address = self._reserve(buffer, room) + start
        memory = Memory(address, self.stream.device.index)
        return DeviceArray(memory, address, shape, layout.channels_last(shape), dtype)

    def workspace(self, size: int) -> int:
        return self._reserve("workspace", size)

    def _reserve(self, buffer: str, size: int) -> int:
        self.steps.buffers.add(buffer)
        return self.stream._reserve(buffer, size)

    @property
    def tickets(self) -> int:
        return self.stream.tickets.address


class Listing(Call):
    """Lists the kernels that an operator would launch on a device, and counts its scratch. Nothing touches a GPU."""

    def __init__(self, device: Any) -> None:
        nowhere = SimpleNamespace(address=0)
        stream = SimpleNamespace(device=device, number=0, tickets=nowhere, random_state=nowhere, _reserve=lambda *_: 0)
        super().__init__(stream, [])  # type: ignore[arg-type]
        self.kernels: set[Kernel] = set()

    def launch(self, kernel: Kernel, *arguments: Any, shared: int = 0) -> None:
        self.kernels.add(kernel)


class _Tracing(threading.local):
    #: While a layer is traced, what makes its arrays and records its operators' calls.
    tracer: Any = None


tracing = _Tracing()


def traced(outputs: int) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Let a tracer record a function that is like an operator, in that it writes its first `outputs` operands."""

    def decorate(function: Callable[..., None]) -> Any:
        @wraps(function)
        def run(*operands: Any) -> None:
            if tracing.tracer is None:
                return function(*operands)
            return tracing.tracer.record(run, operands[:outputs], operands[outputs:])

        return run

    return decorate


def operator(
    outputs: int | slice | Callable[[Any], slice],
) -> Callable[[Callable[Concatenate[Call, P], None]], Callable[P, None]]:
    """Make an operator of a function whose first `outputs` operands, or that slice of them, are written.

    Operands are positional, and may be None. Those that are not arrays must be hashable. The operator's attribute
    `prepare` works a call out and starts to compile its kernels, but launches nothing.
    """
    written = outputs if callable(outputs) else lambda _: outputs if isinstance(outputs, slice) else slice(outputs)

    def decorate(prepare: Callable[..., None]) -> Any:
        def launchers(stream: Stream, operands: tuple[Any, ...]) -> list[Launcher]:
            # The repr tells 0.0 from -0.0, which are equal.
            keys = [item._key if isinstance(item, DeviceArray) else item or repr(item) for item in operands]
            key = (prepare, config.key, cache._generation, *keys)
            steps = stream.calls.get(key)
            if steps is None:
                steps = prepared(prepare, operands, written(operands), stream, key)
                if len(stream.calls) >= _MOST_CALLS:
                    del stream.calls[next(iter(stream.calls))]
                stream.calls[key] = steps
            return steps

        @wraps(prepare)
        def run(*operands: Any) -> None:
            if tracing.tracer is not None:
                return tracing.tracer.record(run, operands[:outputs], operands[outputs:])  # type: ignore[index]
            stream = thread.stream or current_stream()
            with stream.lock:
                steps = launchers(stream, operands)
                if (recording := thread.recording) is None:
                    handle = stream.queue.handle
                else:
                    recording.written.update(id(array._memory) for array in _arrays(operands[written(operands)]))
                    handle = recording.record(stream, steps, [array._memory for array in _arrays(operands)])
                for step in steps:
                    step(handle)
            return None

        def ahead(*operands: Any) -> None:
            with (stream := current_stream()).lock:
                launchers(stream, operands)

        run.prepare = ahead  # type: ignore[attr-defined]
        return run

    return decorate


def _arrays(operands: tuple[Any, ...]) -> list[DeviceArray]:
    return [item for item in operands if isinstance(item, DeviceArray)]


def prepared(
    prepare: Callable[..., None], operands: tuple[Any, ...], written: slice, stream: Stream, key: Hashable
) -> Prepared:
    for array in _arrays(operands):
        if array.device != stream.device.index:
            raise ValueError(
                f"a Tensor is on device {array.device}, but this thread is on device {stream.device.index}; "
                f"call pycudnn.set_device({array.device})"
            )
    outputs = _arrays(operands[written])
    for array in outputs:
        if not array._writable:
            raise ValueError(f"cannot write to a read-only or broadcast Tensor, of shape {array.shape}")
    while True:
        moves = stream.moves
        call = Call(stream, outputs, key)
        prepare(call, *operands)
        while call.afterwards:  # they refer to the call, so left there they would keep its arrays until a collection
            call.afterwards.pop(0)()
        # A buffer that grew has moved, leaving the earlier steps with stale addresses.
        if moves == stream.moves:
            return call.steps


def _pack(argument: Argument) -> bytes:
    if isinstance(argument, bytes):
        return argument
    if callable(argument):
        return argument()
    if isinstance(argument, float):
        return struct.pack("d", argument)
    return struct.pack("q", argument._address if isinstance(argument, DeviceArray) else argument or 0)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_two(at_least: int, at_most: int) -> int:
    """The smallest power of two that reaches `at_least`, capped at `at_most`."""
    return min(1 << max(at_least - 1, 0).bit_length(), at_most)


def expect_shape(name: str, array: Any, shape: Shape) -> None:
    if array is not None and array.shape != shape:
        raise ValueError(f"expected {name} of shape {shape}, got {array.shape}")
