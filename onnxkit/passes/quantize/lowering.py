"""Writes a layer under a scheme, in the form that the target runs best."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.graph import tensors, walk
from onnxkit.graph.tensors import Array
from onnxkit.passes.opset import convert_opset
from onnxkit.passes.quantize import rounding
from onnxkit.passes.quantize.candidates import output_of, sharing
from onnxkit.passes.quantize.observation import Observed, Port, input_port, output_port
from onnxkit.passes.quantize.schemes import FLOAT, Scheme, opset_for
from onnxkit.passes.quantize.smoothing import Smoothing
from onnxkit.rewrite import VERBATIM, Builder, Rewriter

_Type = ir.DataType
_INT8_ARITHMETIC = 4
"""MatMulNBits' `accuracy_level` for rounding its input too, a block of each row at a time."""
_NIBBLES = np.array([[byte % 16 - 8, byte // 16 - 8] for byte in range(256)], np.float32)


@dataclass(frozen=True)
class Findings:
    """What calibration found, and what to write for."""

    target: str
    observed: Mapping[Port, Observed]
    smoothings: Mapping[Port, Smoothing]

    def smoothing(self, layer: Layer, scheme: Scheme) -> Smoothing | None:
        """8-bit weights alone are too fine to be worth a node that evens out their input."""
        is_fine = scheme.activations == "float" and scheme.bits >= 8 and not scheme.block
        return None if is_fine or layer.kind != "matmul" else self.smoothings.get(input_port(layer))


@dataclass(frozen=True)
class Lowering:
    """One layer under one scheme. It keeps its scales; the integers are computed as they are written."""

    layer: Layer
    scheme: Scheme
    findings: Findings

    stored: dict[Hashable, ir.Value] = field(default_factory=dict, compare=False)
    """The constants that layers with one weight share, in the model that is being written."""

    def write(self, b: Builder, data: ir.Value) -> ir.Value:
        """The layer's result, without a Gemm's bias."""
        return {"matmul": self._matmul, "conv": self._conv, "embedding": self._embedding}[self.layer.kind](b, data)

    @property
    def rounds_output(self) -> bool:
        """onnxruntime has an integer convolution only for a result that is rounded too."""
        return self.layer.kind == "conv" and self.scheme.is_static and self.findings.target != "tensorrt"

    def rounded_output(self, b: Builder, output: ir.Value) -> ir.Value:
        return self._on_grid(b, output, output_port(self.layer))

    def _matmul(self, b: Builder, data: ir.Value) -> ir.Value:
        if (smoothing := self._smoothing) is None:
            return self._product(b, data)
        product = self._product(b, b.Mul(data, smoothing.for_input))
        if not smoothing.outliers.size:
            return product
        return b.Add(product, b.MatMul(b.Gather(data, smoothing.outliers, axis=-1), self._outlier_weights))

    def _product(self, b: Builder, data: ir.Value) -> ir.Value:
        layer, scheme = self.layer, self.scheme
        if scheme.block and self.findings.target == "onnxruntime":
            return self._matmul_n_bits(b, data)
        if scheme.activations == "dynamic-tensor":
            return self._integer_product(b, data)
        if scheme.activations == "dynamic-row":
            rows, peaks = _rows_and_peaks(b, data)
            return b.Mul(self._integer_product(b, rows), peaks)
        if scheme.is_static:
            data = self._on_grid(b, data, input_port(layer))
        return b.MatMul(data, self._dequantized(b))

    def _matmul_n_bits(self, b: Builder, data: ir.Value) -> ir.Value:
        bits, block, (channels, blocks, _) = self.scheme.bits, self.scheme.block or 0, self._scales.shape
        shape = channels, blocks, block * bits // 8
        return b.domain("com.microsoft").MatMulNBits(
            data,
            self._stored(b, lambda integers: rounding.packed(integers, bits), _Type.UINT8, shape),
            self._stored_scales(b, self._scales[..., 0]),
            K=self.layer.depth,
            N=channels,
            bits=bits,
            block_size=block,
            accuracy_level=0 if self.scheme.activations == "float" else _INT8_ARITHMETIC,
        )

    def _conv(self, b: Builder, data: ir.Value) -> ir.Value:
        layer, scheme = self.layer, self.scheme
        bias = b.tensor(layer.bias)
        if scheme.activations == "dynamic-tensor":
            result = self._integer_product(b, data)
            return result if bias is None else b.Add(result, self._along_channels(bias.numpy()))
        data = self._on_grid(b, data, input_port(layer)) if scheme.is_static else data
        return b.Conv(data, self._dequantized(b), None if bias is None else bias.numpy(), **layer.attributes)

    def _embedding(self, b: Builder, indices: ir.Value) -> ir.Value:
        """Rows are looked up first, so only they are ever widened. Gather cannot read 4 bits, so bytes hold two."""
        layer, scales = self.layer, self._scales
        if self.scheme == FLOAT:
            return b.Gather(layer.weights(), indices)
        shape = (*scales.shape[:2], layer.depth // scales.shape[1])
        if self.scheme.bits == 4:
            table = self._stored(b, lambda it: rounding.packed(it, 4), _Type.UINT8, (*shape[:2], shape[2] // 2))
            rows = b.Gather(_NIBBLES, b.Cast(b.Gather(table, indices), to=_Type.INT32))
            scales = scales[..., None]
        else:
            shape, scales = (shape, scales) if self.scheme.block else (layer.shape, scales[:, 0])
            table = self._stored(b, lambda integers: integers, _Type.INT8, shape)
            rows = b.Cast(b.Gather(table, indices), to=_Type.FLOAT)
        rows = b.Mul(rows, b.Gather(self._stored_scales(b, scales), indices))
        if scales.ndim == 2:
            return rows
        return b.Reshape(rows, [*[0] * (layer.input_rank or 0), layer.depth])

    def _integer_product(self, b: Builder, data: ir.Value) -> ir.Value:
        """The pattern that onnxruntime fuses into one kernel."""
        rounded, scale, zero = b.DynamicQuantizeLinear(data, outputs=3)
        if self.layer.kind == "matmul":
            sums = b.MatMulInteger(rounded, self._bytes(b), zero)
        else:
            sums = b.ConvInteger(rounded, self._bytes(b), zero, **self.layer.attributes)
        scales = b.Mul(scale, self._stored_scales(b, self._along_channels(self._scales)))
        return b.Mul(b.Cast(sums, to=_Type.FLOAT), scales)

    def _on_grid(self, b: Builder, data: ir.Value, port: Port) -> ir.Value:
        if (source := data.producer()) is not None and source.op_type == "DequantizeLinear":
            return data  # the layer before has rounded it
        span = self._seen(port).range(by_percentile=self.scheme.activations == "static-percentile")
        grid = [*map(b.constant, rounding.activation_grid(*span, symmetric=self.findings.target == "tensorrt"))]
        return b.DequantizeLinear(b.QuantizeLinear(data, *grid), *grid)

    def _dequantized(self, b: Builder) -> ir.Value:
        layer, scheme, is_matmul = self.layer, self.scheme, self.layer.kind == "matmul"
        if scheme == FLOAT:
            return b.constant(layer.weights().T if is_matmul else layer.weights())
        if scheme.is_static:
            scales = self._stored_scales(b, self._scales.ravel())
            zeros = np.zeros(layer.shape[0], np.int8)
            return b.DequantizeLinear(self._bytes(b), scales, zeros, axis=int(is_matmul))
        if is_matmul and scheme.block:
            scales = self._stored_scales(b, self._scales[..., 0].T)
            return b.DequantizeLinear(self._integers(b), scales, axis=0, block_size=scheme.block)
        # Runtimes fold Cast and Mul as they load, where they would run DequantizeLinear on every call.
        if is_matmul:
            floats = b.Cast(self._integers(b), to=_Type.FLOAT)
            return b.Mul(floats, self._stored_scales(b, self._scales.ravel()))
        shape = (*self._scales.shape[:2], layer.depth // self._scales.shape[1])
        floats = b.Cast(self._stored(b, lambda it: it, self._dtype, shape), to=_Type.FLOAT)
        blocks = b.Mul(floats, self._stored_scales(b, self._scales))
        return b.Reshape(blocks, layer.shape)

    def _bytes(self, b: Builder) -> ir.Value:
        integers = self._integers(b)
        return integers if self.scheme.bits == 8 else b.Cast(integers, to=_Type.INT8)

    def _integers(self, b: Builder) -> ir.Value:
        """In the layout that the layer's op takes."""
        layer = self.layer
        if layer.kind == "conv":
            return self._stored(b, lambda integers: integers, self._dtype, layer.shape)
        return self._stored(b, lambda it: it.reshape(len(it), -1)[:, : layer.depth].T, self._dtype, layer.shape[::-1])

    def _stored(
        self, b: Builder, arrange: Callable[[Array], Array], dtype: ir.DataType, shape: Sequence[int]
    ) -> ir.Value:
        def compute() -> Array:
            blocks = rounding.in_blocks(self._weights(), self.scheme.block)
            return np.ascontiguousarray(
                arrange(rounding.levels(blocks, self._scales, self.scheme.bits).astype(np.int8))
            )

        if (key := ("weight", sharing(self.layer), self.scheme)) not in self.stored:
            self.stored[key] = b.constant(tensors.derived(compute, [], dtype, shape))
        return self.stored[key]

    def _stored_scales(self, b: Builder, scales: Array) -> ir.Value:
        if (key := ("scales", sharing(self.layer), self.scheme)) not in self.stored:
            self.stored[key] = b.constant(np.array(scales, order="C"))
        return self.stored[key]

    def _weights(self) -> Array:
        return self.layer.weights() if self._smoothing is None else self.layer.weights() * self._smoothing.for_weights

    @property
    def _smoothing(self) -> Smoothing | None:
        return self.findings.smoothing(self.layer, self.scheme)

    @cached_property
    def _outlier_weights(self) -> Array:
        assert self._smoothing is not None
        return np.ascontiguousarray(self.layer.weights()[:, self._smoothing.outliers].T)

    @cached_property
    def _scales(self) -> Array:
        scheme, weights = self.scheme, self._weights()
        if scheme.bits == 4:
            energy = self._seen(input_port(self.layer)).energy if self.layer.kind == "matmul" else None
            return rounding.nibble_scales(
                weights, scheme.block, energy, self.findings.target != "tensorrt" and not scheme.is_static
            )
        if scheme.activations == "float" or scheme.block:
            return rounding.byte_scales(weights, scheme.block)
        return rounding.unsaturating_scales(weights)

    def _seen(self, port: Port) -> Observed:
        seen = self.findings.observed[port]
        return seen if self._smoothing is None else seen.times(self._smoothing.for_input)

    def _along_channels(self, array: Array) -> Array:
        return array.reshape(-1, *[1] * (len(self.layer.shape) - 2))

    @property
    def _dtype(self) -> ir.DataType:
        return _Type.INT8 if self.scheme.bits == 8 else _Type.INT4


def _rows_and_peaks(b: Builder, data: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Each row divided by its largest magnitude, so that one grid serves all rows equally."""
    peaks = b.Add(b.ReduceMax(b.Abs(data), axes=[-1]), np.array(1e-30, np.float32))
    return b.Div(data, peaks), peaks


class Writer:
    """Writes the model for any assignment. Each layer's scales are computed once for all of them."""

    def __init__(self, findings: Findings) -> None:
        self._findings, self._stored = findings, dict[Hashable, ir.Value]()
        self._lowerings: dict[tuple[Layer, Scheme], Lowering] = {}

    def write(self, model: ir.Model, assignment: Mapping[Layer, Scheme]) -> None:
        """Into the model that the layers are from, or a copy. The rewrite that follows merges what layers share."""
        opset = max((opset_for(*pair, self._findings.target) for pair in assignment.items()), default=1)
        chosen = [(layer, scheme, output_of(layer).name) for layer, scheme in assignment.items() if scheme != FLOAT]
        if model.opset_imports.get("", 0) < opset:
            convert_opset(model, opset)
        self._stored.clear()
        values = {value.name: value for value in walk.own_values(model.graph)}
        with Rewriter(model, VERBATIM) as rewriter:
            for layer, scheme, output in chosen:
                lowering = self._lowerings.setdefault(
                    (layer, scheme), Lowering(layer, scheme, self._findings, self._stored)
                )
                b = rewriter.after(old := values[layer.result.name])
                new = lowering.write(b, values[layer.input.name])
                rewriter.replace(old, b.Add(new, values[layer.bias.name]) if layer.op == "Gemm" and layer.bias else new)
                if lowering.rounds_output:
                    rewriter.wrap(values[output], lowering.rounded_output)
