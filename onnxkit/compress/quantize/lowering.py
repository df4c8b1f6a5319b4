"""Spells a layer under a scheme, in the form that the target runs best."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.compress.quantize.grids import activation_grid
from onnxkit.compress.quantize.layer_statistics import LayerStatistics
from onnxkit.compress.quantize.rounding import Rounded
from onnxkit.compress.quantize.schemes import Scheme, has_own_op, is_fused_on_loading, is_symmetric
from onnxkit.compress.quantize.storage import WeightStore
from onnxkit.compress.statistics.observation import Port, input_port
from onnxkit.graph import tensors
from onnxkit.rewrite import Builder
from onnxkit.targets.target import Target

_Type = ir.DataType
_INT8_ARITHMETIC = 4
"""MatMulNBits' `accuracy_level` for rounding its input too, a block of each row at a time."""
_NIBBLES = np.array([[byte % 16 - 8, byte // 16 - 8] for byte in range(256)], np.float32)


@dataclass(frozen=True)
class QuantizedLayer:
    layer: Layer
    scheme: Scheme
    rounded: Rounded
    store: WeightStore
    statistics: LayerStatistics
    target: Target
    may_read_nan: bool
    """Whether the graph shows that padded rows of the layer's input can be NaN."""

    def result(self, b: Builder, node: ir.Node) -> ir.Value:
        """What replaces the result of `node`, which is the layer's node in the model that is being written."""
        if self.layer.kind == "embedding":
            return self._narrowed(b, self._table(b, node.inputs[1]))
        data, bias = node.inputs[0], next(iter(node.inputs[2:]), None)
        assert data is not None
        return self._conv(b, data, bias) if self.layer.kind == "conv" else self._matmul(b, data, bias)

    def operand(self, b: Builder) -> ir.Value:
        """The weight in floats, as it was stored. Runtimes fold Cast and Mul as they load, unlike DequantizeLinear."""
        shape, rounded = tensors.shape_of(self.layer.tensor), self.rounded
        blocks, _, channels = rounded.grid.scales.shape
        is_plain = blocks == 1 and channels == shape[0]
        stored = shape if is_plain else (channels, blocks, self.layer.tensor.size // channels // blocks)
        spread = (channels, blocks, *[1] * (len(stored) - 2))
        levels = b.Cast(self.store.rows(rounded, *stored), to=_Type.FLOAT)
        if (zeros := self.store.zeros(rounded, *spread)) is not None:
            levels = b.Sub(levels, b.Cast(zeros, to=_Type.FLOAT))
        floats = b.Mul(levels, self.store.scales(b, rounded, *spread))
        return self._narrowed(b, floats if is_plain else b.Reshape(floats, shape))

    def on_grid(self, b: Builder, data: ir.Value, port: Port) -> ir.Value:
        """The data after a Q/DQ pair over the range that calibration saw at the port."""
        if b.dtype(data) == _Type.FLOAT16:
            return self._narrowed(b, self.on_grid(b, self._widened(b, data), port))
        if (source := data.producer()) is not None and source.op_type == "DequantizeLinear":
            return data  # the layer before has rounded it
        span = self.statistics.span(port, self.scheme, self.statistics.smoothing(self.layer, self.scheme))
        grid = [*map(b.constant, activation_grid(*span, symmetric=is_symmetric(self.target)))]
        return b.DequantizeLinear(b.QuantizeLinear(data, *grid), *grid)

    def _matmul(self, b: Builder, data: ir.Value, bias: ir.Value | None) -> ir.Value:
        layer = self.layer
        if layer.setting("transA", 0):
            last = (layer.input_rank or 2) - 1
            data = b.Transpose(data, perm=[*range(last - 1), last, last - 1])
        if (smoothing := self.statistics.smoothing(layer, self.scheme)) is None:
            result = self._product(b, data)
        else:
            result = self._product(b, b.Mul(data, smoothing.for_input))
            if smoothing.outliers.size:
                weights = np.ascontiguousarray(layer.matrix()[:, smoothing.outliers].T)
                result = b.Add(result, b.MatMul(b.Gather(data, smoothing.outliers, axis=-1), weights))
        alpha, beta = layer.setting("alpha", 1), layer.setting("beta", 1)
        if alpha != 1:
            result = b.Mul(result, alpha)
        if bias is None or not beta:
            return result
        return b.Add(result, bias if beta == 1 else b.Mul(bias, beta))

    def _product(self, b: Builder, data: ir.Value) -> ir.Value:
        layer, scheme = self.layer, self.scheme
        if has_own_op(layer, scheme, self.target):
            return self._matmul_n_bits(b, data)
        if scheme.activations == "float":
            return b.MatMul(data, self._float_columns(b))
        if scheme.is_static:
            data = self.on_grid(b, self._widened(b, data), input_port(layer))
            return self._narrowed(b, b.MatMul(data, self._dequantized(b)))
        data = self._finite(b, self._widened(b, data))
        if scheme.activations == "dynamic-tensor":
            return self._narrowed(b, self._integer_product(b, data))
        # With each row divided by its largest magnitude, one grid serves all rows equally.
        peaks = b.Add(b.ReduceMax(b.Abs(data), axes=[-1]), np.array(1e-30, np.float32))
        return self._narrowed(b, b.Mul(self._integer_product(b, b.Div(data, peaks)), peaks))

    def _matmul_n_bits(self, b: Builder, data: ir.Value) -> ir.Value:
        rounded = self.rounded
        channels, depth = self.layer.shape
        return b.domain("com.microsoft").MatMulNBits(
            data,
            self.store.packed_rows(rounded),
            self.store.scales(b, rounded, channels, -1, dtype=self._dtype),
            self.store.packed_zeros(rounded),
            K=depth,
            N=channels,
            bits=self.scheme.bits,
            block_size=self.scheme.block,
            accuracy_level=0 if self.scheme.activations == "float" else _INT8_ARITHMETIC,
        )

    def _conv(self, b: Builder, data: ir.Value, bias: ir.Value | None) -> ir.Value:
        layer, data = self.layer, self._widened(b, data)
        bias_tensor = b.tensor(bias)
        offsets = None if bias_tensor is None else bias_tensor.numpy().astype(np.float32)
        if self.scheme.is_static:
            data = self.on_grid(b, data, input_port(layer))
            return self._narrowed(b, b.Conv(data, self._dequantized(b), offsets, **layer.attributes))
        result = self._integer_product(b, self._finite(b, data))
        return self._narrowed(b, result if offsets is None else b.Add(result, offsets.reshape(self._along_channels)))

    def _table(self, b: Builder, indices: ir.Value | None) -> ir.Value:
        """Rows are looked up first, so only they are ever widened. Gather cannot read 4 bits, so bytes hold two."""
        rounded = self.rounded
        count, depth = self.layer.shape

        def rows(value: ir.Value) -> ir.Value:
            return value if indices is None else b.Gather(value, indices)

        scales = rows(self.store.scales(b, rounded, count, -1))
        if self.scheme.bits == 8 and not self.scheme.block:
            return b.Mul(b.Cast(rows(self.store.rows(rounded, count, depth)), to=_Type.FLOAT), scales)
        stored = rows(self.store.packed_rows(rounded))
        rank = 1 if indices is None else self.layer.input_rank or 0
        if self.scheme.bits == 4:
            levels, axes = b.Gather(_NIBBLES, b.Cast(stored, to=_Type.INT32)), [rank + 1, rank + 2]
        else:
            levels, axes = b.Sub(b.Cast(stored, to=_Type.FLOAT), 128), [rank + 1]
        return b.Reshape(b.Mul(levels, b.Unsqueeze(scales, axes=axes)), [*[0] * rank, depth])

    def _float_columns(self, b: Builder) -> ir.Value:
        rounded, store = self.rounded, self.store
        if rounded.weight.is_tied:
            return self._narrowed(b, b.Transpose(self._table(b, None), perm=[1, 0]))
        if is_fused_on_loading(rounded.weight, self.layer, self.scheme, self.target):
            operands = store.columns(rounded), store.scales(b, rounded, dtype=self._dtype), store.zeros(rounded)
            return b.DequantizeLinear(*operands, axis=0, block_size=self.scheme.block)
        levels = b.Cast(store.columns(rounded), to=_Type.FLOAT)
        if not self.scheme.block:
            return self._narrowed(b, b.Mul(levels, store.scales(b, rounded, -1)))
        blocks = np.arange(self.layer.depth, dtype=np.int32) // self.scheme.block
        if (zeros := store.zeros(rounded)) is not None:
            levels = b.Sub(levels, b.Gather(b.Cast(zeros, to=_Type.FLOAT), blocks))
        return self._narrowed(b, b.Mul(levels, b.Gather(store.scales(b, rounded), blocks)))

    def _integer_product(self, b: Builder, data: ir.Value) -> ir.Value:
        """The pattern that onnxruntime fuses into one kernel."""
        levels, scale, zero = b.DynamicQuantizeLinear(data, outputs=3)
        if self.layer.kind == "matmul":
            sums = b.MatMulInteger(levels, self._bytes(b), zero)
        else:
            sums = b.ConvInteger(levels, self._bytes(b), zero, **self.layer.attributes)
        scales = b.Mul(scale, self.store.scales(b, self.rounded, *self._along_channels))
        return b.Mul(b.Cast(sums, to=_Type.FLOAT), scales)

    def _dequantized(self, b: Builder) -> ir.Value:
        scales, zeros = self.store.scales(b, self.rounded, -1), np.zeros(self.layer.shape[0], np.int8)
        return b.DequantizeLinear(self._bytes(b), scales, zeros, axis=int(self.layer.kind == "matmul"))

    def _bytes(self, b: Builder) -> ir.Value:
        """The weight as int8, in the layout that the layer's op takes."""
        layer, rounded = self.layer, self.rounded
        if layer.kind == "conv":
            integers = self.store.rows(rounded, *layer.shape)
        elif rounded.weight.is_tied and self.scheme.bits == 8:
            integers = b.Transpose(self.store.rows(rounded, *layer.shape), perm=[1, 0])
        else:
            integers = self.store.columns(rounded)
        return integers if self.scheme.bits == 8 else b.Cast(integers, to=_Type.INT8)

    def _finite(self, b: Builder, data: ir.Value) -> ir.Value:
        """The data with 0 for what is not finite, if that can arise: a padded row would set the range of all rows."""
        seen = self.statistics.observed.get(input_port(self.layer))
        is_finite = not self.may_read_nan and (seen is None or seen.is_finite)
        return data if is_finite else b.Where(b.Less(b.Abs(data), np.inf), data, 0)

    def _widened(self, b: Builder, value: ir.Value) -> ir.Value:
        return value if self._dtype == _Type.FLOAT else b.Cast(value, to=_Type.FLOAT)

    def _narrowed(self, b: Builder, value: ir.Value) -> ir.Value:
        return value if self._dtype == _Type.FLOAT else b.Cast(value, to=self._dtype)

    @property
    def _along_channels(self) -> tuple[int, ...]:
        return -1, *[1] * (len(self.layer.shape) - 2)

    @property
    def _dtype(self) -> ir.DataType:
        return self.layer.dtype or _Type.FLOAT
