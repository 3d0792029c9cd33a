"""The engines for a problem, cuDNN's and our own: which the settings allow, and their plans."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import astuple
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple

from pycudnn.cudnn import library
from pycudnn.cudnn.convolution import Problem, describe
from pycudnn.cudnn.enums import Heuristic
from pycudnn.cudnn.plan import Engine, Knobs, OperationGraph, Plan
from pycudnn.errors import CudnnError
from pycudnn.runtime.compiler import keep_compiled, read_compiled, workers
from pycudnn.runtime.device import FIRST_WITH_BFLOAT16, Device
from pycudnn.runtime.device import device as device_at
from pycudnn.tuning.entry import Candidate, Key
from pycudnn.tuning.errata import known_bug

#: How many of the heuristic's usable suggestions become candidates. The fallback engines come after them.
SUGGESTIONS = 24
#: The same where a kernel of ours is a candidate too. Each takes milliseconds to load, and the first few are the best.
SUGGESTIONS_BESIDE_OURS = 6
MOST_PLANS = 2048
#: Our own kernels are numbered from here.
FIRST_OWN = 1000


class OwnKernels(NamedTuple):
    #: Which one runs a problem on an architecture, or None.
    engine_for: Callable[[Problem, int], int | None]
    #: From the problem, that engine and the device, something that acts as a `Plan`.
    plan: Callable[[Problem, int, Any], Any]


#: `pycudnn.ops` sets this to its `OwnKernels`. Its kernels are built on much that is itself built on this package.
own_kernels: Any = None


def own_engine(problem: Problem, device: int | str) -> int | None:
    return own_kernels.engine_for(problem, device_at(device).architecture) if isinstance(device, int) else None


@lru_cache(maxsize=64)
def operation_graph(problem: Problem, device: int | str) -> OperationGraph:
    return OperationGraph(describe(problem), device)


def build_plan(problem: Problem, device: int | str, engine: int, knobs: Knobs) -> Plan:
    if engine < FIRST_OWN:
        return cudnn_plan(problem, device, engine, knobs)
    if knobs or engine != own_engine(problem, device):
        raise CudnnError(f"engine {engine} is no kernel of ours for this problem and card")
    card = device_at(int(device))
    return _own_plan(problem, engine, card, card.architecture)


@lru_cache(maxsize=256)
def _own_plan(problem: Problem, engine: int, card: Device, architecture: int) -> Plan:
    """The architecture is in the key because it follows a setting."""
    return own_kernels.plan(problem, engine, card)


@lru_cache(maxsize=MOST_PLANS)
def cudnn_plan(problem: Problem, device: int | str, engine: int, knobs: Knobs) -> Plan:
    """A plan that cuDNN has to compile is kept on disk, among our own kernels."""
    graph = operation_graph(problem, device)
    if isinstance(device, str) or not graph.compiles_at_run_time(engine):
        return graph.plan(engine, knobs)
    key = repr((library.version(), library.cuda_version(), device_at(device).name, astuple(problem), engine, knobs))
    if saved := read_compiled(key.encode()):
        with suppress(CudnnError):
            return graph.restored(engine, saved)
    plan = graph.plan(engine, knobs)
    with suppress(CudnnError):  # not every engine can be saved
        keep_compiled(key.encode(), plan.saved())
    return plan


def _side_by_side(problem: Problem, device: int | str, engines: Iterator[Engine]) -> Iterator[Engine]:
    """The same engines. At the first that compiles at run time, the plans of all such are built on all cores."""

    def build(engine: Engine) -> None:
        with device_at(int(device)).current(), suppress(CudnnError):
            cudnn_plan(problem, device, engine.index, engine.knobs)

    for engine in engines:
        rest = [engine, *engines] if engine.compiled_at_run_time else [engine]
        for job in [workers().submit(build, other) for other in rest if other.compiled_at_run_time]:
            job.result()
        yield from rest


def why_excluded(key: Key, engine: int, knobs: Knobs, notes: tuple[str, ...]) -> str | None:
    """Why this engine may not be used, if it may not."""
    if "DOWN_CONVERT_INPUTS" in notes:
        return "rounds its inputs to a narrower type"
    if key.deterministic and "NONDETERMINISTIC" in notes:
        return "is not deterministic"
    # Float32 on tensor cores is TF32, and Winograd's larger tiles lose about as many digits.
    coarse = not {"TENSOR_CORE", "WINOGRAD_TILE_6x6", "WINOGRAD_TILE_13x13"}.isdisjoint(notes)
    if coarse and key.problem.dtype == "float32" and not key.allow_tf32:
        return "needs allow_tf32"
    return known_bug(key, engine, knobs, notes)


def candidates(key: Key, device: int | str) -> Iterator[Candidate]:
    """The engines that the key allows and that build, in the order that cuDNN suggests, each only when asked for."""
    if (engine := own_engine(key.problem, device)) is None:
        return _cudnn_candidates(key, device, False)
    plan, theirs = build_plan(key.problem, device, engine, ()), _cudnn_candidates(key, device, True)
    ours = Candidate(key.problem.operation, engine, (), plan.notes, plan.workspace)
    # Without timing, ours is the better guess only where there are groups.
    return chain(islice(theirs, int(key.problem.groups == 1)), [ours], theirs)


def _cudnn_candidates(key: Key, device: int | str, beside_ours: bool) -> Iterator[Candidate]:
    problem = key.problem
    if problem.dtype == "bfloat16" and (key.architecture or FIRST_WITH_BFLOAT16) < FIRST_WITH_BFLOAT16:
        raise CudnnError(
            f"cuDNN has no bfloat16 convolution for {key.device}, only for sm_{FIRST_WITH_BFLOAT16} and later. Use "
            'float32, or autocast("float16") with nn.optim.LossScaler; pycudnn.has_bfloat16() tells the cards apart.'
        )
    for last_resort in (False, True):
        found = False
        offered = _engines(key, device, SUGGESTIONS_BESIDE_OURS if beside_ours else SUGGESTIONS)
        wanted = (e for e in offered if _is_last_resort(e, problem.groups > 1 and not beside_ours) == last_resort)
        for engine in _side_by_side(problem, device, wanted):
            try:
                plan = cudnn_plan(problem, device, engine.index, engine.knobs)
            except CudnnError:
                continue  # the heuristics do suggest engines that then decline
            found = True
            yield Candidate(problem.operation, engine.index, engine.knobs, plan.notes, plan.workspace)
        if found:
            return
    raise CudnnError(f"cuDNN has no {'deterministic ' * key.deterministic}engine for {problem}")


def _engines(key: Key, device: int | str, suggestions: int) -> Iterator[Engine]:
    seen = set()
    # Heuristic A offers nothing for some problems, and may offer only engines with a workspace.
    for mode, most in (Heuristic.A, suggestions), (Heuristic.FALLBACK, None):
        try:
            offered = operation_graph(key.problem, device).engines(mode)
            allowed = (item for item in offered if not why_excluded(key, item.index, item.knobs, item.notes))
            for engine in islice(allowed, most):
                if engine not in seen:
                    seen.add(engine)
                    yield engine
        except CudnnError as error:
            raise CudnnError(f"{key.problem}: {error}") from None


def _is_last_resort(engine: Engine, has_few: bool) -> bool:
    """Engines that add up partial sums in 16 bits, or take seconds to build, unless there are few other quick ones."""
    return (engine.compiled_at_run_time and not has_few) or "REDUCED_PRECISION_REDUCTION" in engine.notes


def confirmed_plan(key: Key, device: int | str, candidate: Candidate) -> Plan:
    """The plan of a candidate that may have come from a file. Raises CudnnError unless cuDNN confirms it."""
    plan = build_plan(key.problem, device, candidate.engine, candidate.knobs)
    if reason := why_excluded(key, candidate.engine, candidate.knobs, plan.notes):
        raise CudnnError(f"engine {candidate.engine} {reason}")
    if (plan.workspace, plan.notes) != (candidate.workspace, candidate.notes):
        raise CudnnError(f"engine {candidate.engine} has another workspace or other notes than were recorded")
    return plan
