"""The classes of cudnn.torch. Each is nn's own, or a thin subclass where the two differ, and runs on both devices."""

import sys

from nn.criteria.classification import SpatialCrossEntropyCriterion, VolumetricCrossEntropyCriterion
from nn.cudnn.conversion import convert
from nn.cudnn.flags import WithFlags
from nn.cudnn.layers import (
    BatchNormalization,
    LogSoftMax,
    Sigmoid,
    SoftMax,
    SpatialAveragePooling,
    SpatialBatchNormalization,
    SpatialConvolution,
    SpatialCrossMapLRN,
    SpatialDilatedConvolution,
    SpatialDivisiveNormalization,
    SpatialLogSoftMax,
    SpatialSoftMax,
    Tanh,
    TemporalConvolution,
    VolumetricBatchNormalization,
    VolumetricLogSoftMax,
    VolumetricSoftMax,
)
from nn.layers.activation import ReLU
from nn.layers.convolution import SpatialFullConvolution
from nn.layers.pooling import SpatialMaxPooling
from nn.layers.rectifiers import ClippedReLU
from nn.layers.volumetric import (
    VolumetricAveragePooling,
    VolumetricConvolution,
    VolumetricDilatedConvolution,
    VolumetricFullConvolution,
    VolumetricMaxPooling,
)
from nn.recurrent.layers import BGRU, BLSTM, GRU, LSTM, RNN, RNNReLU, RNNTanh

sys.modules[__name__].__class__ = WithFlags

__all__ = [
    "BGRU",
    "BLSTM",
    "GRU",
    "LSTM",
    "RNN",
    "BatchNormalization",
    "ClippedReLU",
    "LogSoftMax",
    "RNNReLU",
    "RNNTanh",
    "ReLU",
    "Sigmoid",
    "SoftMax",
    "SpatialAveragePooling",
    "SpatialBatchNormalization",
    "SpatialConvolution",
    "SpatialCrossEntropyCriterion",
    "SpatialCrossMapLRN",
    "SpatialDilatedConvolution",
    "SpatialDivisiveNormalization",
    "SpatialFullConvolution",
    "SpatialLogSoftMax",
    "SpatialMaxPooling",
    "SpatialSoftMax",
    "Tanh",
    "TemporalConvolution",
    "VolumetricAveragePooling",
    "VolumetricBatchNormalization",
    "VolumetricConvolution",
    "VolumetricCrossEntropyCriterion",
    "VolumetricDilatedConvolution",
    "VolumetricFullConvolution",
    "VolumetricLogSoftMax",
    "VolumetricMaxPooling",
    "VolumetricSoftMax",
    "convert",
]
