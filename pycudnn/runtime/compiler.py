"""Compiling kernels with NVRTC, through a cubin cache on disk."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from pycudnn.errors import CudaError
from pycudnn.runtime.libraries import library_path, package

_CACHE_BYTES = 256 << 20


def cache_directory() -> Path:
    """`PYCUDNN_CACHE_DIR`, or else `pycudnn` in the user's cache folder."""
    if chosen := os.environ.get("PYCUDNN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "pycudnn"


@cache
def workers() -> ThreadPoolExecutor:
    """A thread for each core. NVRTC lets go of Python's lock while it compiles."""
    package("cuda.core.utils")  # cuda.core is not safe to import from several threads at once
    return ThreadPoolExecutor(len(os.sched_getaffinity(0)), "pycudnn-compiler")


@cache
def _disk_cache(directory: Path) -> Any:
    return package("cuda.core.utils").FileStreamProgramCache(directory, max_size_bytes=_CACHE_BYTES)


def read_compiled(key: bytes) -> bytes | None:
    try:
        return _disk_cache(cache_directory() / "kernels").get(key)
    except OSError:
        return None  # writing will fail too, and warn


def keep_compiled(key: bytes, code: bytes) -> None:
    directory = cache_directory() / "kernels"
    try:
        _disk_cache(directory)[key] = code
    except OSError as error:
        warnings.warn(f"compiled kernels cannot be kept in {directory}: {error.strerror}", stacklevel=1)


def compile_cubin(source: str, architecture: int, fresh: bool = False) -> bytes:
    """Machine code for sm_`architecture`. `fresh` replaces what the cache holds.

    It is a cubin and not PTX because a driver cannot read the PTX of an NVRTC that is newer than itself.
    """
    core = package("cuda.core")
    library_path("nvrtc")
    # Hopper's matrix instructions exist only in its own variant of the architecture.
    options = core.ProgramOptions(arch=f"sm_{architecture}{'a' * ('wgmma.' in source)}", std="c++17")
    key = package("cuda.core.utils").make_program_cache_key(
        code=source, code_type="c++", options=options, target_type="cubin"
    )
    if not fresh and (cubin := read_compiled(key)):
        return cubin
    try:
        cubin = bytes(core.Program(source, "c++", options).compile("cubin").code)
    except Exception as error:  # cuda.core 1.2 does not export its NVRTCError
        raise CudaError(f"NVRTC could not compile a kernel for sm_{architecture}: {error}") from None
    keep_compiled(key, cubin)
    return cubin
