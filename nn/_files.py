"""Exports for saving and loading."""

from nn.flat import flatFromTorch7, flatToTorch7
from nn.random import getRNGState, setRNGState
from nn.serialization import load, save
from nn.serialization.classes import Unknown, register
from nn.serialization.errors import FormatError
from nn.serialization.lua import LuaFunction, LuaKey
from nn.serialization.tree import unknownClasses

__all__ = [
    "FormatError",
    "LuaFunction",
    "LuaKey",
    "Unknown",
    "flatFromTorch7",
    "flatToTorch7",
    "getRNGState",
    "load",
    "register",
    "save",
    "setRNGState",
    "unknownClasses",
]
