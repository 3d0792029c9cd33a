"""A sliding window, as convolutions and poolings have."""

from functools import lru_cache
from typing import NamedTuple

from pycudnn.layout import Shape


class Window(NamedTuple):
    """Each field has an entry for each spatial axis, in the arrays' order: height before width."""

    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    #: Keep a last window that hangs over the padded edge, unless it starts beyond the image.
    ceil: bool = False

    def output_size(self, image: Shape) -> Shape:
        return _output_size(self, image)

    def tiles(self, image: Shape) -> bool:
        """Whether each pixel of the image is in exactly one window."""
        plain = self.stride == self.size and not any(self.padding) and max(self.dilation) == 1
        return plain and not any(length % size for length, size in zip(image, self.size))

    def refuse_empty(self, image: Shape) -> None:
        """Dilation can make a window straddle the whole image, which leaves pooling nothing to choose from."""
        for axis, (length, count) in enumerate(zip(image, self.output_size(image))):
            size, stride, padding, dilation = (field[axis] for field in self[:4])
            for start in range(-padding, min(0, count * stride - padding), stride):
                if not any(0 <= start + tap * dilation < length for tap in range(size)):
                    raise ValueError(f"with dilation {self.dilation}, a window misses an image of size {image}")


@lru_cache(maxsize=4096)
def _output_size(window: Window, image: Shape) -> Shape:
    for name, least in ("size", 1), ("stride", 1), ("padding", 0), ("dilation", 1):
        if min(getattr(window, name)) < least:
            raise ValueError(f"a window's {name} must be at least {least}, got {getattr(window, name)}")
    counts = []
    for length, size, stride, padding, dilation in zip(image, *window[:4], strict=True):
        room = length + 2 * padding - dilation * (size - 1) - 1
        count = (room + (stride - 1 if window.ceil else 0)) // stride + 1
        counts.append(count - (window.ceil and (count - 1) * stride >= length + padding))
    if min(counts) < 1:
        dilated = f" with dilation {window.dilation}" if max(window.dilation) > 1 else ""
        raise ValueError(
            f"an image of size {image} with padding {window.padding} is too small "
            f"for a window of size {window.size}{dilated}"
        )
    return tuple(counts)
