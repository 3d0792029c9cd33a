"""Seeding, and filling arrays with random numbers on either device."""

from nn import reference
from nn.arguments import real, whole
from nn.arrays import ARRAY_TYPES, Array, describe, operators
from pycudnn import dtypes
from pycudnn.ops import random as gpu


def manualSeed(seed: int) -> None:
    """Make initial weights, dropout masks, `normal` and `uniform` repeatable. CPU and GPU draw different values."""
    seed = whole("seed", seed, least=-(2**63)) % 2**64
    gpu.seed(seed)
    reference.seed(seed)


def normal(t: Array, mean: float = 0.0, std: float = 1.0) -> Array:
    """Fill `t` in place from a normal distribution, and return it."""
    return _fill(t, "NORMAL", real("mean", mean, 0.0), real("std", std, 1.0, least=0))


def uniform(t: Array, a: float = 0.0, b: float = 1.0) -> Array:
    """Fill `t` in place with values spread evenly between a and b, and return it."""
    return _fill(t, "UNIFORM", real("a", a, 0.0), real("b", b, 1.0))


def _fill(t: Array, distribution: str, a: float, b: float) -> Array:
    if not isinstance(t, ARRAY_TYPES):
        raise TypeError(f"expected a NumPy array or a Tensor to fill, got {describe(t)}")
    if t.dtype not in dtypes.FLOATS:
        raise TypeError(f"expected a floating-point array to fill, got {t.dtype}")
    operators(t).draw(t, distribution, a, b)
    return t
