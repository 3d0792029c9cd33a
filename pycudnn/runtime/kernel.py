"""Loading a kernel, and launching it with arguments that were packed once."""

import ctypes
import hashlib
import re
import struct
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pycudnn.errors import CudaError
from pycudnn.runtime.compiler import compile_cubin, workers
from pycudnn.runtime.device import Device
from pycudnn.runtime.driver import cu, failure, unchecked
from pycudnn.runtime.libraries import library_path, package
from pycudnn.settings import config

#: The first driver with cuFuncGetParamInfo.
_DRIVER_FOR_PARAMETERS = 12, 4


class Kernel(NamedTuple):
    """An `extern "C"` function in a self-contained source text."""

    source: str
    name: str


@cache
def _cubin(source: str, architecture: int) -> Future[bytes]:
    return workers().submit(compile_cubin, source, architecture)


def precompile(kernel: Kernel, device: Device) -> Future[bytes]:
    """Start to compile it on another core."""
    if config.dump is not None:
        Path(config.dump).mkdir(parents=True, exist_ok=True)
        name = f"kernel-{hashlib.sha256(kernel.source.encode()).hexdigest()[:12]}.cu"
        Path(config.dump, name).write_text(kernel.source, encoding="utf-8")
    return _cubin(_source_for(kernel, device, device.architecture), device.compute_capability)


@cache
def _module(source: str, device: Device) -> Any:
    cubin = _cubin(source, device.compute_capability).result()
    try:
        if _is_whole(cubin):
            return cu.cuModuleLoadData(cubin)
    except CudaError:
        pass  # a damaged file in the cache, or else the same error comes again below
    return cu.cuModuleLoadData(compile_cubin(source, device.compute_capability, fresh=True))


def _is_whole(cubin: bytes) -> bool:
    """Whether both ELF header tables lie within the bytes. The driver is given no length to check."""
    if len(cubin) < 64 or not cubin.startswith(b"\x7fELF"):
        return False
    programs, sections, program_size, program_count, section_size, section_count = struct.unpack_from(
        "<QQ6xHHHH", cubin, 32
    )
    return max(programs + program_size * program_count, sections + section_size * section_count) <= len(cubin)


def as_architecture(source: str, architecture: int) -> str:
    """Source whose `#if __CUDA_ARCH__` branches are those of an older card than the one it is compiled for."""
    return f"#undef __CUDA_ARCH__\n#define __CUDA_ARCH__ {10 * architecture}\n#line 1\n{source}"


def _function(kernel: Kernel, device: Device) -> Any:
    return _function_for(kernel, device, device.architecture)


def _source_for(kernel: Kernel, device: Device, architecture: int) -> str:
    return kernel.source if architecture == device.compute_capability else as_architecture(kernel.source, architecture)


@cache
def _function_for(kernel: Kernel, device: Device, architecture: int) -> Any:
    return cu.cuModuleGetFunction(_module(_source_for(kernel, device, architecture), device), kernel.name.encode())


@cache
def parameter_sizes(kernel: Kernel, device: Device) -> list[int]:
    """In bytes."""
    try:
        function = _function(kernel, device)
    except CudaError as error:
        if "NOT_FOUND" in str(error):
            raise ValueError(f'the source has no extern "C" __global__ function {kernel.name!r}') from None
        raise
    if device.driver_version < _DRIVER_FOR_PARAMETERS:
        return _sizes_in_ptx(kernel, device.compute_capability)
    sizes: list[int] = []
    with suppress(CudaError):  # the driver has no call for the count
        while True:
            sizes.append(cu.cuFuncGetParamInfo(function, len(sizes))[1])
    return sizes


def _sizes_in_ptx(kernel: Kernel, architecture: int) -> list[int]:
    """From declarations such as `.param .u64 name` and `.param .align 8 .b8 name[24]`."""
    library_path("nvrtc")
    nvrtc = package("cuda.bindings.nvrtc")  # cuda.core would ask the driver whether it can load this PTX
    _, program = nvrtc.nvrtcCreateProgram(kernel.source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, 2, [f"-arch=compute_{architecture}".encode(), b"-std=c++17"])
        if status:
            raise CudaError(f"NVRTC could not compile {kernel.name!r} to PTX: {status.name}")
        ptx = bytes(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, ptx)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    (parameters,) = re.findall(rf"\.entry\s+{re.escape(kernel.name)}\s*\(([^)]*)\)", ptx.decode())
    declared = re.findall(r"\.[bfsu](\d+)\b[^,\[]*(?:\[(\d+)\])?", parameters)
    return [int(bits) // 8 * int(count or 1) for bits, count in declared]


class Launch:
    """A kernel with its grid, arguments and bytes of dynamic shared memory. Call it with a CUDA stream.

    Where the device allows, an `early` kernel starts while the one before it is still running, which hides most
    of the gap between them. So it must call `wait_for_inputs()` before it touches memory.
    The kernel is compiled in the background, and loaded at the first launch.
    """

    __slots__ = ("_arguments", "_config", "_function", "_launch", "_origin", "_pointers", "_stream", "_table")

    def __init__(
        self,
        kernel: Kernel,
        device: Device,
        grid: tuple[int, int],
        threads: int,
        arguments: Sequence[bytes],
        early: bool = True,
        shared: int = 0,
    ) -> None:
        precompile(kernel, device)
        self._function, self._stream, self._origin = None, None, (kernel, device, device.architecture)
        self._arguments = [ctypes.create_string_buffer(argument) for argument in arguments]
        self._pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, self._arguments))
        self._table = ctypes.addressof(self._pointers)
        self._config = launch = cu.CUlaunchConfig()
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = *grid, 1
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = threads, 1, 1
        launch.sharedMemBytes = shared
        if early and device.overlaps_launches:
            overlap = cu.CUlaunchAttribute()
            overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            launch.attrs, launch.numAttrs = [overlap], 1

    def _load(self) -> None:
        function, attributes = _function_for(*self._origin), cu.CUfunction_attribute
        limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if self._config.sharedMemBytes > cu.cuFuncGetAttribute(limit, function):  # other launches may need more
            cu.cuFuncSetAttribute(function, limit, self._config.sharedMemBytes)
        self._launch, self._function = unchecked("cuLaunchKernelEx"), function

    def __call__(self, stream: Any) -> None:
        if self._function is None:
            self._load()
        if stream is not self._stream:
            self._config.hStream = self._stream = stream
        if status := self._launch(self._config, self._function, self._table, 0)[0]:
            raise failure("cuLaunchKernelEx", status)
