"""The exceptions of the GPU stack. Bad arguments raise ValueError or TypeError instead."""


class Error(RuntimeError):
    """A failure of CUDA, cuDNN, cuBLASLt or NVRTC."""


class UnavailableError(Error):
    """The driver, a device or a library is missing. The message says how to get it."""


class CudaError(Error):
    """A driver call, a kernel compilation or a matrix product failed."""


class OutOfMemoryError(CudaError, MemoryError):
    """The device has no room for an allocation."""


class CudnnError(Error):
    """A cuDNN call failed, or cuDNN has no engine for a problem."""


class CaptureError(Error):
    """A captured step did something that a CUDA graph cannot replay."""
