"""Algorithm find: from a problem and the settings to an execution plan."""

import logging
import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from pycudnn.cudnn.convolution import Problem, describe
from pycudnn.cudnn.enums import Heuristic
from pycudnn.cudnn.plan import Engine, Knobs, OperationGraph, Plan
from pycudnn.errors import CudnnError, OutOfMemoryError
from pycudnn.runtime.stream import Stream
from pycudnn.settings import config
from pycudnn.tuning.cache import Candidate, Key, Ranking, cache
from pycudnn.tuning.race import race

log = logging.getLogger("pycudnn")

#: How many of the heuristic's usable suggestions become candidates. The fallback engines come after them.
_SUGGESTIONS = 24


class Policy(NamedTuple):
    """One layer's wishes for one operation."""

    #: A candidate to use, or any integer for a fixed deterministic engine; None leaves the choice open.
    mode: Candidate | int | None = None
    fastest: bool = False
    #: Takes the place of `config.workspace_limit`.
    workspace_limit: int | None = None

    def limit(self) -> float:
        limit = config.workspace_limit if self.workspace_limit is None else self.workspace_limit
        return math.inf if self.fastest or config.fastest or limit is None else limit


def find(problem: Problem, policy: Policy, stream: Stream) -> Plan:
    index = stream.device.index
    if isinstance(policy.mode, Candidate):
        return _pinned(problem, policy.mode, index)
    deterministic = config.deterministic or policy.mode is not None
    key = Key(stream.device.name, problem, deterministic, config.allow_tf32 and problem.dtype == "float32")
    limit = policy.limit()
    ranking = cache._get(key) or Ranking(list_candidates(key, index))
    if config.benchmark and not deterministic:
        ranking = _raced(problem, ranking, limit, stream)
    cache._put(key, ranking)
    for candidate in ranking.candidates:
        if candidate.workspace <= limit:
            if config.verbose:
                _report(problem, candidate)
            return build_plan(problem, index, candidate.engine, candidate.knobs)
    least = min(candidate.workspace for candidate in ranking.candidates)
    raise CudnnError(f"{problem} needs a workspace of {least} bytes or more, but workspace_limit is {limit}")


@lru_cache(maxsize=64)
def _graph(problem: Problem, device: int | str) -> OperationGraph:
    return OperationGraph([describe(problem)], device)


@lru_cache(maxsize=1024)
def build_plan(problem: Problem, device: int | str, engine: int, knobs: Knobs) -> Plan:
    return _graph(problem, device).plan(engine, knobs)


def list_candidates(key: Key, device: int | str) -> tuple[Candidate, ...]:
    """The engines that the key's flags allow and that build, in the order that cuDNN suggests."""
    try:
        graph = _graph(key.problem, device)
        suggested = [engine for engine in graph.engines(Heuristic.A) if _allowed(engine, key)]
        # Heuristic A offers nothing for some problems, and may offer only engines with a workspace.
        fallback = [engine for engine in graph.engines(Heuristic.FALLBACK) if _allowed(engine, key)]
    except CudnnError as error:
        raise CudnnError(f"{key.problem}: {error}") from None
    engines = dict.fromkeys(suggested[:_SUGGESTIONS] + fallback)
    for last_resort in (False, True):
        candidates = []
        for engine in engines:
            if _is_last_resort(engine) == last_resort:
                try:
                    workspace = graph.plan(engine.index, engine.knobs).workspace
                except CudnnError:
                    continue  # the heuristics do suggest engines that then decline
                candidates.append(Candidate(key.problem.operation, engine.index, engine.knobs, engine.notes, workspace))
        if candidates:
            return tuple(candidates)
    raise CudnnError(f"cuDNN has no {'deterministic ' * key.deterministic}engine for {key.problem}")


def _allowed(engine: Engine, key: Key) -> bool:
    refused = {"DOWN_CONVERT_INPUTS"}
    if key.deterministic:
        refused.add("NONDETERMINISTIC")
    if key.problem.dtype == "float32" and not key.allow_tf32:
        # Float32 on tensor cores is TF32, and Winograd's larger tiles lose about as many digits.
        refused |= {"TENSOR_CORE", "WINOGRAD_TILE_6x6", "WINOGRAD_TILE_13x13"}
    return refused.isdisjoint(engine.notes)


def _is_last_resort(engine: Engine) -> bool:
    """Engines that take seconds to build, or that add up partial sums in 16 bits."""
    return engine.compiled_at_run_time or "REDUCED_PRECISION_REDUCTION" in engine.notes


def _raced(problem: Problem, ranking: Ranking, limit: float, stream: Stream) -> Ranking:
    """The ranking with times for the candidates that fit the limit, unless it has them already."""
    if limit <= ranking.raced_within:
        return ranking
    entrants = [candidate for candidate in ranking.candidates[:_SUGGESTIONS] if candidate.workspace <= limit]
    if all(candidate.time_us is not None for candidate in entrants):
        return Ranking(ranking.candidates, limit)
    graph = _graph(problem, stream.device.index)
    try:
        times = race(problem, [graph.plan(entrant.engine, entrant.knobs) for entrant in entrants], stream)
    except OutOfMemoryError:
        return ranking  # no room for scratch tensors: go by the heuristics, and race another time
    timed = [replace(entrant, time_us=time) for entrant, time in zip(entrants, times) if time is not None]
    timed.sort(key=lambda candidate: candidate.time_us or 0.0)
    candidates = (*timed, *(candidate for candidate in ranking.candidates if candidate not in entrants))
    if not candidates:
        raise CudnnError(f"each of cuDNN's {len(entrants)} engines failed to run {problem}")
    return Ranking(candidates, limit)


def _pinned(problem: Problem, candidate: Candidate, device: int) -> Plan:
    try:
        return build_plan(problem, device, candidate.engine, candidate.knobs)
    except CudnnError as error:
        raise CudnnError(
            f"engine {candidate.engine}, which setMode pinned, cannot run {problem}; "
            f"call resetMode(), or pin a candidate of this problem ({error})"
        ) from None


def _report(problem: Problem, candidate: Candidate) -> None:
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    how = "by heuristics" if candidate.time_us is None else f"{candidate.time_us:.1f} us"
    log.info("%s: engine %d, %s, workspace %d bytes", problem, candidate.engine, how, candidate.workspace)
