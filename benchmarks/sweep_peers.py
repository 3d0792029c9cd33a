"""What a PyTorch user would write for the layers that PyTorch has no one function for."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F


class Recurrent:
    """One of PyTorch's recurrent modules, which keeps its own parameters. With `batches` the input is packed."""

    def __init__(self, make: Callable[..., Any], *sizes: int, batches: list[int] | None = None, **options: Any) -> None:
        self.make = lambda device: make(*sizes, device=device, **options)
        self.batches = batches and torch.tensor(batches)

    def load(self, weight: Any) -> list[Any]:
        """Make the module from our flat weight, and return its parameters in that order: matrices, then biases."""
        self.module = self.make(weight.device)
        parameters = sorted(self.module.parameters(), key=lambda parameter: -parameter.ndim)
        for parameter, values in zip(parameters, weight.detach().split([p.numel() for p in parameters])):
            parameter.detach().copy_(values.view_as(parameter))
        return parameters

    def __call__(self, x: Any) -> Any:
        if self.batches is None:
            return self.module(x)[0]
        return self.module(torch.nn.utils.rnn.PackedSequence(x, self.batches))[0].data


def batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any) -> Any:
    return F.batch_norm(x, mean, variance, weight, bias, training=True)


def temporal_convolution(x: Any, weight: Any, bias: Any) -> Any:
    """As a channels-last image of one row, which spares PyTorch the copies of conv1d."""
    filters = weight.view(len(weight), 1, -1, x.shape[2]).permute(0, 3, 1, 2)
    return F.conv2d(x[:, None].permute(0, 3, 1, 2), filters, bias).permute(0, 2, 3, 1).squeeze(1)


def connected_convolution(x: Any, weight: Any, bias: Any, sources: Any, targets: Any) -> Any:
    dense = weight.new_zeros(len(bias), x.shape[1], *weight.shape[1:])
    return F.conv2d(x, dense.index_put((targets.long(), sources.long()), weight), bias)


def gabor_convolution(x: Any, weight: Any, bias: Any, bank: Any) -> Any:
    filters = (weight[:, None] * bank[:, None, None]).flatten(2, 3).flatten(0, 1)
    return F.conv2d(x, filters, bias[:, None].expand(-1, len(bank)).flatten(), padding=1)


def _patch_mean(x: Any, kernel: Any) -> tuple[Any, Any]:
    """The weighted sum over a patch and all channels, and the share of the patch that lies within the image."""
    weights = (kernel / kernel.sum())[None, None]
    cover = F.conv2d(x.new_ones(1, 1, *x.shape[2:]), weights, padding="same")
    return F.conv2d(x.mean(1, keepdim=True), weights, padding="same"), cover


def subtractive(x: Any, kernel: Any) -> Any:
    level, cover = _patch_mean(x, kernel)
    return x - level / cover


def divisive(x: Any, kernel: Any) -> Any:
    squares, cover = _patch_mean(x * x, kernel)
    return x / F.threshold(squares.sqrt() / cover, 1e-4, 1e-4)


class TotalVariation(torch.autograd.Function):
    """At a strength of 1."""

    @staticmethod
    def forward(context: Any, x: Any) -> Any:
        context.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        (x,), gradient = context.saved_tensors, gradient.clone()
        across, down = x[..., :-1, :-1] - x[..., :-1, 1:], x[..., :-1, :-1] - x[..., 1:, :-1]
        gradient[..., :-1, :-1].add_(across).add_(down)
        gradient[..., :-1, 1:].sub_(across)
        gradient[..., 1:, :-1].sub_(down)
        return gradient


def landing(flow: Any) -> tuple[Any, Any]:
    """Where each pixel lands, across and down. The warps below take it to be within the image."""
    rows, columns = (torch.arange(size, device=flow.device) for size in flow.shape[2:])
    across, down = flow.unbind(1)
    return across + columns, down + rows[:, None]


def interpolation(image: Any, flow: Any) -> Any:
    (X, Y), (height, width) = landing(flow), flow.shape[2:]
    grid = torch.stack([X * (2 / (width - 1)) - 1, Y * (2 / (height - 1)) - 1], -1)
    return F.grid_sample(image, grid, align_corners=True)


def filter_interpolation(image: Any, flow: Any, filter: Any) -> Any:
    """For windows of 4 by 4."""
    taps = torch.arange(-1, 3, device=flow.device)[:, None, None]

    def axis(place: Any, size: int) -> tuple[Any, Any]:
        first = place.detach().floor()
        return (first.long() + taps).clamp(0, size - 1), torch.where(taps > 0, place - first, 1 - (place - first))

    (X, Y), (height, width) = landing(flow), flow.shape[2:]
    (columns, along), (rows, down) = axis(X[:, None], width), axis(Y[:, None], height)
    at = (rows[:, :, None] * width + columns[:, None]).flatten(1)[:, None].expand(-1, image.shape[1], -1)
    weights = filter * (down[:, :, None] * along[:, None]).flatten(1, 2)
    return (image.flatten(2).gather(2, at).unflatten(2, weights.shape[1:]) * weights[:, None]).sum(2)


def flow_projection(flow: Any) -> Any:
    (X, Y), width = landing(flow.detach()), flow.shape[3]
    terms = torch.cat([flow, torch.ones_like(flow[:, :1])], 1).flatten(2)
    corner, sums = (Y.long() * width + X.long()).flatten(1)[:, None], torch.zeros_like(terms)
    for offset in 0, 1, width, width + 1:
        sums.scatter_add_(2, (corner + offset).expand_as(terms), terms)
    return (sums[:, :2] / -sums[:, 2:].detach().clamp(min=1)).view(flow.shape)
