"""What every case shares: the result, the clock and the check."""

import math
import os
import statistics
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import nn
from benchmarks.processes import idle_machine

#: The measured rate of an H100 80GB HBM3, in bytes a microsecond. Floors are stated for that card.
MEMORY_RATE = 3.04e6
#: Its operations a microsecond on tensor cores, and in a depthwise convolution.
TENSOR_RATE, DEPTHWISE_RATE = 798e6, 60e6
#: The environment variable with the file for a case's profile, if one is wanted.
PROFILE = "BENCHMARK_PROFILE"


@dataclass
class Result:
    ours_us: float
    floor_us: float
    ours_peak_bytes: int | None = None
    peers_us: dict[str, float] = field(default_factory=dict)
    peers_peak_bytes: dict[str, int] = field(default_factory=dict)
    #: Where `ours_us` is the slowest of several variants of the problem, or has several parts.
    variants_us: dict[str, float] = field(default_factory=dict)
    #: From `nn.compile` to the end of the first training step, with empty caches and with warm ones.
    cold_s: float | None = None
    warm_s: float | None = None


#: A case takes whether to run its peers.
Case = Callable[[bool], Result]


class WrongResult(Exception):
    """A case's numbers differ from the reference, so its time would mean nothing."""


@idle_machine()
def time_us(step: Callable[[], object], wait: Callable[[], object], steps: int = 50, rounds: int = 9) -> float:
    """The median over the rounds of a step's mean wall-clock time, from an idle GPU until it is idle again."""
    times = []
    for _ in range(rounds + 1):
        wait()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        wait()
        times.append((time.perf_counter() - start) / steps * 1e6)
    return statistics.median(times[1:])  # the first round warms up


def replay_us(replay: Callable[[], object], wait: Callable[[], object]) -> float:
    """The same for a short graph. A round lasts about 30 ms, which makes little of its start and its end."""
    estimate = time_us(replay, wait, steps=5, rounds=1)
    return time_us(replay, wait, steps=math.ceil(30_000 / estimate), rounds=5)


def write_profile(net: nn.Module, input: Any) -> None:
    """If profiling fails, the file gets the traceback, and the case keeps its time."""
    if file := os.environ.get(PROFILE):
        try:
            text = f"{nn.profile(net, input)}\n"
        except Exception:
            text = traceback.format_exc()
        Path(file).write_text(text, encoding="utf-8")


def check(what: str, got: np.ndarray, want: np.ndarray, tolerance: float) -> float:
    """The error, as a share of the reference's norm."""
    want = want.astype(np.float64)
    error = np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want)
    if not error <= tolerance:  # written so that a NaN fails
        raise WrongResult(f"{what} is off by {error:.3g} of its norm; the tolerance is {tolerance}")
    return float(error)
