"""The same work in PyTorch, at its best: cudnn.benchmark, channels-last, fused SGD, a CUDA graph, and freezing."""

import gc
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch._inductor import config as inductor

import nn
from benchmarks.measure import replay_us
from benchmarks.models import SGD, Workload
from benchmarks.torch_twin import twin


def _begin() -> int:
    torch.backends.cudnn.benchmark = True
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated()


def _timed(step: Callable[[], Any], outcome: Callable[[Any], list[Any]]) -> tuple[list[np.ndarray], float]:
    """The first step's outcome, and a replay's microseconds."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        first = [array.detach().float().cpu().numpy() for array in outcome(step())]
        torch.cuda.reset_peak_memory_stats()
        step()
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return first, replay_us(graph.replay, torch.cuda.synchronize)


def _on_gpu(values: np.ndarray) -> Any:
    tensor = torch.from_numpy(values).cuda()
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def measure(peer: str, workload: Workload) -> tuple[list[np.ndarray], float, int]:
    """The first step's output and gradient, a step's microseconds, and the peak bytes after the first step."""
    before, wrap = _begin(), torch.compile if "compiled" in peer else lambda function: function
    net = twin(workload.built()).cuda().to(memory_format=torch.channels_last)
    images, targets = map(_on_gpu, workload.data())
    if workload.classes is None:
        net, images = wrap(net.half().eval()), images.half()
        with torch.no_grad(), inductor.patch(freezing=True):
            return *_timed(lambda: net(images), lambda output: [output]), torch.cuda.max_memory_allocated() - before
    sgd = torch.optim.SGD(
        net.parameters(), SGD["learningRate"], SGD["momentum"], weight_decay=SGD["weightDecay"], fused=True
    )
    criterion = torch.nn.functional.cross_entropy if workload.classes else torch.nn.functional.mse_loss

    @wrap
    def judged(images: Any, targets: Any) -> tuple[Any, Any]:
        output = net(images)
        return criterion(output.float(), targets), output.detach()

    def step() -> Any:
        sgd.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss, output = judged(images, targets)
        loss.backward()
        sgd.step()
        return output

    timed = _timed(step, lambda output: [output, torch.cat([p.grad.reshape(-1) for p in net.parameters()])])
    return *timed, torch.cuda.max_memory_allocated() - before


def measure_passes(peer: str, module: nn.Module, input: Any, gradOutput: Any) -> tuple[list[np.ndarray], float]:
    """Four channels of the output and the gradInput, and the microseconds of both passes."""
    _begin()
    x, dy, plain = torch.from_dlpack(input).requires_grad_(), torch.from_dlpack(gradOutput), twin(module).cuda()
    net = torch.compile(plain) if "compiled" in peer else plain

    def step() -> tuple[Any, Any]:
        y = net(x)
        return y, torch.autograd.grad(y, [x, *plain.parameters()], dy)[0]

    return _timed(step, lambda results: [array[:, :4] for array in results])
