"""Warping an image (N, C, H, W) along a flow (N, 2, H, W). Every operand may have any strides.

With a filter (N, K², H, W) this is FilterInterpolation, and without one, bilinear Interpolation.
"""

import math
from typing import Any, NamedTuple

from pycudnn import dtypes
from pycudnn.array import DeviceArray
from pycudnn.codegen.formula import identity
from pycudnn.codegen.source import aligned_width, has_inner_channels, vector_width
from pycudnn.ops.arithmetic.elementwise import add_pointwise
from pycudnn.ops.call import Argument, Call, ceil_div, operator, power_of_two
from pycudnn.ops.flow.field import Launcher, check_field
from pycudnn.ops.staging import readable, typed, writable
from pycudnn.settings import config

#: Up to this many, a thread takes all the channels of its pixel at once.
FEW_CHANNELS = 6
_LANES = 8
#: The largest window for which shared tiles are worth their margins.
_LARGEST_TILED = 6
#: The most channels of a planar image that one pixel's threads can keep in registers, with their sums.
_MOST_PLANES = 32 * _LANES


class _Tuning(NamedTuple):
    file: str
    #: How many blocks should fit on a multiprocessor, where the window is small enough for their registers.
    #: With many channels it is at most three, which leaves room for more loads in flight.
    blocks: int
    #: The most channels for one thread, if blocks can share a tile.
    channels: int | None = None
    #: The width and height of the shared tile. The width keeps a column in one bank from row to row.
    region: tuple[int, int] = (1, 1)


_KERNELS = {
    "warp_forward": _Tuning("warp_forward.cu", 5, 64),
    "warp_forward_tiled": _Tuning("warp_forward.cu", 3, 104, (48, 21)),
    "warp_image_gradient": _Tuning("warp_backward.cu", 3, 32),
    "warp_planar_gradient": _Tuning("warp_backward.cu", 2),
    "warp_finish": _Tuning("warp_backward.cu", 3),
    "warp_field_gradients": _Tuning("warp_backward.cu", 3),
    "warp_all_gradients": _Tuning("warp_backward.cu", 4, None, (64, 28)),
}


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
        self.size = check_warp(image, flow, filter)
        self.image, self.flow = typed(call, image), typed(call, flow)
        self.filter = None if filter is None else typed(call, filter)
        rule: Any = "BILINEAR" if filter is None else "FILTERED"
        self.launcher = Launcher(call, rule, self.size, image.shape, self.flow, self.image, self.filter, *others)

    def launch(self, name: str, images: list[DeviceArray], *arguments: Argument) -> None:
        """Threads follow the layout of images[0], and take vectors if all the `images` allow."""
        tuning, channels, width, lanes = _KERNELS[name], self.image.shape[1], 1, 1
        if images and has_inner_channels(images[0]) and channels > FEW_CHANNELS:
            width = min(aligned_width(array, 1) for array in images)
            lanes = power_of_two(channels // width, _LANES)
        unit = vector_width(0, self.image.dtype) if name == "warp_forward_tiled" else lanes * width
        turns = max(1, ceil_div(channels, unit))
        shares = 1 if tuning.channels is None else ceil_div(turns, tuning.channels * lanes // unit)
        step, roomy = self.image._steps[3], self.size <= 4 and self.launcher.arithmetic == dtypes.float32
        macros: dict[str, Any] = {
            f"{name}_IS_WANTED": 1,
            "T": self.image.dtype,
            "P": (self.image if self.filter is None else self.filter).dtype,
            "WIDTH": width,
            "SHARE": ceil_div(turns, shares) * unit,
            "AT_ONCE": channels if 0 < channels <= FEW_CHANNELS else 1,
            "PIXEL_STEP": f"I({step})" if step in (1, channels) else "I(image.step[3])",
            "BLOCKS": 1 if not roomy else tuning.blocks if channels <= FEW_CHANNELS else min(tuning.blocks, 3),
            **dict(zip(("REGION_WIDTH", "REGION_HEIGHT"), tuning.region)),
        }
        self.launcher(tuning.file, name, *arguments, lanes=lanes, shares=shares, **macros)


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
    tiled = image.shape[1] > FEW_CHANNELS and not has_inner_channels(warp.image) and warp.size <= _LARGEST_TILED
    name = "warp_forward_tiled" if tiled else "warp_forward"
    warp.launch(name, [warp.image, out], out, warp.image, warp.flow, warp.filter)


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
    wants_fields, channels = d_flow is not None or d_filter is not None, image.shape[1]
    planar = FEW_CHANNELS < channels <= _MOST_PLANES and not has_inner_channels(image)
    if planar and d_image is not None and wants_fields:  # only the gradient has to be repacked
        gradient = readable(call, gradient, image.dtype)
        warp = _Warp(call, image, flow, filter, gradient, d_image, d_flow, d_filter)
        products = call.scratch((image.shape[0], warp.size**2, *image.shape[2:]), warp.launcher.arithmetic)
        fields, lists = (warp.flow, warp.filter), warp.launcher.lists()
        vectors = [gradient, d_image] if d_image._steps[1] == 1 else [gradient]
        warp.launch("warp_planar_gradient", vectors, d_image, products, gradient, warp.image, *fields, lists)
        warp.launch("warp_finish", [], d_flow, d_filter, products, *fields)
        return
    if channels > FEW_CHANNELS:  # repacking as channels-last costs less than reading many planes through windows
        gradient, d_image = readable(call, gradient, image.dtype), writable(call, d_image)
        image = readable(call, image) if wants_fields else image
    else:
        gradient = typed(call, gradient, image.dtype)
    warp = _Warp(call, image, flow, filter, gradient, d_image, d_flow, d_filter)
    inputs = (gradient, warp.image, warp.flow, warp.filter)
    few = 0 < channels * image.dtype.itemsize <= 4 * FEW_CHANNELS and warp.size <= _LARGEST_TILED
    if d_image is not None and few and image.dtype == warp.launcher.arithmetic and not config.deterministic:
        add_pointwise(call, d_image, identity, image.dtype, [0])
        warp.launch("warp_all_gradients", [warp.image], d_image, d_flow, d_filter, *inputs)
        return
    if d_image is not None:
        lists = warp.launcher.lists()
        warp.launch("warp_image_gradient", [gradient, d_image], d_image, gradient, warp.flow, warp.filter, lists)
    if wants_fields:
        warp.launch("warp_field_gradients", [warp.image, gradient], d_flow, d_filter, *inputs)
