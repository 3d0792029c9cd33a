"""Each launch of a compiled net against its NumPy twin: on the GPU, or built as host C++."""

import os
import shutil
from functools import partial

import numpy as np
import pytest
from conftest import Device

import nn
import pycudnn
from emulator import Emulated
from helpers import branches, normal, sequential
from nn.compiler import recomputation
from nn.compiler.compiled import Compiled
from nn.compiler.target import Target
from nn.layers.trees import map_leaves
from nn.reference import fused as twins
from pycudnn import ops
from random_graphs import graph_of_views

CHECKED = ("loop", "fused_convolution", "fused_wgrad", "arrange_weights", "convert_weights")
#: How many seeds of each kind of net are emulated. Each takes some seconds to build.
EMULATED_SEEDS = int(os.environ.get("EMULATED_SEEDS", 1))
ROUNDING = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 2e-3, "float64": 1e-9}


def check(name, twin, run, kinds, *operands):
    copies = [np.array(item) if hasattr(item, "strides") else item for item in operands]
    twin(*copies)
    run(*operands)
    written = operands[
        : next(k for k, item in enumerate(operands) if not hasattr(item, "strides") and item is not None)
    ]
    for got, want in zip(written[: 1 if name != "loop" and name != "fused_convolution" else None], copies):
        got = np.array(got)
        if want.dtype == np.uint8:  # a mask, which may differ where a value is all but zero
            assert np.unpackbits(got ^ want).mean() < 2e-3, name
        else:
            flipped = (got == 0) != (want == 0)  # so may a gate, for an element in some hundred thousand
            got = np.where(flipped, want, got) if flipped.mean() < 2e-5 else got
            error, size = (np.linalg.norm(a) for a in (got.astype(float) - want.astype(float), want.astype(float)))
            assert error <= ROUNDING.get(want.dtype.name, 0) * (size + 0.05 * want.size**0.5), (name, want.shape)
    kinds.add(name)


def cases(count):
    emulated = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
    on_gpu = [pytest.param((True, seed), marks=pytest.mark.gpu, id=f"gpu-{seed}") for seed in range(count)]
    return [pytest.param((False, seed), marks=emulated, id=f"host-{seed}") for seed in range(EMULATED_SEEDS)] + on_gpu


class Run:
    def __init__(self, gpu, seed):
        self.device, self.rng, self.kinds = Device(gpu), np.random.default_rng(seed), set()
        self.dtype, self.scale = ("bfloat16", "float16")[seed % 2], 3 if gpu and seed % 3 else 1

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def shape(self, channels):
        return (
            self.pick(2, 3) * self.scale,
            channels,
            *(self.pick(5, 7, 9, 14, 19) * self.pick(1, self.scale) for _ in "HW"),
        )

    def __call__(self, net, shape, dtype=None):
        """Both passes in training, and then frozen. Returns what they print."""
        net = self.device.move(net, dtype or self.dtype)
        x, trained = self.device.put(normal(self.rng, *shape), dtype or self.dtype), nn.compile(net)
        trained.backward(x, self.device.put(normal(self.rng, *trained.forward(x).shape), trained.output.dtype), 0.5)
        text, frozen = str(trained), nn.compile(net.evaluate(), frozen=True)
        frozen.forward(x)
        return text + str(frozen)


@pytest.fixture
def run(request, monkeypatch):
    result = Run(*request.param)
    for name in CHECKED:
        own = getattr(ops.fused, name)
        launch = own if result.device.gpu else lambda *operands, own=own: Emulated().run(own, *operands)
        checked = partial(check, name, getattr(twins, name), launch, result.kinds)
        checked.__name__ = name
        monkeypatch.setattr(ops.fused if result.device.gpu else twins, name, checked)
    target = Target.of(0) if result.device.gpu else Target(None, True, 90)
    result.hopper = target.architecture == 90
    monkeypatch.setattr(Compiled, "_target", lambda *_: target._replace(large=0))
    with pycudnn.configure(benchmark=False):
        yield result


def normed(planes, activation):
    norm = nn.SpatialBatchNormalization(planes)
    nn.uniform(norm.bias, -1, 1)
    return sequential(norm, activation)


def excitation(planes, activation=nn.Sigmoid, gain=1):
    gate = sequential(nn.SpatialAdaptiveAveragePooling(1, 1), nn.SpatialConvolution(planes, planes, 1, 1), activation())
    gate[1].weight *= gain
    return sequential(branches(nn.Identity(), gate), nn.CMulTable(broadcast=True))


@pytest.mark.parametrize("run", cases(24), indirect=True)
def test_inverted_bottlenecks(run):
    group, window, stride = run.pick(1, 1, 1, 2, 4, 8, 16, 24, 56), run.pick(3, 3, 5, 7), run.pick(1, 1, 2)
    narrow, wide = run.pick(8, 24, 40, 72), np.lcm(group, 8).item() * run.pick(2, 3, 5, 9 if group < 16 else 2)
    window = 3 if group > 8 else window
    middle = nn.SpatialConvolution(
        wide, wide, window, window, stride, stride, *[run.pick(window // 2, 1)] * 2, wide // group
    )
    net = sequential(nn.SpatialConvolution(narrow, wide, 1, 1), normed(wide, run.pick(nn.SiLU(), nn.ReLU6())), middle)
    net.add(normed(wide, nn.HardSwish())).add(excitation(wide)).add(nn.SpatialConvolution(wide, narrow, 1, 1))
    text = run(net.add(normed(narrow, nn.Identity())), run.shape(narrow))
    assert "forward, prologue, epilogue, sums" in text or not run.hopper
    assert {"fused_convolution", "fused_wgrad"} < run.kinds


@pytest.mark.parametrize("run", cases(16), indirect=True)
def test_dense_blocks(run):
    channels, net = run.pick(16, 40, 64, 136), nn.Sequential()
    shape = run.shape(channels)
    for _ in range(2):
        growth, (kW, kH), inner = run.pick(8, 32, 48), run.pick((3, 3), (3, 3), (1, 3), (3, 1)), run.pick(0, 24, 128)
        layer = (
            sequential(normed(channels, nn.ReLU()), nn.SpatialConvolution(channels, inner, 1, 1))
            if inner
            else nn.Sequential()
        )
        layer.add(nn.SpatialConvolution(inner or channels, growth, kW, kH, 1, 1, kW // 2, kH // 2)).add(
            nn.LeakyReLU(0.2)
        )
        net.add(nn.Concat(1).add(nn.Identity()).add(layer))
        channels += growth
    text = run(net.add(nn.SpatialConvolution(channels, run.pick(3, 264), 1, 1)), shape)
    assert "our convolution" in text or not run.hopper


@pytest.mark.parametrize("run", cases(8), indirect=True)
def test_residual_blocks(run):
    def unit(channels, planes, stride=1, activation=nn.Identity):
        return sequential(nn.SpatialConvolution(channels, planes, 1, 1, stride, stride), normed(planes, activation()))

    narrow, wide, stride = run.pick(64, 128), run.pick(256, 320), run.pick(1, 2)
    sides = [unit(64, narrow, stride, nn.ReLU).add(unit(narrow, wide)), unit(64, wide, stride)]
    net = sequential(branches(*sides), nn.CAddTable(), nn.ReLU())
    net.add(branches(unit(wide, 64, 1, nn.ReLU).add(unit(64, wide)), nn.Identity())).add(nn.CAddTable()).add(nn.ReLU())
    assert "fold forward" in run(net, (2, 64, *run.shape(64)[2:])) or not run.hopper


@pytest.mark.parametrize("run", cases(6), indirect=True)
def test_upsampling_into_a_join(run):
    planes, (kW, kH) = run.pick(8, 24, 64), run.pick((2, 2), (2, 2), (3, 2), (4, 4))
    down = nn.SpatialConvolution(16, 40, kW, kH, kW, kH)
    up = sequential(down, nn.SpatialFullConvolution(40, planes, kW, kH, kW, kH))
    up.add(run.pick(nn.Identity(), normed(planes, nn.ReLU())))
    images, _, height, width = run.shape(16)
    text = run(nn.Concat(1).add(nn.Identity()).add(up), (images, 16, height * kH, width * kW))
    assert "loop" in run.kinds and ("our convolution backward data, epilogue" in text or not run.hopper)


@pytest.mark.parametrize("run", cases(8), indirect=True)
def test_upsampling_onto_a_residual(run):
    """The epilogue reads the residual in the shuffled order too."""
    planes, (kW, kH) = run.pick(8, 24, 72), run.pick((2, 2), (2, 2), (1, 2), (3, 1))
    up = sequential(nn.SpatialAveragePooling(kW, kH, kW, kH), nn.SpatialFullConvolution(planes, planes, kW, kH, kW, kH))
    images, _, height, width = run.shape(planes)
    net = sequential(branches(up, nn.Identity()), nn.CAddTable(), run.pick(nn.ReLU(), nn.SiLU()))
    text = run(net, (images, planes, height * kH, width * kW))
    assert "nn.CAddTable" in text.rpartition("our convolution backward data")[0].rpartition("\n")[2] or not run.hopper


@pytest.mark.parametrize("run", cases(8), indirect=True)
def test_max_pooling_beside_a_skip_connection(run):
    planes, (kW, kH) = run.pick(8, 24, 64), run.pick((2, 2), (2, 2), (3, 2), (1, 2))
    down = sequential(nn.SpatialMaxPooling(kW, kH), nn.SpatialFullConvolution(planes, 8, kW, kH, kW, kH))
    net = sequential(normed(planes, nn.ReLU()), nn.Concat(1).add(nn.Identity()).add(down))
    images, _, height, width = run.shape(planes)
    text = run(net, (images, planes, height * kH, width * kW))
    assert "max pool forward" in text and "max pool backward" not in text


@pytest.mark.parametrize("run", cases(8), indirect=True)
def test_shuffles(run):
    """Their kernels walk several short axes as one."""
    factor, planes = run.pick(2, 2, 3, 4), run.pick(2, 6, 16, 58)
    net = sequential(nn.SpatialConvolution(8, planes * factor**2, 1, 1), nn.PixelShuffle(factor))
    net.add(run.pick(nn.Identity(), nn.PReLU(planes), normed(planes, nn.Tanh())))
    net.add(nn.SpatialConvolution(planes, 8, 1, 1))
    run(net, run.shape(8))
    assert "loop" in run.kinds


@pytest.mark.parametrize("run", cases(2), indirect=True)
def test_a_mask_is_read_where_a_sum_is_finished(run):
    """The gradient of a gate is a sum over the image, and is zero where the gate is saturated."""
    run(excitation(256, nn.HardSigmoid, gain=40), (4, 256, 4, 4), "float32")


@pytest.mark.parametrize("run", cases(2), indirect=True)
def test_statistics_of_channels_that_are_the_same_at_every_pixel(run):
    net = sequential(nn.ConstantPad((0, 0, 0, 0, 8, 0), 0.5), nn.SpatialBatchNormalization(16))
    run(net, (4, 8, 8, 8), "float32")


@pytest.mark.parametrize("run", cases(16), indirect=True)
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_norms(run, dtype):
    channels = run.pick(6, 20, 96, 264, 1048)
    last = sequential(nn.Transpose([1, 3]), nn.LayerNorm(channels), nn.GELU(), nn.Transpose([1, 3]))
    net = sequential(nn.SpatialConvolution(3, channels, 1, 1), nn.GroupNorm(2, channels), nn.SiLU())
    net.add(branches(last, nn.InstanceNormalization(channels))).add(nn.CAddTable()).add(normed(channels, nn.Tanh()))
    run(sequential(normed(3, nn.Identity()), net), (2, *run.shape(3)[1:]), dtype)
    assert "loop" in run.kinds


@pytest.mark.parametrize("run", cases(8), indirect=True)
def test_graphs_of_views_and_joins(run, monkeypatch):
    monkeypatch.setattr(recomputation, "_SMALLEST_MASK", 8)
    net, x = graph_of_views(run.rng.integers(1 << 30))
    compiled, x = nn.compile(run.device.move(net)), run.device.put(x)
    compiled.backward(x, map_leaves(lambda y: run.device.put(normal(run.rng, *y.shape), y.dtype), compiled.forward(x)))
    assert run.kinds
