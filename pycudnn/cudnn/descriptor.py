"""An owned backend descriptor."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any, Self

from pycudnn.cudnn.enums import Attr, Kind, Type
from pycudnn.cudnn.library import cudnn

#: The C type of an attribute's elements. Those not listed are enums.
_C_TYPES: dict[Type, Any] = {
    Type.HANDLE: ctypes.c_void_p,
    Type.VOID_PTR: ctypes.c_void_p,
    Type.BACKEND_DESCRIPTOR: ctypes.c_void_p,
    Type.BOOLEAN: ctypes.c_bool,
    Type.INT64: ctypes.c_int64,
    Type.FLOAT: ctypes.c_float,
    Type.DOUBLE: ctypes.c_double,
    Type.CHAR: ctypes.c_ubyte,
}


class Descriptor:
    """Destroyed with its last reference. It keeps alive the descriptors that it refers to."""

    def __init__(self, kind: Kind) -> None:
        self.pointer = ctypes.c_void_p()
        self._parts: list[Descriptor] = []
        cudnn().cudnnBackendCreateDescriptor(kind, ctypes.byref(self.pointer))

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if self.pointer and not finalizing():  # destroying plans at exit has crashed since cuDNN 9.10
            cudnn().cudnnBackendDestroyDescriptor(self.pointer)

    def set(self, attribute: Attr, type: Type, *values: Any) -> Self:
        array = (_C_TYPES.get(type, ctypes.c_int) * len(values))(*values)
        cudnn().cudnnBackendSetAttribute(self.pointer, attribute, type, len(values), array)
        return self

    def link(self, attribute: Attr, *parts: "Descriptor") -> Self:
        self._parts += parts
        return self.set(attribute, Type.BACKEND_DESCRIPTOR, *(part.pointer for part in parts))

    def finalize(self) -> Self:
        cudnn().cudnnBackendFinalize(self.pointer)
        return self

    def count(self, attribute: Attr, type: Type) -> int:
        return self._read(attribute, type, None)

    def get(self, attribute: Attr, type: Type, most: int = 1) -> list[Any]:
        array = (_C_TYPES.get(type, ctypes.c_int) * most)()
        return array[: self._read(attribute, type, array)]

    def text(self, attribute: Attr) -> bytes:
        return bytes(self.get(attribute, Type.CHAR, self.count(attribute, Type.CHAR))).rstrip(b"\0")

    def parts(self, attribute: Attr, kind: Kind, most: int = 1) -> list["Descriptor"]:
        """An attribute that is made of descriptors. cuDNN fills in ones that the caller has created."""
        parts = [Descriptor(kind) for _ in range(most)]
        array = (ctypes.c_void_p * most)(*(part.pointer for part in parts))
        for part in parts:
            part._parts.append(self)
        return parts[: self._read(attribute, Type.BACKEND_DESCRIPTOR, array)] if most else []

    def _read(self, attribute: Attr, type: Type, array: Sequence[Any] | ctypes.Array[Any] | None) -> int:
        count = ctypes.c_int64()
        room = 0 if array is None else len(array)
        cudnn().cudnnBackendGetAttribute(self.pointer, attribute, type, room, ctypes.byref(count), array)
        return count.value
