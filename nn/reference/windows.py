"""Sliding a window over images, by a loop over its taps and never over pixels.

The views here have their channel axis last, but their memory is in C order as (N, C, spatial...), like the modules'.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from pycudnn.layout import Shape
from pycudnn.window import Window


def canvas(shape: Shape, window: Window, fill: float, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """A padded (N, spatial..., C) array for images of `shape`, and its inner part as (N, C, spatial...)."""
    images, channels, *sizes = shape
    counts = window.output_size(shape[2:])
    reaches = [(n - 1) * s + d * (k - 1) + 1 for n, k, s, d in zip(counts, window.size, window.stride, window.dilation)]
    lengths = [max(reach, size + padding) for reach, size, padding in zip(reaches, sizes, window.padding)]
    padded = np.moveaxis(np.full((images, channels, *lengths), fill, dtype), 1, -1)
    inner = [slice(padding, padding + size) for padding, size in zip(window.padding, sizes)]
    return padded, np.moveaxis(padded[:, *inner], -1, 1)


def padded(x: np.ndarray, window: Window, fill: float) -> np.ndarray:
    result, inner = canvas(x.shape, window, fill, x.dtype)
    inner[...] = x
    return result


def taps(canvas: np.ndarray, window: Window, counts: Shape) -> Iterator[np.ndarray]:
    """For each tap, by rows, a view of what it meets in every window: (N, windows..., C)."""
    for tap in itertools.product(*map(range, window.size)):
        axes = zip(tap, counts, window.stride, window.dilation)
        yield canvas[:, *(slice(u * d, u * d + (n - 1) * s + 1, s) for u, n, s, d in axes)]
