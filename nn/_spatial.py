"""Exports of the convolutions, poolings, normalisations and resamplings."""

from nn import cudnn, tables
from nn.layers.adaptive import SpatialAdaptiveAveragePooling, SpatialAdaptiveMaxPooling, SpatialFractionalMaxPooling
from nn.layers.connected import SpatialConvolutionMap
from nn.layers.convolution import SpatialConvolutionMM
from nn.layers.local import (
    SpatialContrastiveNormalization,
    SpatialCrossMapLRN,
    SpatialDivisiveNormalization,
    SpatialSubtractiveNormalization,
)
from nn.layers.normalization import InstanceNormalization, VolumetricBatchNormalization
from nn.layers.pooling import SpatialDilatedMaxPooling
from nn.layers.resampling import (
    SpatialReflectionPadding,
    SpatialReplicationPadding,
    SpatialUpSamplingBilinear,
    SpatialUpSamplingNearest,
)
from nn.layers.softmax import SoftMax, SoftMin, SpatialLogSoftMax, SpatialSoftMax
from nn.layers.subsampling import SpatialLPPooling, SpatialMaxUnpooling, SpatialSubSampling
from nn.layers.temporal import TemporalConvolution, TemporalMaxPooling
from nn.layers.volumetric import (
    VolumetricAveragePooling,
    VolumetricConvolution,
    VolumetricDilatedConvolution,
    VolumetricFullConvolution,
    VolumetricMaxPooling,
)

__all__ = [
    "InstanceNormalization",
    "SoftMax",
    "SoftMin",
    "SpatialAdaptiveAveragePooling",
    "SpatialAdaptiveMaxPooling",
    "SpatialContrastiveNormalization",
    "SpatialConvolutionMM",
    "SpatialConvolutionMap",
    "SpatialCrossMapLRN",
    "SpatialDilatedMaxPooling",
    "SpatialDivisiveNormalization",
    "SpatialFractionalMaxPooling",
    "SpatialLPPooling",
    "SpatialLogSoftMax",
    "SpatialMaxUnpooling",
    "SpatialReflectionPadding",
    "SpatialReplicationPadding",
    "SpatialSoftMax",
    "SpatialSubSampling",
    "SpatialSubtractiveNormalization",
    "SpatialUpSamplingBilinear",
    "SpatialUpSamplingNearest",
    "TemporalConvolution",
    "TemporalMaxPooling",
    "VolumetricAveragePooling",
    "VolumetricBatchNormalization",
    "VolumetricConvolution",
    "VolumetricDilatedConvolution",
    "VolumetricFullConvolution",
    "VolumetricMaxPooling",
    "cudnn",
    "tables",
]
