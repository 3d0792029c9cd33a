"""Whole nets under torch.compile(backend="pycudnn"), compared with eager PyTorch."""

import copy
import os

import pytest

torch = pytest.importorskip("torch")

import awkward  # noqa: E402
from backends import compiled, fresh, same_training  # noqa: E402, F401
from torch_nets import NETS, ZOO, case  # noqa: E402


@pytest.mark.parametrize("name", NETS)
def test_a_net_matches_in_float64(name, place):
    """On a GPU the third step is a replay."""
    model, shapes = case(name)
    model = model.to(place, torch.float64)
    twin = copy.deepcopy(model)
    fast = compiled(twin)
    same_training(model, twin, fast, shapes, rate=1e-4 if name in ZOO else 1e-2)
    with torch.no_grad():
        same_training(model.eval(), twin.eval(), fast, shapes, steps=1)


def results(model, run, inputs, autocast=None):
    """The outputs, and all the gradients as one vector."""
    inputs = [x.to(next(model.parameters(), x).dtype).requires_grad_() for x in map(torch.clone, inputs)]
    model.zero_grad()
    with torch.autocast(inputs[0].device.type, autocast, enabled=autocast is not None):
        outputs = run(*(x.clone() for x in inputs))
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    sum((y * torch.arange(y.numel(), device=y.device).cos().view(y.shape)).sum() for y in outputs).backward()
    gradients = [x.grad.flatten() for x in (*inputs, *model.parameters()) if x.grad is not None]
    return [*(y.detach() for y in outputs), torch.cat(gradients)]


def distance(tensors, exact):
    return max(float((a - b).norm() / b.norm().clamp(min=1e-3)) for a, b in zip(tensors, exact, strict=True))


def check_rounding(name, autocast, place, steps):
    """The measure is float64. Rounding is what the type allows, or a few times what it costs PyTorch on this net."""
    model, shapes = case(name)
    torch.manual_seed(0)
    model, inputs = model.to(place), [torch.randn(shape).to(place) for shape in shapes]
    wide, twin = copy.deepcopy(model).double(), copy.deepcopy(model)
    fast = compiled(twin)
    for _ in range(steps):
        exact = results(wide, wide, [x.double() for x in inputs])
        theirs, ours = results(model, model, inputs, autocast), results(twin, fast, inputs, autocast)
        assert [(y.dtype, y.shape) for y in ours] == [(y.dtype, y.shape) for y in theirs]
        assert distance(ours, exact) < max(4 * distance(theirs, exact), 0.1 if autocast else 5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", NETS)
def test_a_net_matches_within_rounding_on_the_gpu(name, autocast, gpu):
    check_rounding(name, autocast, "cuda", 3)


@pytest.mark.parametrize("name", NETS if "NN_ZOO" in os.environ else [*awkward.CASES][::4])
def test_a_net_matches_under_autocast_with_the_gpus_passes(name, like_a_gpu):
    check_rounding(name, torch.bfloat16, "cpu", 1)
