"""The algorithm cache: for each problem, cuDNN's candidates from best to worst."""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from pycudnn.cudnn.convolution import Operation, Problem
from pycudnn.cudnn.plan import Knobs

_MOST_ENTRIES = 4096


@dataclass(frozen=True)
class Candidate:
    """One algorithm for one problem. A convolution's `setMode` takes it."""

    operation: Operation
    #: cuDNN's index of the engine. Indices belong to one operation and one version of cuDNN.
    engine: int
    knobs: Knobs
    #: cuDNN's numerical notes, such as "TENSOR_CORE" and "NONDETERMINISTIC".
    notes: tuple[str, ...]
    #: In bytes.
    workspace: int
    #: None unless it was timed.
    time_us: float | None = None


class Key(NamedTuple):
    device: str
    problem: Problem
    deterministic: bool
    allow_tf32: bool


@dataclass(frozen=True)
class Entry:
    """A ranking. A call takes the first candidate that fits its workspace limit."""

    #: The name of the card.
    device: str
    problem: Problem
    deterministic: bool
    allow_tf32: bool
    candidates: tuple[Candidate, ...]

    @property
    def timed(self) -> bool:
        """Whether the ranking comes from timing rather than from cuDNN's heuristics."""
        return self.candidates[0].time_us is not None


class Ranking(NamedTuple):
    candidates: tuple[Candidate, ...]
    #: The largest workspace limit under which a race has been run; -1 if none has.
    raced_within: float = -1


class AlgorithmCache:
    """The rankings of this process. The least recently used go when there are more than 4,096."""

    def __init__(self) -> None:
        self._rankings: OrderedDict[Key, Ranking] = OrderedDict()
        self._lock = threading.Lock()
        self._generation = 0

    def entries(self) -> list[Entry]:
        """Every ranking, least recently used first."""
        with self._lock:
            return [Entry(*key, ranking.candidates) for key, ranking in self._rankings.items()]

    def clear(self) -> None:
        """Forget everything, so that each convolution chooses again at its next call."""
        with self._lock:
            self._rankings.clear()
            self._generation += 1

    def __len__(self) -> int:
        return len(self._rankings)

    def _get(self, key: Key) -> Ranking | None:
        with self._lock:
            if key in self._rankings:
                self._rankings.move_to_end(key)
            return self._rankings.get(key)

    def _put(self, key: Key, ranking: Ranking) -> None:
        with self._lock:
            self._rankings[key] = ranking
            if len(self._rankings) > _MOST_ENTRIES:
                self._rankings.popitem(last=False)


cache = AlgorithmCache()
