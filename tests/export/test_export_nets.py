"""Every class, and whole nets, in ONNX Runtime and in PyTorch."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import nn
from helpers import DATA
from nn.layers.trees import leaves, map_leaves
from samples import SAMPLES

torch, _ = pytest.importorskip("torch"), pytest.importorskip("onnxruntime")

from exported import agree, check_onnx, check_outputs, check_training, outputs_of, run, session_of, tensors_of  # noqa: E402
from torch_nets import NETS, case  # noqa: E402

#: The suite takes a third of the classes and nets, and NN_EXPORT_ALL the rest too.
EVERY = 1 if "NN_EXPORT_ALL" in os.environ else 3
MODULES = [name for name, sample in SAMPLES.items() if isinstance(sample.make(), nn.Module)]
REFUSED = ["FlowProjection", "DepthFlowProjection", "MaskedSelect"]
DRAWS_IN_EVALUATION = ["Random", "GenNoise", "SpatialFractionalMaxPooling", "VolumetricFractionalMaxPooling"]
#: Their backward passes are not the derivatives of their forward passes, as the manual says.
OWN_GRADIENTS = [
    "Kmeans",
    "SparseLinear",
    "IndexLinear",
    "SpatialNormalization",
    "CriterionTable",
    "ModuleFromCriterion",
]
FIXED_BATCH = ["ExpectSizes", "IndexLinear", "SparseLinear"]
TORCH7 = DATA / "torch7"
RECORDED = [case for case in json.loads((TORCH7 / "t7.json").read_text()) if case["kind"] == "model"]


def blurred(tree, seed):
    """Without ties, at which a gradient is a matter of convention."""
    rng = np.random.default_rng(seed)
    return map_leaves(lambda x: x + 1e-3 * rng.random(x.shape) if x.dtype.kind == "f" else x, tree)


def doubled(tree):
    return map_leaves(lambda x: np.concatenate([x, x[::-1] / 2]), tree)


@pytest.mark.filterwarnings("ignore:axis .* is fixed")
@pytest.mark.parametrize("name", [name for name in MODULES if name not in REFUSED + DRAWS_IN_EVALUATION][::EVERY])
def test_a_class(name, tmp_path):
    sample = SAMPLES[name]
    net, (example, other) = sample.make().double(), (blurred(sample.arguments(n)[0], n) for n in (3, 2))
    other = blurred(example, 0) if name in FIXED_BATCH else other
    check_onnx(tmp_path / "net.onnx", net, example, other)
    model = nn.toTorch(net, example)
    check_outputs(model, net, other, 1e-6)
    if name not in OWN_GRADIENTS:
        check_training(*((model, net) if sample.random else (model.train(), net.training())), other)


@pytest.mark.parametrize("name", REFUSED)
def test_a_class_that_cannot_go_out(name, tmp_path):
    net, example = nn.Sequential().add(nn.Identity()).add(SAMPLES[name].make()).double(), SAMPLES[name].arguments()[0]
    for export in nn.toTorch, lambda *arguments: nn.saveOnnx(tmp_path / "net.onnx", *arguments):
        with pytest.raises(ValueError, match=rf"cannot export nn\.{name}.* at '1': "):
            export(net, example)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("case", RECORDED[::EVERY], ids=lambda case: case["name"])
def test_a_recorded_model(case, tmp_path):
    net, arrays = nn.load(TORCH7 / case["file"]), np.load(TORCH7 / case["arrays"])
    for key in case["path"]:
        net = net[key]
    example = map_leaves(lambda name: arrays[name].astype(net._place[1]), case["input"])
    check_onnx(tmp_path / "net.onnx", net, example, doubled(example))
    check_outputs(nn.toTorch(net, example), net, doubled(example), 1e-5)


@pytest.mark.filterwarnings("ignore:axis .* (is fixed|must differ)")
@pytest.mark.parametrize("name", NETS[::EVERY])
def test_an_imported_net(name, tmp_path):
    original, shapes = case(name)
    arrays = [np.random.default_rng(place).normal(size=shape) for place, shape in enumerate(shapes)]
    example = arrays if len(arrays) > 1 else arrays[0]
    net = nn.fromTorch(original.double(), *tensors_of(example))
    model = nn.toTorch(net, example)
    assert dict(model.named_parameters()).keys() == dict(original.named_parameters()).keys()
    check_training(model, net, doubled(example))
    nn.saveOnnx(tmp_path / "net.onnx", net, example)
    other = doubled(doubled(example))
    agree(run(session_of(tmp_path / "net.onnx"), other), outputs_of(net.evaluate(), other), 1e-4)
    check_outputs(model.eval(), net, other, 1e-9)


@pytest.mark.skipif(not os.environ.get("NN_WILD_FILES"), reason="needs NN_WILD_FILES")
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("nn8000.cv", [(1, 3, 16, 16)]),
        ("xor_model.net", [(1, 2)]),
        ("modelTemp.t7", [(1, 11, 13, 3, 4)]),
        ("small/gmodule_with_linear_identity.t7", [(1, 1), (1, 2)]),
    ],
)
def test_another_persons_model(name, shapes, tmp_path):
    net = nn.load(Path(os.environ["NN_WILD_FILES"], name))
    arrays = [np.random.default_rng(0).random(shape).astype(net._place[1]) for shape in shapes]
    example = arrays if len(arrays) > 1 else leaves(arrays)[0]
    check_onnx(tmp_path / "net.onnx", net, example, doubled(example), tolerance=1e-4)
    check_outputs(nn.toTorch(net, example), net, doubled(example), 1e-4)
