"""The command line of the benchmarks."""

import argparse
import dataclasses
import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

import pycudnn
from benchmarks import dcgan, files, models, numpy_resnet, operators
from benchmarks.measure import Case, Result, WrongResult

CASES: dict[str, Case] = {"dcgan-loop": dcgan.loop, "dcgan-captured": dcgan.captured, "dcgan": dcgan.compiled}
CASES |= models.CASES | operators.CASES | files.CASES | {"resnet18-numpy": numpy_resnet.case}
EVERY_CASE = CASES | operators.NEIGHBOURS


def _show(name: str, result: Result) -> None:
    def memory(size: int | None) -> str:
        return "" if size is None else f", peak {size / 2**20:.0f} MiB"

    variants = "".join(f", {variant} {elapsed:.0f} us" for variant, elapsed in result.variants_us.items())
    share = f", {result.floor_us / result.ours_us:.0%} of the floor's speed" * bool(result.floor_us)
    print(
        f"{name:<34}{result.ours_us:>7.0f} us{share}"
        f"{memory(result.ours_peak_bytes)}{variants * (len(result.variants_us) > 1)}"
    )
    for peer, elapsed in result.peers_us.items():
        peak = memory(result.peers_peak_bytes.get(peer))
        print(f"  {peer:<32}{elapsed:>7.0f} us, {elapsed / result.ours_us:.2f}x ours{peak}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Check each case, then time it.")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here")
    parser.add_argument("--no-peers", action="store_true", help="leave PyTorch out")
    parser.add_argument("--neighbours", action="store_true", help="run variations on the operator cases instead")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in EVERY_CASE]:
        parser.error(f"there is no case {unknown[0]!r}; the cases are {', '.join(CASES)}")
    try:
        report: dict[str, Any] = {"device": pycudnn.device_name() if pycudnn.device_count() else "CPU", "cases": {}}
        if not options.no_peers and importlib.util.find_spec("torch") is None:
            parser.error("the peers need PyTorch: install it, or pass --no-peers")
        print(report["device"])
        for name in options.cases or (operators.NEIGHBOURS if options.neighbours else CASES):
            result = EVERY_CASE[name](not options.no_peers)
            _show(name, result)
            report["cases"][name] = dataclasses.asdict(result)
            if options.json:  # after each case, so that a later failure loses nothing
                options.json.write_text(json.dumps(report, indent=2) + "\n")
    except (pycudnn.Error, WrongResult, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
