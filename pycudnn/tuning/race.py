"""Timing execution plans against each other, on scratch tensors."""

import math
import statistics
import struct
from collections.abc import Sequence
from functools import partial
from importlib.resources import files

import numpy as np

from pycudnn.cudnn.convolution import Problem
from pycudnn.cudnn.plan import Execution, Plan
from pycudnn.errors import CudnnError
from pycudnn.runtime.kernel import Kernel, Launch
from pycudnn.runtime.memory import Allocation
from pycudnn.runtime.stream import Stream
from pycudnn.runtime.timing import time_each

SOURCE = files(__package__).joinpath("race.cu").read_text(encoding="utf-8")

_FINALISTS = 6
_FINAL_MARGIN = 1.3
_FINAL_ROUNDS = 5
#: Clock cycles that are enough for the host to queue one convolution: about 50 us.
_CYCLES_TO_QUEUE = 100_000


def race(problem: Problem, plans: Sequence[Plan], stream: Stream) -> list[float | None]:
    """Each plan's time in microseconds, or None if it fails. Those close to the best are timed repeatedly."""
    itemsize = np.dtype(problem.dtype).itemsize
    shapes = (problem.input, problem.filter, problem.output)
    tensors = [_noise(math.prod(shape) * itemsize, stream) for shape in shapes]
    workspace = Allocation(max(plan.workspace for plan in plans), stream.queue)
    runs: dict[int, Execution] = {}
    for number, plan in enumerate(plans):
        run = Execution(plan, stream.device.index, [tensor.address for tensor in tensors], workspace.address)
        try:
            run(stream.queue.handle)  # loads its kernels
        except CudnnError:
            continue
        runs[number] = run
    times = dict(zip(runs, _time(list(runs.values()), stream)))
    cutoff = _FINAL_MARGIN * min(times.values(), default=0.0)
    finalists = [number for number in sorted(times, key=times.__getitem__) if times[number] <= cutoff]
    del finalists[_FINALISTS:]
    if len(finalists) > 1:
        samples = _time([runs[number] for number in finalists] * _FINAL_ROUNDS, stream)
        for place, number in enumerate(finalists):
            times[number] = statistics.median(samples[place :: len(finalists)])
    return [times.get(number) for number in range(len(plans))]


def _noise(size: int, stream: Stream) -> Allocation:
    words = -(-size // 4)
    memory = Allocation(4 * words, stream.queue)
    arguments = [struct.pack("Q", memory.address), struct.pack("q", words)]
    grid = (4 * stream.device.multiprocessors, 1)
    Launch(Kernel(SOURCE, "fill_with_noise"), stream.device, grid, 256, arguments)(stream.queue.handle)
    return memory


def _time(runs: Sequence[Execution], stream: Stream) -> list[float]:
    cycles = struct.pack("q", _CYCLES_TO_QUEUE * len(runs))
    stall = Launch(Kernel(SOURCE, "stall"), stream.device, (1, 1), 1, [cycles])
    handle = stream.queue.handle
    return time_each([partial(stall, handle), *(partial(run, handle) for run in runs)], handle)[1:]
