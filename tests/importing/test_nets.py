"""Whole nets, imported and compared with eager PyTorch."""

import copy

import numpy as np
import pytest

import nn
from helpers import ROOT
from nn.layers.trees import leaves

torch = pytest.importorskip("torch")

from imported import assert_close, compare, listed, randoms  # noqa: E402
from torch_nets import NETS, ZOO, case, slow  # noqa: E402


def grown(shapes):
    return [(shape[0] + 1, *shape[1:]) for shape in shapes]


@pytest.mark.parametrize("name", NETS)
def test_a_net_matches_in_float64(name, tmp_path):
    model, shapes = case(name)
    net = nn.fromTorch(model.double(), *randoms(shapes))
    compare(model, net, randoms(shapes), steps=3, rate=1e-4 if name in ZOO else 1e-2)
    nn.save(tmp_path / "net.safetensors", net)
    net = nn.load(tmp_path / "net.safetensors")
    compare(model, net, randoms(grown(shapes), seed=1), rate=1e-4)
    compare(model.eval(), net.evaluate(), randoms(shapes, seed=2), rate=1e-4)


def gradients_for(outputs):
    return [g / g.numel() ** 0.5 for g in randoms([y.shape for y in outputs], seed=3)]


def their_step(model, inputs, rate, autocast=None):
    """The outputs and the gradInputs of a step of SGD."""
    inputs = [x.clone().requires_grad_() for x in inputs]
    model.zero_grad()
    with torch.autocast(inputs[0].device.type, torch.bfloat16, enabled=autocast is not None):
        outputs = model(*(x.clone() for x in inputs))
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    torch.autograd.backward(outputs, [g.to(y) for g, y in zip(gradients_for(outputs), outputs)])
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0 if parameter.grad is None else rate * parameter.grad
    return {"outputs": outputs, "gradInputs": [x.grad for x in inputs]}


def our_step(net, arrays, rate, device):
    input = arrays if len(arrays) > 1 else arrays[0]
    outputs = listed(net.forward(input))
    given = [device.put(g.numpy(), y.dtype) for g, y in zip(gradients_for(outputs), outputs)]
    net.zeroGradParameters()
    gradInputs = listed(net.backward(input, given if len(given) > 1 else given[0]))
    net.updateParameters(rate)
    return {"outputs": nn.numpy(outputs), "gradInputs": nn.numpy(gradInputs)}


def wide(array):
    return array.detach().double().cpu() if torch.is_tensor(array) else torch.tensor(np.asarray(array, np.float64))


def moves(state, start, rate):
    """How far the weights have gone, in steps of `rate`, and the statistics."""
    moved = {name: (wide(state[name]) - wide(x)).flatten() for name, x in start.state_dict().items() if name in state}
    weights = [moved[name] / rate for name, _ in start.named_parameters()]
    statistics = [x for name, x in moved.items() if "running_" in name]
    return {what: [torch.cat(x)] for what, x in [("weights", weights), ("statistics", statistics)] if x}


def distance(arrays, exact):
    """The largest relative error of any of them, in the Euclidean norm."""
    pairs = zip(map(wide, arrays), map(wide, exact), strict=True)
    return max(float((a - b).norm() / b.norm().clamp(min=1e-3)) for a, b in pairs)


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [None, "bfloat16"])
@pytest.mark.parametrize("name", NETS)
def test_a_net_matches_within_rounding_on_the_gpu(name, autocast, gpu, tmp_path):
    """Three steps, and one at another batch size after saving and loading.

    The measure is float64. Rounding is what the type allows, or a few times what it costs PyTorch on this net.
    """
    (start, shapes), rate = case(name), 1e-4 if name in ZOO else 1e-2
    exact, peer = copy.deepcopy(start).double(), copy.deepcopy(start).cuda()
    net = nn.fromTorch(peer, *(x.cuda() for x in randoms(shapes, dtype=torch.float32))).autocast(autocast)
    for step in range(4):
        if step == 3:
            nn.save(tmp_path / "net.safetensors", net)
            net, shapes = gpu.move(nn.load(tmp_path / "net.safetensors")).autocast(autocast), grown(shapes)
        inputs = randoms(shapes, step, torch.float32)
        wanted = their_step(exact, [x.double() for x in inputs], rate) | moves(exact.state_dict(), start, rate)
        theirs = their_step(peer, [x.cuda() for x in inputs], rate, autocast) | moves(peer.state_dict(), start, rate)
        ours = our_step(net, gpu.put([x.numpy() for x in inputs]), rate, gpu) | moves(net.stateDict(), start, rate)
        for what in wanted:
            allowed = max(4 * distance(theirs[what], wanted[what]), 0.1 if autocast else 5e-3)
            assert distance(ours[what], wanted[what]) < allowed, (step, what)


@slow
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "efficientnet_b0.ra_in1k", "convnext_atto.d2_in1k"])
def test_pretrained_weights_give_pytorchs_top_five(name, device):
    """This downloads them from the Hugging Face Hub."""
    timm, Image = pytest.importorskip("timm"), pytest.importorskip("PIL.Image")
    model = timm.create_model(name, pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with Image.open(ROOT / "examples" / "data" / "astronaut.jpg") as photograph:
        x = prepare(photograph)[None]
    scores = nn.numpy(device.move(nn.fromTorch(model, x)).forward(device.put(x.numpy())))
    assert np.argsort(-scores[0])[:5].tolist() == model(x)[0].topk(5).indices.tolist()


class Modern(torch.nn.Module):
    """A gate, norms, a layer scale, a float32 shortcut and attention."""

    def __init__(self):
        super().__init__()
        self.conv, self.excite, self.mix = torch.nn.Conv2d(8, 8, 1), torch.nn.Conv2d(8, 8, 1), torch.nn.Linear(8, 8)
        self.group, self.layer = torch.nn.GroupNorm(2, 8), torch.nn.LayerNorm(8)
        self.scale = torch.nn.Parameter(torch.full((8, 1, 1), 0.5))

    def forward(self, x):
        y = x + torch.nn.functional.silu(self.group(self.conv(x)))
        y = y * self.excite(y.mean((2, 3), keepdim=True)).sigmoid() * y.sigmoid()
        y = y + self.scale * self.mix(self.layer(y.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        return torch.nn.functional.scaled_dot_product_attention(y, y, y) / 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_net_stays_in_sixteen_bits_under_autocast(dtype, device):
    torch.manual_seed(0)
    model, (x,) = Modern(), randoms([(2, 8, 4, 8)], dtype=torch.float32)
    net, input = device.move(nn.fromTorch(model, x)).autocast(dtype), device.put(x.numpy())
    assert_close(net.forward(input), model(x), 0.03, "output")
    assert net.backward(input, net.output.copy()).dtype == np.float32
    large = {y.dtype.name for layer in net.modules[1:] for y in leaves(layer.output) if y.size >= input.size}
    assert large == {dtype}
