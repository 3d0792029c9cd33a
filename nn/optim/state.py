"""What every optimiser does around its update: checks, and state that follows x's device and type."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nn.core.arrays import ARRAY_TYPES, Array, converted, describe, device_of, device_text
from nn.core.fields import orphans
from nn.core.flat import current_flat, frozen_ranges, module_of, why_stale
from nn.core.watch import Use, note
from nn.optim.clipping import refuse_clipped_while_scaled
from nn.optim.keys import warn_of_mistaken_keys
from nn.optim.scaler import LossScaler
from pycudnn import dtypes
from pycudnn.dtypes import DType
from pycudnn.layout import Shape
from pycudnn.runtime.stream import refuse_in_capture, thread

Feval = Callable[[Array], tuple[Any, Array]]
Table = dict[str, Any]


def is_optimiser_dict(table: dict[Any, Any]) -> bool:
    """Whether an optimiser keeps its state in this dict, or takes arrays from it."""
    telling = {"evalCounter", "learningRates", "weightDecays", "lossScaler", "funcEval", "eta_t", "nAveraged"}
    together = {"t", "m", "v"}, {"t", "m", "u"}, {"delta", "stepsize"}
    return isinstance(table, LossScaler) or not telling.isdisjoint(table) or any(table.keys() >= k for k in together)


class Update:
    """One call of an optimiser."""

    def __init__(self, method: str, x: Array, config: Table | None, state: Table | None) -> None:
        self.name = f"nn.optim.{method}"
        for name, table in ("config", config), ("state", state):
            if table is not None and not isinstance(table, dict):
                raise TypeError(f"{self.name}: expected {name} to be a dict, got {describe(table)}")
        if not isinstance(x, ARRAY_TYPES) or x.dtype not in dtypes.FLOATS:
            found = x.dtype if isinstance(x, ARRAY_TYPES) else describe(x)
            raise TypeError(f"{self.name}: expected x to be a floating-point array, got {found}")
        self.x = x
        self.config = {} if config is None else config
        self.state = self.config if state is None else state
        self.check("x", x)
        #: The module whose `getParameters()` gave x, if one did.
        self.net = module_of(x)
        unchanged = self.net is not None and current_flat(self.net) is not None
        if not unchanged and (reason := why_stale(x)) is not None:
            raise ValueError(f"{self.name}: x is out of date: {reason}")
        if thread.recording is not None and self.net is not None:
            for module in self.net._components():  # so that editing or freezing one captures anew
                note(module, Use.READ)
        #: The parts of x that have been frozen since `getParameters()`, which must stay as they are.
        self.frozen = [] if unchanged else frozen_ranges(x)
        warn_of_mistaken_keys(method, self.config)
        scaler = self._scaler = self.config.get("lossScaler")
        if scaler is not None and not isinstance(scaler, LossScaler):
            raise TypeError(
                f"{self.name}: expected lossScaler to be an nn.optim.LossScaler, got {describe(scaler)}; "
                "LossScaler(**saved) restores a saved one"
            )
        self.require(lambda: self.config.get("lossScaler") is scaler)
        if thread.recording is not None and device_of(x) is None:
            thread.recording.used_host = True

    def check(self, role: str, array: Array) -> Array:
        """Refuse an array that does not match x, or that a module has left behind."""
        if not isinstance(array, ARRAY_TYPES) or array.shape != self.x.shape:
            raise ValueError(f"{self.name}: expected {role} to have shape {self.x.shape}, got {describe(array)}")
        if device_of(array) != device_of(self.x):
            raise TypeError(
                f"{self.name}: x is on {device_text(device_of(self.x))}, but {role} is on "
                f"{device_text(device_of(array))}; move it with pycudnn.asarray or nn.numpy"
            )
        if array in orphans:
            raise ValueError(
                f"{self.name}: {role} no longer belongs to the module, whose parameters have moved or changed "
                "type since, or have been flattened or shared anew; call getParameters() again"
            )
        self.require(lambda: array not in orphans)
        return array

    def evaluate(self, feval: Feval) -> tuple[Any, Array]:
        result = feval(self.x)
        if not isinstance(result, list | tuple) or len(result) != 2:
            raise TypeError(f"{self.name}: feval must return the loss and its gradient, got {describe(result)}")
        return result[0], self.without_frozen(self.check("the gradient", result[1]))

    def without_frozen(self, vector: Array) -> Array:
        """Zero its frozen parts. Nothing else writes those of the gradient any longer."""
        for start, stop in self.frozen:
            vector[start:stop] = 0
        return vector

    def divisor(self, gradient: Array) -> Array:
        """With a loss scaler, a 0-d array: the scale that the gradient carries, or NaN if it is not finite."""
        refuse_clipped_while_scaled(gradient, self._scaler)
        return None if self._scaler is None else self._scaler._judge(gradient)

    def on_host(self) -> None:
        """For a method that reads values on the host to choose its steps."""
        if device_of(self.x) is not None:
            refuse_in_capture(self.name)
        if self._scaler is not None:
            raise ValueError(f"{self.name} cannot skip a step, so it takes no lossScaler")

    def factors(self, key: str) -> Array:
        """An optional array in the config, with an entry for each of x's."""
        array = self.config.get(key)
        self.require(lambda: self.config.get(key) is array)
        return None if array is None else self.check(key, array)

    def moment(self, key: str, start: float = 0.0) -> Array:
        """State of x's shape, in at least float32."""
        return self._kept(key, self.x.shape, dtypes.accumulator(self.x.dtype), start)

    def counter(self, key: str) -> Array:
        """A step count, as a 0-d array on x's device."""
        return self._kept(key, (), dtypes.int64)

    def number(self, key: str, start: float) -> Array:
        """A 0-d float64 array on x's device."""
        return self._kept(key, (), dtypes.float64, start)

    def _kept(self, key: str, shape: Shape, dtype: DType, start: float = 0) -> Array:
        state, device = self.state, device_of(self.x)
        array = state.get(key)
        if array is None:
            array = np.full_like(self.x, start, dtype, shape=shape)
        elif np.shape(array) != shape:
            raise ValueError(
                f"{self.name}: the state's {key!r} has shape {np.shape(array)}, not {shape}; "
                "each x needs a state of its own"
            )
        elif not isinstance(array, ARRAY_TYPES) or (device_of(array), array.dtype) != (device, dtype):
            array = converted(array, dtype, device)
        state[key] = array
        self.require(lambda: state.get(key) is array)
        return array

    @staticmethod
    def require(condition: Callable[[], bool]) -> None:
        """Under `nn.capture`, have the step captured anew once this stops holding."""
        if thread.recording is not None:
            thread.recording.conditions.append(condition)
