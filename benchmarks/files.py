"""Loading large models, from the page cache. These cases need no GPU: `python -m benchmarks.files` runs only them."""

import itertools
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import nn
from benchmarks.measure import Case, Result, check

_ROUNDS = 7


class Timing(NamedTuple):
    size: int
    #: Each is the median of wall-clock seconds, then of the processor's.
    load: tuple[float, float]
    fromfile: tuple[float, float]
    #: How far loading raises the resident memory of a fresh process.
    peak: int


def _model(convolutions: int, width: int) -> nn.Sequential:
    """In VGG's manner: many layers of middling size, and one that is most of the file."""
    net = nn.Sequential()
    for _ in range(convolutions):
        net.add(nn.SpatialConvolution(256, 256, 3, 3, 1, 1, 1, 1)).add(nn.SpatialBatchNormalization(256)).add(nn.ReLU())
    return net.add(nn.View(256 * 49)).add(nn.Linear(256 * 49, width)).evaluate()


def _ascii(value: object, numbers: Iterator[int]) -> Iterator[object]:
    """The lines that Torch7 writes in ASCII mode. Gradients are left out, since zeros are quick to parse."""

    def head(name: str) -> tuple[object, ...]:
        return 4, next(numbers), 3, "V 1", len(name), name

    if isinstance(value, nn.Module):
        names = (*vars(value), "weight", "bias", "running_mean", "running_var")
        fields = {name: getattr(value, name) for name in names if name[0] != "_" and "grad" not in name}
        yield from (*head(f"nn.{type(value).__name__}"), *_ascii(fields | {"output": None}, numbers))
    elif isinstance(value, np.ndarray):
        sizes = (" ".join(map(str, sizes)) for sizes in (value.shape, [stride // 4 for stride in value.strides]))
        yield from (*head("torch.FloatTensor"), value.ndim, *sizes, 1, *head("torch.FloatStorage"), value.size)
        yield " ".join(map("{:.9g}".format, value.ravel().tolist()))
    elif isinstance(value, dict | list | tuple):
        pairs = [
            pair for pair in (value.items() if isinstance(value, dict) else enumerate(value, 1)) if pair[1] is not None
        ]
        yield from (3, next(numbers), len(pairs))
        yield from (line for pair in pairs for item in pair for line in _ascii(item, numbers))
    elif isinstance(value, str):
        yield from (2, len(value), value)
    else:
        yield from (5, int(value)) if isinstance(value, bool) else (1, value)


def _resident(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def _peak_of_loading(path: Path) -> int:
    before = _resident("VmRSS")
    nn.load(path)
    return _resident("VmHWM") - before


def _medians(*steps: Callable[[], object]) -> list[tuple[float, float]]:
    """The steps take turns, so that a busy spell falls on all alike. Freeing a result is not timed."""
    times: list[list[tuple[float, float]]] = [[] for _ in steps]
    for _ in range(_ROUNDS):
        for step, own in zip(steps, times):
            wall, processor = time.perf_counter(), time.process_time()
            result = step()
            own.append((time.perf_counter() - wall, time.process_time() - processor))
            del result
    return [(statistics.median(t[0] for t in own), statistics.median(t[1] for t in own)) for own in times]


def measure(kind: str) -> Timing:
    net = _model(4, 200) if kind == "ascii" else _model(24, 3854)  # about 70 MB of text, or 500 MB
    x = np.random.default_rng(0).standard_normal((2, 256, 7, 7), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"model.{kind}")
        if kind == "ascii":
            path.write_text("".join(f"{line}\n" for line in _ascii(net, itertools.count(1))))
        else:
            nn.save(path, net)
        check("the loaded model's output", nn.load(path).forward(x), net.forward(x), 0)
        del net
        load, fromfile = _medians(partial(nn.load, path), partial(np.fromfile, path, np.uint8))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            return Timing(path.stat().st_size, load, fromfile, fresh.submit(_peak_of_loading, path).result())


def _case(kind: str, peers: bool) -> Result:
    """The floor is `numpy.fromfile` of the same bytes."""
    timing = measure(kind)
    result = Result(timing.load[0] * 1e6, timing.fromfile[0] * 1e6, timing.peak)
    print(f"{timing.size / 1e6:.0f} MB at {timing.size / result.ours_us:.0f} MB/s")
    if kind != "ascii":
        result.peers_us["numpy.fromfile"], result.peers_peak_bytes["numpy.fromfile"] = result.floor_us, timing.size
    return result


_KINDS = {"load-t7": "t7", "load-native": "safetensors", "load-t7-ascii": "ascii"}
CASES: dict[str, Case] = {name: partial(_case, kind) for name, kind in _KINDS.items()}


def main() -> None:
    for name, kind in _KINDS.items():
        size, (wall, processor), (floor, floor_processor), peak = measure(kind)
        print(
            f"{name:<15}{size / 1e6:.0f} MB in {wall:.3f} s, {size / 1e6 / wall:.0f} MB/s; {wall / floor:.2f}x "
            f"numpy.fromfile ({processor / floor_processor:.2f}x in processor time); "
            f"{peak / size:.2f}x its size in memory"
        )


if __name__ == "__main__":
    main()
