"""ResNet-18 on one image, in NumPy and in PyTorch on the CPU: `python -m benchmarks.numpy_resnet`."""

import timeit
from typing import Any

import numpy as np
import torch

import nn
from benchmarks.torch_twin import twin


def _chain(*modules: nn.Module) -> nn.Sequential:
    net = nn.Sequential()
    for module in modules:
        net.add(module)
    return net


def _unit(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    convolution = nn.SpatialConvolution(inputs, outputs, size, size, stride, stride, size // 2).noBias()
    return _chain(convolution, nn.SpatialBatchNormalization(outputs))


def resnet18() -> nn.Sequential:
    net, inputs = _chain(_unit(3, 64, 7, 2), nn.ReLU(True), nn.SpatialMaxPooling(3, 3, 2, 2, 1, 1)), 64
    for outputs in 64, 64, 128, 128, 256, 256, 512, 512:
        stride = outputs // inputs
        branch = _chain(_unit(inputs, outputs, 3, stride), nn.ReLU(True), _unit(outputs, outputs, 3, 1))
        shortcut = _unit(inputs, outputs, 1, stride) if stride > 1 else nn.Sequential()
        net.add(nn.ConcatTable().add(branch).add(shortcut)).add(nn.CAddTable(True)).add(nn.ReLU(True))
        inputs = outputs
    return net.add(nn.SpatialAveragePooling(7, 7)).add(nn.View(512).setNumInputDims(3)).add(nn.Linear(512, 1000))


def _peer(module: Any) -> Any:
    """The same function in PyTorch, for evaluation."""
    parts = [_peer(child) for child in module.modules]

    def in_turn(x: Any) -> Any:
        for part in parts:
            x = part(x)
        return x

    match module:
        case nn.Sequential():
            return in_turn
        case nn.ConcatTable():
            return lambda x: [part(x) for part in parts]
        case nn.CAddTable():
            return lambda terms: terms[0].add_(terms[1])
        case nn.Linear():
            weight, bias = torch.from_numpy(module.weight), torch.from_numpy(module.bias)
            return lambda x: torch.nn.functional.linear(x, weight, bias)
    return twin(module).eval()


def main() -> None:
    net, x = resnet18().evaluate(), nn.normal(np.empty((1, 3, 224, 224), np.float32))
    peer, image = _peer(net), torch.from_numpy(x)
    with torch.no_grad():
        np.testing.assert_allclose(net.forward(x), peer(image).numpy(), atol=1e-6)
        ours, theirs = (
            min(timeit.repeat(f, number=1, repeat=20)) for f in (lambda: net.forward(x), lambda: peer(image))
        )
    print(f"NumPy {ours * 1e3:.0f} ms, PyTorch {theirs * 1e3:.0f} ms on {torch.get_num_threads()} threads")
    print(f"{ours / theirs:.2f}x PyTorch's time; the target is at most 4x")


if __name__ == "__main__":
    main()
