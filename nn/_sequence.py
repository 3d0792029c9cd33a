"""Exports of the recurrent layers, LookupTable, the criteria and the gradient checker."""

from nn import jacobian as Jacobian
from nn.criteria.classification import (
    SpatialClassNLLCriterion,
    SpatialCrossEntropyCriterion,
    VolumetricCrossEntropyCriterion,
)
from nn.criteria.combined import MultiCriterion, ParallelCriterion
from nn.criteria.cosine import CosineEmbeddingCriterion
from nn.criteria.elementwise import (
    AbsCriterion,
    DistKLDivCriterion,
    HingeEmbeddingCriterion,
    MarginCriterion,
    SmoothL1Criterion,
)
from nn.layers.lookup import LookupTable
from nn.recurrent.layers import BGRU, BLSTM, GRU, LSTM, RNN, RNNReLU, RNNTanh

__all__ = [
    "BGRU",
    "BLSTM",
    "GRU",
    "LSTM",
    "RNN",
    "AbsCriterion",
    "CosineEmbeddingCriterion",
    "DistKLDivCriterion",
    "HingeEmbeddingCriterion",
    "Jacobian",
    "LookupTable",
    "MarginCriterion",
    "MultiCriterion",
    "ParallelCriterion",
    "RNNReLU",
    "RNNTanh",
    "SmoothL1Criterion",
    "SpatialClassNLLCriterion",
    "SpatialCrossEntropyCriterion",
    "VolumetricCrossEntropyCriterion",
]
