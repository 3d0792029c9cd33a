"""Kernels of a user's own."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from pycudnn import layout
from pycudnn.array import DeviceArray
from pycudnn.ops.call import Call, operator
from pycudnn.ops.staging import readable, writable
from pycudnn.runtime import kernel as runtime


class Kernel:
    """An `extern "C" __global__` function in CUDA C++, compiled at its first launch and cached on disk.

    It sees each Tensor packed, aligned to 16 bytes, and in C order or, with `channels_last`, as (N, H, W, C).
    One that lies otherwise is copied there and back. Launches go to the thread's stream and can be captured.
    """

    def __init__(self, source: str, name: str, *, channels_last: bool = False) -> None:
        self._kernel = runtime.Kernel(source, name)
        self._channels_last = channels_last

    def launch(self, blocks: int, threads: int, outputs: Sequence[Any], inputs: Sequence[Any] = ()) -> None:
        """The function's parameters are the `outputs`, which are Tensors, and then the `inputs`.

        An input is a Tensor, None for a null pointer, or a NumPy scalar of the parameter's very type.
        """
        if not (0 <= blocks < 2**31 and 1 <= threads <= 1024):
            raise ValueError(f"expected 0 to 2^31 - 1 blocks of 1 to 1024 threads, got {blocks} of {threads}")
        for value in outputs:
            if not isinstance(value, DeviceArray):
                raise TypeError(f"each of a kernel's outputs must be a Tensor, got {type(value).__name__}")
        for value in inputs:
            if not isinstance(value, DeviceArray | np.generic | None):
                raise TypeError(
                    f"a kernel's input must be a Tensor, None or a NumPy scalar such as np.float32(1), "
                    f"got {type(value).__name__}"
                )
        values = [value.tobytes() if isinstance(value, np.generic) else value for value in inputs]
        shape = (self._kernel, self._channels_last, int(blocks), int(threads), len(outputs))
        _operator(len(outputs))(*outputs, *values, shape)


@cache
def _operator(outputs: int) -> Any:
    return operator(outputs)(_add_launch)


def _add_launch(call: Call, *operands: Any) -> None:
    *values, (kernel, channels_last, blocks, threads, outputs) = operands
    arguments = []
    for place, value in enumerate(values):
        if isinstance(value, DeviceArray):
            view = value if channels_last else _channels_last_is_c_order(value)
            value = writable(call, view, keep=True) if place < outputs else readable(call, view)
        arguments.append(
            value if isinstance(value, bytes) else np.int64(0 if value is None else value._address).tobytes()
        )
    expected = runtime.parameter_sizes(kernel, call.stream.device)
    if expected != [len(argument) for argument in arguments]:
        raise TypeError(
            f"the kernel {kernel.name!r} has parameters of {expected} bytes, "
            f"but was given arguments of {[len(argument) for argument in arguments]}"
        )
    if blocks:
        call.steps.append(runtime.Launch(kernel, call.stream.device, (blocks, 1), threads, arguments, early=False))


def _channels_last_is_c_order(array: DeviceArray) -> DeviceArray:
    """A view that is packed channels-last exactly when the array is packed in C order."""
    axes = np.argsort(layout.channels_last_order(array.ndim)).tolist()
    return array._view(tuple(array.shape[axis] for axis in axes), tuple(array._steps[axis] for axis in axes))
