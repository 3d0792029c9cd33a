"""PyTorch's nets, through `nn.fromTorch`: a training step under bfloat16 autocast, or inference in float16.
Or the same training step in PyTorch, with our backend for `torch.compile`.

A file such as zoo.py has them, as NETS: for each name, a function that builds the net, and its input's shape.
"""

import copy
import gc
import importlib.util
import math
import sys
import time
import zlib
from collections.abc import Callable
from functools import cache, cached_property
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import nn
import nn.pytorch
import pycudnn
from benchmarks import models_torch
from benchmarks.measure import DEPTHWISE_RATE, MEMORY_RATE, TENSOR_RATE, WrongResult, replay_us, time_us, write_profile
from benchmarks.models import PEERS, SGD, Training
from benchmarks.models_torch import DEVICE, GPU, on_host, placed
from benchmarks.processes import crowd, idle_machine, in_turns, turn

#: A result may be this many times as far from float32's as eager PyTorch's is in 16 bits.
_SLACK = 3
#: And further by this share of its own norm, and by this share of the norm of all the gradients.
_OWN_SHARE, _COMMON_SHARE = 0.02, 1e-4


@cache
def read_nets(file: Path) -> dict[str, tuple[Callable[[], Any], tuple[int, ...]]]:
    """The file becomes a module in `sys.modules`, where `torch.compile` looks for a forward method's globals."""
    name = f"nets_{zlib.crc32(bytes(file))}"
    loader = SourceFileLoader(name, str(file))
    module = sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, loader))
    module.__file__ = str(file)
    loader.exec_module(module)
    if not isinstance(nets := getattr(module, "NETS", None), dict) or not nets:
        raise ValueError(f"{file} has no dict NETS of names, each with a net's builder and its input's shape")
    return nets


class Workload(NamedTuple):
    file: Path
    net: str
    trains: bool
    #: Whether it stays a PyTorch model, under `torch.compile(model, backend="pycudnn")`.
    backend: bool = False


class Problem:
    """A workload's model and data on the host, the same in every process."""

    def __init__(self, workload: Workload, calibrate_on: str = DEVICE) -> None:
        builder, shape = read_nets(workload.file)[workload.net]
        torch.manual_seed(0)
        random = np.random.default_rng(0)
        self.model, self.trains = builder(), workload.trains
        self.images = random.standard_normal(shape, np.float32)
        self.floor_us = 0.0
        output = self._calibrate(calibrate_on)
        if not isinstance(output, torch.Tensor):
            raise TypeError(f"{workload.net} must return one tensor, not a {type(output).__name__}")
        self.targets: Any = None
        if self.trains and output.ndim == 2:
            self.targets = random.integers(output.shape[1], size=shape[0])
        elif self.trains:
            self.targets = random.standard_normal((shape[0], *output.shape[1:]), np.float32)

    def _calibrate(self, device: str) -> Any:
        """Run a few images, to find the floor and to give the norms statistics: with the defaults, signals die out."""
        few, model = self.images[:8], self.model.to(device).train()
        norms = {layer: layer.momentum for layer in model.modules() if hasattr(layer, "running_var")}

        def add_to_floor(layer: Any, inputs: Any, output: Any) -> None:
            x, y = (tensor.numel() * len(self.images) / len(few) for tensor in (inputs[0], output))
            work = 2 * (x if getattr(layer, "transposed", False) else y) * math.prod(layer.weight.shape[1:])
            rate = DEPTHWISE_RATE if getattr(layer, "groups", 1) > 1 == layer.weight.shape[1] else TENSOR_RATE
            self.floor_us += (1 + 2 * self.trains) * max(2 * (x + y + layer.weight.numel()) / MEMORY_RATE, work / rate)

        heavy = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear) or hasattr(layer, "groups")]
        hooks = [layer.register_forward_hook(add_to_floor) for layer in heavy if hasattr(layer, "weight")]
        for norm in norms:
            norm.momentum = 1.0
        with torch.no_grad():
            output = model(torch.from_numpy(few).to(device))
        for norm, momentum in norms.items():
            norm.momentum = momentum
        for hook in hooks:
            hook.remove()
        model.cpu().train(self.trains)
        return output

    def _eager(self, count: int, narrow: bool) -> list[np.ndarray]:
        """The output and the gradients on the first images, in float32 or in the case's 16-bit type."""
        model, images = placed(copy.deepcopy(self.model)), placed(self.images[:count])
        if self.targets is None:
            with torch.no_grad():
                return on_host([model.half()(images.half()) if narrow else model(images)])
        with torch.autocast(DEVICE, torch.bfloat16, enabled=narrow):
            loss, output = models_torch.judge(model, images, placed(self.targets[:count]))
        loss.backward()
        return on_host([output, *models_torch.gradients(model)])

    @cached_property
    def references(self) -> list[list[np.ndarray]]:
        """Eager PyTorch's results in both precisions. In inference, images are independent and a few will do."""
        results = [self._eager(8, narrow) for narrow in (False, True)]  # which also loads its kernels, out of turn
        with crowd():
            if self.trains:
                results = [self._eager(len(self.images), narrow) for narrow in (False, True)]
            gc.collect()
            torch.cuda.empty_cache()
        return results

    def verify(self, who: str, results: list[np.ndarray]) -> str:
        """Check the output and each parameter's gradient, and say how far off they are."""
        names = ["the output", *(f"the gradient of {name}" for name, _ in self.model.named_parameters())]
        exact, rounded = self.references
        results = [results[0][: len(exact[0])], *results[1:]]
        norms = np.array([np.linalg.norm(want.astype(np.float64)) for want in exact])
        errors, usual = (
            np.array([np.linalg.norm(got.astype(np.float64) - want) for got, want in zip(own, exact, strict=True)])
            for own in (results, rounded)
        )
        allowed = _SLACK * usual + _OWN_SHARE * norms
        allowed[1:] += _COMMON_SHARE * np.linalg.norm(norms[1:])
        if wrong := np.flatnonzero(~(errors <= allowed)).tolist():  # written so that a NaN fails
            details = (f"{names[i]} by {errors[i]:.3g} of {norms[i]:.3g} (eager: {usual[i]:.3g})" for i in wrong[-5:])
            raise WrongResult(f"{who}: {len(wrong)} of {len(errors)} results are off, such as {'; '.join(details)}")
        parts = [("output", np.s_[:1]), ("gradient", np.s_[1:])][: 1 + self.trains]
        shares = [
            (name, *(np.linalg.norm(own[part]) / np.linalg.norm(norms[part]) for own in (errors, usual)))
            for name, part in parts
        ]
        return ", ".join(f"{name} off by {own:.2g} (eager {eager:.2g})" for name, own, eager in shares)

    def imported(self) -> nn.Module:
        net = nn.fromTorch(self.model, torch.from_numpy(self.images[:2]))
        net = net.cuda() if GPU else net
        return net.autocast("bfloat16") if self.trains else net.half()

    def compiled(self, net: nn.Module) -> tuple[nn.Module, Any, Any]:
        """The compiled net, its step and its input."""
        if self.trains:
            fast = nn.compile(net, retain=False)
            training = Training(fast, self.images, self.targets, GPU)
            return fast, training, training.images
        fast = nn.compile(net, frozen=True)
        images = pycudnn.asarray(self.images, "float16") if GPU else self.images.astype(np.float16)

        def infer() -> None:
            fast.forward(images)

        return fast, infer, images


def ours(workload: Workload) -> dict[str, Any]:
    """Fields of a Result, and a remark."""
    problem = Problem(workload)
    _ = problem.references  # now, while the card has room for them
    if workload.backend:
        return _through_backend(problem)
    net = problem.imported()
    before, start = net.stateDict(), time.perf_counter()
    fast, plain_step, images = problem.compiled(net)
    step, sgd = nn.capture(plain_step), getattr(plain_step, "sgd", {})
    # The third step is a replay, on the first step's weights. It moves them by the sum of three gradients' momenta.
    sgd.update(learningRate=0.0)
    step()
    pycudnn.synchronize()
    first = time.perf_counter() - start
    step()
    sgd.update(learningRate=1.0)
    step()
    results = [nn.numpy(fast.output)]
    if problem.trains:
        after, momenta = net.stateDict(), sum(SGD["momentum"] ** age for age in range(3))
        for name, parameter in problem.model.named_parameters():
            moved = (before[name].astype(np.float64) - after[name]) / momenta
            results.append(moved - SGD["weightDecay"] * before[name] * parameter.requires_grad)
        net.loadStateDict(before)
        sgd.update(SGD)
    if GPU:
        pycudnn.memory_stats(reset_peak=True)
    fields = {"ours_us": replay_us(step, pycudnn.synchronize), "floor_us": problem.floor_us}
    fields["ours_peak_bytes"] = pycudnn.memory_stats().peak if GPU else None  # type: ignore[assignment]
    try:
        remark = f"first step {first:.0f} s, {problem.verify('ours', results)}"
    except WrongResult as error:
        raise WrongResult(f"{error}. A step took {fields['ours_us']:.0f} us") from None
    finally:
        del step, plain_step
        write_profile(fast, images)
    return fields | {"remark": remark}


def _through_backend(problem: Problem) -> dict[str, Any]:
    """The peer's training step, with no graph capture. The third step is checked, since it replays both passes."""
    before, model = torch.cuda.memory_allocated(), placed(copy.deepcopy(problem.model))
    fast, start = torch.compile(model, backend="pycudnn", options={"fallback": False}), time.perf_counter()
    sgd, step = models_torch.training(fast, models_torch.judge, placed(problem.images), placed(problem.targets))
    wait = torch.cuda.synchronize if GPU else lambda: None
    sgd.param_groups[0]["lr"] = 0.0
    step()
    wait()
    first = time.perf_counter() - start
    step()
    results = on_host([step(), *models_torch.gradients(model)])
    sgd.param_groups[0]["lr"] = SGD["learningRate"]
    if GPU:
        torch.cuda.reset_peak_memory_stats()
        pycudnn.memory_stats(reset_peak=True)
    fields: dict[str, Any] = {"ours_us": time_us(step, wait, steps=20 if GPU else 1, rounds=3), "ours_peak_bytes": None}
    if GPU:
        fields["ours_peak_bytes"] = torch.cuda.max_memory_allocated() - before + pycudnn.memory_stats().peak
    host = time_us(step, lambda: None, steps=1, rounds=3)  # the GPU's queue has room for these few
    try:
        remark = f"first step {first:.0f} s, host {host:.0f} us, {problem.verify('ours', results)}"
    except WrongResult as error:
        raise WrongResult(f"{error}. A step took {fields['ours_us']:.0f} us") from None
    return fields | {"floor_us": problem.floor_us, "remark": remark}


def peers(workload: Workload, names: tuple[str, ...] = PEERS) -> dict[str, Any]:
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    in_turns(CachingAutotuner, "benchmark_all_configs")
    problem, times, peaks = Problem(workload), {}, {}
    _ = problem.references
    for name in names:
        # The eager peer comes first, and has cudnn.benchmark choose for both.
        measure = models_torch.measure if "compiled" in name else turn()(models_torch.measure)
        results, times[name], peaks[name] = measure(name, copy.deepcopy(problem.model), problem.images, problem.targets)
        problem.verify(name, results)
    return {"peers_us": times, "peers_peak_bytes": peaks}


def first_step(workload: Workload, field: str) -> dict[str, Any]:
    """From `nn.compile` to the end of the first step, with the caches that this process was given."""
    problem = Problem(workload, "cpu")  # on the GPU, PyTorch would load cuDNN's kernels for us
    net = problem.imported()
    with idle_machine():
        start = time.perf_counter()
        problem.compiled(net)[1]()
        pycudnn.synchronize()
        return {field: time.perf_counter() - start}
