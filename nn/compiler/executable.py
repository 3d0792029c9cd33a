"""Running a list of launches."""

from collections.abc import Callable
from contextlib import nullcontext
from operator import attrgetter
from typing import Any

import numpy as np

import nn.reference.fused  # noqa: F401  (makes it an attribute of its package, as launches name it)
import pycudnn.ops.fused  # noqa: F401
from nn.compiler.collector import collector_paused
from nn.compiler.launches import Launch
from nn.compiler.memory import JOBS_AT_ONCE
from nn.compiler.placement import Buffer, Region
from nn.compiler.progress import with_progress
from nn.core.arrays import Array, Device, operators, steps_of
from nn.ir.program import Value
from pycudnn import Tensor, layout
from pycudnn.runtime.side import Side, beside

#: An operator, its operands, and the places of those that come with each run.
Bound = tuple[Any, list[Any], list[int]]


class Observer:
    """Is told how far a pass has come."""

    #: Whether everything must run on one stream, as it must to be timed.
    serial = False

    def ran(self, leaf: Any) -> None:
        """A module that runs as it is has finished."""

    def follow(self, executable: "Executable") -> Callable[[Side | None], None] | None:
        """What to call after each of its launches, with the jobs that may still be under way on the second stream."""
        return None


def view_of(array: Array, region: Region, start: int = 0) -> Array:
    """`start` is where the region's buffer begins, in bytes from the array's first element."""
    dtype, (_, offset, shape, steps) = region.buffer.dtype, region
    start += offset * dtype.itemsize
    if (array.dtype, start, array.shape) == (dtype, 0, shape) and layout.same_steps(shape, steps, steps_of(array)):
        return array
    if isinstance(array, Tensor):
        return Tensor(
            array._memory,
            array._address + start,
            shape,
            steps,
            dtype,
            array.base if isinstance(array.base, Tensor) else array,
        )
    strides = [step * dtype.itemsize for step in steps]
    if region.buffer.source is None or array.dtype != dtype:
        return np.ndarray(shape, dtype, array, start, strides)
    first = np.lib.stride_tricks.as_strided(array, (2,), (start,))[1:]
    return np.lib.stride_tricks.as_strided(first, shape, strides)


class Executable:
    """`homes` has the name of the block that each buffer lies in, and its offset. The others are whole arrays."""

    def __init__(
        self, device: Device, launches: list[Launch], homes: dict[Buffer, tuple[str, int]], transient: int
    ) -> None:
        self.launches, self._homes, self._on_gpu = launches, homes, device is not None
        #: The bytes that it needs of the block of that name.
        self.transient = transient
        #: For each launch, the modules' arrays that it is given.
        self.arrays = [
            [b.source.array for b in launch.buffers if b not in homes and b.source and b.source.array is not None]
            for launch in launches
        ]
        self._blocks: dict[str, Array] = {}
        self._calls: list[Bound] = []

    def run(
        self, blocks: dict[str, Array], given: dict[Value, Any], observer: Observer | None, locate: Callable[..., None]
    ) -> None:
        """`given` has the arrays and numbers that come with each run. `locate` adds a launch's layers to an error."""
        two_streams = self._on_gpu and not (observer and observer.serial)
        if any(self._blocks.get(name) is not block for name, block in blocks.items()):
            self._bind(blocks, given, two_streams)
        side, sent = None, observer.follow(self) if observer else None
        try:
            for launch, (function, operands, places) in zip(self.launches, self._calls):
                if places:
                    operands = _completed(operands, places, given)
                if aside := launch.aside and two_streams:
                    side = side or Side()
                    side.join(leaving=JOBS_AT_ONCE - 1)
                with side.job() if side and aside else nullcontext():
                    function(*operands)
                if sent is not None:
                    sent(side)
        except Exception as error:
            locate(error, launch.layers)
            raise
        finally:
            if side is not None:
                side.join()

    def leave(self) -> None:
        """Let go of the blocks until the next run."""
        self._blocks, self._calls = {}, []

    @collector_paused()
    def _bind(self, blocks: dict[str, Array], given: dict[Value, Any], two_streams: bool) -> None:
        def array(item: Any) -> Any:
            if not isinstance(item, Region):
                return item
            if item.buffer in self._homes:
                name, start = self._homes[item.buffer]
                return view_of(blocks[name], item._replace(buffer=Buffer(0, item.buffer.dtype)), start)
            source: Any = item.buffer.source
            return item if source.array is None else view_of(source.array, item)

        calls = []
        for launch in self.launches:
            function, operands = (
                attrgetter(launch.operator)(operators(blocks["transient"])),
                [*map(array, launch.operands)],
            )
            calls.append(
                (function, operands, [k for k, item in enumerate(operands) if isinstance(item, Region | Value)])
            )
        if self._on_gpu:
            self._prepare(calls, given, two_streams)
        self._blocks, self._calls = blocks, calls

    def _prepare(self, calls: list[Bound], given: dict[Value, Any], two_streams: bool) -> None:
        """Kernels compile side by side in the background. Those that are generated start first, before any tuning."""
        order = [(*call, launch.aside and two_streams) for call, launch in zip(calls, self.launches)]
        order.sort(key=lambda call: "convolution_" in call[0].__name__ or "linear" in call[0].__name__)
        for function, operands, places, aside in with_progress(order, "Compiling and tuning"):
            if hasattr(function, "prepare"):
                with beside() if aside else nullcontext():  # each stream has prepared calls of its own
                    function.prepare(*_completed(operands, places, given))


def _completed(operands: list[Any], places: list[int], given: dict[Value, Any]) -> list[Any]:
    operands = operands.copy()
    for place in places:
        item = operands[place]
        operands[place] = given[item] if isinstance(item, Value) else view_of(given[item.buffer.source], item)
    return operands
