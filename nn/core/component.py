"""What modules and criteria have in common: a device, a type, buffers of their own, and input checks."""

import builtins
import copy
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self

import numpy as np

import pycudnn
from nn.core.arrays import ARRAY_TYPES, Array, Device, Tree, allocate, describe, device_of, device_text, owner
from nn.core.fields import Place, Slot
from nn.core.hints import add_hints
from nn.core.moving import move
from nn.core.pickling import pickled_as
from nn.core.walk import walk
from nn.core.watch import Use, makers, note, watch
from pycudnn import dtypes
from pycudnn.dtypes import DType
from pycudnn.layout import Shape

#: `output` and `gradInput` before the first call, as in Torch7.
EMPTY = np.empty(0, np.float32)

_TYPE_METHODS = {dtypes.float64: "double", dtypes.float32: "float", dtypes.float16: "half", dtypes.bfloat16: "bfloat16"}
#: Torch7's tensor types: whether each is on the GPU, and its element type.
_TENSOR_TYPES = {
    "torch.FloatTensor": (False, dtypes.float32),
    "torch.DoubleTensor": (False, dtypes.float64),
    "torch.HalfTensor": (False, dtypes.float16),
    "torch.BFloat16Tensor": (False, dtypes.bfloat16),
    "torch.CudaTensor": (True, dtypes.float32),
    "torch.CudaDoubleTensor": (True, dtypes.float64),
    "torch.CudaHalfTensor": (True, dtypes.float16),
    "torch.CudaBFloat16Tensor": (True, dtypes.bfloat16),
}
#: Attributes that are worked out again when needed, and so are neither copied nor converted.
_TRANSIENT = frozenset({"output", "gradInput", "_buffers", "_flat", "_spare", "_protected"})


def is_ours(definition: object) -> bool:
    """Whether a class or a function is this package's, rather than a user's."""
    return str(getattr(definition, "__module__", "")).partition(".")[0] == "nn"


class Component:
    """The defaults are class attributes, so a subclass works without calling `__init__`.

    The dicts among them are replaced, never changed in place.
    """

    output: Tree = EMPTY
    #: Set it to None to skip this gradient.
    gradInput: Tree = EMPTY

    _place: Place = (None, dtypes.float32)
    _autocast: DType | None = None
    _slots: dict[str, Slot] = {}  # noqa: RUF012
    #: The shapes of stored arrays that were removed, in case they are put back.
    _removed: dict[str, Shape] = {}  # noqa: RUF012
    _buffers: dict[str, Array] = {}  # noqa: RUF012
    #: How often arrays in plain attributes have been replaced.
    _moves = 0
    #: The attributes that a pass sets, and that a replay of it has to set again.
    _results: tuple[str, ...] = ("output", "gradInput", "_buffers")
    #: The attributes whose modules keep their type when this one's changes.
    _uncast: tuple[str, ...] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if is_ours(cls):
            pickled_as(cls._name(), cls)

    # Device and type

    def cuda(self) -> Self:
        """Move to this thread's GPU. The type stays."""
        device = pycudnn.get_device()
        return self._move(device)

    def cpu(self) -> Self:
        """Move to NumPy. The type stays."""
        return self._move(None)

    def double(self) -> Self:
        """Change to float64. The device stays."""
        return self._retype(dtypes.float64)

    def float(self) -> Self:
        """Change to float32. The device stays."""
        return self._retype(dtypes.float32)

    def half(self) -> Self:
        """Change to float16. Running statistics stay in float32."""
        return self._retype(dtypes.float16)

    def bfloat16(self) -> Self:
        """Change to bfloat16. Running statistics stay in float32."""
        return self._retype(dtypes.bfloat16)

    def type(self, type: str | None = None) -> Any:
        """Change device and type by Torch7's name, such as "torch.CudaTensor". With no name, return the present one."""
        if type is None:
            own = self._place[0] is not None, self._place[1]
            return next(name for name, place in _TENSOR_TYPES.items() if place == own)
        if not isinstance(type, str) or type not in _TENSOR_TYPES:
            raise self._error(f"expected one of the types {', '.join(_TENSOR_TYPES)}; got {type!r}")
        on_gpu, dtype = _TENSOR_TYPES[type]
        return self._move(pycudnn.get_device() if on_gpu else None)._retype(dtype)

    def autocast(self, dtype: Any = "bfloat16") -> Self:
        """Compute in "bfloat16" or "float16" over float32 parameters; None turns this off."""
        half = next((half for half in dtypes.HALVES if dtype in (half.name, half.type, half)), None)
        if dtype is not None and half is None:
            raise ValueError(f'autocast takes "bfloat16", "float16" or None, got {dtype!r}')
        components = self._components(casting=True)
        for component in components:
            if half is not None and component._place[1] != dtypes.float32:
                raise component._error(f"autocast needs float32, not {component._place[1]}; call .float() first")
        for component in components:
            component._autocast = half
        return self

    def _move(self, device: Device) -> Self:
        move(self._components(), lambda place: (device, place[1]), retype=False)
        return self

    def _retype(self, dtype: DType) -> Self:
        move(self._components(casting=True), lambda place: (place[0], dtype), retype=True)
        return self

    def _components(self, casting: bool = False) -> list["Component"]:
        """This, and every module or criterion that it holds in any attribute, each once.

        With `casting`, only those that follow a change of type.
        """
        visits = walk(self, partial(members, casting=casting), once=True)
        return [node for node, _, _, _ in visits if isinstance(node, Component)]

    def _fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _TRANSIENT}

    # State

    def clearState(self) -> Self:
        """Let go of `output`, `gradInput` and what the backward pass would need. Parameters stay."""
        self._clear()
        return self

    def _clear(self) -> None:
        self.output, self._buffers = EMPTY, {}
        if self.gradInput is not None:
            self.gradInput = EMPTY

    def clone(self) -> Self:
        """A deep copy, without `output` and `gradInput`."""
        return copy.deepcopy(self)

    def __getstate__(self) -> dict[str, Any]:
        return self._fields() | ({"gradInput": None} if self.gradInput is None else {})

    def _buffer(self, name: str, shape: Shape, dtype: DType, *inputs: Array, c_order: bool = False) -> Array:
        """An array of this component's own, the same at each call unless it is among the `inputs`."""
        if name == "output":
            note(self, Use.FORWARD)
        name = f"{name} in C order" if c_order else name
        buffer = self._buffers.get(name)
        if buffer is not None and buffer.shape == shape and buffer.dtype == dtype:
            for array in inputs:
                if owner(array) is buffer:
                    break
            else:
                return buffer
        buffer = allocate(shape, dtype, self._place[0], c_order)
        self._buffers = {**self._buffers, name: buffer}
        if isinstance(buffer, pycudnn.Tensor):
            makers[buffer._memory] = weakref.ref(self)
        return buffer

    # Checks

    @classmethod
    def _name(cls) -> str:
        return f"nn.{cls.__name__}" if is_ours(cls) else cls.__name__

    def __repr__(self) -> str:
        return self._name()

    def _label(self) -> str:
        """What error messages call this."""
        return repr(self)

    def _error(self, message: str, kind: builtins.type[Exception] = ValueError) -> Exception:
        return kind(f"{self._label()}: {message}")

    def _checked_by(self, check: Callable[..., Any], *arguments: Any) -> Any:
        """Call a check that knows nothing of modules, and put this one's name to its error."""
        try:
            return check(*arguments)
        except (TypeError, ValueError) as error:
            raise self._error(str(error), TypeError if isinstance(error, TypeError) else ValueError) from None

    def _accept(self, array: Array, role: str = "input") -> None:
        """Refuse anything but an array on this device, of a type that this computes in."""
        device, dtype = place = self._place
        if type(array) is not pycudnn.Tensor or array._memory.device != device or watch.uses is not None:
            self._accept_device(array, role)  # which the usual case skips, since a step comes here hundreds of times
        if array.dtype != dtype and not self._also_takes(array.dtype):
            raise self._error(self._type_advice(array.dtype, role), TypeError)
        for slot in self._slots.values():
            if slot.place != place:
                raise self._error(
                    f"it is in {dtype} on {device_text(device)}, but shares parameters with a "
                    f"module that is now in {slot.place[1]} on {device_text(slot.place[0])}; move both alike",
                    TypeError,
                )

    def _also_takes(self, dtype: DType) -> bool:
        return self._autocast is not None and dtype in dtypes.HALVES

    def _accept_device(self, array: Array, role: str) -> None:
        note(self, Use.RAN)
        device = self._place[0]
        if not isinstance(array, ARRAY_TYPES):
            wanted = "a NumPy array" if device is None else "a Tensor (pycudnn.asarray makes one)"
            raise self._error(f"expected the {role} to be {wanted}, got {describe(array)}", TypeError)
        if device_of(array) != device:
            if device is None:
                mend = "call .cuda() on this, or nn.numpy() on the " + role
            elif device_of(array) is None:
                mend = f"call pycudnn.asarray() on the {role}, or .cpu() on this"
            else:
                mend = f"call pycudnn.set_device({array.device}), then .cuda() on this"
            raise self._error(
                f"expected the {role} on {device_text(device)}, got it on {device_text(device_of(array))}; {mend}",
                TypeError,
            )

    def _type_advice(self, given: DType, role: str) -> str:
        dtype = self._place[1]
        advice = f"expected the {role} in {dtype}, got {given}; call .astype('{dtype}') on it"
        if given in _TYPE_METHODS:
            advice += f", or .{_TYPE_METHODS[given]}() on this"
        if given in dtypes.HALVES and dtype == dtypes.float32:
            advice += f", or .autocast('{given}')"
        return advice


add_hints(Component)

_HOLDERS = (Component, list, tuple, dict, *ARRAY_TYPES)


def plain(value: Any) -> Any:
    """For the result of `nn.compile`, the net that it was made from. Anything else as it is."""
    return value._plain() if issubclass(type(value), Component) and hasattr(type(value), "_plain") else value


def members(value: Any, casting: bool = False) -> dict[Any, Any]:
    """For `walk`: the modules, criteria and arrays in any attribute, and the lists and dicts around them."""
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, Component):
        fields, children = value._fields(), getattr(value, "modules", ())
        for name in ("_slots", *(value._uncast if casting else ())):
            fields.pop(name, None)
        items = fields.items()
        if children and isinstance(children, list | tuple) and not (casting and "modules" in value._uncast):
            fields.pop("modules", None)
            # A compiled net adds nothing to the names of the plain one.
            items = [*(enumerate(children) if plain(value) is value else [(None, plain(value))]), *items]
    elif isinstance(value, dict):
        items = value.items()
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    return {key: item for key, item in items if isinstance(item, _HOLDERS)}
