"""The DCGAN step: 64x64, batch 128, bfloat16 autocast, Adam."""

import gc
import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

import nn
import pycudnn
from benchmarks.measure import MEMORY_RATE, Result, check, time_us
from dcgan_model import NOISE, Trainer, discriminator, generator

BATCH = 128


class Outcome(NamedTuple):
    """What a step is judged by."""

    losses: np.ndarray
    discriminator_gradient: np.ndarray
    generator_gradient: np.ndarray


#: bfloat16 against float32. Rounding flips some ReLUs, which puts the two gradients about 0.05 and 0.09 off,
#: in PyTorch just as here.
_TOLERANCES = (0.005, 0.08, 0.15)


def nets() -> tuple[nn.Module, nn.Module]:
    nn.manualSeed(0)
    return generator(), discriminator()


def data() -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    real = random.uniform(-1, 1, (BATCH, 3, 64, 64)).astype(np.float32)
    return real, random.standard_normal((BATCH, NOISE, 1, 1), np.float32)


def _outcome(trainer: Trainer, losses: Any) -> Outcome:
    gradients = (nn.numpy(net.parameters()[1]) for net in (trainer.netD, trainer.netG))
    return Outcome(np.array(nn.numpy(losses)), *(np.concatenate([g.ravel() for g in own]) for own in gradients))


@cache
def _reference() -> tuple[Outcome, float]:
    """The first step in NumPy's float32, and the floor in microseconds."""
    trainer = Trainer(*nets(), nn.BCECriterion())
    real, noise = data()
    outcome = _outcome(trainer, trainer.step(real, noise))
    # Each convolution pass moves its three 16-bit operands once; all else between them could be fused away.
    # Adam reads four float32 vectors and writes three.
    traffic = 28 * (trainer.parametersG.size + trainer.parametersD.size)
    for net, source, passes, skipped in (trainer.netG, noise, 3, 1), (trainer.netD, real, 8, 2):
        for position, module in enumerate(net.modules):
            if module.weight is not None and module.weight.ndim == 4:
                elements = math.prod(source.shape) + module.weight.size + module.output.size
                traffic += 2 * elements * (passes - (0 if position else skipped))
            source = module.output
    return outcome, traffic / MEMORY_RATE


def _verify(who: str, outcome: Outcome) -> None:
    parts: Any = zip(Outcome._fields, outcome, _reference()[0], _TOLERANCES)
    errors = [f"{name} {check(f'{who}: {name}', *rest):.2g}" for name, *rest in parts]
    print(f"{who}, error against float32: {', '.join(errors)}")


def _ours(wrap: Callable[[Any], Any], compiled: bool) -> Result:
    gc.collect()
    pycudnn.trim_memory()
    before = pycudnn.memory_stats().used
    netG, netD = (net.cuda().autocast("bfloat16") for net in nets())
    netG, netD = (nn.compile(net) if compiled else net for net in (netG, netD))
    trainer = Trainer(netG, netD, nn.BCECriterion().cuda())
    real, noise = map(pycudnn.asarray, data())
    step = wrap(trainer.step)
    # Two steps at a rate of zero get past capture. The third is then the same as a first one, since Adam's
    # corrected moments of a repeated gradient are that gradient and its square.
    for rate in 0.0, 0.0, trainer.adamD["learningRate"]:
        trainer.adamD["learningRate"] = trainer.adamG["learningRate"] = rate
        losses = step(real, noise)
    _verify("ours", _outcome(trainer, losses))
    for _ in range(5):  # by then every problem has been timed, whatever the tuning budget
        step(real, noise)
    pycudnn.memory_stats(reset_peak=True)
    elapsed = time_us(lambda: step(real, nn.normal(noise)), pycudnn.synchronize)
    return Result(elapsed, _reference()[1], pycudnn.memory_stats().peak - before)


def _case(wrap: Callable[[Any], Any], peers: list[str], compiled: bool = False) -> Result:
    result = _ours(wrap, compiled)
    for name in peers:
        from benchmarks import dcgan_torch

        outcome, result.peers_us[name], result.peers_peak_bytes[name] = dcgan_torch.measure(name, nets(), *data())
        _verify(name, Outcome(*outcome))
    return result


def loop(peers: bool) -> Result:
    return _case(lambda step: step, ["torch-eager"] * peers)


def captured(peers: bool) -> Result:
    return _case(nn.capture, ["torch-graph", "torch-compiled-graph"] * peers)


def compiled(peers: bool) -> Result:
    return _case(nn.capture, ["torch-graph", "torch-compiled-graph"] * peers, compiled=True)
