"""The benchmarks' jobs, in processes side by side."""

import os
import time
from functools import partial

from benchmarks import processes
from benchmarks.processes import Job


def tick(folder):
    """Leave the time at every hundredth of a second, until the other job has measured."""
    times = []
    while not (folder / "measured").exists():
        times.append(time.monotonic())
        (folder / "ticking").touch()
        time.sleep(0.01)
    return [*times, time.monotonic()]


def measure(folder):
    while not (folder / "ticking").exists():
        time.sleep(0.01)
    with processes.idle_machine():
        start = time.monotonic()
        time.sleep(0.5)
        end = time.monotonic()
    (folder / "measured").touch()
    return start, end


def test_other_jobs_are_paused_while_one_measures(tmp_path):
    jobs = [Job(work.__name__, partial(work, tmp_path)) for work in (tick, measure)]
    values = {outcome.job.name: outcome.value for outcome in processes.run(jobs, 2, 60)}
    (start, end), ticks = values["measure"], values["tick"]
    assert ticks[0] < start and ticks[-1] > end and not any(start + 0.2 < instant < end for instant in ticks)


def meet(folder, name):
    """Wait, in the crowd, until both have come."""
    with processes.crowd():
        (folder / name).touch()
        while len(list(folder.iterdir())) < 2:
            time.sleep(0.01)


def test_jobs_may_be_in_a_crowd_together(tmp_path):
    jobs = [Job(name, partial(meet, tmp_path, name)) for name in "ab"]
    assert [outcome.failure for outcome in processes.run(jobs, 2, 30)] == [None, None]


def hang():
    with processes.idle_machine():
        time.sleep(60)


def short_of_memory_once(folder):
    if not (folder / "tried").exists():
        (folder / "tried").touch()
        raise RuntimeError("CUDA out of memory")
    with processes.turn():
        return os.environ["GIVEN"]


def test_failures_are_reported_and_the_rest_go_on(tmp_path):
    jobs = [Job("slow", hang), Job("wrong", partial(int, "x"))]
    jobs.append(Job("crowded", partial(short_of_memory_once, tmp_path), environment={"GIVEN": "yes"}))
    outcomes = {outcome.job.name: outcome for outcome in processes.run(jobs, 2, 2)}
    assert "Timeout" in outcomes["slow"].failure and "in hang" in outcomes["slow"].failure
    assert "ValueError: invalid literal" in outcomes["wrong"].failure
    assert outcomes["crowded"][1:3] == ("yes", None)
