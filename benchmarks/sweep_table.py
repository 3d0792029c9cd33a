"""The rows of the sweep: one for each mechanism, named after a class that uses it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import nn
from benchmarks import sweep_peers as peers


@dataclass
class Data:
    shape: tuple[int, ...]
    #: Fills a PyTorch tensor in place.
    fill: Callable[[Any], object] = torch.Tensor.normal_
    #: None for the row's.
    dtype: str | None = None


@dataclass
class Row:
    name: str
    layer: Callable[[], Any]
    #: Takes the inputs, the parameters, the constants and the target, in that order.
    peer: Callable[..., Any]
    inputs: list[Data]
    target: Data | None = None
    #: The layer's fields that the peer needs, beyond the parameters.
    constants: tuple[str, ...] = ()
    #: From the list of inputs to what the layer takes.
    arrange: Callable[[list[Any]], Any] = lambda inputs: inputs if len(inputs) > 1 else inputs[0]
    #: Any but float32 is the inputs' type, with autocast on both sides.
    dtype: str = "float32"
    #: As a share of the norm. TF32 on either side would exceed the default.
    tolerance: float = 2e-4
    #: Whether PyTorch's gradients are to be copies and not views, because copying is all that the layer does.
    copies: bool = False
    #: For a random layer: what the check compares with, from the input and our output.
    oracle: Callable[[Any, Any], Any] | None = None


def normal(*shape: int) -> Data:
    return Data(shape)


def between(low: float, high: float, *shape: int) -> Data:
    return Data(shape, lambda t: t.uniform_(low, high))


def indices(count: int, *shape: int) -> Data:
    return Data(shape, lambda t: t.random_(count), "int64")


def signs(*shape: int) -> Data:
    return Data(shape, lambda t: t.bernoulli_().mul_(2).sub_(1))


def _flow(flow: Any) -> None:
    """Up to 3 pixels, landing within the image and off the whole numbers, where the gradients jump."""
    flow.random_(-2, 3)
    for axis, place in enumerate(peers.landing(flow)):
        flow[:, axis] += place.clamp(0, flow.shape[3 - axis] - 2) - place
    flow += torch.empty_like(flow).uniform_(0.1, 0.9)


def _of(container: Any, *parts: Any) -> Any:
    for part in parts:
        container.add(part)
    return container


def _gate() -> Any:
    x, h = nn.Identity()(), nn.Identity()()
    return nn.gModule([x, h], [nn.CMulTable()([nn.Sigmoid()(x), nn.Tanh()(nn.CMulTable()([x, h]))])])


def _unpooling() -> Any:
    pooling = nn.SpatialMaxPooling(2, 2)
    return _of(nn.Sequential(), pooling, nn.SpatialMaxUnpooling(pooling))


def _fractional(planes: tuple[int, ...], size: int) -> Any:
    """The samples are multiples of 1/256, so that rounding moves no window."""
    layer = nn.SpatialFractionalMaxPooling(2, 2, size, size).fixPoolingRegions()
    layer.randomSamples = np.random.default_rng(0).integers(256, size=(*planes, 2)).astype(np.float32) / 256
    return layer


def _connected(planes: int) -> Any:
    layer: Any = nn.SpatialConvolutionMap(nn.tables.random(planes, planes, planes // 4), 3, 3)
    layer.sources, layer.targets = layer.connTable.T.copy()
    return layer


def rows(tiny: bool = False) -> list[Row]:
    """`tiny` keeps the rows and shrinks every size."""
    table: list[Row] = []

    def size(real: int, small: int) -> int:
        return small if tiny else real

    def row(name: str, layer: Any, peer: Any, *inputs: Data, **options: Any) -> None:
        """`layer` makes the layer, or is the arguments of the class that the name begins with."""
        if isinstance(layer, tuple):
            package, _, cls = name.partition(":")[0].rpartition(".")
            layer = partial(getattr(getattr(nn, package) if package else nn, cls), *layer)
        table.append(Row(name, layer, peer, list(inputs), **options))

    def also_in_bfloat16(*inputs: Data) -> None:
        last = table[-1]
        table.append(replace(last, name=f"{last.name}:bf16", inputs=list(inputs), dtype="bfloat16", tolerance=2e-2))

    # The first and third stages of a ResNet, a clip of video, RGB images, a batch of sentences, and rows of features.
    N, C, S, K, s = size(64, 2), size(64, 8), size(112, 12), size(256, 8), size(14, 6)
    B, T, D, R, V = size(8, 2), size(100, 6), size(512, 8), size(16384, 12), size(10000, 20)
    image, half, deep = normal(N, C, S, S), normal(N, C, S // 2, S // 2), normal(N, K, s, s)
    volume, clip = normal(B, C, size(16, 4), S // 2, S // 2), normal(B // 2, C, size(8, 4), S // 4, S // 4)
    P = size(256, 12)
    rgb, positive = normal(N, 3, P, P), between(0.1, 2, *image.shape)
    frames, steps, features, scores = normal(8 * N, 2 * T, D), normal(T, N, D), normal(R, 4 * D), normal(R // 4, V)

    row("Linear", (4 * D, 4 * D), F.linear, normal(R // 4, 4 * D))
    also_in_bfloat16(features)
    row("MM", (), torch.bmm, normal(N, D, D), normal(N, D, D))
    row("LookupTable", (V, D), F.embedding, indices(V, 8 * N, T))
    row(
        "OneHot",
        (K,),
        lambda i: torch.zeros(*i.shape, K, device=i.device).scatter_(2, i[..., None], 1),
        indices(K, 8 * N, 4 * T),
    )

    row("SpatialConvolution", (K, K, 3, 3, 1, 1, 1, 1), partial(F.conv2d, padding=1), deep)
    also_in_bfloat16(normal(4 * N, K, 2 * s, 2 * s))
    row(
        "SpatialConvolution:stem",
        (3, C, 7, 7, 2, 2, 3, 3),
        partial(F.conv2d, stride=2, padding=3),
        normal(2 * B, 3, 2 * S, 2 * S),
    )
    row(
        "SpatialConvolution:depthwise",
        (K, K, 3, 3, 1, 1, 1, 1, K),
        partial(F.conv2d, padding=1, groups=K),
        normal(N, K, 2 * s, 2 * s),
    )
    also_in_bfloat16(normal(4 * N, K, 2 * s, 2 * s))
    row("SpatialDilatedConvolution", (K, K, 3, 3, 1, 1, 2, 2, 2, 2), partial(F.conv2d, padding=2, dilation=2), deep)
    row("SpatialFullConvolution", (K, C, 4, 4, 2, 2, 1, 1), partial(F.conv_transpose2d, stride=2, padding=1), deep)
    row(
        "SpatialConvolutionMap",
        partial(_connected, K),
        peers.connected_convolution,
        deep,
        constants=("sources", "targets"),
    )
    row(
        "SpatialGaborConvolution",
        (K // 4, K // 4, 3, 3, 1, 1, 1, 1),
        peers.gabor_convolution,
        deep,
        constants=("bank",),
    )
    row("TemporalConvolution", (D, D, 3), peers.temporal_convolution, normal(N, T, D))
    row("VolumetricConvolution", (C, C, 3, 3, 3, 1, 1, 1, 1), partial(F.conv3d, padding=1), clip)
    row("VolumetricFullConvolution", (C, C // 2, 2, 2, 2, 2, 2, 2), partial(F.conv_transpose3d, stride=2), clip)

    row("SpatialMaxPooling", (3, 3, 2, 2, 1, 1), lambda x: F.max_pool2d(x, 3, 2, 1), image)
    also_in_bfloat16(image)
    row("SpatialDilatedMaxPooling", (3, 3, 1, 1, 1, 1, 2, 2), lambda x: F.max_pool2d(x, 3, 1, 1, 2), half)
    row("SpatialAveragePooling", (3, 3, 2, 2, 1, 1), lambda x: F.avg_pool2d(x, 3, 2, 1), image)
    row("SpatialAveragePooling:global", (7, 7), lambda x: x.mean((2, 3), keepdim=True), normal(4 * N, 8 * K, 7, 7))
    row(
        "TemporalMaxPooling", (2,), lambda x: F.max_pool2d(x[:, None].permute(0, 3, 1, 2), (1, 2)).squeeze(2).mT, frames
    )
    row("VolumetricMaxPooling", (2, 2, 2), lambda x: F.max_pool3d(x, 2), volume)
    row("VolumetricAveragePooling", (2, 2, 2), lambda x: F.avg_pool3d(x, 2), volume)
    row("SpatialAdaptiveAveragePooling", (5, 5), lambda x: F.adaptive_avg_pool2d(x, 5), half)
    row("SpatialAdaptiveAveragePooling:1x1", (1, 1), lambda x: F.adaptive_avg_pool2d(x, 1), image)
    row("SpatialAdaptiveMaxPooling", (5, 5), lambda x: F.adaptive_max_pool2d(x, 5), half)
    out = size(81, 9)
    row(
        "SpatialFractionalMaxPooling",
        partial(_fractional, (N, C), out),
        lambda x, u: F.fractional_max_pool2d(x, 2, out, _random_samples=u),
        image,
        constants=("randomSamples",),
    )
    row("SpatialLPPooling", (C, 2, 2, 2), lambda x: F.lp_pool2d(x, 2, 2), image)
    row(
        "SpatialSubSampling",
        (C, 2, 2, 2, 2),
        lambda x, w, b: torch.addcmul(b[:, None, None], F.avg_pool2d(x, 2, divisor_override=1), w[:, None, None]),
        image,
    )
    row("SpatialMaxUnpooling", _unpooling, lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), image)

    running = ("running_mean", "running_var")
    row("BatchNormalization", (4 * D,), peers.batch_norm, features, constants=running)
    row("SpatialBatchNormalization", (C,), peers.batch_norm, image, constants=running)
    also_in_bfloat16(image)
    row("VolumetricBatchNormalization", (C,), peers.batch_norm, volume, constants=running)
    row("InstanceNormalization", (C,), lambda x, w, b: F.instance_norm(x, weight=w, bias=b), normal(B, C, P, P))
    row("SpatialCrossMapLRN", (5, 0.1), lambda x: F.local_response_norm(x, 5, 0.1), half)
    row("SpatialSubtractiveNormalization", (3,), peers.subtractive, rgb, constants=("kernel",))
    row(
        "SpatialContrastiveNormalization",
        (3,),
        lambda x, k: peers.divisive(peers.subtractive(x, k), k),
        rgb,
        constants=("kernel",),
    )
    row("Normalize", (2,), F.normalize, features)

    row("ReLU", (), F.relu, image)
    also_in_bfloat16(normal(2 * N, C, S, S))
    row("Tanh", (), torch.tanh, image)
    row("Sigmoid", (), torch.sigmoid, image)
    row("ELU", (), F.elu, image)
    row("SoftPlus", (), F.softplus, image)
    row("LogSigmoid", (), F.logsigmoid, image)
    row("ClippedReLU", (6,), F.relu6, image)
    row("Power", (1.5,), lambda x: x**1.5, positive)
    row("PReLU", (C,), F.prelu, image)
    row("Mul", (), torch.mul, image)
    row("CMul", (1, C, 1, 1), torch.mul, image)
    row("Add", (4 * D,), torch.add, features)
    row("Dropout", (), F.dropout, positive, oracle=lambda x, y: x * (y != 0) * 2)
    row("SpatialDropout", (), F.dropout2d, positive, oracle=lambda x, y: x * (y != 0))

    row("SoftMax", (), lambda x: x.softmax(1), normal(2 * R, size(1000, 10)))
    row("LogSoftMax", (), lambda x: x.log_softmax(1), scores)
    classes = 21
    pixels = normal(2 * B, classes, P, P)
    row("SpatialSoftMax", (), lambda x: x.softmax(1), pixels)
    row("cudnn.SoftMax", (), lambda x: x.flatten(1).softmax(1).view(x.shape), normal(4 * N, K, s, s))

    row("SpatialUpSamplingNearest", (2,), lambda x: F.interpolate(x, scale_factor=2), half)
    row(
        "SpatialUpSamplingBilinear",
        (2,),
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
        half,
    )
    row("SpatialReflectionPadding", (1,), lambda x: F.pad(x, (1,) * 4, "reflect"), image)
    row("SpatialReplicationPadding", (1,), lambda x: F.pad(x, (1,) * 4, "replicate"), image)
    row("SpatialZeroPadding", (1,), lambda x: F.pad(x, (1,) * 4), image)
    row("Padding", (1, C), lambda x: F.pad(x, (0, 0, 0, 0, 0, C)), half)
    row("PixelShuffle", (2,), lambda x: F.pixel_shuffle(x, 2), image)
    row("Narrow", (1, 0, 2 * D), lambda x: x[:, : 2 * D].contiguous(), features, copies=True)
    row("Transpose", ([1, 2],), lambda x: x.mT.contiguous(), frames, copies=True)
    row("View", (K * s * s,), lambda x: x.flatten(1), normal(16 * N, K, s, s))
    row("TotalVariation", (1,), peers.TotalVariation.apply, rgb)

    row("Sum", (1,), lambda x: x.sum(1), frames)
    row("Mean", (1,), lambda x: x.mean(1), features)
    row("Max", (1,), lambda x: x.max(1).values, frames)
    row("CAddTable", (), torch.add, image, image)
    row("CMulTable", (), torch.mul, image, image)
    row("CMaxTable", (), torch.maximum, image, image, tolerance=2e-3)  # PyTorch shares out the gradient of a tie
    row("JoinTable", (1,), lambda *parts: torch.cat(parts, 1), image, image)
    row("SplitTable", (1,), lambda x: x.unbind(1), normal(R, 4, D))
    row("DotProduct", (), partial(torch.linalg.vecdot, dim=1), features, features)
    row("PairwiseDistance", (2,), F.pairwise_distance, features, features)
    row("w2nn.ScaleTable", (), torch.mul, image, normal(N, C, 1, 1))
    row("ConcatTable", lambda: _of(nn.ConcatTable(), nn.ReLU(), nn.Tanh()), lambda x: [x.relu(), x.tanh()], image)
    row("Concat", lambda: _of(nn.Concat(1), nn.ReLU(), nn.Tanh()), lambda x: torch.cat([x.relu(), x.tanh()], 1), image)
    row("gModule", _gate, lambda x, h: x.sigmoid() * (x * h).tanh(), features, features)

    side, flow = S // 2, Data((B, 2, P, P), _flow)
    row(
        "Im2Col",
        (3, 3, 1, 1, 1, 1),
        lambda x: F.unfold(x, 3, padding=1).view(-1, C, 3, 3, side, side),
        normal(2 * B, C, side, side),
    )
    row("Interpolation", (), peers.interpolation, normal(B, C // 2, P, P), flow)
    row("FilterInterpolation", (), peers.filter_interpolation, normal(B, 3, P, P), flow, normal(B, 16, P, P))
    row("FlowProjection", (), peers.flow_projection, Data((4 * B, 2, P, P), _flow))

    row("RNNTanh", (D, D, 2), peers.Recurrent(torch.nn.RNN, D, D, 2), steps)
    row("LSTM", (D, D, 2), peers.Recurrent(torch.nn.LSTM, D, D, 2), steps)
    row("GRU", (D, D, 2, True), peers.Recurrent(torch.nn.GRU, D, D, 2, batch_first=True), normal(N, T, D))
    row("BLSTM", (D, D), peers.Recurrent(torch.nn.LSTM, D, D, bidirectional=True), steps)
    batches = [N - step * N // T for step in range(T)]
    row(
        "LSTM:packed",
        (D, D),
        peers.Recurrent(torch.nn.LSTM, D, D, batches=batches),
        normal(sum(batches), D),
        arrange=lambda inputs: [*inputs, batches],
    )

    words, labels, shape = indices(V, scores.shape[0]), indices(classes, 2 * B, P, P), features.shape
    row("MSECriterion", (), F.mse_loss, rgb, target=rgb)
    row("SmoothL1Criterion", (), F.smooth_l1_loss, features, target=features)
    row("BCECriterion", (), F.binary_cross_entropy, between(0.01, 0.99, *shape), target=between(0, 1, *shape))
    row(
        "DistKLDivCriterion",
        (False,),
        partial(F.kl_div, reduction="sum"),
        between(-9, 0, *shape),
        target=between(0.01, 1, *shape),
    )
    row("HingeEmbeddingCriterion", (), F.hinge_embedding_loss, between(0, 0.99, *shape), target=signs(*shape))
    row(
        "CosineEmbeddingCriterion",
        (-0.5,),
        partial(F.cosine_embedding_loss, margin=-0.5),
        features,
        features,
        target=signs(R),
    )
    row("ClassNLLCriterion", (), F.nll_loss, between(-9, 0, *scores.shape), target=words)
    row("CrossEntropyCriterion", (), F.cross_entropy, scores, target=words)
    row("SpatialClassNLLCriterion", (), F.nll_loss, between(-9, 0, *pixels.shape), target=labels)
    row("SpatialCrossEntropyCriterion", (), F.cross_entropy, pixels, target=labels)
    row(
        "MultiCriterion",
        lambda: nn.MultiCriterion().add(nn.MSECriterion()).add(nn.SmoothL1Criterion(), 0.5),
        lambda x, t: F.mse_loss(x, t) + 0.5 * F.smooth_l1_loss(x, t),
        features,
        target=features,
    )
    return table
