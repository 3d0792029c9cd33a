"""The kernels of the poolings, normalisations and resamplings, for test_toolkit.py to compile."""

import numpy as np

from pycudnn import dtypes, ops
from pycudnn.ops.normalization.lrn import Response
from pycudnn.ops.spatial.resampling import Sampling
from pycudnn.window import Window


def list_kernels(call, dtype):
    wide = dtypes.accumulator(np.dtype(dtype))
    x, y, pixel = (call.array(dtype, 2, 16, size, size) for size in (64, 32, 1))
    volume, pooled = (call.array(dtype, 2, 8, size, size, size) for size in (8, 4))
    window, winners = Window((3, 3, 3), (2, 2, 2), (1, 1, 1), (1, 1, 1)), call.array("uint8", *pooled.shape)
    call.run(ops.max_pool_forward, pooled, winners, volume, window)
    call.run(ops.max_pool_forward, pooled, None, volume, window)
    call.run(ops.average_pool_backward, volume, pooled, window, False)
    call.run(ops.take_winners, y, x, call.array("uint8", *y.shape), Window((2, 2), (2, 2), (0, 0), (1, 1)))
    call.run(ops.region_pool_forward, pixel, call.array("int32", *pixel.shape), x, None, None)
    call.run(ops.region_pool_backward, x, y, call.array("int32", *y.shape), (2, 2))
    call.run(ops.resample_forward, x, y, Sampling("LINEAR"))
    call.run(ops.resample_backward, call.array(dtype, 2, 8, 1, 2), call.array(dtype, 2, 8, 16, 16), Sampling("LINEAR"))
    call.run(ops.resample_backward, pooled, volume, Sampling("NEAREST", factors=(2.1,) * 3, precision="float64"))
    call.run(ops.softmax_forward, x, x, "SOFTMAX", False)
    call.run(ops.softmax_backward, x, x, x, "LOG_SOFTMAX", True)
    call.run(ops.lrn_forward, x, x, Response(5, 1e-4, 0.75, 1))
    plane, statistics, vector = call.array(wide, 2, 1, 8, 8), call.array(wide, 2, 16), call.array(dtype, 16)
    call.run(ops.blur, plane, plane, call.array(wide, 3, 5))
    call.run(ops.instance_norm_forward, x, statistics, statistics, x, vector, vector, 1e-5)
    call.run(ops.instance_norm_backward, None, vector, vector, x, x, statistics, statistics, vector, 1.0)
    rows = call.array(dtype, 4, 9)
    call.run(ops.add_picked_rows, rows, rows, call.array("int32", 5), call.array("int32", 4), 1.0)
