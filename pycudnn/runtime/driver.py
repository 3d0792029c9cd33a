"""The CUDA driver API, with every status checked."""

import ctypes
from functools import cache
from types import ModuleType
from typing import Any

from pycudnn.errors import CudaError, OutOfMemoryError, UnavailableError
from pycudnn.runtime.libraries import bindings_version, package

_OUT_OF_MEMORY = 2
_USE_THE_CPU = "Modules run on the CPU if you leave out .cuda() and pass NumPy arrays."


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
    if status:
        raise UnavailableError(
            f"the NVIDIA driver offers no usable GPU (cuInit: {status.name}). "
            f"Check nvidia-smi and CUDA_VISIBLE_DEVICES. {_USE_THE_CPU}"
        )
    return bindings


class _Driver:
    """`cuda.bindings.driver`, whose functions return their results alone and raise on failure."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        bindings = _initialised()
        member = getattr(bindings, name)

        def checked(*args: Any) -> Any:
            result = member(*args)
            if status := result[0]:
                kind = OutOfMemoryError if status == _OUT_OF_MEMORY else CudaError
                text = bindings.cuGetErrorString(status)[1] or b"no description"
                raise kind(f"{name} failed with {status.name}: {text.decode()}")
            return result[1] if len(result) == 2 else result[1:]

        setattr(self, name, member if isinstance(member, type) else checked)
        return getattr(self, name)


cu: Any = _Driver()
