"""Torch7's `nn` in Python. Modules run on NumPy arrays, or after `.cuda()` on `pycudnn.Tensor`s."""

from nn import _arrays, _files, _sequence, _spatial, optim
from nn._arrays import *  # noqa: F403
from nn._files import *  # noqa: F403
from nn._sequence import *  # noqa: F403
from nn._spatial import *  # noqa: F403
from nn.arrays import numpy
from nn.compiler import compile
from nn.compiler.profiling import profile
from nn.containers.concat_table import ConcatTable
from nn.containers.container import Container
from nn.containers.sequential import Sequential
from nn.criteria.classification import ClassNLLCriterion, CrossEntropyCriterion
from nn.criteria.criterion import Criterion
from nn.criteria.elementwise import BCECriterion, MSECriterion
from nn.layers.activation import LeakyReLU, ReLU, Sigmoid, Tanh
from nn.layers.columns import Col2Im, Im2Col
from nn.layers.convolution import SpatialConvolution, SpatialDilatedConvolution, SpatialFullConvolution
from nn.layers.dropout import Dropout
from nn.layers.gabor import GaborOrientationFilter, SpatialGaborConvolution, gaborFilterBank
from nn.layers.linear import Linear
from nn.layers.normalization import BatchNormalization, SpatialBatchNormalization
from nn.layers.pooling import SpatialAveragePooling, SpatialMaxPooling, SpatialMaxPoolingNHWC
from nn.layers.shape import Identity, View
from nn.layers.softmax import LogSoftMax
from nn.layers.table import CAddTable
from nn.layers.warping import DepthFlowProjection, FilterInterpolation, FlowProjection, Interpolation
from nn.module import Module
from nn.random import manualSeed, normal, uniform
from nn.replay import capture

__all__ = [
    "BCECriterion",
    "BatchNormalization",
    "CAddTable",
    "ClassNLLCriterion",
    "Col2Im",
    "ConcatTable",
    "Container",
    "Criterion",
    "CrossEntropyCriterion",
    "DepthFlowProjection",
    "Dropout",
    "FilterInterpolation",
    "FlowProjection",
    "GaborOrientationFilter",
    "Identity",
    "Im2Col",
    "Interpolation",
    "LeakyReLU",
    "Linear",
    "LogSoftMax",
    "MSECriterion",
    "Module",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "SpatialAveragePooling",
    "SpatialBatchNormalization",
    "SpatialConvolution",
    "SpatialDilatedConvolution",
    "SpatialFullConvolution",
    "SpatialGaborConvolution",
    "SpatialMaxPooling",
    "SpatialMaxPoolingNHWC",
    "Tanh",
    "View",
    "capture",
    "compile",
    "gaborFilterBank",
    "manualSeed",
    "normal",
    "numpy",
    "optim",
    "profile",
    "uniform",
]
__all__ += _arrays.__all__
__all__ += _spatial.__all__
__all__ += _sequence.__all__
__all__ += _files.__all__
