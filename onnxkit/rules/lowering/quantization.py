"""QuantizeLinear and DequantizeLinear: in plainer types, as arithmetic, and at last as float weights."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import first
from onnxkit.graph import tensors
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rules.lowering.heads import places
from onnxkit.rules.lowering.numbers import widened
from onnxkit.rules.lowering.signatures import checked_inputs, require, used_results
from onnxkit.rules.lowering.sizes import known_shape, known_type, reshaped, size_of
from onnxkit.shapes import dims
from onnxkit.targets.target import HALF_ARITHMETIC

_Type = ir.DataType
_QUANTIZERS = ("QuantizeLinear", "com.microsoft::QuantizeLinear")
_DEQUANTIZERS = ("DequantizeLinear", "com.microsoft::DequantizeLinear")
_SIGNED = {_Type.UINT4: _Type.INT4, _Type.UINT8: _Type.INT8}


def legal_cast(b: Builder, x: ir.Value, dtype: ir.DataType, **attributes: int | None) -> ir.Value:
    """An illegal Cast to or from quantised numbers would cancel against no other, so the lowering declines."""
    if b.dtype(x) == dtype:
        return x
    result = b.Cast(x, to=dtype.value, **attributes)
    if (made := b.producer(result, "Cast")) is not None and (limit := b.limit_on(made)) is not None:
        raise UnbuildableError(f"it would need Cast, and {limit}")
    return result


@dataclass(frozen=True)
class IntegerGrid:
    """How integers stand for floats: for a whole tensor, along an axis, or in blocks along it."""

    scale: ir.Value
    zero_point: ir.Value | None = None
    axis: int = 1
    block: int = 0

    def spread(self, b: Builder, parameter: ir.Value, x: ir.Value) -> ir.Value:
        """The scale or the zero point, in a shape that broadcasts against x."""
        shape = known_shape(b, parameter)
        if all(size == 1 for size in shape):
            return reshaped(b, parameter) if shape else parameter
        axis = self.axis % (rank := len(known_shape(b, x)))
        if self.block:
            return b.Gather(parameter, b.Div(places(b, size_of(b, x, axis)), self.block), axis=axis)
        return reshaped(b, parameter, -1, *[1] * (rank - axis - 1)) if len(shape) == 1 else parameter

    def offset(self, b: Builder, x: ir.Value, dtype: ir.DataType) -> ir.Value | None:
        """The zero point in that type, spread against x. None if it is 0."""
        if self.zero_point is None:
            return None
        if (stored := b.array(self.zero_point)) is None:
            return self.spread(b, legal_cast(b, self.zero_point, dtype), x)
        numbers = stored.astype(np.float32)
        return self.spread(b, b.constant(numbers, dtype), x) if numbers.any() else None

    def dequantized(self, b: Builder, levels: ir.Value) -> ir.Value:
        """From the integers, as floats."""
        dtype = known_type(b, levels)
        offset = self.offset(b, levels, dtype)
        scale = self.spread(b, legal_cast(b, self.scale, dtype), levels)
        return b.Mul(levels if offset is None else b.Sub(levels, offset), scale)

    def stored_floats(self, b: Builder, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        """A constant's floats, which are computed only as they are written."""
        given = [value for value in (x, self.scale, self.zero_point) if value is not None]
        sources = [tensor for tensor in map(b.tensor, given) if tensor is not None]
        require(len(sources) == len(given), "its operands are not all constant")
        shape = tensors.shape_of(sources[0])

        def spread(parameter: Array) -> Array:
            parameter = parameter.astype(np.float32)
            if parameter.size == 1:
                return parameter.reshape(())
            if self.block:
                return parameter.take(np.arange(shape[self.axis]) // self.block, self.axis)
            return parameter.reshape(-1, *[1] * (len(shape) - self.axis % len(shape) - 1))

        def floats(levels: Array, scale: Array, zero_point: Array | None = None) -> Array:
            centred = levels.astype(np.float32) - (0 if zero_point is None else spread(zero_point))
            return np.asarray(centred * spread(scale))

        return b.constant(tensors.derived(floats, sources, dtype, shape))


def _operands(b: Builder, node: ir.Node) -> tuple[ir.Value, IntegerGrid]:
    x, scale, zero_point = checked_inputs(node, 3, "axis block_size output_dtype precision saturate", required=2)
    return x, IntegerGrid(scale, zero_point, b.attribute(node, "axis", 1), b.attribute(node, "block_size", 0))


def _float_type(b: Builder, dequantizer: ir.Node) -> ir.DataType:
    return _Type(b.attribute(dequantizer, "output_dtype") or known_type(b, _operands(b, dequantizer)[1].scale))


def _stored_type(b: Builder, quantizer: ir.Node) -> ir.DataType:
    if (zero_point := _operands(b, quantizer)[1].zero_point) is not None:
        return known_type(b, zero_point)
    return _Type(b.attribute(quantizer, "output_dtype") or _Type.UINT8)


def require_exact_floats(b: Builder, bits: int) -> None:
    require(bits <= 11 or not b.wants(HALF_ARITHMETIC), "the target's floats cannot hold its integers")


@lowering(_QUANTIZERS[1], _DEQUANTIZERS[1])
def lower_runtime_quantizer(b: Builder, node: ir.Node) -> Replacement:
    """onnxruntime's QuantizeLinear and DequantizeLinear are the standard's, at an opset that has their types."""
    x, grid = _operands(b, node)
    is_per_tensor = all(size == 1 for size in known_shape(b, grid.scale))
    require(is_per_tensor or b.opset >= 13, f"opset {b.opset} quantises only whole tensors")
    result: ir.Value = getattr(b, node.op_type)(
        x, grid.scale, grid.zero_point, axis=None if is_per_tensor else grid.axis
    )
    return result


def _with_weight_type(b: Builder, node: ir.Node, dtype: ir.DataType, shift: int) -> Replacement:
    x, grid = _operands(b, node)
    weight, shape = b.tensor(x), dims.static(b.shape(grid.scale))
    if weight is None or shape is None:
        return None
    if (zero_point := np.zeros(shape) if grid.zero_point is None else b.array(grid.zero_point)) is None:
        return None
    moved = tensors.derived(lambda array: array.astype(np.int16) - shift, [weight], dtype, tensors.shape_of(weight))
    offsets = zero_point.astype(np.int16) - shift
    return b.like(node, b.constant(moved), grid.scale, b.constant(offsets, dtype) if offsets.any() else None)


@lowering("DequantizeLinear")
def lower_unsigned_weight(b: Builder, node: ir.Node) -> Replacement:
    """An unsigned weight of 4 or 8 bits is a signed one, with its zero point moved by as much."""
    dtype = known_type(b, first(node))
    return _with_weight_type(b, node, _SIGNED[dtype], 1 << dtype.bitwidth - 1) if dtype in _SIGNED else None


@lowering("DequantizeLinear")
def lower_packed_weight(b: Builder, node: ir.Node) -> Replacement:
    """A weight of 2 or 4 bits is the same numbers in int8."""
    dtype = known_type(b, first(node))
    return _with_weight_type(b, node, _Type.INT8, 0) if dtype.is_integer() and dtype.bitwidth < 8 else None


@lowering(*_DEQUANTIZERS)
def lower_dequantize(b: Builder, node: ir.Node) -> Replacement:
    """DequantizeLinear is a Cast, less the zero point, times the scale. A weight stays as narrow as it is."""
    (x, grid), dtype = _operands(b, node), _float_type(b, node)
    bits = known_type(b, x).bitwidth
    require_exact_floats(b, bits)
    levels = legal_cast(b, x, dtype if bits <= 8 and dtype == _Type.FLOAT16 else _Type.FLOAT)
    return legal_cast(b, grid.dequantized(b, levels), dtype)


@lowering(*_DEQUANTIZERS)
def lower_weight_to_floats(b: Builder, node: ir.Node) -> Replacement:
    """As a last resort, DequantizeLinear of constants is a float weight."""
    x, grid = _operands(b, node)
    return grid.stored_floats(b, x, _float_type(b, node))


def _levels(b: Builder, quantizer: ir.Node) -> ir.Value:
    """What a QuantizeLinear gives, as floats. Those of a float type are not rounded yet."""
    (x, grid), stored = _operands(b, quantizer), _stored_type(b, quantizer)
    require_exact_floats(b, stored.bitwidth)
    require(stored.bitwidth <= 16, "floats cannot hold its integers")
    dtype = _Type(b.attribute(quantizer, "precision") or _Type.FLOAT)
    ratio = widened(b, b.Div(legal_cast(b, x, dtype), grid.spread(b, legal_cast(b, grid.scale, dtype), x)))
    levels = b.Round(ratio) if stored.is_integer() else ratio
    if (offset := grid.offset(b, x, known_type(b, levels))) is not None:
        levels = b.Add(levels, offset)
    if not stored.is_integer():
        return levels
    bounds = ml_dtypes.iinfo(stored.numpy())  # type: ignore[no-untyped-call]
    return b.Clip(levels, min=float(bounds.min), max=float(bounds.max))


@lowering(*_QUANTIZERS)
def lower_quantized_pair(b: Builder, node: ir.Node) -> Replacement:
    """QuantizeLinear to integers that only DequantizeLinear reads is rounding and clipping, all in floats."""
    readers = b.readers(node.outputs[0], *_DEQUANTIZERS)
    are_all = len(readers) == b.use_count(node.outputs[0]) and all(first(each) is node.outputs[0] for each in readers)
    if not readers or not are_all or not _stored_type(b, node).is_integer():
        return None
    levels = _levels(b, node)
    return {
        reader.outputs[0]: legal_cast(b, _operands(b, reader)[1].dequantized(b, levels), _float_type(b, reader))
        for reader in readers
    }


@lowering(*_QUANTIZERS)
def lower_quantize(b: Builder, node: ir.Node) -> Replacement:
    """QuantizeLinear divides by the scale, rounds half to even, adds the zero point, clips and casts."""
    stored = _stored_type(b, node)
    saturate = None if stored.is_integer() else b.attribute(node, "saturate")
    return legal_cast(b, _levels(b, node), stored, saturate=saturate)


def _measured_grid(b: Builder, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The scale and the zero point, as floats, that spread the range of x and 0 over uint8. That of zeros is 1."""
    low, high = b.Min(b.ReduceMin(x, keepdims=0), 0.0), b.Max(b.ReduceMax(x, keepdims=0), 0.0)
    scale = b.Where(b.Greater(high, low), b.Div(b.Sub(high, low), 255.0), 1.0)
    return scale, b.Round(b.Clip(b.Div(b.Neg(low), scale), min=0.0, max=255.0))


def rounded_dynamically(b: Builder, x: ir.Value) -> ir.Value:
    """The floats that DynamicQuantizeLinear's results stand for."""
    scale, zero_point = _measured_grid(b, x)
    levels = b.Clip(b.Add(b.Round(b.Div(x, scale)), zero_point), min=0.0, max=255.0)
    return b.Mul(b.Sub(levels, zero_point), scale)


@lowering("DynamicQuantizeLinear")
def lower_dynamic_quantize(b: Builder, node: ir.Node) -> Replacement:
    """DynamicQuantizeLinear measures the range, and is then QuantizeLinear."""
    scale, zero_point = _measured_grid(b, first(node))
    zero_point = legal_cast(b, zero_point, _Type.UINT8)
    return used_results(b, node, b.QuantizeLinear(first(node), scale, zero_point), scale, zero_point)
