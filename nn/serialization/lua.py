"""Lua values that Python has no type for."""

from typing import Any

from nn.serialization.errors import FormatError


class LuaFunction:
    """A function from a .t7 file. Its bytecode is kept, so that it can be written back, and never run."""

    def __init__(self, bytecode: bytes, upvalues: Any) -> None:
        self.bytecode = bytecode
        #: A list of dicts with a "name" and a "value".
        self.upvalues = upvalues

    def __call__(self, *arguments: Any) -> None:
        raise FormatError("this is a Lua function from a .t7 file, which cannot be run; put a Python one in its place")

    def __repr__(self) -> str:
        return "<Lua function>"


class LuaKey:
    """A table's key that a dict cannot take as it is: a table, a tensor, or `true` beside 1.

    Keys are equal if they hold the very same `value`, as in Lua.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LuaKey) and other.value is self.value

    def __reduce__(self) -> Any:
        return LuaKey, (self.value,)  # so that it has its value before a dict asks for its hash

    def __repr__(self) -> str:
        return f"nn.LuaKey({self.value if isinstance(self.value, bool) else f'<{type(self.value).__name__}>'})"
