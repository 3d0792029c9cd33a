"""Gabor convolutional networks (Luan et al., 2018)."""

from typing import Any

import numpy as np

from nn.core.arguments import flag, real, whole
from nn.core.arrays import Array, describe, operators
from nn.core.fields import Stored
from nn.core.module import Module, Number
from nn.layers.convolution import Convolution, Geometry
from pycudnn import dtypes
from pycudnn.codegen.formula import add_scaled
from pycudnn.layout import Shape
from pycudnn.ops.convolution.gabor import expanded_shape
from pycudnn.window import Window


def gaborFilterBank(nScale: int, nOrientation: int, kW: int, kH: int) -> np.ndarray:
    """Gabor filters of one scale, as float64 (nOrientation, kH, kW), each stretched to run from 0 to 1.

    `nScale` chooses the scale, whose wave number is (π/2) / √2^(nScale - 1). If kH is 1 the bank is all ones.
    """
    nScale, count = whole("nScale", nScale), whole("nOrientation", nOrientation)
    kW, kH = whole("kW", kW), whole("kH", kH)
    if kH == 1:
        return np.ones((count, kH, kW))
    angle, wave = np.pi * np.arange(count)[:, None, None] / count, np.pi / 2 * 0.5 ** ((nScale - 1) / 2)
    down, across = np.arange(kH)[:, None] - (kH - 1) / 2, np.arange(kW) - (kW - 1) / 2
    envelope = np.exp(-(wave**2) * (across**2 + down**2) / (2 * np.pi**2))
    filters = envelope * (np.cos(wave * (across * np.cos(angle) + down * np.sin(angle))) - np.exp(-(np.pi**2) / 2))
    spread = np.ptp(filters, (1, 2), keepdims=True)
    if spread.min() < 1e-12:
        raise ValueError(f"a {kW}x{kH} Gabor filter of scale {nScale} is constant, so it cannot run from 0 to 1")
    return (filters - filters.min((1, 2), keepdims=True)) / spread


class GaborOrientationFilter(Module):
    """From a weight (O, I, M, kH, kW) to an ordinary one (O M, I M, kH, kW), by a constant bank (M, kH, kW).

    output[o M + a, i M + m] = input[o, i, m] * bank[a].
    """

    bank = Stored(least=dtypes.float64)

    def __init__(self, bank: Any) -> None:
        if np.ndim(bank) != 3:
            raise ValueError(f"expected a bank of shape (M, kH, kW), got {describe(bank)}")
        self.bank = bank

    def _shape(self, input: Array) -> Shape:
        self._accept(input)
        return self._checked_by(expanded_shape, input.shape, self.bank.shape)

    def updateOutput(self, input: Array) -> Array:
        self.output = self._buffer("output", self._shape(input), input.dtype, input, c_order=True)
        operators(input).gabor_forward(self.output, input, self.bank)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        if self.gradInput is not None:
            self._accept_gradient(gradOutput, self._shape(input))
            self.gradInput = self._buffer("gradInput", input.shape, input.dtype, gradOutput, c_order=True)
            operators(input).gabor_backward(self.gradInput, gradOutput, self.bank, 1.0, False)
        return self.gradInput


class SpatialGaborConvolution(Convolution):
    """A convolution whose filters are learned ones times a Gabor bank. Planes count groups of nOrientation.

    With M = nOrientation, it goes from (N, nInputPlane M, H, W) to (N, nOutputPlane M, oH, oW). With `expand`
    the input has nInputPlane channels, each of which is used M times. The weight is (nOutputPlane,
    nInputPlane, M, kH, kW), and a group shares one bias. Both start uniform on ±1/√(nInputPlane M kW kH).
    """

    bank = Stored(least=dtypes.float64)

    def __init__(
        self,
        nInputPlane: int,
        nOutputPlane: int,
        kW: int,
        kH: int,
        dW: int = 1,
        dH: int = 1,
        padW: int = 0,
        padH: int | None = None,
        *,
        nOrientation: int = 4,
        nScale: int = 3,
        dilationW: int = 1,
        dilationH: int = 1,
        expand: bool = False,
    ) -> None:
        self.nOrientation = whole("nOrientation", nOrientation, default=4)
        self.dilationW = whole("dilationW", dilationW, default=1)
        self.dilationH = whole("dilationH", dilationH, default=1)
        self.expand = flag("expand", expand)
        super().__init__(nInputPlane, nOutputPlane, kW, kH, dW, dH, padW, padH)
        self.nScale = nScale

    @property
    def nScale(self) -> int:
        return self._scale

    @nScale.setter
    def nScale(self, nScale: int) -> None:
        scale = whole("nScale", nScale, default=3)
        self.bank, self._scale = gaborFilterBank(scale, self.nOrientation, self.kW, self.kH), scale

    def _weight_shape(self) -> Shape:
        return self.nOutputPlane, self.nInputPlane, self.nOrientation, self.kH, self.kW

    def _fan_in(self) -> int:
        return super()._fan_in() * self.nOrientation

    def _sample_axes(self) -> tuple[int | str, ...]:
        return self.nInputPlane * (1 if self.expand else self.nOrientation), "H", "W"

    def _grouped(self, array: Array, axis: int) -> Array:
        """A view with the axis split into groups and orientations."""
        return array.reshape(*array.shape[:axis], -1, self.nOrientation, *array.shape[axis + 1 :])

    def _geometry(self, input: Array) -> Geometry:
        """The ordinary convolution that this one comes to, with the weight as it is now."""
        x, weight, window, shape = super()._geometry(input)
        filters = self._buffer("filters", expanded_shape(weight.shape, self.bank.shape), weight.dtype)
        operators(x).gabor_forward(filters, weight, self.bank)
        if self.expand:
            repeated = self._buffer("repeated", (len(x), filters.shape[1], *x.shape[2:]), x.dtype)
            self._grouped(repeated, 1)[...] = x[:, :, None]
            x = repeated
        return x, filters, window, (shape[0], len(filters), *shape[2:])

    def _convolve(self, adjoint: bool, out: Array, source: Array, weight: Array, bias: Array, window: Window) -> None:
        if bias is not None:
            shared, bias = bias, self._buffer("biases", weight.shape[:1], bias.dtype)
            self._grouped(bias, 0)[...] = shared[:, None]
        super()._convolve(adjoint, out, source, weight, bias, window)

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        if super().updateGradInput(input, gradOutput) is not None and self.expand:
            repeated = self._grouped(self.gradInput, input.ndim - 3)
            self.gradInput = self._buffer("summed", input.shape, input.dtype)
            self.gradInput[...] = repeated.sum(input.ndim - 2, dtype=dtypes.accumulator(input.dtype))
        return self.gradInput

    def accGradParameters(self, input: Array, gradOutput: Array, scale: Number = 1.0) -> None:
        x, filters, window, shape = self._geometry(input)
        dy, ops, scale = self._batch_gradient(gradOutput, shape, input), operators(x), real("scale", scale, 1.0)
        if self.gradWeight is not None:
            filters[...] = 0  # it is made again at each pass, so it can hold its own gradient
            ops.convolution_backward_filter(filters, x, dy, 1.0, *self._how(window, "backward_filter"))
            ops.gabor_backward(self.gradWeight, filters, self.bank, scale, True)
        if self.gradBias is not None:
            sums = self._buffer("sums", shape[1:2], dtypes.accumulator(self.gradBias.dtype))
            sums[...] = 0
            ops.bias_backward(sums, dy, 1.0)
            ops.pointwise(self.gradBias, add_scaled, self.gradBias, self._grouped(sums, 0).sum(1), scale)

    def _extras(self) -> list[str]:
        return [
            *super()._extras(),
            f"{self.nOrientation} orientations",
            f"scale {self.nScale}",
            *["expand"] * self.expand,
        ]
