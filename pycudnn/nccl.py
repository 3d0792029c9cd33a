"""NCCL's collectives, as operators on packed arrays."""

import ctypes
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

from pycudnn import dtypes
from pycudnn.array import DeviceArray
from pycudnn.errors import CudaError, UnavailableError
from pycudnn.ops.call import Call, operator
from pycudnn.runtime.libraries import library
from pycudnn.runtime.stream import Stream

_BYTES, _AVERAGE = 1, 4
_TYPES = {dtypes.float16: 6, dtypes.float32: 7, dtypes.float64: 8, dtypes.bfloat16: 9}


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


#: The functions that return a status, with their argument types.
_CHECKED = {
    "ncclGetUniqueId": (c_void_p,),
    "ncclCommInitRank": (c_void_p, c_int, _UniqueId, c_int),
    "ncclAllReduce": (c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "ncclBroadcast": (c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
}


@cache
def nccl() -> ctypes.CDLL:
    """The library. Its functions raise CudaError rather than return a failure."""
    try:
        lib = library("nccl")
    except UnavailableError:
        raise UnavailableError(
            "the NCCL library was not found. In a checkout of pycudnn-nn, run "
            'pip install ".[nccl-cu13]", or ".[nccl-cu12]" beside the cu12 extra.'
        ) from None
    lib.ncclGetErrorString.argtypes, lib.ncclGetErrorString.restype = (c_int,), c_char_p
    lib.ncclGetLastError.argtypes, lib.ncclGetLastError.restype = (c_void_p,), c_char_p
    for name, argtypes in _CHECKED.items():
        function = getattr(lib, name)
        function.argtypes, function.errcheck = argtypes, _check
    return lib


def _check(status: int, function: Any, arguments: object) -> None:
    if status:
        texts = nccl().ncclGetErrorString(status), nccl().ncclGetLastError(None)
        raise CudaError(f"{function.__name__} failed: {b': '.join(filter(None, texts)).decode(errors='replace')}")


class Communicator:
    """This thread's GPU as one of `size`. All make theirs at once, and `share` gives each rank 0's bytes.

    It lasts as long as the process, since destroying one waits for the other ranks and for every graph that uses it.
    """

    def __init__(self, rank: int, size: int, share: Callable[[bytes], bytes]) -> None:
        #: For the collectives, so that they run in one order and beside other work.
        self.stream = Stream()
        self.pointer, name = c_void_p(), _UniqueId()
        if rank == 0:
            nccl().ncclGetUniqueId(ctypes.byref(name))
        nccl().ncclCommInitRank(ctypes.byref(self.pointer), size, _UniqueId.from_buffer_copy(share(bytes(name))), rank)


@operator(outputs=1)
def average(call: Call, x: DeviceArray, communicator: Communicator) -> None:
    """x = the mean of every rank's x."""
    arguments = x._address, x._address, x.size, _TYPES[x.dtype], _AVERAGE, communicator.pointer
    call.steps.append(lambda stream: nccl().ncclAllReduce(*arguments, int(stream)))


@operator(outputs=1)
def broadcast(call: Call, x: DeviceArray, communicator: Communicator) -> None:
    """x = rank 0's x."""
    arguments = x._address, x._address, x.size * x.dtype.itemsize, _BYTES, 0, communicator.pointer
    call.steps.append(lambda stream: nccl().ncclBroadcast(*arguments, int(stream)))
