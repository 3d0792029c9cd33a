"""Random numbers on the host, from one NumPy generator."""

import numpy as np

from pycudnn.ops.random import Distribution

_generator = np.random.default_rng()


def seed(value: int) -> None:
    global _generator
    _generator = np.random.default_rng(value)


def draw(out: np.ndarray, distribution: Distribution, a: float, b: float = 0.0) -> None:
    if distribution == "NORMAL":
        out[...] = _generator.normal(a, b, out.shape)
    elif distribution == "UNIFORM":
        out[...] = a + (b - a) * _generator.random(out.shape)
    else:
        out[...] = _generator.random(out.shape) < a
