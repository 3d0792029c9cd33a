"""The command line of the benchmarks."""

import argparse
import dataclasses
import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

import pycudnn
from benchmarks import dcgan
from benchmarks.measure import Result, WrongResult

CASES = {"dcgan-loop": dcgan.loop, "dcgan-captured": dcgan.captured}


def _show(name: str, result: Result) -> None:
    print(f"{name}: floor {result.floor_us:.0f} us")
    print(f"  {'ours':<22}{result.ours_us:>9.0f} us{result.ours_peak_bytes / 2**20:>7.0f} MiB")
    for peer, elapsed in result.peers_us.items():
        memory = result.peers_peak_bytes[peer] / 2**20
        print(f"  {peer:<22}{elapsed:>9.0f} us{memory:>7.0f} MiB   ours is {elapsed / result.ours_us:.2f}x as fast")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Check each case, then time it.")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here")
    parser.add_argument("--no-peers", action="store_true", help="leave PyTorch out")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}; the cases are {', '.join(CASES)}")
    try:
        report: dict[str, Any] = {"device": pycudnn.device_name(), "cases": {}}
        if not options.no_peers and importlib.util.find_spec("torch") is None:
            parser.error("the peers need PyTorch: install it, or pass --no-peers")
        print(report["device"])
        for name in options.cases or CASES:
            result = CASES[name](not options.no_peers)
            _show(name, result)
            report["cases"][name] = dataclasses.asdict(result)
            if options.json:  # after each case, so that a later failure loses nothing
                options.json.write_text(json.dumps(report, indent=2) + "\n")
    except (pycudnn.Error, WrongResult, OSError) as error:
        sys.exit(f"error: {error}")


main()
