"""Writes a layer under a scheme, in the form that the target runs best."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxkit.graph import tensors
from onnxkit.graph.tensors import Array
from onnxkit.passes.quantize import rounding
from onnxkit.passes.quantize.layers import Layer
from onnxkit.passes.quantize.observation import Observed, Port, input_port, output_port
from onnxkit.passes.quantize.schemes import FLOAT, Scheme
from onnxkit.passes.quantize.sketch import Sketch
from onnxkit.passes.quantize.smoothing import Smoothing

_Type = ir.DataType
_INT8_ARITHMETIC = 4
"""MatMulNBits' `accuracy_level` for rounding its input too, a block of each row at a time."""
_NIBBLES = np.array([[byte % 16 - 8, byte // 16 - 8] for byte in range(256)], np.float32)


@dataclass(frozen=True)
class Context:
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
    context: Context

    def write(self, sketch: Sketch, data: ir.Value) -> ir.Value:
        """The layer's output, without a Gemm's addend."""
        sketch.stem = self.layer.name
        return {"matmul": self._matmul, "conv": self._conv, "embedding": self._embedding}[self.layer.kind](sketch, data)

    def _matmul(self, sketch: Sketch, data: ir.Value) -> ir.Value:
        if (smoothing := self._smoothing) is None:
            return self._product(sketch, data)
        even = sketch.once(
            ("even", data), lambda: sketch.op("Mul", data, sketch.constant(smoothing.for_input, "smoothing"))
        )
        product = self._product(sketch, even)
        if not smoothing.outliers.size:
            return product
        outliers = sketch.once(
            ("outliers", data),
            lambda: sketch.op("Gather", data, sketch.constant(smoothing.outliers, "outliers"), axis=-1),
        )
        return sketch.op(
            "Add", product, sketch.op("MatMul", outliers, sketch.constant(self._outlier_weights, "weight"))
        )

    def _product(self, sketch: Sketch, data: ir.Value) -> ir.Value:
        layer, scheme = self.layer, self.scheme
        if scheme.block and self.context.target == "onnxruntime":
            return self._matmul_n_bits(sketch, data)
        if scheme.activations == "dynamic-tensor":
            return self._integer_product(sketch, data)
        if scheme.activations == "dynamic-row":
            rows, peaks = sketch.once(("rows", data), lambda: _rows_and_peaks(sketch, data))
            return sketch.op("Mul", self._integer_product(sketch, rows), peaks)
        if scheme.is_static:
            data = self._on_grid(sketch, data, input_port(layer))
        return sketch.op("MatMul", data, self._dequantized(sketch))

    def _matmul_n_bits(self, sketch: Sketch, data: ir.Value) -> ir.Value:
        bits, block, (channels, blocks, _) = self.scheme.bits, self.scheme.block or 0, self._scales.shape
        shape = channels, blocks, block * bits // 8
        return sketch.op(
            "com.microsoft::MatMulNBits",
            data,
            self._stored(sketch, lambda integers: rounding.packed(integers, bits), _Type.UINT8, shape),
            self._stored_scales(sketch, self._scales[..., 0]),
            K=self.layer.depth,
            N=channels,
            bits=bits,
            block_size=block,
            accuracy_level=0 if self.scheme.activations == "float" else _INT8_ARITHMETIC,
        )

    def _conv(self, sketch: Sketch, data: ir.Value) -> ir.Value:
        layer, scheme = self.layer, self.scheme
        if scheme.activations == "dynamic-tensor":
            result = self._integer_product(sketch, data)
            if layer.bias is not None:
                result = sketch.op("Add", result, sketch.constant(self._along_channels(layer.bias.numpy()), "bias"))
        else:
            data = self._on_grid(sketch, data, input_port(layer)) if scheme.is_static else data
            bias = [] if layer.bias is None else [sketch.weight(layer.bias, "bias")]
            result = sketch.op("Conv", data, self._dequantized(sketch), *bias, **self._attributes)
        if layer.output != layer.product:
            result = sketch.op("Relu", result)
        # onnxruntime has an integer convolution only for a result that is rounded too.
        if scheme.is_static and self.context.target != "tensorrt":
            return self._on_grid(sketch, result, output_port(layer))
        return result

    def _embedding(self, sketch: Sketch, indices: ir.Value) -> ir.Value:
        """Rows are looked up first, so only they are ever widened. Gather cannot read 4 bits, so bytes hold two."""
        layer, scales = self.layer, self._scales
        if self.scheme == FLOAT:
            return sketch.op("Gather", sketch.constant(layer.weights(), "table"), indices)
        shape = (*scales.shape[:2], layer.depth // scales.shape[1])
        if self.scheme.bits == 4:
            table = self._stored(sketch, lambda it: rounding.packed(it, 4), _Type.UINT8, (*shape[:2], shape[2] // 2))
            nibbles = sketch.once("nibbles", lambda: sketch.constant(_NIBBLES, "nibbles"))
            rows = sketch.op("Gather", nibbles, sketch.op("Cast", sketch.op("Gather", table, indices), to=_Type.INT32))
            scales = scales[..., None]
        else:
            shape, scales = (shape, scales) if self.scheme.block else (layer.shape, scales[:, 0])
            table = self._stored(sketch, lambda integers: integers, _Type.INT8, shape)
            rows = sketch.op("Cast", sketch.op("Gather", table, indices), to=_Type.FLOAT)
        rows = sketch.op("Mul", rows, sketch.op("Gather", self._stored_scales(sketch, scales), indices))
        if scales.ndim == 2:
            return rows
        return sketch.op("Reshape", rows, sketch.integers(*[0] * (layer.input_rank or 0), layer.depth))

    def _integer_product(self, sketch: Sketch, data: ir.Value) -> ir.Value:
        """The pattern that onnxruntime fuses into one kernel."""
        rounded, scale, zero = sketch.once(
            ("dynamic", data), lambda: sketch.node("DynamicQuantizeLinear", [data], {}, results=3).outputs
        )
        if self.layer.kind == "matmul":
            sums = sketch.op("MatMulInteger", rounded, self._bytes(sketch), zero)
        else:
            sums = sketch.op("ConvInteger", rounded, self._bytes(sketch), zero, **self._attributes)
        scales = sketch.op("Mul", scale, self._stored_scales(sketch, self._along_channels(self._scales)))
        return sketch.op("Mul", sketch.op("Cast", sums, to=_Type.FLOAT), scales)

    def _on_grid(self, sketch: Sketch, data: ir.Value, port: Port) -> ir.Value:
        def round_trip() -> ir.Value:
            span = self._seen(port).range(by_percentile)
            scale, zero = rounding.activation_grid(*span, symmetric=self.context.target == "tensorrt")
            grid = sketch.constant(scale, "scale"), sketch.constant(zero, "zero_point")
            return sketch.op("DequantizeLinear", sketch.op("QuantizeLinear", data, *grid), *grid)

        if (source := data.producer()) is not None and source.op_type == "DequantizeLinear":
            return data  # the layer before has rounded it
        by_percentile = self.scheme.activations == "static-percentile"
        return sketch.once(("static", data, by_percentile), round_trip)  # type: ignore[no-any-return]

    def _dequantized(self, sketch: Sketch) -> ir.Value:
        layer, scheme, is_matmul = self.layer, self.scheme, self.layer.kind == "matmul"
        if scheme == FLOAT:
            return sketch.constant(layer.weights().T if is_matmul else layer.weights(), "weight")
        if scheme.is_static:
            scales = self._stored_scales(sketch, self._scales.ravel())
            zeros = sketch.constant(np.zeros(layer.shape[0], np.int8), "zero_point")
            return sketch.op("DequantizeLinear", self._bytes(sketch), scales, zeros, axis=int(is_matmul))
        if is_matmul and scheme.block:
            scales = self._stored_scales(sketch, self._scales[..., 0].T)
            return sketch.op("DequantizeLinear", self._integers(sketch), scales, axis=0, block_size=scheme.block)
        # Runtimes fold Cast and Mul as they load, where they would run DequantizeLinear on every call.
        if is_matmul:
            floats = sketch.op("Cast", self._integers(sketch), to=_Type.FLOAT)
            return sketch.op("Mul", floats, self._stored_scales(sketch, self._scales.ravel()))
        shape = (*self._scales.shape[:2], layer.depth // self._scales.shape[1])
        floats = sketch.op("Cast", self._stored(sketch, lambda it: it, self._dtype, shape), to=_Type.FLOAT)
        blocks = sketch.op("Mul", floats, self._stored_scales(sketch, self._scales))
        return sketch.op("Reshape", blocks, sketch.integers(*layer.shape))

    def _bytes(self, sketch: Sketch) -> ir.Value:
        integers = self._integers(sketch)
        return integers if self.scheme.bits == 8 else sketch.op("Cast", integers, to=_Type.INT8)

    def _integers(self, sketch: Sketch) -> ir.Value:
        """In the layout that the layer's op takes."""
        layer = self.layer
        if layer.kind == "conv":
            return self._stored(sketch, lambda integers: integers, self._dtype, layer.shape)
        return self._stored(
            sketch, lambda it: it.reshape(len(it), -1)[:, : layer.depth].T, self._dtype, layer.shape[::-1]
        )

    def _stored(
        self, sketch: Sketch, arrange: Callable[[Array], Array], dtype: ir.DataType, shape: Sequence[int]
    ) -> ir.Value:
        def compute() -> Array:
            blocks = rounding.in_blocks(self._weights(), self.scheme.block)
            return np.ascontiguousarray(
                arrange(rounding.levels(blocks, self._scales, self.scheme.bits).astype(np.int8))
            )

        stored: ir.Value = sketch.once(
            ("weight", self.layer.sharing, self.scheme),
            lambda: sketch.weight(tensors.derived(compute, [], dtype, shape), "weight"),
        )
        return stored

    def _stored_scales(self, sketch: Sketch, scales: Array) -> ir.Value:
        stored: ir.Value = sketch.once(
            ("scales", self.layer.sharing, self.scheme), lambda: sketch.constant(scales, "scales")
        )
        return stored

    def _weights(self) -> Array:
        return self.layer.weights() if self._smoothing is None else self.layer.weights() * self._smoothing.for_weights

    @property
    def _smoothing(self) -> Smoothing | None:
        return self.context.smoothing(self.layer, self.scheme)

    @cached_property
    def _outlier_weights(self) -> Array:
        assert self._smoothing is not None
        return self.layer.weights()[:, self._smoothing.outliers].T

    @cached_property
    def _scales(self) -> Array:
        scheme, weights = self.scheme, self._weights()
        if scheme.bits == 4:
            energy = self._seen(input_port(self.layer)).energy if self.layer.kind == "matmul" else None
            return rounding.nibble_scales(
                weights, scheme.block, energy, self.context.target != "tensorrt" and not scheme.is_static
            )
        if scheme.activations == "float" or scheme.block:
            return rounding.byte_scales(weights, scheme.block)
        return rounding.unsaturating_scales(weights)

    def _seen(self, port: Port) -> Observed:
        seen = self.context.observed[port]
        return seen if self._smoothing is None else seen.times(self._smoothing.for_input)

    def _along_channels(self, array: Array) -> Array:
        return array.reshape(-1, *[1] * (len(self.layer.shape) - 2))

    @property
    def _dtype(self) -> ir.DataType:
        return _Type.INT8 if self.scheme.bits == 8 else _Type.INT4

    @property
    def _attributes(self) -> dict[str, ir.Attr]:
        return {item.name: item for item in self.layer.attributes}


def _rows_and_peaks(sketch: Sketch, data: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Each row divided by its largest magnitude, so that one grid serves all rows equally."""
    floor = sketch.once("floor", lambda: sketch.constant(np.float32(1e-30), "floor"))
    peaks = sketch.op("Add", sketch.reduce("ReduceMax", sketch.op("Abs", data), -1), floor)
    return sketch.op("Div", data, peaks), peaks
