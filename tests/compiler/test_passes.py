"""After each of the compiler's passes, the interpreter finds in the program what the plain net computes."""

import numpy as np
import pytest

import nn
from compiling import HOPPER_IN_NUMPY
from helpers import close, normal
from nn.compiler.lowering import Lowered
from nn.compiler.schedule import PASSES
from nn.compiler.tracing import Trace
from nn.ir.interpreter import interpret
from nn.layers.trees import leaves, map_leaves
from random_graphs import MODULES, NOT_TRACED, graph_of_views, random_graph
from samples import SAMPLES

pytestmark = pytest.mark.filterwarnings("ignore:.*batch of one")

SCALE = 0.5
#: The nets are in float64, but the rules for 16 bits apply to them here, and some keep float32 on the way.
TOLERANCE = 1e-5


def arrays_of(net):
    return [slot.value for module in net.listModules() for slot in module._slots.values() if slot.value is not None]


def results(net, x, rng):
    """Of one step: the gradOutput; and the outputs, the gradInputs and all of the modules' arrays afterwards."""
    nn.manualSeed(1)
    own = nn.numpy(x)
    output = nn.numpy(net.forward(own))
    dy = map_leaves(lambda y: rng.standard_normal(y.shape).astype(y.dtype), output)
    gradInput = nn.numpy(net.backward(own, dy, SCALE))
    return dy, (leaves(output), leaves(gradInput), nn.numpy(arrays_of(net)))


def assert_each_pass_agrees(net, x, rng):
    dy, (outputs, gradInputs, arrays) = results(net.clone(), x, rng)
    lowered = Lowered(net, x)
    inputs = dict(zip(leaves(lowered.input), leaves(x)))
    trace = Trace(lowered, 0, inputs, None, True)
    assert trace.leaves == lowered.leaves
    if not trace.leaves:
        return None  # it only routes
    given, wanted, gradients, routed = {trace.scale: SCALE}, {}, {}, iter(zip(outputs, leaves(dy)))
    for wire in leaves(lowered.output):
        for place, value in enumerate(leaves(trace.outputs.get(wire, wire))):
            wanted[value], gradient = next(routed)
            gradients[wire, place] = gradients.get((wire, place), 0) + gradient
    for wire, tree in trace.gradOutputs.items():
        given |= {value: gradients[wire, place] for place, value in enumerate(leaves(tree))}
    given |= {value: inputs[wire] for wire, value in trace.inputs.items()}
    for wire, gradient in zip(inputs, gradInputs):
        wanted.pop(wire, None)
        if wire in trace.gradInputs:
            wanted[trace.gradInputs[wire]] = gradient - gradients.get((wire, 0), 0)
    program = trace.program
    for step in (lambda program, _: program, *PASSES):
        nn.manualSeed(1)
        stored = interpret(program := step(program, HOPPER_IN_NUMPY), given)
        changed = {id(target.array): array for target, array in stored.items()}
        close([stored[value] for value in wanted], [*wanted.values()], TOLERANCE)
        close([changed.get(id(array), array) for array in arrays_of(net)], arrays, TOLERANCE)
    return program


@pytest.mark.parametrize("mode", ["training", "evaluate"])
@pytest.mark.parametrize("name", [name for name in MODULES if name not in NOT_TRACED])
def test_each_class(name, mode, rng):
    net = getattr(SAMPLES[name].make().double(), mode)()
    assert_each_pass_agrees(net, *SAMPLES[name].arguments(), rng)


@pytest.mark.parametrize(
    ("window", "shuffled"),
    [((2, 2, 2, 2), True), ((3, 2, 3, 2), True), ((2, 2, 2, 2, 0, 0, 1, 0), False), ((2, 2, 2, 2, 1, 1), False)],
)
def test_a_transposed_convolution_is_a_pixel_shuffle_if_its_windows_tile_the_result(window, shuffled, rng):
    net, x = nn.SpatialFullConvolution(16, 8, *window).double(), rng.standard_normal((2, 16, 3, 5))
    program = assert_each_pass_agrees(net, x, rng)
    assert any(node.op == "transpose" and len(node.output.shape) == 6 for node in program.nodes) == shuffled


@pytest.mark.parametrize(
    ("pooling", "image", "is_map"),
    [
        (nn.SpatialMaxPooling(2, 2), (4, 6), True),
        (nn.SpatialMaxPooling(3, 2), (4, 6), True),
        (nn.SpatialMaxPooling(1, 1), (3, 3), True),
        (nn.SpatialMaxPooling(2, 2), (2, 2), True),
        (nn.VolumetricMaxPooling(2, 2, 2), (2, 4, 6), True),
        (nn.SpatialMaxPooling(2, 2), (4, 7), False),
        (nn.SpatialMaxPooling(2, 2).ceil(), (4, 7), False),
        (nn.SpatialMaxPooling(3, 3, 2, 2, 1, 1), (4, 6), False),
    ],
)
def test_the_gradient_of_max_pooling_is_a_map_if_its_windows_tile_the_image(pooling, image, is_map, rng):
    x = rng.integers(3, size=(2, 8, *image)).astype(float)  # with ties
    program = assert_each_pass_agrees(pooling.double(), x, rng)
    assert any(node.op == "max_pool_backward" for node in program.nodes) != is_map


@pytest.mark.parametrize("planes", [3, 8])
@pytest.mark.parametrize(("window", "width"), [((7, 7, 1, 1, 3, 3), 12), ((5, 3, 2, 1, 1, 0), 14), ((9, 1), 14)])
def test_a_wide_filter_of_few_planes_gives_several_pixels_at_once(window, width, planes, rng):
    net, x = nn.SpatialConvolution(16, planes, *window).double(), rng.standard_normal((2, 16, 5, width))
    program = assert_each_pass_agrees(net, x, rng)
    assert [node.op for node in program.nodes if "blocks" in node.op].count("fused.to_blocks") == 2


@pytest.mark.parametrize("make", [random_graph, graph_of_views])
@pytest.mark.parametrize("seed", range(16))
def test_random_graphs(make, seed, rng):
    assert_each_pass_agrees(*make(seed), rng)


@pytest.mark.parametrize("make", [random_graph, graph_of_views])
@pytest.mark.parametrize("seed", range(16, 28))
def test_random_graphs_when_fused(device, make, seed, rng, every_rule, hostile):
    """The passes that come after placement have no program to interpret, so here the launches run."""
    net, x = make(seed)
    plain, compiled = device.move(net.clone()), nn.compile(device.move(net), retain=seed % 2 == 0)
    found = []
    for each in plain, compiled:
        nn.manualSeed(1)
        rng, own = np.random.default_rng(seed), device.put(x)
        output = nn.numpy(each.forward(own))
        dy = map_leaves(lambda y, rng=rng: device.put(normal(rng, *y.shape), y.dtype), output)
        found.append([output, nn.numpy(each.backward(own, dy, SCALE)), nn.numpy(arrays_of(each))])
    close(found[1], found[0], TOLERANCE)
