"""The command line of the benchmarks."""

import argparse
import dataclasses
import importlib.util
import json
import os
import statistics
import sys
import tempfile
import textwrap
from collections import defaultdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pycudnn
from benchmarks import processes
from benchmarks.cases import ALONE, CASES, EVERY_CASE, fields_of, imported_cases
from benchmarks.measure import PROFILE, Result
from benchmarks.operators import NEIGHBOURS
from benchmarks.processes import Job

_KINDS = ("-train", "-backend", "-infer")
_ZOO = {"zoo": _KINDS} | {f"zoo{kind}": (kind,) for kind in _KINDS}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Check each case, then time it.")
    add, cores = parser.add_argument, len(os.sched_getaffinity(0))
    known = f"{', '.join(CASES)}; NET{', NET'.join(_KINDS)} for a net of the zoo; or {', '.join(_ZOO)} for all of those"
    add("cases", nargs="*", metavar="CASE", help=f"any of {known} (default: all)")
    add("--nets", type=Path, metavar="FILE", help="take the nets from this file, in the form of benchmarks/zoo.py")
    add("--json", type=Path, metavar="FILE", help="write the figures here")
    add("--profile", type=Path, metavar="DIR", help="write nn.profile's table for each whole net to DIR/CASE.txt")
    add("--no-peers", action="store_true", help="leave PyTorch's times out")
    add("--first-step", action="store_true", help="also time each NET-train's first step, cold and warm")
    add("--neighbours", action="store_true", help="run variations on the operator cases instead")
    add("--jobs", type=int, default=cores, metavar="N", help="run this many processes at once (default: one a core)")
    add("--time-limit", type=float, default=1200, metavar="SECONDS", help="for one process (default: %(default)s)")
    return parser


def _chosen(options: argparse.Namespace) -> dict[str, Any]:
    """The cases to run: for each name, a function or else a workload of imported.py."""
    has_torch = importlib.util.find_spec("torch") is not None
    if not has_torch and not options.no_peers:
        raise ValueError("the peers need PyTorch: install it, or pass --no-peers")
    names = options.cases or (["zoo"] if options.nets else [*NEIGHBOURS] if options.neighbours else [])
    names = names or [*CASES, *["zoo"] * has_torch]
    nets = {}
    if options.nets or not set(names) <= set(EVERY_CASE):
        nets = imported_cases(options.nets or Path(__file__).with_name("zoo.py")) if has_torch else {}
    known, chosen = EVERY_CASE | nets, dict[str, Any]()
    for name in names:
        if name in _ZOO and nets:
            chosen |= {own: nets[own] for own in nets if own.endswith(_ZOO[name])}
        elif name in known:
            chosen[name] = known[name]
        else:
            advice = ". The zoo's cases need PyTorch" * (not has_torch)
            raise ValueError(f"there is no case {name!r}; the cases are {', '.join(CASES | nets)}{advice}")
    return chosen


def _peers_from(name: str, cases: dict[str, Any]) -> str:
    """NET-backend has the peers of NET-train, so they run once for both."""
    other = f"{name.removesuffix('-backend')}-train"
    return other if name.endswith("-backend") and other in cases else name


def _jobs(cases: dict[str, Any], options: argparse.Namespace, scratch: Path) -> list[list[Job]]:
    """Batches that run one after another. The first starts with the longest jobs, which are the peers in training."""
    longest, ours, others = list[Job](), list[Job](), list[Job]()
    first_steps: dict[str, list[Job]] = {"cold_s": [], "warm_s": []}
    share = str(max(1, len(os.sched_getaffinity(0)) // min(options.jobs, len(cases))))
    for number, (name, case) in enumerate(cases.items()):
        profile = {PROFILE: str(options.profile / f"{name.replace('/', '-')}.txt")} if options.profile else {}
        if callable(case):
            alone = name in ALONE or not options.no_peers  # these peers do not take turns to tune
            ours.append(Job(name, partial(fields_of, case, not options.no_peers), alone, profile))
            continue
        from benchmarks import imported

        ours.append(Job(name, partial(imported.ours, case), False, profile))
        if not options.no_peers and _peers_from(name, cases) == name:
            peers = Job(name, partial(imported.peers, case), False, {"TORCHINDUCTOR_COMPILE_THREADS": share})
            (longest if case.trains else others).append(peers)
        if options.first_step and case.trains and not case.backend:
            caches = dict.fromkeys(["PYCUDNN_CACHE_DIR", "CUDA_CACHE_PATH"], str(scratch / str(number)))
            for key, batch in first_steps.items():
                batch.append(Job(name, partial(imported.first_step, case, key), False, caches))
    return [sorted(longest + ours + others, key=lambda job: job.alone), *first_steps.values()]


def _lines(name: str, new: dict[str, Any], ours_us: float | None) -> list[str]:
    """The table's lines for what one job has found."""

    def line(label: str, elapsed: float, ratio: str, peak: int | None, remark: str = "") -> str:
        memory = f"{peak / 2**20:.0f}" if peak else ""
        return f"{label:<44}{elapsed:>9.0f}{ratio:>14}{memory:>9}  {remark}".rstrip()

    lines = [f"{name}, {key}: {new[key]:.1f}" for key in ("cold_s", "warm_s") if new.get(key)]
    if "ours_us" in new:
        variants = [f"{variant} {elapsed:.0f} us" for variant, elapsed in new.get("variants_us", {}).items()]
        remark = new.get("remark", ", ".join(variants) * (len(variants) > 1))
        floor = f"{new['floor_us'] / new['ours_us']:.0%} of floor" * bool(new["floor_us"])
        lines.append(line(name, new["ours_us"], floor, new["ours_peak_bytes"], remark))
    for peer, elapsed in new.get("peers_us", {}).items():
        ratio = f"{elapsed / ours_us:.2f}x ours" if ours_us else ""
        lines.append(line(f"  {name}, {peer}", elapsed, ratio, new["peers_peak_bytes"].get(peer)))
    return lines


def _summarise(results: dict[str, Result]) -> None:
    for kind in _KINDS:
        own = {name: result for name, result in results.items() if name.endswith(kind) and result.peers_us}
        if speedups := {name: min(result.peers_us.values()) / result.ours_us for name, result in own.items()}:
            mean, worst = statistics.geometric_mean(speedups.values()), min(speedups, key=speedups.__getitem__)
            print(f"NET{kind}: {mean:.2f}x the best peer in the geometric mean; {worst}, {speedups[worst]:.2f}x")


def _run(cases: dict[str, Any], options: argparse.Namespace) -> list[str]:
    """The cases that failed."""
    device = pycudnn.device_name() if pycudnn.device_count() else "CPU"
    print(f"{device:<44}{'us':>9}{'speed':>14}{'peak MiB':>9}", flush=True)
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    failed, results = [], dict[str, Result]()
    with tempfile.TemporaryDirectory() as scratch:
        runs = (processes.run(jobs, options.jobs, options.time_limit) for jobs in _jobs(cases, options, Path(scratch)))
        for job, new, failure, seconds in chain.from_iterable(runs):
            if failure is not None:
                print(f"{job.name} FAILED after {seconds:.0f} s:\n{textwrap.indent(failure, '    ')}", flush=True)
                failed.append(job.name)
                continue
            for name in [n for n in cases if _peers_from(n, cases) == job.name] if "peers_us" in new else [job.name]:
                found[name] |= {key: value for key, value in new.items() if key != "remark"}
                print(*_lines(name, new, found[name].get("ours_us")), sep="\n", flush=True)
            results = {name: Result(**found[name]) for name in cases if "ours_us" in found[name]}
            if options.json:  # after each job, so that an interruption loses nothing
                report = {"device": device, "cases": {name: dataclasses.asdict(own) for name, own in results.items()}}
                options.json.write_text(json.dumps(report, indent=2) + "\n")
    _summarise({name: result for name, result in results.items() if not callable(cases[name])})
    return list(dict.fromkeys(failed))


def main(arguments: list[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        if options.jobs < 1 or not 0 < options.time_limit < 1e6:
            raise ValueError("--jobs must be at least 1, and --time-limit more than 0 and less than a million")
        cases = _chosen(options)
        if options.profile:
            options.profile.mkdir(parents=True, exist_ok=True)
        if options.json:
            options.json.open("a").close()  # a bad path is found before any time is spent
    except (ValueError, OSError, ImportError) as error:
        parser.error(str(error))
    if failed := _run(cases, options):
        sys.exit(f"error: {len(failed)} of {len(cases)} cases failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
