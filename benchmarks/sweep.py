"""`python -m benchmarks.sweep`: each family of layers is checked against eager PyTorch, then timed beside it.

A step is a forward and a backward pass that leave fresh gradients, so ours zeroes its parameters' first. Neither side
uses TF32. Our images are channels-last, as our layers leave them, and PyTorch's time is the better of its two layouts.
"""

import argparse
import dataclasses
import json
import math
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

import nn
import pycudnn
from benchmarks.measure import WrongResult, time_us
from benchmarks.sweep_peers import Recurrent
from benchmarks.sweep_table import Row, rows
from nn.core.arrays import Array, allocate

#: A row is flagged when our time is more than this many times PyTorch's.
LIMIT = 1.1
_ROUND_US = 6000
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclasses.dataclass
class Outcome:
    #: The worst of the results' errors, as a share of the norm.
    error: float
    ours_us: float | None = None
    #: How long Python takes to queue one of our steps.
    host_us: float | None = None
    #: By layout.
    torch_us: dict[str, float] = dataclasses.field(default_factory=dict)
    ratio: float | None = None


def _shared(array: Array) -> Any:
    """One of our arrays as a PyTorch tensor on the same memory."""
    if isinstance(array, pycudnn.Tensor):
        return torch.from_dlpack(array)
    array = np.asarray(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


class Ours:
    """A row's layer or criterion with its data, after one step."""

    def __init__(self, row: Row, device: int | None) -> None:
        def filled(shape: tuple[int, ...], dtype: Any, fill: Callable[[Any], object]) -> Array:
            array = allocate(shape, np.dtype(dtype), device)
            fill(_shared(array))
            return array

        self.layer = layer = row.layer() if device is None else row.layer().cuda()
        if row.dtype != "float32":
            layer.autocast(row.dtype)
        self.inputs = [filled(data.shape, data.dtype or row.dtype, data.fill) for data in row.inputs]
        self.input = row.arrange(self.inputs)
        self.parameters, self.gradients, self.targets, self.gradOutputs = [], [], [], []
        if row.target is not None:
            self.second = filled(row.target.shape, row.target.dtype or row.dtype, row.target.fill)
            self.targets = [self.second]
        else:
            if layer.parameters()[0]:
                layer.getParameters()
                self.parameters, self.gradients = layer.parameters()
            output = layer.forward(self.input)
            self.gradOutputs = [filled(y.shape, y.dtype, torch.Tensor.normal_) for y in _listed(output)]
            self.second = self.gradOutputs if isinstance(output, list) else self.gradOutputs[0]
        self.step()

    def step(self) -> None:
        if self.parameters:
            self.layer.zeroGradParameters()
        self.layer.forward(self.input, *self.targets)
        self.layer.backward(self.input, self.second)

    def results(self) -> dict[str, list[Any]]:
        gradInputs = [dx for dx, x in zip(_listed(self.layer.gradInput), self.inputs) if x.dtype.kind != "i"]
        found = {"output": _listed(self.layer.output), "gradInput": gradInputs, "parameter gradient": self.gradients}
        return {name: [_shared(array) for array in arrays] for name, arrays in found.items()}


class Theirs:
    """PyTorch's side of a row, on copies of our data."""

    def __init__(self, row: Row, ours: Ours, channels_last: bool = False, function: Any = None) -> None:
        def copied(array: Array) -> Any:
            layout = _CHANNELS_LAST.get(array.ndim) if channels_last else None
            return _shared(array).clone(memory_format=layout or torch.contiguous_format)

        self.function, self.copies = function or row.peer, row.copies
        inputs = [copied(x).requires_grad_(x.dtype.kind != "i") for x in ours.inputs]
        self.inputs = [x for x in inputs if x.requires_grad]
        self.parameters = [copied(parameter).requires_grad_() for parameter in ours.parameters]
        constants = [copied(getattr(ours.layer, name)).float() for name in row.constants]
        self.arguments = [*inputs, *self.parameters, *constants, *map(copied, ours.targets)]
        if isinstance(row.peer, Recurrent):
            self.arguments, self.parameters = inputs, row.peer.load(*self.parameters)
        self.precision: Any = nullcontext()
        if row.dtype != "float32":
            self.precision = torch.autocast(inputs[0].device.type, getattr(torch, row.dtype))
        self.gradOutputs = [torch.ones_like(y) for y in self.forward()]
        for theirs, given in zip(self.gradOutputs, ours.gradOutputs):
            theirs.copy_(_shared(given))

    def forward(self) -> list[Any]:
        with self.precision:
            return _listed(self.function(*self.arguments))

    def step(self) -> tuple[list[Any], list[Any]]:
        outputs = self.forward()
        if not self.inputs + self.parameters:
            return outputs, []
        gradients = torch.autograd.grad(outputs, self.inputs + self.parameters, self.gradOutputs)
        return outputs, [gradient.contiguous() for gradient in gradients] if self.copies else list(gradients)

    def results(self) -> dict[str, list[Any]]:
        outputs, gradients = self.step()
        gradInputs, rest = gradients[: len(self.inputs)], gradients[len(self.inputs) :]
        if isinstance(self.function, Recurrent):
            rest = [torch.cat([gradient.flatten() for gradient in rest])]
        return {"output": outputs, "gradInput": gradInputs, "parameter gradient": rest}


def _check(row: Row, ours: Ours, theirs: Theirs) -> float:
    found, errors = ours.results(), []
    if row.oracle is not None:
        oracle = row.oracle
        theirs = Theirs(row, ours, function=lambda x: oracle(x, found["output"][0]))
    for name, wanted in theirs.results().items():
        for got, want in zip(found[name], wanted, strict=True):
            if got.shape != want.shape or got.dtype != want.dtype:
                raise WrongResult(f"the {name} is {got.dtype} {got.shape}; PyTorch's is {want.dtype} {want.shape}")
            want = want.detach().float()
            errors.append(float((got.float() - want).norm() / want.norm()))
            if not errors[-1] <= row.tolerance:  # written so that a NaN fails
                raise WrongResult(f"the {name} is off by {errors[-1]:.3g} of its norm, over {row.tolerance}")
    return max(errors)


def _timed(step: Callable[[], object], wait: Callable[[], object], round_us: float) -> float:
    estimate = time_us(step, wait, steps=1, rounds=1)
    return time_us(step, wait, steps=math.ceil(round_us / estimate), rounds=3)


def measure(row: Row, device: int | None, timed: bool = True) -> Outcome:
    nn.manualSeed(0)
    torch.manual_seed(0)
    ours = Ours(row, device)
    layouts = {"contiguous": Theirs(row, ours)}
    outcome = Outcome(_check(row, ours, layouts["contiguous"]))
    if not timed:
        return outcome
    if any(x.ndim in _CHANNELS_LAST for x in ours.inputs):
        with suppress(RuntimeError):  # PyTorch refuses this layout in places, such as nll_loss's backward pass
            other = Theirs(row, ours, channels_last=True)
            other.step()
            layouts["channels-last"] = other
    wait, round_us = ((lambda: None), 1) if device is None else (torch.cuda.synchronize, _ROUND_US)
    outcome.ours_us = _timed(ours.step, wait, round_us)
    start = time.perf_counter()
    for _ in range(3):
        ours.step()
    outcome.host_us = (time.perf_counter() - start) / 3 * 1e6
    outcome.torch_us = {name: _timed(theirs.step, wait, round_us) for name, theirs in layouts.items()}
    outcome.ratio = outcome.ours_us / min(outcome.torch_us.values())
    return outcome


def _line(outcome: Outcome) -> str:
    if outcome.ratio is None:
        return f"agrees to {outcome.error:.0e}"
    times = f"{outcome.ours_us:7.0f}{outcome.host_us:6.0f}{min(outcome.torch_us.values()):8.0f}{outcome.ratio:7.2f}"
    return times + " SLOW" * (outcome.ratio > LIMIT)


def _options(argv: list[str] | None) -> tuple[argparse.Namespace, list[Row]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a row, such as ReLU or ReLU:bf16 (default: all)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here")
    parser.add_argument("--check-only", action="store_true", help="time nothing; this also fills the kernel cache")
    parser.add_argument("--part", default="1/1", metavar="I/N", help="run every Nth row from the Ith, counted from 1")
    parser.add_argument("--tiny", action="store_true", help="use tiny sizes, whose times mean nothing")
    parser.add_argument("--cpu", action="store_true", help="run on the CPU, at tiny sizes")
    options = parser.parse_args(argv)
    table = {row.name: row for row in rows(options.tiny or options.cpu)}
    if unknown := [name for name in options.names if name not in table]:
        parser.error(f"there is no row {unknown[0]!r}; the rows are {', '.join(table)}")
    first, _, count = options.part.partition("/")
    if not (first.isdecimal() and count.isdecimal() and 1 <= int(first) <= int(count)):
        parser.error(f"--part takes I/N with I from 1 to N, got {options.part!r}")
    if not options.cpu and not (pycudnn.device_count() and torch.cuda.is_available()):
        parser.error("the sweep needs a GPU and a CUDA build of PyTorch; --cpu checks the rows without them")
    return options, [table[name] for name in options.names or table][int(first) - 1 :: int(count)]


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if a row has failed, or on the GPU is too slow."""
    options, chosen = _options(argv)
    device, timed = None if options.cpu else pycudnn.get_device(), not options.check_only
    report: dict[str, Any] = {"device": "CPU" if options.cpu else pycudnn.device_name(), "torch": torch.__version__}
    results = report["rows"] = {}
    if timed:
        print(f"{report['device']}, PyTorch {torch.__version__}\n{'microseconds':<35}   ours  host PyTorch  ratio")
    torch.backends.cudnn.benchmark = timed
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    # Checks may share the card with one another, so the algorithms that they choose are not kept.
    with pycudnn.configure(allow_tf32=False, tuning_budget=None, disk_cache=timed):
        for row in chosen:
            start = time.perf_counter()
            try:
                outcome = measure(row, device, timed)
                results[row.name], line = dataclasses.asdict(outcome), _line(outcome)
            except Exception as error:
                results[row.name] = {"failure": f"{type(error).__name__}: {error}"}
                line = f"FAILED {results[row.name]['failure']:.200}"
            results[row.name]["seconds"] = round(time.perf_counter() - start, 2)
            print(f"{row.name:<35}{line}", flush=True)
            if options.json:  # after each row, so that an interruption loses nothing
                options.json.write_text(json.dumps(report, indent=2) + "\n")
            if not timed and device is not None:
                torch.cuda.empty_cache()
    failed = sum("failure" in result for result in results.values())
    slow = sum((result.get("ratio") or 0) > LIMIT for result in results.values())
    print(f"{len(results)} rows: {failed} failed" + f", {slow} over {LIMIT}" * timed)
    return int(bool(failed or (slow and not options.cpu and not options.tiny)))


if __name__ == "__main__":
    sys.exit(main())
