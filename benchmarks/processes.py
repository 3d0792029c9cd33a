"""Jobs in processes side by side, which share one card.

Compiling runs on all cores at once. Whatever compares times on the card takes its turn by a file lock, and while a
figure is measured the other processes are paused too.
"""

import faulthandler
import fcntl
import multiprocessing
import os
import re
import signal
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

from pycudnn.ops.convolution.own import OwnPlan
from pycudnn.runtime.timing import Laps
from pycudnn.tuning.race import Benchmark

_MEMORY = re.compile("out.?of.?memory|ALLOC(ATION)?_FAILED", re.IGNORECASE)
#: This many of the zoo's training steps in float32 fit in an H100.
_CROWD = 3


@dataclass(frozen=True)
class Job:
    name: str
    work: Callable[[], Any]
    #: Whether it needs the whole machine.
    alone: bool = False
    environment: dict[str, str] = field(default_factory=dict)


class Outcome(NamedTuple):
    job: Job
    #: What the work returned.
    value: Any
    #: If it failed, the traceback.
    failure: str | None
    seconds: float


# In a job's process


@dataclass
class _Worker:
    parent: Connection
    lock: int
    #: The lock of its place in a crowd, which it shares with other jobs.
    seat: int
    has_turn: bool = False


_worker: _Worker | None = None


@contextmanager
def _locked(file: int, kind: int) -> Iterator[None]:
    fcntl.flock(file, kind)
    try:
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)


@contextmanager
def turn() -> Iterator[None]:
    """Keep other jobs' timings and heavy work off the card."""
    if _worker is None or _worker.has_turn:
        yield
        return
    with _locked(_worker.lock, fcntl.LOCK_EX):
        _worker.has_turn = True
        try:
            yield
        finally:
            _worker.has_turn = False


@contextmanager
def crowd() -> Iterator[None]:
    """For heavy work that is not timed. A few jobs may be in it at once, between the others' turns."""
    if _worker is None or _worker.has_turn:
        yield
        return
    with _locked(_worker.seat, fcntl.LOCK_EX), _locked(_worker.lock, fcntl.LOCK_SH):
        yield


@contextmanager
def idle_machine() -> Iterator[None]:
    """Take a turn, with every other job paused."""
    with turn():
        _ask("pause")
        try:
            yield
        finally:
            _ask("resume")


def _ask(request: str) -> None:
    if _worker is not None:
        _worker.parent.send(request)
        _worker.parent.recv()


def in_turns(cls: Any, *methods: str) -> None:
    for name in methods:
        setattr(cls, name, turn()(getattr(cls, name)))


def _tune_in_turns() -> None:
    """Plans are built and kernels compiled before a race takes its turn, so that stays parallel."""
    in_turns(Benchmark, "race", "agree")
    race, start, finish = Benchmark.race, Laps.__init__, Laps.times

    def compile_and_race(benchmark: Benchmark, plans: Sequence[Any]) -> list[float | None]:
        futures.wait([cubin for plan in plans if isinstance(plan, OwnPlan) for cubin in plan.precompile()])
        return race(benchmark, plans)

    def begin(laps: Any, stream: Any, head_start: float = 0.0) -> None:
        laps.turn = ExitStack()
        if head_start:  # the others are rehearsals, in which kernels may still be compiled
            laps.turn.enter_context(turn())
        start(laps, stream, head_start)

    def times(laps: Any) -> list[float]:
        with laps.turn:
            return finish(laps)

    Benchmark.race, Laps.__init__, Laps.times = compile_and_race, begin, times  # type: ignore[method-assign, assignment]


def _work(job: Job, parent: Connection, locks: list[Path], log: Path, time_limit: float) -> None:
    global _worker
    os.environ.update(job.environment)
    for stream in 1, 2:
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    faulthandler.enable()
    faulthandler.dump_traceback_later(time_limit, exit=True)
    lock, seat = (os.open(file, os.O_RDWR | os.O_CREAT) for file in locks)
    _worker = _Worker(parent, lock, seat)
    _tune_in_turns()
    try:
        parent.send((job.work(), None))
    except Exception:
        parent.send((None, traceback.format_exc()))


# In the parent


@dataclass
class _Running:
    job: Job
    process: Any
    log: Path
    started: float
    retried: bool
    answer: tuple[Any, str | None] | None = None

    def outcome(self) -> Outcome:
        died = f"{self.log.read_text(errors='replace')[-6000:]}The process ended with status {self.process.exitcode}."
        value, failure = self.answer or (None, died)
        return Outcome(self.job, value, failure, time.monotonic() - self.started)


def run(jobs: Sequence[Job], processes: int, time_limit: float) -> Iterator[Outcome]:
    """Start the jobs in order, and yield each outcome as it comes.

    A job that runs out of the card's memory beside others is tried again later, and after a second time alone.
    """
    context = multiprocessing.get_context("spawn")
    waiting, running = deque((job, False) for job in jobs), dict[Connection, _Running]()
    measuring = None

    def signal_all(number: int, but: Connection | None = None) -> None:
        for pipe, other in running.items():
            if pipe is not but and other.process.is_alive():
                with suppress(ProcessLookupError):
                    os.kill(other.process.pid, number)

    def may_start(job: Job) -> bool:
        crowded = len(running) >= processes or job.alone or any(other.job.alone for other in running.values())
        return measuring is None and not (running and crowded)

    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        cleanup.callback(signal_all, signal.SIGKILL)
        while waiting or running:
            while waiting and may_start(waiting[0][0]):
                (job, retried), (pipe, its_end) = waiting.popleft(), context.Pipe()
                log = Path(tempfile.mkdtemp(dir=folder), "log")
                log.touch()
                locks = [Path(folder, "lock"), Path(folder, f"seat{len(waiting) % _CROWD}")]
                process = context.Process(target=_work, args=(job, its_end, locks, log, time_limit))
                process.start()
                its_end.close()
                running[pipe] = _Running(job, process, log, time.monotonic(), retried)
            # A job's own children may hold its pipe open after it has ended, so there is a timeout too.
            wait([pipe for pipe, own in running.items() if own.answer is None], timeout=0.2)
            for pipe, own in list(running.items()):
                ended = not own.process.is_alive()
                with suppress(EOFError, ConnectionError):
                    message = pipe.recv() if pipe.poll() else None
                    if isinstance(message, str):
                        measuring = pipe if message == "pause" else None
                        signal_all(signal.SIGSTOP if measuring else signal.SIGCONT, but=pipe)
                        pipe.send(None)
                    elif message is not None:
                        own.answer = message
                if not ended:
                    continue
                outcome = running.pop(pipe).outcome()
                if measuring is pipe:
                    measuring = None
                    signal_all(signal.SIGCONT)
                if _MEMORY.search(outcome.failure or "") and processes > 1 and not own.job.alone:
                    waiting.append((replace(own.job, alone=own.retried), True))
                else:
                    yield outcome
