"""One function for each operator and pass. Each writes into the arrays that it is given first.

`nn.reference` has the same functions in NumPy. Those in `__all__` are public (docs/functional.md); the rest may change.
"""

# ruff: noqa: F401
from pycudnn.ops.channels import batch_norm_backward, batch_norm_forward, batch_norm_statistics, bias_backward
from pycudnn.ops.classes import cross_entropy_backward, cross_entropy_forward, nll_backward, nll_forward
from pycudnn.ops.columns import col2im, im2col
from pycudnn.ops.connections import add_picked_rows
from pycudnn.ops.convolution import (
    convolution_backward_data,
    convolution_backward_filter,
    convolution_forward,
    convolution_plan,
)
from pycudnn.ops.elementwise import pointwise
from pycudnn.ops.gabor import gabor_backward, gabor_forward
from pycudnn.ops.instances import instance_norm_backward, instance_norm_forward
from pycudnn.ops.local import blur, lrn_backward, lrn_forward
from pycudnn.ops.lookup import lookup_backward, lookup_forward, lookup_renorm
from pycudnn.ops.matmul import linear_backward_data, linear_backward_weight, linear_forward
from pycudnn.ops.matmul import matmul as matrix_product
from pycudnn.ops.optimizers import adam_step, adaptive_step, live_settings, sgd_step
from pycudnn.ops.pooling import (
    average_pool_backward,
    average_pool_forward,
    cudnn_max_pool_backward,
    cudnn_max_pool_forward,
    max_pool_backward,
    max_pool_forward,
    take_winners,
)
from pycudnn.ops.projection import projection_backward, projection_forward
from pycudnn.ops.random import draw, drop
from pycudnn.ops.reduce import extreme, sum_into, total
from pycudnn.ops.regions import region_pool_backward, region_pool_forward
from pycudnn.ops.resampling import resample_backward, resample_forward
from pycudnn.ops.rnn import rnn_backward_data, rnn_backward_weight, rnn_forward, rnn_reserve
from pycudnn.ops.scattering import scatter
from pycudnn.ops.softmax import softmax_backward, softmax_forward
from pycudnn.ops.warp import warp_backward, warp_forward
from pycudnn.tuning.find import Policy
from pycudnn.window import Window

__all__ = [
    "Policy",
    "Window",
    "average_pool_backward",
    "average_pool_forward",
    "bias_backward",
    "convolution_backward_data",
    "convolution_backward_filter",
    "convolution_forward",
    "max_pool_backward",
    "max_pool_forward",
    "pointwise",
    "softmax_backward",
    "softmax_forward",
]
