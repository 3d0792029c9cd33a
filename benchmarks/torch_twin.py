"""PyTorch nets with the layers and weights of ours, as peers for benchmarks and tests."""

from typing import Any

import torch

import nn


class _Branches(torch.nn.ModuleList):
    def forward(self, x: Any) -> list[Any]:
        return [branch(x) for branch in self]


class _Sum(torch.nn.Module):
    def forward(self, terms: list[Any]) -> Any:
        return sum(terms[1:], terms[0])


class _Join(torch.nn.Module):
    def forward(self, parts: list[Any]) -> Any:
        return torch.cat(parts, 1)


def twin(module: Any) -> Any:
    if isinstance(module, nn.ConcatTable):
        return _Branches(map(twin, module.modules))
    if isinstance(module, nn.Sequential):
        return torch.nn.Sequential(*map(twin, module.modules))
    layer = _layer(module)
    for name in "weight", "bias", "running_mean", "running_var":
        if (array := getattr(module, name)) is not None:
            getattr(layer, name).data = torch.from_numpy(nn.numpy(array))
    return layer


def _layer(m: Any) -> Any:
    match m:
        case nn.SpatialConvolution() | nn.SpatialDilatedConvolution():
            dilation = (m.dilationH, m.dilationW)
            return torch.nn.Conv2d(m.nInputPlane, m.nOutputPlane, *_window(m), dilation, m.groups, m.bias is not None)
        case nn.SpatialFullConvolution():
            adj = (m.adjH, m.adjW)
            return torch.nn.ConvTranspose2d(m.nInputPlane, m.nOutputPlane, *_window(m), adj, bias=m.bias is not None)
        case nn.SpatialBatchNormalization():
            return torch.nn.BatchNorm2d(m.nOutput, m.eps, m.momentum)
        case nn.SpatialMaxPooling():
            return torch.nn.MaxPool2d(*_window(m), ceil_mode=m.ceil_mode)
        case nn.SpatialAveragePooling():
            return torch.nn.AvgPool2d(*_window(m), m.ceil_mode, m.count_include_pad)
        case nn.Linear():
            return torch.nn.Linear(m.inputSize, m.outputSize, m.bias is not None)
        case nn.Identity():
            return torch.nn.Identity()
        case nn.CAddTable():
            return _Sum()
        case nn.ReLU():
            return torch.nn.ReLU(m.inplace)
        case nn.LeakyReLU():
            return torch.nn.LeakyReLU(m.negval, m.inplace)
        case nn.Tanh():
            return torch.nn.Tanh()
        case nn.Sigmoid():
            return torch.nn.Sigmoid()
        case nn.View() if len(m.size) == 1:
            return torch.nn.Flatten()
        case nn.JoinTable() if m.dimension == 1:
            return _Join()
    raise TypeError(f"there is no PyTorch twin for {m!r}")


def _window(m: Any) -> list[tuple[int, int]]:
    return [(m.kH, m.kW), (m.dH, m.dW), (m.padH, m.padW)]
