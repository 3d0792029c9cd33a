"""The CUDA driver API, with every status checked."""

import ctypes
import os
from functools import cache
from types import ModuleType
from typing import Any

from pycudnn.errors import CudaError, OutOfMemoryError, UnavailableError
from pycudnn.runtime.libraries import bindings_version, package

_OUT_OF_MEMORY, _NOT_INITIALIZED = 2, 3
_USE_THE_CPU = "Modules run on the CPU if you leave out .cuda() and pass NumPy arrays."
_FORKED = (
    "CUDA cannot be used in a process that was forked after its parent had started it, which even "
    'device_count() does. Keep workers to NumPy arrays, or start them by "spawn", as with '
    'DataLoader(..., multiprocessing_context="spawn").'
)


def driver_version() -> tuple[int, int]:
    """The newest CUDA version that the driver supports. It needs no NVIDIA package."""
    try:
        libcuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise UnavailableError(
            "no NVIDIA driver was found (libcuda.so.1 does not load). Install NVIDIA's driver for "
            f"CUDA 12 or 13; in a container, pass the GPU in. {_USE_THE_CPU}"
        ) from None
    version = ctypes.c_int()
    if status := libcuda.cuDriverGetVersion(ctypes.byref(version)):
        raise UnavailableError(f"the NVIDIA driver does not answer (status {status}). {_USE_THE_CPU}")
    return version.value // 1000, version.value % 1000 // 10


@cache
def _initialised() -> ModuleType:
    major, minor = driver_version()
    bindings = package("cuda.bindings.driver")
    if int(bindings_version().split(".")[0]) > major:
        raise UnavailableError(
            f"cuda-bindings {bindings_version()} needs a newer driver than this one, which supports "
            f"CUDA {major}.{minor}. Update the driver, or install the cu12 extra in a new environment."
        )
    (status,) = bindings.cuInit(0)
    if status == _NOT_INITIALIZED:  # another library has started it in the parent
        raise UnavailableError(f"cuInit failed with {status.name}. {_FORKED}")
    if status:
        raise UnavailableError(
            f"the NVIDIA driver offers no usable GPU (cuInit: {status.name}). "
            f"Check nvidia-smi and CUDA_VISIBLE_DEVICES. {_USE_THE_CPU}"
        )
    return bindings


def unchecked(name: str) -> Any:
    """A function that returns its status first. It is for launches, where the checking wrapper's time would show."""
    return getattr(_initialised(), name)


def failure(name: str, status: Any) -> Exception:
    kind = OutOfMemoryError if status == _OUT_OF_MEMORY else CudaError
    text = _initialised().cuGetErrorString(status)[1] or b"no description"
    return kind(f"{name} failed with {status.name}: {text.decode()}")


class _Driver:
    """`cuda.bindings.driver`, whose functions return their results alone and raise on failure."""

    #: Whether this process has inherited a driver that was started, and so cannot use it.
    _forked = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._forked:
            raise CudaError(_FORKED)
        member = unchecked(name)

        def checked(*args: Any) -> Any:
            result = member(*args)
            if result[0]:
                raise failure(name, result[0])
            return result[1] if len(result) == 2 else result[1:]

        setattr(self, name, member if isinstance(member, type) else checked)
        return getattr(self, name)

    def _after_fork(self) -> None:
        if _initialised.cache_info().currsize:
            vars(self).clear()
            self._forked = True


cu: Any = _Driver()
os.register_at_fork(after_in_child=cu._after_fork)
