"""One function for each operator and pass. Each writes into the arrays that it is given first.

`nn.reference` has the same functions in NumPy. This package is internal: its signatures may change.
"""

from pycudnn.ops._arrays import *  # noqa: F403
from pycudnn.ops._sequence import *  # noqa: F403
from pycudnn.ops.channels import batch_norm_backward, batch_norm_forward, batch_norm_statistics, bias_backward
from pycudnn.ops.classes import log_softmax_backward, log_softmax_forward, nll_backward, nll_forward
from pycudnn.ops.columns import col2im, im2col
from pycudnn.ops.convolution import (
    convolution_backward_data,
    convolution_backward_filter,
    convolution_forward,
    convolution_plan,
)
from pycudnn.ops.elementwise import pointwise
from pycudnn.ops.gabor import gabor_backward, gabor_forward
from pycudnn.ops.matmul import linear_backward_data, linear_backward_weight, linear_forward
from pycudnn.ops.optimizers import adam_step, live_settings, sgd_step
from pycudnn.ops.pooling import (
    average_pool_backward,
    average_pool_forward,
    cudnn_max_pool_backward,
    cudnn_max_pool_forward,
    max_pool_backward,
    max_pool_forward,
)
from pycudnn.ops.projection import projection_backward, projection_forward
from pycudnn.ops.random import draw
from pycudnn.ops.reduce import total
from pycudnn.ops.warp import warp_backward, warp_forward

__all__ = [
    "adam_step",
    "average_pool_backward",
    "average_pool_forward",
    "batch_norm_backward",
    "batch_norm_forward",
    "batch_norm_statistics",
    "bias_backward",
    "col2im",
    "convolution_backward_data",
    "convolution_backward_filter",
    "convolution_forward",
    "convolution_plan",
    "cudnn_max_pool_backward",
    "cudnn_max_pool_forward",
    "draw",
    "gabor_backward",
    "gabor_forward",
    "im2col",
    "linear_backward_data",
    "linear_backward_weight",
    "linear_forward",
    "live_settings",
    "log_softmax_backward",
    "log_softmax_forward",
    "max_pool_backward",
    "max_pool_forward",
    "nll_backward",
    "nll_forward",
    "pointwise",
    "projection_backward",
    "projection_forward",
    "sgd_step",
    "total",
    "warp_backward",
    "warp_forward",
]
