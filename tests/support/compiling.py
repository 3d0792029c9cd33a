"""Fixtures that make the compiler do all that it can, and under the worst conditions that it allows for."""

import numpy as np
import pytest

import pycudnn
from nn.compiler import memory
from nn.compiler.compiled import Compiled
from nn.compiler.executable import Executable
from nn.compiler.target import Target
from pycudnn import dtypes

#: Its rules apply in float32 too, where ReLUs do not flip and so the algebra shows to many digits.
HOPPER_IN_NUMPY = Target(None, True, 90, large=1, quick_types=dtypes.FLOATS)


@pytest.fixture
def every_rule(monkeypatch):
    """Rules that wait for a GPU or for large tensors apply at once. On the CPU they run on the operators' twins."""

    def target(self, device):
        return HOPPER_IN_NUMPY if device is None else Target.of(device)._replace(large=1)

    monkeypatch.setattr(Compiled, "_target", target)
    with pycudnn.configure(benchmark=False):
        yield


@pytest.fixture
def hostile(monkeypatch):
    """The second stream's jobs run as late as they may, and transient memory starts each pass as NaN."""
    start, run = Executable.__init__, Executable.run

    def reordered(self, device, launches, *arguments):
        jobs = [number for number, launch in enumerate(launches) if launch.aside]
        times = dict(zip(jobs, [*jobs[memory.JOBS_AT_ONCE :], *[np.inf] * memory.JOBS_AT_ONCE]))
        order = sorted(range(len(launches)), key=lambda number: times.get(number, number + 0.5))
        # On the first stream, since on the second they could run later still.
        start(self, device, [launches[number]._replace(aside=False) for number in order], *arguments)

    def poisoned(self, blocks, *arguments):
        blocks["transient"][...] = 255
        run(self, blocks, *arguments)

    monkeypatch.setattr(Executable, "__init__", reordered)
    monkeypatch.setattr(Executable, "run", poisoned)
