"""The nets that are timed. Their weights keep signals level, so that a check of the results means something."""

import math

import nn
from resnet_model import DEPTHS, named_layers, resnet


def resnet50() -> nn.Module:
    net = resnet(*DEPTHS[50], size=224)
    for name, layer in named_layers(net):
        if name.endswith("bn3"):
            layer.weight[...] = 0.1
    return net


def _level(module: nn.Module) -> None:
    if module.weight is not None and module.weight.ndim > 1:
        nn.normal(module.weight, 0.0, math.sqrt(2 * len(module.weight) / module.weight.size))


def vgg16() -> nn.Module:
    """Simonyan and Zisserman, 2014, without dropout."""
    net, planes = nn.Sequential(), 3
    for width, count in (64, 2), (128, 2), (256, 3), (512, 3), (512, 3):
        for _ in range(count):
            net.add(nn.SpatialConvolution(planes, width, 3, 3, 1, 1, 1, 1)).add(nn.ReLU(True))
            planes = width
        net.add(nn.SpatialMaxPooling(2, 2))
    net.add(nn.View(-1).setNumInputDims(3)).add(nn.Linear(512 * 49, 4096)).add(nn.ReLU(True))
    return net.add(nn.Linear(4096, 4096)).add(nn.ReLU(True)).add(nn.Linear(4096, 1000)).apply(_level)


def unet() -> nn.Module:
    """Ronneberger, Fischer and Brox, 2015, with padding and batch norm, from three channels to three."""

    def twice(net: nn.Sequential, planes: int, width: int) -> nn.Sequential:
        for source in planes, width:
            net.add(nn.SpatialConvolution(source, width, 3, 3, 1, 1, 1, 1).noBias())
            net.add(nn.SpatialBatchNormalization(width)).add(nn.ReLU(True))
        return net

    def level(net: nn.Sequential, planes: int, width: int) -> nn.Sequential:
        twice(net, planes, width)
        if width == 1024:
            return net
        below = level(nn.Sequential().add(nn.SpatialMaxPooling(2, 2)), width, 2 * width)
        below.add(nn.SpatialFullConvolution(2 * width, width, 2, 2, 2, 2))
        return twice(net.add(nn.ConcatTable().add(nn.Identity()).add(below)).add(nn.JoinTable(1)), 2 * width, width)

    return level(nn.Sequential(), 3, 64).add(nn.SpatialConvolution(64, 3, 1, 1))
