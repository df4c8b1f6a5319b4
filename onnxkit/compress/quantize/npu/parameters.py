"""The constants of an integer op: its weights, its bias, and any other."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.compress.quantize.grids import WeightFormat, fitted_grid
from onnxkit.compress.quantize.npu.ops import span_of
from onnxkit.compress.quantize.npu.ranges import Levels
from onnxkit.compress.quantize.rounding import Rounded
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Builder
from onnxkit.targets.target import ANY_VENDOR, Target

_LARGEST_BIAS = 2.0**30
"""A bias may take half of what the 32-bit sum holds."""


def format_for(layer: Layer, reads_bytes: bool, target: Target) -> WeightFormat:
    """Every accelerator takes a scale for each channel of a convolution, and Qualcomm's for those of a product too.

    The result is also tried on processors, where only bytes that are summed over channels can saturate. OpenVINO
    keeps them as bytes even where a pair widens them.
    """
    if layer.kind == "conv":
        return WeightFormat(8, is_unsaturating=reads_bytes and layer.shape[:2] != (layer.groups, 1))
    if ANY_VENDOR in target.features:
        return WeightFormat(8, is_per_tensor=True)
    return WeightFormat(8, is_unsaturating=reads_bytes)


@dataclass(frozen=True)
class Integers:
    levels: Array
    scales: Array
    zeros: Array
    axis: int | None = None
    """The axis along which there is more than one scale."""

    @classmethod
    def on(cls, levels: Levels, array: Array) -> Integers:
        return cls(levels.of(array), *levels.operands)

    @classmethod
    def of(cls, array: Array, bits: int) -> Integers:
        """A lone number stays exact, as an exponent must. Infinity becomes the lowest or the highest level."""
        low, high = span_of(array)
        if bool(low) != bool(high) and np.isin(array, (0, low + high)).all():
            steps = 1 << bits - 1
            return cls.on(Levels(abs(low + high) / steps, steps if low else 0, bits), array)
        return cls.on(Levels.covering((low, high), bits), array)

    @classmethod
    def of_layer(cls, layer: Layer, rounded: Rounded) -> Integers:
        levels, scales = layer.operand(rounded.integers().T).astype(np.int8), rounded.grid.scales.ravel()
        if rounded.form.is_per_tensor:
            return cls(levels.view(np.uint8) ^ np.uint8(128), np.array(scales[0]), np.array(128, np.uint8))
        axis = 0 if layer.kind == "conv" or layer.setting("transB", 0) else 1
        return cls(levels, scales, np.zeros(len(scales), np.int8), axis)

    @classmethod
    def by_channel(cls, array: Array, axis: int) -> Integers:
        columns = np.moveaxis(array, axis, -1)
        grid = fitted_grid(columns.reshape(-1, array.shape[axis]), WeightFormat(8))
        scales = grid.scales.ravel()
        levels = np.moveaxis(np.rint(columns / scales), -1, axis).astype(np.int8, order="C")
        return cls(levels, scales, np.zeros(len(scales), np.int8), axis)

    def with_bias(self, bias: Array, input_scale: float) -> tuple[Integers, Integers]:
        """The weights and the bias. That has the scale of the 32-bit sums, so weights too small get a coarser one."""
        sizes = np.abs(bias) if self.axis is not None else np.abs(bias).max()
        scales = np.asarray(np.maximum(self.scales, sizes / (input_scale * _LARGEST_BIAS)), np.float32)
        weights = self if (scales == self.scales).all() else self._coarsened(scales)
        steps = np.asarray(scales * np.float32(input_scale))
        levels = np.asarray(np.rint(bias / steps.astype(np.float64)), np.int32)
        return weights, Integers(levels, steps, np.zeros(steps.shape, np.int32), None if self.axis is None else 0)

    def dequantized(self, b: Builder) -> ir.Value:
        return b.DequantizeLinear(*map(b.constant, (self.levels, self.scales, self.zeros)), axis=self.axis)

    def _coarsened(self, scales: Array) -> Integers:
        shape = [-1 if axis == self.axis else 1 for axis in range(self.levels.ndim)]
        zeros = self.zeros.reshape(shape).astype(np.float32)
        levels = np.rint((self.levels - zeros) * (self.scales / scales).reshape(shape)) + zeros
        return replace(self, levels=levels.astype(self.levels.dtype), scales=scales)
