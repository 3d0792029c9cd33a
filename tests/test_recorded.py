"""Results recorded from Torch7 and from the operators' original programs."""

import json

import numpy as np
import pytest

import nn
from helpers import DATA, close
from nn.arrays import allocate, device_of, operators
from pycudnn.window import Window

TORCH7, OPERATORS = DATA / "torch7", DATA / "operators"


class ELU(nn.Module):
    """Some recorded containers hold layers that nn lacks. They are written here as a user would."""

    def updateOutput(self, input):
        return np.where(input > 0, input, np.expm1(input))

    def updateGradInput(self, input, gradOutput):
        return np.where(input > 0, gradOutput, gradOutput * (self.output + 1))


class SelectTable(nn.Module):
    def __init__(self, luaIndex):
        self.index = luaIndex - 1

    def updateOutput(self, input):
        return input[self.index]

    def updateGradInput(self, input, gradOutput):
        return [gradOutput if index == self.index else np.zeros_like(x) for index, x in enumerate(input)]


def cases(kind):
    everything = json.loads((TORCH7 / f"{kind}.json").read_text())
    if kind == "optim":
        chosen = [case for case in everything if hasattr(nn.optim, case["method"])]
    else:
        chosen = [case for case in everything if hasattr(nn, case["name"].split("__")[0])]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["name"])


def build(value, arrays):
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return arrays[value["tensor"]]
    if "storage" in value:
        return tuple(value["storage"])
    name, args = value["class"].removeprefix("nn."), [build(arg, arrays) for arg in value.get("args", [])]
    if name == "ClassNLLCriterion" and len(args) == 3:
        args[2] -= 1
    made = (getattr(nn, name, None) or globals()[name])(*args)
    for method, *args in value.get("calls", []):
        getattr(made, method)(*(build(arg, arrays) for arg in args))
    for field, setting in (value.get("fields") or {}).items():
        setattr(made, field, setting)
    return made


def tree(names, arrays):
    return [tree(name, arrays) for name in names] if isinstance(names, list) else arrays[names]


PRECISIONS = pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-11), ("float32", 1e-5)])


@cases("modules")
@PRECISIONS
def test_module(case, device, dtype, tolerance):
    arrays = np.load(TORCH7 / case["file"])
    module = device.move(build(case, arrays), dtype)
    for parameter, name in zip(module.parameters()[0], case.get("parameters", []), strict=True):
        assert parameter.shape == arrays[name].shape
        parameter[...] = arrays[name]
    norms = [inner for inner in module.listModules() if inner.running_mean is not None]
    for norm, names in zip(norms, case.get("buffersBefore", []), strict=True):
        norm.running_mean, norm.running_var = arrays[names["running_mean"]], arrays[names["running_var"]]
    input, gradOutput = (device.put(tree(case[role], arrays), dtype) for role in ("input", "gradOutput"))
    module.zeroGradParameters()
    close(module.forward(input), tree(case["output"], arrays), tolerance)
    close(module.backward(input, gradOutput, case["scale"]), tree(case["gradInput"], arrays), tolerance)
    close(module.parameters()[1], tree(case.get("gradParameters", []), arrays), tolerance)
    for norm, names in zip(norms, case.get("buffersAfter", []), strict=True):
        close(
            [norm.running_mean, norm.running_var],
            tree([names["running_mean"], names["running_var"]], arrays),
            tolerance,
        )


@cases("criteria")
@PRECISIONS
def test_criterion(case, device, dtype, tolerance):
    arrays = np.load(TORCH7 / case["file"])
    criterion = device.move(build(case, arrays), dtype)
    target = arrays[case["target"]] - isinstance(criterion, nn.ClassNLLCriterion | nn.CrossEntropyCriterion)
    input, target = (
        device.put(arrays[case["input"]], dtype),
        device.put(target, dtype) if target.ndim else float(target),
    )
    close(criterion.forward(input, target), arrays[case["output"]], tolerance)
    close(criterion.backward(input, target), arrays[case["gradInput"]], tolerance)


@cases("optim")
@PRECISIONS
def test_optimiser(case, device, dtype, tolerance):
    arrays = np.load(TORCH7 / case["file"])
    config = {
        key: device.put(arrays[value["tensor"]], dtype) if isinstance(value, dict) else value
        for key, value in case["config"].items()
    }
    x = device.put(arrays["x0"], dtype)
    for gradient, want in zip(arrays["grads"], arrays["x"], strict=True):
        returned, losses = getattr(nn.optim, case["method"])(lambda _, g=gradient: (7, device.put(g, dtype)), x, config)
        assert returned is x and losses == [7]
        close(x, want, tolerance)


def operator_cases(op):
    chosen = [case for case in json.loads((OPERATORS / "index.json").read_text())["cases"] if case["op"] == op]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["name"])


@operator_cases("full_convolution")
def test_full_convolution(case, device):
    arrays, arguments = np.load(OPERATORS / case["file"]), dict(case["params"])
    scale, has_bias = arguments.pop("scale"), arguments.pop("bias")
    layer = device.move(nn.SpatialFullConvolution(**arguments))
    layer.weight, layer.gradWeight = arrays["weight"], arrays["gradWeight_before"]
    layer.bias, layer.gradBias = (arrays["bias"], arrays["gradBias_before"]) if has_bias else (None, None)
    input = device.put(arrays["input"])
    layer.forward(input)
    layer.backward(input, device.put(arrays["gradOutput"]), scale)
    for name in case["expected"]:
        close(getattr(layer, name), arrays[name], case["tol"])


@operator_cases("max_pool_nhwc")
def test_max_pooling_operator(case, device):
    arrays = np.load(OPERATORS / case["file"])
    window = Window(*[(case["params"][name],) * 2 for name in ("kernel", "stride", "pad", "dilation")])
    x, dy = (device.put(arrays[name]).transpose(0, 3, 1, 2) for name in ("input", "gradOutput"))
    y, dx, ops = np.empty_like(dy), np.empty_like(x), operators(x)
    winners = allocate(y.shape, np.dtype(np.uint8), device_of(x))
    ops.max_pool_forward(y, winners, x, window)
    ops.max_pool_backward(dx, dy, winners, window)
    close([y.transpose(0, 2, 3, 1), dx.transpose(0, 2, 3, 1)], [arrays["output"], arrays["gradInput"]])
