"""The DCGAN step in PyTorch, at its best: cudnn.benchmark, channels-last, fused Adam and a fused loss.

Like ours, it computes no gradient that the step does not use.
"""

import gc
from typing import Any

import numpy as np
import torch

import nn
from benchmarks.measure import time_us
from benchmarks.torch_twin import twin


class _Trainer:
    def __init__(self, nets: tuple[nn.Module, nn.Module], compiled: bool, capturable: bool) -> None:
        netG, netD = twin(nets[0]), twin(nets[1])[:-2]  # the loss takes the place of Sigmoid and View
        self.netG, self.netD = (net.cuda().to(memory_format=torch.channels_last) for net in (netG, netD))
        self.adamG, self.adamD = (
            torch.optim.Adam(net.parameters(), 2e-4, (0.5, 0.999), fused=True, capturable=capturable)
            for net in (self.netG, self.netD)
        )
        # The last forward pass is through weights that need no gradient.
        self.frozen = {name: parameter.detach() for name, parameter in self.netD.named_parameters()}
        wrap = torch.compile if compiled else lambda function: function
        # Inductor expects the wrong layout for the gradient of a convolution on 1x1 images, and stops. So the
        # first layer stays outside, which leaves it the same cuDNN calls.
        self.project, self.generate = self.netG[0], wrap(self.netG[1:])
        self.judge, self.judge_frozen = wrap(self._judge), wrap(self._judge_frozen)
        if not compiled:
            self.judge_frozen = self.judge  # eager autograd leaves out by itself what `inputs` does not ask for

    def _judge(self, images: Any, labels: Any) -> Any:
        return _loss(self.netD(images), labels)

    def _judge_frozen(self, images: Any, labels: Any) -> Any:
        return _loss(torch.func.functional_call(self.netD, self.frozen, images), labels)

    def step(self, real: Any, noise: Any, ones: Any, zeros: Any) -> tuple[Any, Any]:
        with _autocast():
            fake = self.generate(self.project(noise))
        self.adamD.zero_grad()
        lossD = 0
        for images, labels in (real, ones), (fake.detach(), zeros):
            with _autocast():
                part = self.judge(images, labels)
            part.backward()
            lossD = lossD + part.detach()
        self.adamD.step()
        self.adamG.zero_grad()
        with _autocast():
            lossG = self.judge_frozen(fake, ones)
        lossG.backward(inputs=list(self.netG.parameters()))
        self.adamG.step()
        return lossD, lossG.detach()


def _autocast() -> Any:
    return torch.autocast("cuda", torch.bfloat16, cache_enabled=False)


def _loss(scores: Any, labels: Any) -> Any:
    return torch.nn.functional.binary_cross_entropy_with_logits(scores.flatten().float(), labels)


def measure(
    peer: str, nets: tuple[nn.Module, nn.Module], real: np.ndarray, noise: np.ndarray
) -> tuple[list[np.ndarray], float, int]:
    """The first step's losses and gradients, a step's microseconds, and the peak bytes after the first step."""
    torch.backends.cudnn.benchmark = True
    gc.collect()
    before = torch.cuda.memory_allocated()
    trainer = _Trainer(nets, compiled="compiled" in peer, capturable="graph" in peer)
    images = torch.from_numpy(real).cuda().contiguous(memory_format=torch.channels_last)
    z = torch.from_numpy(noise).cuda().view(len(noise), 1, 1, -1).permute(0, 3, 1, 2)  # channels-last strides
    ones = torch.ones(len(real), device="cuda")
    zeros = torch.zeros_like(ones)

    def step() -> None:
        trainer.step(images, z.normal_(), ones, zeros)

    side = torch.cuda.Stream() if "graph" in peer else torch.cuda.current_stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        outcome = [torch.stack(trainer.step(images, z, ones, zeros)).cpu().numpy()]
        for net in trainer.netD, trainer.netG:
            outcome.append(np.concatenate([p.grad.cpu().numpy().ravel() for p in net.parameters()]))
        torch.cuda.reset_peak_memory_stats()
        step()
        step()
    torch.cuda.synchronize()
    timed = step
    if "graph" in peer:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        timed = graph.replay
    with torch.autograd.set_multithreading_enabled(False):  # handing each backward pass to a thread is slower
        elapsed = time_us(timed, torch.cuda.synchronize)
    return outcome, elapsed, torch.cuda.max_memory_allocated() - before
