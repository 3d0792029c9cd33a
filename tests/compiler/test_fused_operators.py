"""The compiler's operators on the GPU, against their NumPy twins."""

import numpy as np
import pytest

import nn
from helpers import TOLERANCE, close, normal
from nn.compiler.target import Target
from nn.core.arrays import converted
from nn.reference import fused as twins
from pycudnn.ops import fused
from pycudnn.ops.fused import blocks, folding
from pycudnn.ops.fused.weights import Conversion
from pycudnn.tuning.find import Policy
from pycudnn.window import Window

pytestmark = pytest.mark.gpu
HALVES = ["float16", "bfloat16"]


def agree(name, dtype, *operands):
    """Run both, on copies of the same operands. The NumPy arrays are left with the twin's results."""
    tensors = [converted(item, item.dtype, 0) if isinstance(item, np.ndarray) else item for item in operands]
    getattr(fused, name)(*tensors)
    getattr(twins, name)(*operands)
    for got, want in zip(tensors, operands):
        if isinstance(want, np.ndarray) and want.dtype == np.uint8:  # a sum that is all but zero may round either way
            assert np.unpackbits(nn.numpy(got) ^ want).mean() < 2e-3
        elif isinstance(want, np.ndarray):
            close(got, want, TOLERANCE[dtype], floor=1e-3)


@pytest.fixture
def products():
    if Target.of(0).architecture != 90:
        pytest.skip("needs a Hopper GPU")


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("residual", "relu", "channels"), [(True, True, 16), (False, True, 5), (True, False, 8)])
def test_convolution_with_epilogue(rng, cache, residual, relu, channels, dtype):
    x, w, bias = (normal(rng, *shape, dtype=dtype) for shape in [(3, channels, 9, 9), (24, channels, 3, 3), (24,)])
    y, added = (normal(rng, 3, 24, 5, 5, dtype=dtype) for _ in range(2))
    x[0, 0, 0, 0] = np.nan
    how = (Window((3, 3), (2, 2), (1, 1), (1, 1)), x.dtype, Policy())
    agree("convolution_with_epilogue", dtype, y, x, w, bias, added if residual else None, relu, *how)
    (entry,) = cache
    assert entry.best.checked and not entry.rejected


@pytest.mark.parametrize(
    ("image", "channels", "planes", "dtype", "mean"),
    [
        ((2, 5, 3), 64, 64, "bfloat16", 0),
        ((40, 31, 29), 64, 256, "float16", 30),
        ((9, 31, 29), 192, 320, "bfloat16", 1),
        ((9, 31, 29), 256, 1024, "float16", 1),
    ],
)
def test_folding(rng, products, image, channels, planes, dtype, mean):
    x, g = ((normal(rng, image[0], n, *image[1:]) + m).astype(dtype) for n, m in [(channels, mean), (planes, 0.25)])
    w, grad_w = (normal(rng, planes, channels, 1, 1) / 8 for _ in range(2))
    bias, gain, shift, folded_bias, *vectors = (normal(rng, planes) for _ in range(8))
    folded, kept = w.astype(dtype), np.zeros(folding.kept_shape(planes, channels), np.float32)
    agree("fold_forward", dtype, folded, folded_bias, kept, *vectors[:2], x, w, bias, gain, shift, 1e-5, 0.1)
    w += normal(rng, *w.shape) / 16
    agree("fold_backward", "float16", None, None, grad_w, *vectors[2:], g, x, kept, w, gain, 1e-5, 0.5)
    results = []
    for ops, put in (twins, np.array), (fused, lambda array: converted(array, array.dtype, 0)):
        adjoint, biases = np.zeros((channels, planes + channels, 1, 1), dtype), normal(rng, channels // 64, channels)
        adjoint, biases, *operands = map(put, (adjoint, biases, g, x, kept, w, gain))
        ops.fold_backward(adjoint, biases, None, None, None, *operands, 1e-5, 1.0)
        adjoint, biases, both = (nn.numpy(a).astype(np.float32) for a in (adjoint, biases, np.concatenate([g, x], 1)))
        results.append(np.moveaxis(both, 1, -1) @ adjoint[..., 0, 0].T + biases.sum(0))
    close(results[1], results[0], TOLERANCE[dtype] * (1 + mean / 8))
    for dx in results:  # whatever the weights' rounding, as behind any batch norm
        assert np.abs(dx.mean((0, 1, 2), np.float64)).max() < 3e-5 * (1 + mean) * dx.std()


@pytest.mark.parametrize("dtype", HALVES)
def test_convert_weights(rng, dtype):
    def job(shape, normalised=False, source=True):
        gain, shift, mean, variance = *normal(rng, 3, shape[0]), rng.uniform(0.5, 2, shape[0]).astype(np.float32)
        norm = (gain, *((shift, mean) if len(shape) == 1 else (None, None)), variance) if normalised else ()
        return Conversion(np.zeros(shape, dtype), normal(rng, *shape) if source else None, *norm, eps=1e-5)

    jobs = [job((8 * n, 8, 3, 3), n % 2) for n in range(1, 36)] + [job((5, 3, 3, 3), True), job((7, 3, 2, 2))]
    jobs += [job((24,), True), job((4104,), True, source=False), job((5,), True), job((8,), source=False)]
    agree("convert_weights", dtype, *(operand for own in jobs for operand in own))


@pytest.mark.parametrize(
    ("size", "stride", "padding", "span"), [(7, 2, 3, 1), (7, 2, 3, 2), (3, 1, 1, 4), (2, 3, 0, 2)]
)
def test_blocks(rng, size, stride, padding, span):
    window = Window((size, size), (stride, stride), (padding, padding), (1, 1))
    x, w = normal(rng, 3, 3, 13, 24), normal(rng, 8, 3, size, size)
    blocked = blocks.Blocked.of(x.shape, (3, 8, *window.output_size(x.shape[2:])), window, span)
    for image, shape, cut, scale in (x, blocked.x, blocked.x_cut, None), (w, blocked.w, blocked.w_cut, 0.5):
        agree("to_blocks", "bfloat16", np.ones(shape, "bfloat16"), image, cut)
        agree(
            "from_blocks",
            "float32",
            image,
            normal(rng, *shape, dtype="bfloat16"),
            None if scale else normal(rng, 3),
            cut,
            scale,
        )
