"""Log softmax over axis 1 of (N, C) or (N, C, H, W), and the negative log likelihood of (N, C)."""

from pycudnn import dtypes
from pycudnn.array import DeviceArray
from pycudnn.ops.call import Call, ceil_div, expect_shape, operator, power_of_two
from pycudnn.ops.source import kernel
from pycudnn.ops.staging import readable, writable
from pycudnn.runtime.kernel import Kernel


@operator(outputs=1)
def log_softmax_forward(call: Call, y: DeviceArray, x: DeviceArray) -> None:
    x, y = readable(call, x), writable(call, y)
    _over_rows(call, "log_softmax_forward", x, y, y, x)


@operator(outputs=1)
def log_softmax_backward(call: Call, dx: DeviceArray, dy: DeviceArray, y: DeviceArray) -> None:
    dy, y, dx = readable(call, dy, y.dtype), readable(call, y), writable(call, dx)
    _over_rows(call, "log_softmax_backward", dx, y, dx, dy, y)


def _over_rows(call: Call, name: str, x: DeviceArray, y: DeviceArray, *arrays: DeviceArray) -> None:
    for array in arrays:
        expect_shape("an operand", array, x.shape)
    classes = x.shape[1]
    rows, group = x.size // classes, 256 if classes > 512 else power_of_two(ceil_div(classes, 4), 32)
    source = kernel("classes.cu", name, T=x.dtype, Y=y.dtype, A=dtypes.accumulator(x.dtype), GROUP=group)
    call.launch(source, ceil_div(rows * group, 256), 256, rows, classes, *arrays)


@operator(outputs=1)
def nll_forward(
    call: Call,
    loss: DeviceArray,
    x: DeviceArray,
    targets: DeviceArray,
    weights: DeviceArray | None,
    ignored: int | None,
    average: bool,
    caller: str,
) -> None:
    """loss = -sum(weights[target] * x[row, target]), over the sum of those weights if `average`.

    A target that is no class is skipped, and reported in `caller`'s name at the next host read.
    """
    loss = writable(call, loss, dtypes.accumulator(x.dtype))
    _nll_sum(call, loss, None, readable(call, x), targets, weights, ignored, average, caller)


@operator(outputs=1)
def nll_backward(
    call: Call,
    dx: DeviceArray,
    targets: DeviceArray,
    weights: DeviceArray | None,
    ignored: int | None,
    average: bool,
    caller: str,
) -> None:
    dx, divisor = writable(call, dx), call.scratch((), dtypes.accumulator(dx.dtype))
    rest = _nll_sum(call, None, divisor, dx, targets, weights, ignored, average, caller)
    call.launch(_nll_kernel("nll_gradient", dx, targets), ceil_div(dx.size, 256), 256, *dx.shape, dx, divisor, *rest)


def _nll_sum(
    call: Call,
    loss: DeviceArray | None,
    divisor: DeviceArray | None,
    x: DeviceArray,
    targets: DeviceArray,
    weights: DeviceArray | None,
    ignored: int | None,
    average: bool,
    caller: str,
) -> tuple[DeviceArray, DeviceArray | None, float]:
    """Returns the targets, the weights and the ignored class, as the kernels take them."""
    rows, classes = x.shape
    expect_shape("targets", targets, (rows,))
    expect_shape("weights", weights, (classes,))
    weights = readable(call, weights, dtypes.accumulator(x.dtype))
    labels = (readable(call, targets), weights, float("nan" if ignored is None else ignored))
    faults = call.stream.device.faults
    site = faults.site(target_expectation(caller, classes))
    arguments = (rows, classes, loss, divisor, x, *labels, int(average), faults.address, site)
    call.launch(_nll_kernel("nll_sum", x, targets), 1, 1024, *arguments)
    return labels


def _nll_kernel(name: str, x: DeviceArray, targets: DeviceArray) -> Kernel:
    return kernel("classes.cu", name, T=x.dtype, A=dtypes.accumulator(x.dtype), TARGET=targets.dtype)


def target_expectation(caller: str, classes: int) -> str:
    return f"{caller}: expected each target to be a class from 0 to {classes - 1}"
