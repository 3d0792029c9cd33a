"""Containers, graphs, and the layers that are array arithmetic."""

from nn.containers.concat_table import Concat, DepthConcat
from nn.containers.inception import Inception
from nn.containers.parallel import MapTable, Parallel, ParallelTable
from nn.graph.gmodule import gModule
from nn.layers.copying import Narrow, Padding, PixelShuffle, Select, ShaveImage, SpatialZeroPadding, Transpose
from nn.layers.joining import JoinTable, SplitTable
from nn.layers.products import MM, DotProduct, PairwiseDistance
from nn.layers.routing import FlattenTable, NarrowTable, SelectTable
from nn.layers.shape import Contiguous, Replicate, Reshape, Squeeze, Unsqueeze
from nn.layers.table import CDivTable, CMaxTable, CMinTable, CMulTable, CSubTable

__all__ = [
    "MM",
    "CDivTable",
    "CMaxTable",
    "CMinTable",
    "CMulTable",
    "CSubTable",
    "Concat",
    "Contiguous",
    "DepthConcat",
    "DotProduct",
    "FlattenTable",
    "Inception",
    "JoinTable",
    "MapTable",
    "Narrow",
    "NarrowTable",
    "Padding",
    "PairwiseDistance",
    "Parallel",
    "ParallelTable",
    "PixelShuffle",
    "Replicate",
    "Reshape",
    "Select",
    "SelectTable",
    "ShaveImage",
    "SpatialZeroPadding",
    "SplitTable",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
    "gModule",
]
