"""Containers, graphs, and the layers that are array arithmetic."""

from nn.containers.concat_table import Concat, DepthConcat
from nn.containers.inception import Inception
from nn.containers.parallel import MapTable, Parallel, ParallelTable
from nn.graph.gmodule import gModule
from nn.layers import w2nn
from nn.layers.broadcasting import Add, CAdd, CMul, Mul, PReLU
from nn.layers.copying import Narrow, Padding, PixelShuffle, Select, ShaveImage, SpatialZeroPadding, Transpose
from nn.layers.dropout import SpatialDropout
from nn.layers.joining import JoinTable, SplitTable
from nn.layers.one_hot import OneHot
from nn.layers.pointwise import Abs, AddConstant, Exp, Log, MulConstant, Power, Sqrt, Square
from nn.layers.products import MM, DotProduct, PairwiseDistance
from nn.layers.rectifiers import ELU, Clamp, ClippedReLU, HardTanh, LogSigmoid, ReLU6, SoftPlus, Threshold
from nn.layers.reduction import Max, Mean, Min, Normalize, Sum
from nn.layers.routing import FlattenTable, NarrowTable, SelectTable
from nn.layers.shape import Contiguous, Replicate, Reshape, Squeeze, Unsqueeze
from nn.layers.table import CDivTable, CMaxTable, CMinTable, CMulTable, CSubTable
from nn.layers.total_variation import TotalVariation

__all__ = [
    "ELU",
    "MM",
    "Abs",
    "Add",
    "AddConstant",
    "CAdd",
    "CDivTable",
    "CMaxTable",
    "CMinTable",
    "CMul",
    "CMulTable",
    "CSubTable",
    "Clamp",
    "ClippedReLU",
    "Concat",
    "Contiguous",
    "DepthConcat",
    "DotProduct",
    "Exp",
    "FlattenTable",
    "HardTanh",
    "Inception",
    "JoinTable",
    "Log",
    "LogSigmoid",
    "MapTable",
    "Max",
    "Mean",
    "Min",
    "Mul",
    "MulConstant",
    "Narrow",
    "NarrowTable",
    "Normalize",
    "OneHot",
    "PReLU",
    "Padding",
    "PairwiseDistance",
    "Parallel",
    "ParallelTable",
    "PixelShuffle",
    "Power",
    "ReLU6",
    "Replicate",
    "Reshape",
    "Select",
    "SelectTable",
    "ShaveImage",
    "SoftPlus",
    "SpatialDropout",
    "SpatialZeroPadding",
    "SplitTable",
    "Sqrt",
    "Square",
    "Squeeze",
    "Sum",
    "Threshold",
    "TotalVariation",
    "Transpose",
    "Unsqueeze",
    "gModule",
    "w2nn",
]
