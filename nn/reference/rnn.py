"""Stacks of recurrent layers. The products with the input are taken for all steps at once.

The reserve is (layers * directions, rows, slots, hidden). A row's slots are its gates, then those named below.
In the trail, the gates have given way to their gradients.
"""

import itertools

import numpy as np
from numpy import ndarray

from nn.reference.elementwise import quiet, wide
from nn.reference.random import draw
from pycudnn import dtypes
from pycudnn.dtypes import DType
from pycudnn.layout import Shape
from pycudnn.recurrence import GATES, Recurrence

Optional = ndarray | None

#: INNER is an LSTM's tanh(cell), or the state's share of a GRU's candidate. OUTPUT has been multiplied by MASK.
_INNER, _HIDDEN_BEFORE, _CELL_BEFORE, _OUTPUT, _MASK = range(-5, 0)


def rnn_reserve(problem: Recurrence) -> tuple[Shape, DType]:
    count, _, hidden = problem.state_shape
    return (count, sum(problem.batches), GATES[problem.stack.mode] + 5, hidden), dtypes.accumulator(problem.dtype)


def _steps(problem: Recurrence, backwards: bool) -> list[tuple[slice, int]]:
    ends = itertools.accumulate(problem.batches)
    return [(slice(end - size, end), size) for end, size in zip(ends, problem.batches)][:: -1 if backwards else 1]


def _rows(sequence: ndarray, problem: Recurrence) -> ndarray:
    return wide(sequence, problem.dtype).reshape(-1, sequence.shape[-1])


def _state(state: Optional, problem: Recurrence) -> ndarray:
    """A copy to work in."""
    return wide(np.zeros(problem.state_shape) if state is None else state, problem.dtype).copy()


def _layer_output(reserve: ndarray, layer: int, directions: int) -> ndarray:
    return np.concatenate(reserve[layer * directions : (layer + 1) * directions, :, _OUTPUT], axis=1)


def _sigmoid(x: ndarray) -> ndarray:
    return 1 / (1 + np.exp(-x))


def _advance(mode: str, slots: ndarray, recurrent: ndarray, h: ndarray, c: ndarray) -> None:
    """One step, in place. The gates' slots come with the input's share, and `recurrent` is the state's."""
    if mode == "CUDNN_LSTM":
        sums = slots[:, :4] + recurrent
        slots[:, :4], slots[:, 2] = _sigmoid(sums), np.tanh(sums[:, 2])
        admit, keep, candidate, emit = slots[:, :4].swapaxes(0, 1)
        c[...] = keep * c + admit * candidate
        slots[:, _INNER] = np.tanh(c)
        h[...] = emit * slots[:, _INNER]
    elif mode == "CUDNN_GRU":
        slots[:, :2], slots[:, _INNER] = _sigmoid(slots[:, :2] + recurrent[:, :2]), recurrent[:, 2]
        reset, keep, candidate = slots[:, :3].swapaxes(0, 1)
        candidate[...] = np.tanh(candidate + reset * recurrent[:, 2])
        h[...] = (1 - keep) * candidate + keep * h
    else:
        sums = slots[:, 0] + recurrent[:, 0]
        h[...] = slots[:, 0] = np.tanh(sums) if mode == "CUDNN_RNN_TANH" else np.maximum(sums, 0)


def _retreat(mode: str, slots: ndarray, found: ndarray, dh: ndarray, dc: ndarray) -> None:
    """One step back. It fills the trail's `found`, and leaves in dh only what bypasses the state's matrix."""
    inner = slots[:, _INNER]
    if mode == "CUDNN_LSTM":
        admit, keep, candidate, emit = slots[:, :4].swapaxes(0, 1)
        dc += dh * emit * (1 - inner * inner)
        found[:, 0] = dc * candidate * admit * (1 - admit)
        found[:, 1] = dc * slots[:, _CELL_BEFORE] * keep * (1 - keep)
        found[:, 2] = dc * admit * (1 - candidate * candidate)
        found[:, 3] = dh * inner * emit * (1 - emit)
        dc *= keep
        dh[...] = 0
    elif mode == "CUDNN_GRU":
        reset, keep, candidate = slots[:, :3].swapaxes(0, 1)
        found[:, 2] = dh * (1 - keep) * (1 - candidate * candidate)
        found[:, 1] = dh * (slots[:, _HIDDEN_BEFORE] - candidate) * keep * (1 - keep)
        found[:, 0] = found[:, 2] * inner * reset * (1 - reset)
        found[:, _INNER] = found[:, 2] * reset
        dh *= keep
    else:
        h = slots[:, 0]
        found[:, 0] = dh * (1 - h * h) if mode == "CUDNN_RNN_TANH" else np.where(h > 0, dh, 0)
        dh[...] = 0


def _gate_gradients(mode: str, found: ndarray, of_state: bool) -> ndarray:
    """The gradient of the input's share of the gates, or of the state's, as a matrix."""
    gates = found[:, [0, 1, _INNER]] if of_state and mode == "CUDNN_GRU" else found[:, : GATES[mode]]
    return gates.reshape(len(found), -1)


@quiet
def rnn_forward(
    y: ndarray,
    hy: ndarray,
    cy: Optional,
    reserve: Optional,
    x: ndarray,
    hx: ndarray,
    cx: Optional,
    w: ndarray,
    problem: Recurrence,
) -> None:
    stack, dropout = problem.stack, 0.0 if reserve is None else problem.dropout
    reserve = np.empty(*rnn_reserve(problem)) if reserve is None else reserve
    rows, h, c, gates = _rows(x, problem), _state(hx, problem), _state(cx, problem), GATES[stack.mode]
    for index, (matrix, state_matrix, bias, state_bias) in enumerate(stack.parts(wide(w, problem.dtype))):
        (layer, direction), own = divmod(index, stack.directions), reserve[index]
        own[:, :gates] = (rows @ matrix.T + bias).reshape(len(rows), gates, -1)
        for step, size in _steps(problem, direction == 1):
            slots, live_h, live_c = own[step], h[index, :size], c[index, :size]
            slots[:, _HIDDEN_BEFORE], slots[:, _CELL_BEFORE] = live_h, live_c
            _advance(stack.mode, slots, (live_h @ state_matrix.T + state_bias).reshape(size, gates, -1), live_h, live_c)
            slots[:, _OUTPUT] = live_h
        own[:, _MASK] = 1
        if dropout and layer < stack.layers - 1:
            draw(own[:, _MASK], "BERNOULLI", 1 - dropout)
            own[:, _MASK] /= 1 - dropout
            own[:, _OUTPUT] *= own[:, _MASK]
        if direction == stack.directions - 1:
            rows = _layer_output(reserve, layer, stack.directions)
    y[...], hy[...] = rows.reshape(y.shape), h
    if cy is not None:
        cy[...] = c


@quiet
def rnn_backward_data(
    dx: ndarray,
    dhx: ndarray,
    dcx: Optional,
    trail: ndarray,
    dy: ndarray,
    dhy: Optional,
    dcy: Optional,
    y: ndarray,
    hx: ndarray,
    cx: Optional,
    w: ndarray,
    reserve: ndarray,
    problem: Recurrence,
) -> None:
    stack, trail[...] = problem.stack, reserve
    rows, dh, dc = _rows(dy, problem), _state(dhy, problem), _state(dcy, problem)
    parts = list(stack.parts(wide(w, problem.dtype)))
    for layer in reversed(range(stack.layers)):
        shares = []
        for direction, above in enumerate(np.split(rows, stack.directions, axis=1)):
            index = layer * stack.directions + direction
            (matrix, state_matrix, _, _), above = parts[index], above * reserve[index, :, _MASK]
            for step, size in _steps(problem, direction == 0):
                live, found = dh[index, :size], trail[index, step]
                live += above[step]
                _retreat(stack.mode, reserve[index, step], found, live, dc[index, :size])
                live += _gate_gradients(stack.mode, found, True) @ state_matrix
            shares.append(_gate_gradients(stack.mode, trail[index], False) @ matrix)
        rows = np.sum(shares, axis=0)
    dx[...], dhx[...] = rows.reshape(dx.shape), dh
    if dcx is not None:
        dcx[...] = dc


@quiet
def rnn_backward_weight(
    dw: ndarray, trail: ndarray, x: ndarray, hx: ndarray, y: ndarray, scale: float, problem: Recurrence
) -> None:
    stack, total = problem.stack, np.empty(dw.shape, trail.dtype)
    for index, (matrix, state_matrix, bias, state_bias) in enumerate(stack.parts(total)):
        layer = index // stack.directions
        below = _layer_output(trail, layer - 1, stack.directions) if layer else _rows(x, problem)
        gates, state_gates = (_gate_gradients(stack.mode, trail[index], of_state) for of_state in (False, True))
        matrix[...], state_matrix[...] = gates.T @ below, state_gates.T @ trail[index, :, _HIDDEN_BEFORE]
        bias[...], state_bias[...] = gates.sum(0), state_gates.sum(0)
    dw[...] = wide(dw) + scale * total
