"""What is launched, in how much memory, and how planning grows with the net."""

import cProfile
import inspect
import pstats
import sys

import numpy as np
import pytest

import nn
from helpers import branches, close, convolution, normal, passes, sequential, small_net, unit
from nn.compiler.executable import Executable
from planning import kernels_of, planned

pytestmark = pytest.mark.usefixtures("untimed")


def launches(net, shape, dtype="bfloat16", **options):
    _, executables = planned(getattr(net, dtype)(), shape, dtype, **options)
    return [launch for executable in executables for launch in executable.launches]


# retain=False


@pytest.mark.parametrize("mode", ["training", "evaluate"])
def test_without_retain_a_backward_pass_is_the_last(device, rng, every_rule, hostile, mode):
    net = getattr(device.move(small_net()), mode)()
    retaining, frugal = nn.compile(net.clone()), nn.compile(net, retain=False)
    for _ in range(3):
        x, dy = device.put([normal(rng, 4, 3, 8, 8), normal(rng, 4, 5)])
        want = passes(retaining, x, dy)
        close(passes(frugal, x, dy), want, 1e-5)
        for method in frugal.backward, frugal.updateGradInput, frugal.accGradParameters:
            with pytest.raises(ValueError, match="retain=False"):
                method(x, dy)
        close([frugal.output, frugal.gradInput, frugal.parameters()[1]], want, 1e-5)
    frugal.zeroGradParameters()
    frugal.forward(x)
    frugal.updateGradInput(x, dy)
    frugal.accGradParameters(x, dy)
    close([frugal.gradInput, frugal.parameters()[1]], want[1:], 1e-5)


def test_without_retain_the_backward_pass_takes_less_memory():
    net = sequential(*(unit(64, 64, 3) for _ in range(4)), nn.SpatialAdaptiveAveragePooling(1, 1)).bfloat16()
    frugal, retaining = (planned(net, (32, 64, 56, 56), "bfloat16", retain=retain)[1][1] for retain in (False, True))
    assert frugal.transient <= retaining.transient - 32 * 64 * 56 * 56 * 2


def test_a_layer_that_is_not_traced_does_not_end_the_sharing_of_memory(rng):
    class Own(nn.Identity):
        def updateOutput(self, input):
            return input

    def transient(blocks):
        layers = (sequential(convolution(4, 32), nn.SiLU(), convolution(32, 4), Own()) for _ in range(blocks))
        net = nn.compile(sequential(*layers).evaluate())
        net.forward(normal(rng, 2, 4, 8, 8))
        arrays = [(name, a) for storage in net._plans.storage.values() for name, a in storage._buffers.items()]
        return sum(array.nbytes for name, array in arrays if not name.startswith("output"))

    assert transient(8) == transient(1) > 0


# frozen=True


def test_a_frozen_net_never_mixes_old_and_new_weights(device, request):
    for rules in "untimed", "every_rule":
        request.getfixturevalue(rules)
        for autocast in None, "float16":
            layer = nn.Linear(8, 8)
            layer.weight, layer.bias = np.eye(8), np.zeros(8)
            net = nn.compile(device.move(layer, "float32").autocast(autocast).evaluate(), frozen=True)
            close(net.forward(ones := device.put(np.ones((8, 8)), "float32")), np.ones((8, 8)))
            layer.weight[...], layer.bias[...] = device.put(2 * np.eye(8), "float32"), 10
            close(net.forward(ones), np.ones((8, 8)))
            close(net.clearState().forward(ones), np.full((8, 8), 12))


@pytest.mark.parametrize("middle", [lambda: nn.LSTM(4, 4), lambda: nn.Sequencer(nn.FastLSTM(4, 4))])
def test_nor_does_one_with_a_layer_that_is_not_traced(device, rng, middle):
    plain = device.move(sequential(nn.Linear(4, 4), middle(), nn.Sum(0), nn.Linear(4, 2)), "float32").evaluate()
    net, x = nn.compile(plain, frozen=True), device.put(normal(rng, 3, 2, 4), "float32")
    old = nn.numpy(net.forward(x))
    for parameter in plain.parameters()[0]:
        parameter *= 2
    close(net.forward(x), old, 1e-4)
    close(plain.forward(x), plain.clone().forward(x), 1e-4)
    close(nn.numpy(net.forward(x[:2])), plain.forward(x[:2]), 1e-4)


def test_a_frozen_net_keeps_the_states_of_its_recurrent_layers(device, rng):
    lstm = device.move(nn.LSTM(4, 4, rememberStates=True), "float32").evaluate()
    net, x = nn.compile(sequential(lstm).evaluate(), frozen=True), device.put(normal(rng, 3, 2, 4), "float32")
    whole = nn.numpy(net.forward(x))
    close(lstm.hiddenOutput, whole[-1:], 1e-4)
    lstm.resetStates()
    net.forward(x[:2])
    close(net.forward(x[2:]), whole[2:], 1e-4)


def test_a_frozen_net_takes_a_state_dict_that_is_loaded_into_it(rng):
    net, other, x = nn.compile(nn.Linear(4, 2).evaluate(), frozen=True), nn.Linear(4, 2), normal(rng, 3, 4)
    net.forward(x)
    close(net.loadStateDict(other.stateDict()).forward(x), other.forward(x), 1e-6)


def test_unfreezing_between_the_passes_is_refused(rng):
    net, x = nn.compile(sequential(nn.Linear(4, 4).freeze(), nn.Linear(4, 2))), normal(rng, 3, 4)
    y = net.forward(x)
    with pytest.raises(ValueError, match="with the same modules frozen"):
        net.unfreeze().backward(x, y)


def test_a_frozen_net_prepares_its_weights_once(device, rng, every_rule, monkeypatch):
    ran, run = [], Executable.run
    monkeypatch.setattr(Executable, "run", lambda self, *arguments: ran.append(self) or run(self, *arguments))
    net = nn.compile(device.move(small_net().insert(nn.PReLU(8), 3)).autocast("float16").evaluate(), frozen=True)
    for _ in range(3):
        net.forward(device.put(normal(rng, 4, 3, 8, 8)))
    prepare, forward, *later = ran
    assert later == [forward] * 2 and any(prepare.arrays) and not any(forward.arrays)
    assert not [launch.kind for launch in forward.launches if "weights" in launch.kind]


def widening(groups):
    """Its second convolution is depthwise, or else 1x1 with a residual."""
    second = nn.SpatialConvolution(64, 64, 3, 3, 1, 1, 1, 1, 64) if groups else nn.SpatialConvolution(64, 16, 1, 1)
    wide = sequential(nn.SpatialConvolution(16, 64, 1, 1), nn.GELU(), second, nn.Tanh())
    return (wide if groups else sequential(branches(wide, nn.Identity()), nn.CAddTable())).evaluate()


def test_in_inference_a_wide_activation_is_made_for_half_of_the_batch_at_a_time():
    def plan(images, **options):
        return planned(widening(False).half(), (images, 16, 256, 256), "float16", **options)[1][0]

    image = 64 * 256 * 256 * 2
    assert plan(64, frozen=True).transient == 32 * image
    assert [plan(images, frozen=True).transient for images in (16, 63)] == [16 * image, 63 * image]
    assert not any("half" in launch.kind for launch in plan(64).launches)


@pytest.mark.parametrize("groups", [False, True])
@pytest.mark.parametrize("images", [2, 6])
def test_the_halves_of_the_batch_give_the_whole_result(device, rng, every_rule, hostile, groups, images):
    net, x = widening(groups).half().double(), normal(rng, images, 16, 9, 7, dtype="float16").astype(float)
    frozen = nn.compile(device.move(net.clone(), "float16"), frozen=True)
    close(frozen.forward(device.put(x, "float16")), net.forward(x), 5e-3)
    assert str(frozen).count("half of the batch") == 4 or frozen._target(frozen._place[0]).architecture != 90


def test_a_frozen_net_repacks_no_filter_as_it_runs():
    layer, computed = convolution(32, 32, 5).bfloat16(), nn.Constant(np.ones((32, 32 * 25), "bfloat16"))
    layer._slots["weight"].value = np.ascontiguousarray(layer.weight)  # as PyTorch's lie
    filters = branches(nn.Identity(), sequential(computed, nn.Tanh(), nn.View(32, 32, 5, 5)))
    found = launches(sequential(layer, filters, nn.Convolve()).evaluate(), (8, 32, 16, 16), frozen=True)
    assert [launch.operands[2].steps[1] for launch in found if launch.flops] == [1, 1]


# Joins


def dense_block(layers, channels=64, growth=32):
    net = sequential(convolution(channels, channels))
    for width in range(channels, channels + layers * growth, growth):
        norm = sequential(nn.SpatialBatchNormalization(width), nn.ReLU())
        net.add(nn.Concat(1).add(nn.Identity()).add(sequential(norm, unit(width, 128), convolution(128, growth, 3))))
    return net.add(convolution(channels + layers * growth, 64))


def inception():
    towers = nn.Concat(1).add(unit(64, 32)).add(sequential(unit(64, 64), unit(64, 96, 3)))
    return sequential(unit(64, 64), towers.add(sequential(nn.SpatialMaxPooling(3, 3, 1, 1, 1, 1))), unit(192, 64))


def split_in_two():
    halves = nn.ParallelTable().add(unit(64, 64)).add(sequential(unit(64, 64, 3, 64)))
    return sequential(unit(64, 128), nn.Split((64, 64), 1), halves, nn.JoinTable(1), unit(128, 64))


def test_the_halves_of_a_split_are_joined_where_they_lie():
    parts = branches(nn.SelectTable(0), nn.SelectTable(1), sequential(nn.SelectTable(1), unit(64, 64)))
    net = sequential(unit(64, 128), nn.Split((64, 64), 1), parts, nn.JoinTable(1), unit(192, 64)).evaluate()
    assert "copy" not in [launch.kind for launch in launches(net, (32, 64, 56, 56), frozen=True)]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("make", [lambda: dense_block(3), inception, split_in_two], ids=["dense", "towers", "split"])
def test_joins_and_splits_copy_nothing(make, frozen):
    found = launches(make().evaluate() if frozen else make(), (32, 64, 56, 56), frozen=frozen)
    assert not [launch.layers for launch in found if launch.kind == "copy"]


def test_a_join_of_images_shaped_channels_last_is_not_transposed():
    mixed = sequential(nn.Transpose([1, 3], [2, 3]), convolution(32, 32, 3, 32), nn.Transpose([2, 3], [1, 3]))
    halves = sequential(nn.Split((32, 32), 3), nn.ParallelTable().add(nn.Tanh()).add(mixed), nn.JoinTable(3))
    net = sequential(convolution(64, 64), nn.Transpose([2, 3], [1, 3]), nn.Linear(64, 64), halves, nn.Linear(64, 64))
    found = launches(net.add(nn.Transpose([1, 3], [2, 3])).add(nn.Tanh()), (32, 64, 56, 56))
    assert not [launch.layers for launch in found if launch.kind == "copy"]


def test_cudnn_is_given_one_packed_copy_of_a_slice():
    """As in a U-Net, where both gradients of the transposed convolution read a part of the join's."""
    up = sequential(nn.SpatialMaxPooling(2, 2), nn.SpatialFullConvolution(64, 64, 2, 2, 2, 2))
    net = sequential(unit(64, 64), nn.Concat(1).add(nn.Identity()).add(up), unit(128, 64, 5))
    every = launches(net, (32, 64, 56, 56))
    found = [launch for launch in every if launch.operator.startswith("convolution_")]
    images = [region for launch in found for region in launch.regions if region.shape == (32, 64, 56, 56)]
    assert all(region.steps[3] == 64 for region in images)
    forward, data, filter = (launch for launch in every if launch.flops and launch.layers == (up[1],))
    assert data in found and filter in found
    assert data.regions[1] == filter.regions[1] != forward.regions[0]


def test_a_chain_of_joins_is_one_buffer():
    schedule, _ = planned(dense_block(6).bfloat16(), (32, 64, 56, 56), "bfloat16")
    channels = [buffer.nbytes // (32 * 56 * 56 * 2) for buffer in schedule.kept.offsets]
    assert [count for count in channels if count not in (0, 128)] == [64 + 6 * 32]  # 128 is the layers' inner width


# Fusion


@pytest.mark.parametrize("activation", [nn.ReLU6, nn.SiLU, nn.GELU, nn.HardSwish, nn.Mish, nn.ELU, nn.Tanh])
def test_any_activation_fuses_with_its_neighbours(activation):
    gate = sequential(nn.SpatialAdaptiveAveragePooling(1, 1), convolution(192, 192), nn.Sigmoid())
    inner = sequential(unit(32, 192, 1, 1, activation), unit(192, 192, 3, 192, activation))
    inner.add(branches(nn.Identity(), gate)).add(nn.CMulTable(broadcast=True)).add(unit(192, 32, 1, 1, nn.Identity))
    net = sequential(branches(inner, nn.Identity()), nn.CAddTable(), activation()).evaluate()
    large = [launch.kind for launch in launches(net, (32, 32, 56, 56), frozen=True) if launch.nbytes > 1 << 20]
    assert len(large) == 3 and all(kind.startswith("our convolution") for kind in large)


@pytest.mark.parametrize("frozen", [False, True])
def test_stacked_branches_are_summed_by_a_map_in_their_own_layout(frozen):
    stacked = branches(*(unit(64, 64, size).add(nn.Unsqueeze(1)) for size in (1, 3)))
    net = sequential(stacked, nn.JoinTable(1), nn.Square(), nn.Sum(1), convolution(64, 64))
    found = launches(net.evaluate() if frozen else net, (32, 64, 56, 56), frozen=frozen)
    loops = [launch for launch in found if launch.operator in ("fused.loop", "fused.copy") and launch.nbytes > 1 << 20]
    assert all(region.steps[-1] <= 1 for launch in loops for region in launch.regions)
    assert not any(launch.kind == "reduction" and isinstance(launch.layers[-1], nn.Sum) for launch in loops)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_shortcut_joins_the_product_that_it_is_added_to(stride):
    shortcut = sequential(nn.SpatialConvolution(64, 256, 1, 1, stride, stride), nn.SpatialBatchNormalization(256))
    main = sequential(nn.SpatialMaxPooling(stride, stride), unit(64, 256, 1, 1, nn.Identity))
    net = sequential(branches(shortcut, main), nn.CAddTable(), nn.ReLU()).evaluate()
    kinds = [launch.kind for launch in launches(net, (64, 64, 56, 56), frozen=True) if "convolution" in launch.kind]
    assert kinds == ["our convolution forward, epilogue"]


def test_a_small_mask_is_not_fused_with_the_sums_over_an_image(device, rng):
    """The gate's mask has a bit for each channel of an image, which such a kernel would not walk along its rows."""
    gate = sequential(nn.SpatialAdaptiveAveragePooling(1, 1), nn.SpatialConvolution(256, 256, 1, 1), nn.HardSigmoid())
    gate[1].weight *= 40  # so that some gates are saturated
    net = sequential(unit(256, 256, 1, 1, nn.HardSwish), branches(nn.Identity(), gate), nn.CMulTable(broadcast=True))
    net = device.move(net.add(convolution(256, 8)), "float64")
    x, dy = device.put([normal(rng, 4, 256, 4, 4), normal(rng, 4, 8, 4, 4)], "float64")
    close(passes(nn.compile(net.clone()), x, dy), passes(net, x, dy), 1e-10)


def test_the_mask_of_a_mean_over_the_image_is_made_by_another_kernel(device, rng):
    net = device.move(sequential(nn.Tanh(), nn.Mean(1), nn.Threshold(0.1, 2), nn.Sum(1)), "float64")
    x, dy = device.put([normal(rng, 8, 20, 64), normal(rng, 8)], "float64")
    close(passes(nn.compile(net.clone()), x, dy), passes(net, x, dy), 1e-10)


# Growth


def calls_to_compile(net, x):
    """Python's count of calls stands for the time, and is the same on a busy machine."""
    compiled = nn.compile(net)
    with cProfile.Profile() as profile:
        compiled.backward(x, compiled.forward(x))
    return pstats.Stats(profile).total_calls


SHAPES = {
    "sum": lambda n: sequential(branches(*(nn.MulConstant(k + 2) for k in range(n))), nn.CAddTable()),
    "table": lambda n: branches(*(nn.MulConstant(k + 2) for k in range(n))),
    "join": lambda n: sequential(branches(*(nn.Linear(4, 1) for _ in range(n))), nn.JoinTable(1)),
    "chain": lambda n: sequential(*(nn.SoftPlus() for _ in range(n))),
    "residuals": lambda n: sequential(
        *(sequential(branches(nn.Linear(4, 4), nn.Identity()), nn.CAddTable(), nn.Tanh()) for _ in range(n))
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_compile_time_is_linear(shape, rng):
    few, many = (calls_to_compile(SHAPES[shape](count), normal(rng, 2, 4)) for count in (50, 150))
    assert many < 4 * few


def test_a_long_chain_is_planned_without_recursion():
    net, limit = sequential(*(nn.BatchNormalization(4) for _ in range(30))), sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 60)
    try:
        assert launches(net, (2, 4))
    finally:
        sys.setrecursionlimit(limit)


def test_source_size_is_linear():
    def size(count):
        net = sequential(nn.Mul(), *(nn.SoftPlus() for _ in range(count)))
        return sum(len(kernel.source) for kernel in kernels_of(launches(net, (64, 1024))))

    assert size(8) < 8 * size(1) and size(32) < 4.6 * size(8)


# More than 2**31 elements


@pytest.mark.parametrize("frozen", [False, True])
def test_huge_tensors_get_wide_indices(frozen):
    def found(batch):
        net = sequential(unit(64, 64, 1, 1, nn.SiLU), unit(64, 64, 3, 64), unit(64, 64, 5), nn.Tanh())
        return launches(net.evaluate() if frozen else net, (batch, 64, 256, 256), frozen=frozen)

    assert any("our convolution" in launch.kind for launch in found(256))
    assert not any("our convolution" in launch.kind or "epilogue" in launch.kind for launch in found(513))
    for batch, index in (256, "int"), (513, "i64"):
        loops = kernels_of(each for each in found(batch) if each.operator == "fused.loop" and each.nbytes > 1 << 30)
        assert loops and all(f"typedef {index} I;" in kernel.source for kernel in loops)
