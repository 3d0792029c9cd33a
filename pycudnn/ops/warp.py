"""Warping an image (N, C, H, W) along a flow (N, 2, H, W). Every operand may have any strides.

With a filter (N, K², H, W) this is FilterInterpolation, and without one, bilinear Interpolation.
"""

import math
from typing import Any

from pycudnn.array import DeviceArray
from pycudnn.ops.call import Argument, Call, ceil_div, operator, power_of_two
from pycudnn.ops.elementwise import add_pointwise
from pycudnn.ops.flow import Launcher, check_field
from pycudnn.ops.formula import identity
from pycudnn.ops.source import aligned_width, has_inner_channels
from pycudnn.ops.staging import typed
from pycudnn.settings import config

#: Up to this many channels, atomics beat the gather for the image's gradient.
_FEW_CHANNELS = 8
_MOST_LANES = 8
#: The most channels for one thread, when blocks share a tile.
_FORWARD_CHANNELS = 64
_GATHERED_CHANNELS = 32
#: How many blocks should fit on a multiprocessor, where the window is small enough for their registers.
_BLOCKS = {"warp_forward": 4, "warp_image_gradient": 2, "warp_backward": 3}


def check_warp(image: Any, flow: Any, filter: Any) -> int:
    """Returns the side of the window."""
    check_field("a flow", flow, 2, image.shape)
    if filter is None:
        return 2
    taps = filter.shape[1] if filter.ndim == 4 else 0
    if not taps or math.isqrt(taps) ** 2 != taps:
        raise ValueError(f"expected a filter of shape (N, K², H, W) for a whole K of at least 1, got {filter.shape}")
    check_field("a filter", filter, taps, image.shape)
    return math.isqrt(taps)


class _Warp:
    def __init__(
        self, call: Call, image: DeviceArray, flow: DeviceArray, filter: DeviceArray | None, *others: DeviceArray | None
    ) -> None:
        size = check_warp(image, flow, filter)
        self.image, self.flow = typed(call, image), typed(call, flow)
        self.filter = None if filter is None else typed(call, filter)
        rule: Any = "BILINEAR" if filter is None else "FILTERED"
        self.launcher = Launcher(call, rule, size, image.shape, self.flow, self.image, self.filter, *others)

    def launch(
        self, name: str, images: list[DeviceArray], most: int | None, *arguments: Argument, scatter: bool = False
    ) -> None:
        """Threads follow the layout of images[0], and each takes at most `most` channels."""
        channels, width, lanes = self.image.shape[1], 1, 1
        if has_inner_channels(images[0]) and channels > _FEW_CHANNELS:
            width = min(aligned_width(array, 1) for array in images)
            lanes = power_of_two(channels // width, _MOST_LANES)
        turns = max(1, ceil_div(channels, lanes * width))
        shares = 1 if most is None else ceil_div(turns, most // width)
        macros: dict[str, Any] = {f"{name}_IS_WANTED": 1, "WIDTH": width, "SCATTER": scatter, "T": self.image.dtype}
        macros["SHARE"] = 0 if most is None else ceil_div(turns, shares) * lanes * width
        macros["BLOCKS"] = _BLOCKS[name] if self.launcher.size <= 4 and self.launcher.arithmetic.itemsize == 4 else 1
        macros["P"] = (self.image if self.filter is None else self.filter).dtype
        self.launcher("warp.cu", name, *arguments, lanes=lanes, shares=shares, **macros)


def _expect_like(name: str, array: DeviceArray | None, model: DeviceArray | None) -> None:
    if array is not None and (model is None or (array.shape, array.dtype) != (model.shape, model.dtype)):
        wanted = "None" if model is None else f"of shape {model.shape} in {model.dtype}"
        raise ValueError(f"expected {name} {wanted}, got shape {array.shape} in {array.dtype}")


@operator(outputs=1)
def warp_forward(
    call: Call, out: DeviceArray, image: DeviceArray, flow: DeviceArray, filter: DeviceArray | None
) -> None:
    _expect_like("an output", out, image)
    warp = _Warp(call, image, flow, filter, out)
    warp.launch("warp_forward", [warp.image, out], _FORWARD_CHANNELS, out, warp.image, warp.flow, warp.filter)


@operator(outputs=3)
def warp_backward(
    call: Call,
    d_image: DeviceArray | None,
    d_flow: DeviceArray | None,
    d_filter: DeviceArray | None,
    gradient: DeviceArray,
    image: DeviceArray,
    flow: DeviceArray,
    filter: DeviceArray | None,
) -> None:
    """Overwrite the gradients that are not None. d_image repeats to the bit only under `config.deterministic`."""
    for name, array, model in ("d_image", d_image, image), ("d_flow", d_flow, flow), ("d_filter", d_filter, filter):
        _expect_like(name, array, model)
    check_field("a gradOutput", gradient, None, image.shape)
    gradient = typed(call, gradient, image.dtype)
    warp = _Warp(call, image, flow, filter, gradient, d_image, d_flow, d_filter)
    arithmetic = warp.launcher.arithmetic
    few = image.shape[1] <= _FEW_CHANNELS and image.dtype == arithmetic and not config.deterministic
    scatter = few and d_image is not None
    if d_image is not None and scatter:
        add_pointwise(call, d_image, identity, arithmetic, [0])
    elif d_image is not None:
        operands = (d_image, gradient, warp.flow, warp.filter, warp.launcher.lists())
        warp.launch("warp_image_gradient", [gradient, d_image], _GATHERED_CHANNELS, *operands)
    if scatter or d_flow is not None or d_filter is not None:
        arrays = (d_image, d_flow, d_filter, gradient, warp.image, warp.flow, warp.filter)
        warp.launch("warp_backward", [warp.image, gradient], None, *arrays, scatter=scatter)
