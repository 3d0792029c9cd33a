"""Training that goes on from a checkpoint."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import nn
import pycudnn
from helpers import ROOT, sequential, small_net


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.safetensors"


def train(state, device, steps, step=lambda function: function):
    net, criterion = device.move(state["net"]), device.move(state["criterion"])
    parameters, gradients = net.getParameters()
    x, target, config = device.put(state["x"]), device.put(state["target"]), state["config"]

    def feval(_):
        net.zeroGradParameters()
        loss = criterion.forward(net.forward(nn.normal(x)), target)
        scaler = config.get("lossScaler")
        net.backward(
            x, scaler.backward(criterion, net.output, target) if scaler else criterion.backward(net.output, target)
        )
        return loss, gradients

    update = step(lambda: getattr(nn.optim, state["method"])(feval, parameters, config)[1][0])
    return [float(update()) for _ in range(steps)], nn.numpy(parameters)


def fresh_state(kind):
    nn.manualSeed(1)
    if kind == "lstm":
        net, x = sequential(nn.LSTM(3, 4, 2, False, 0.5, True), nn.View(-1, 4), nn.Linear(4, 5)), np.zeros((2, 2, 3))
    else:
        net, x = small_net().insert(nn.Dropout(0.3), -1), np.zeros((4, 3, 8, 8))
    config = {"learningRate": 0.01, "learningRateDecay": 0.1, "momentum": 0.9}
    if kind == "scaled":
        net.autocast("float16")
        config["lossScaler"] = nn.optim.LossScaler(1024, 2)
    state = {"net": net, "criterion": nn.CrossEntropyCriterion(np.arange(1, 6)), "config": config}
    return state | {"x": x.astype(np.float32), "target": np.arange(4), "method": "sgd" if kind == "sgd" else "adam"}


@pytest.mark.parametrize("kind", ["adam", "sgd", "scaled", "lstm", "captured"])
def test_resumed_training_matches_an_unbroken_run(kind, device, path):
    how = (nn.capture,) if kind == "captured" else ()
    with pycudnn.configure(deterministic=True):
        losses, parameters = train(fresh_state(kind), device, 7, *how)
        first, _ = train(state := fresh_state(kind), device, 3, *how)
        nn.save(path, state | {"random": nn.getRNGState()})
        nn.manualSeed(99)
        state = nn.load(path)
        nn.setRNGState(state["random"])
        second, resumed = train(state, device, 4, *how)
    assert first + second == losses and len(set(losses)) == 7
    np.testing.assert_array_equal(resumed, parameters)


def test_a_wrong_random_state_is_refused():
    for wrong in np.zeros(100, np.uint8), nn.getRNGState()[:-1][:40], 5:
        with pytest.raises(ValueError, match="getRNGState"):
            nn.setRNGState(wrong)


@pytest.mark.gpu
def test_a_file_from_a_gpu_loads_without_one(path):
    train(state := fresh_state("adam"), SimpleNamespace(move=lambda m: m.cuda(), put=pycudnn.asarray), 2)
    nn.save(path, state | {"random": nn.getRNGState()})
    code = f"""if True:
        import sys; sys.modules["cuda"] = None
        import nn
        state = nn.load({str(path)!r})
        nn.setRNGState(state["random"])
        print(state["net"].forward(state["x"]).shape, state["config"]["t"])"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "(4, 5) 2\n"
