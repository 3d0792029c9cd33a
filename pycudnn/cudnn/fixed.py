"""The owned descriptors of cuDNN's fixed-function calls, which pooling and recurrent layers use."""

import ctypes
import sys
from typing import Any


def lifecycle(*kinds: str) -> dict[str, tuple[Any, ...]]:
    """The functions that create and destroy these kinds of descriptor, for `declare`."""
    return {f"cudnn{verb}{kind}Descriptor": (ctypes.c_void_p,) for verb in ("Create", "Destroy") for kind in kinds}


class FixedDescriptor:
    """Set once, by the function named `setter`, and destroyed with its last reference. ctypes takes it as a pointer."""

    def __init__(self, library: ctypes.CDLL, kind: str, setter: str, *values: Any) -> None:
        self._as_parameter_ = ctypes.c_void_p()
        self._destroy = getattr(library, f"cudnnDestroy{kind}Descriptor")
        getattr(library, f"cudnnCreate{kind}Descriptor")(ctypes.byref(self._as_parameter_))
        getattr(library, setter)(self, *values)
        self._values = values  # it may point to them

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if self._as_parameter_ and not finalizing():
            self._destroy(self)
