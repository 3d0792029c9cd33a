"""Resizing and padding against PyTorch."""

import itertools

import numpy as np
import pytest

import nn
from helpers import TOLERANCE, close, normal

torch = pytest.importorskip("torch")
F = torch.nn.functional

RANKS = {"nearest": (1, 2, 3), "nearest-exact": (1, 2, 3), "linear": (1,), "bilinear": (2,), "bicubic": (2,)}
RANKS["trilinear"] = (3,)


def agree(device, rng, layer, function, shape, dtype="float64"):
    x = normal(rng, *shape, dtype=dtype)
    leaf = torch.tensor(x.astype("float64"), requires_grad=True)
    y = function(leaf)
    dy = normal(rng, *y.shape, dtype=dtype)
    y.backward(torch.tensor(dy.astype("float64")))
    layer, x, dy = device.move(layer, dtype), device.put(x), device.put(dy)
    close([layer.forward(x), layer.backward(x, dy)], [y.detach().numpy(), leaf.grad.numpy()], TOLERANCE[dtype])


@pytest.mark.parametrize(("mode", "rank"), [(mode, rank) for mode, ranks in RANKS.items() for rank in ranks])
def test_upsample(device, rng, mode, rank):
    targets = [
        {"scale_factor": 2},
        {"scale_factor": (0.6, 1.7, 2.5)[-rank:]},
        {"scale_factor": 1.5, "recompute_scale_factor": True},
        {"size": (5, 13, 3)[-rank:]},
        {"size": 1},
    ]
    for target, corners in itertools.product(targets, [None] if "nearest" in mode else [False, True]):
        options = {"mode": mode, "align_corners": corners, **target}
        for image in (3, 5, 7), (2, 1, 4):
            shape = (2, 4, *image[-rank:])
            agree(device, rng, nn.Upsample(**options), lambda x, options=options: F.interpolate(x, **options), shape)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("shape", [(2, 16, 1, 1), (2, 3, 3, 1), (1, 21, 2, 4)])
def test_large_factors(device, rng, shape, mode, dtype):
    """On the GPU their gradients are summed one axis at a time."""
    agree(device, rng, nn.Upsample((24, 37), None, mode), torch.nn.Upsample((24, 37), None, mode), shape, dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("channels", [3, 16])
def test_doubling(device, rng, channels, mode, dtype):
    peer = torch.nn.Upsample(None, 2, mode)
    agree(device, rng, nn.Upsample(None, 2, mode), peer, (2, channels, 5, 6), dtype)


@pytest.mark.parametrize(
    ("layer", "mode"), [("CircularPad", "circular"), ("ReflectionPad", "reflect"), ("ReplicationPad", "replicate")]
)
@pytest.mark.parametrize("padding", [(3, 1), (2, 0, 1, 3), (-1, 2, 2, -1), (1, 2, 0, 1, 2, 1)])
def test_padding(device, rng, layer, mode, padding):
    shape = (2, 4, *(3, 4, 5)[-len(padding) // 2 :])
    for own in shape, shape[1:]:
        agree(device, rng, getattr(nn, layer)(padding), lambda x: F.pad(x, padding, mode), own)


def test_whole_factors_copy_pixels_exactly(device):
    x = np.arange(6, dtype=np.float32).reshape(1, 1, 2, 3)
    layer = device.move(nn.SpatialUpSamplingNearest(41))  # 41 * (1 / 41) is less than 1 in float32
    close(layer.forward(device.put(x)), x.repeat(41, 2).repeat(41, 3))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: nn.Upsample(), "either a size or a scale_factor"),
        (lambda: nn.Upsample(4, 2), "either a size or a scale_factor"),
        (lambda: nn.Upsample(None, 0), "more than 0"),
        (lambda: nn.Upsample(4, mode="area"), "mode must be one of"),
        (lambda: nn.Upsample(4, align_corners=True), "does not apply"),
        (lambda: nn.Upsample((4, 4), mode="linear"), "cannot resize 2 axes"),
        (lambda: nn.Upsample(4, mode="trilinear"), r"shape \(N, C, T, H, W\), got"),
        (lambda: nn.Upsample(None, 0.1), "too small"),
        (lambda: nn.CircularPad((1, 2, 3)), "2, 4 or 6 numbers"),
        (lambda: nn.CircularPad((4, 0, 0, 0)), "only once"),
        (lambda: nn.ReflectionPad((3, 0, 0, 0)), "less than the image's size"),
        (lambda: nn.ReplicationPad((1, 1)), r"\(N, C, W\) or \(C, W\)"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt().forward(np.zeros((1, 1, 3, 3), np.float32))
