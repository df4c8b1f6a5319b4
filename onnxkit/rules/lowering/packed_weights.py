"""Weights that are packed into bytes in blocks. They stay as narrow as the opset and the target allow."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import first
from onnxkit.graph import tensors
from onnxkit.graph.tensors import Array, Tensor
from onnxkit.io.encode import encode_node
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.lowering import heads
from onnxkit.rules.lowering.quantization import IntegerGrid, legal_cast
from onnxkit.rules.lowering.signatures import checked_inputs, plus, require
from onnxkit.rules.lowering.sizes import fixed_size, known_shape, known_type, reshaped, sizes_of
from onnxkit.shapes import dims

_Type = ir.DataType
_BLOCKS_SINCE = 21
_GGUF_BLOCK = 32
_GGUF_BITS = {"gguf:q4_0": 4, "gguf:q8_0": 8}
"""The formats whose blocks are a float16 scale and symmetric integers."""


def _stored(b: Builder, value: ir.Value) -> Tensor:
    """A constant, perhaps from before a Reshape that stayed because the weight is shared."""
    view = b.producer(value, "Reshape")
    tensor = b.tensor(value if view is None else first(view))
    require(tensor is not None, "its weights are not constant")
    assert tensor is not None
    return tensor


def _unpacked(packed: Array, bits: int, rows: int, columns: int) -> Array:
    """The first numbers in each row of bytes, with the low bits first."""
    digits = packed.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return np.asarray(digits.reshape(rows, -1)[:, :columns], np.int16)


class _BlockedProduct:
    """A MatMulNBits. Its weight is unpacked as signed numbers of [depth, width], in whole blocks."""

    def __init__(self, b: Builder, node: ir.Node) -> None:
        attributes = "K N bits block_size accuracy_level weight_prepacked"
        self.x, packed, scales, zero_points, groups, self.bias = checked_inputs(node, 6, attributes, required=3)
        require(groups is None and not b.attribute(node, "weight_prepacked"), "its weight is reordered")
        self.b, self.bits, self.dtype = b, b.attribute(node, "bits", 4), known_type(b, scales)
        self.depth, self.width, self.block = (b.attribute(node, name) for name in ("K", "N", "block_size"))
        require(self.bits in (2, 4, 8) and self.depth and self.width and self.block, "its sizes are not valid")
        self.blocks, self.packed = math.ceil(self.depth / self.block), _stored(b, packed)
        self.scales, self.zero_points = _stored(b, scales), zero_points and _stored(b, zero_points)
        is_whole = self.packed.size * 8 == self.width * self.blocks * self.block * self.bits
        require(is_whole and self.scales.size == self.width * self.blocks, "its weight does not fit its sizes")
        self.has_float_zero_points = self.zero_points is not None and self.zero_points.dtype != _Type.UINT8

    def _signed(self, source: Tensor, count: int, dtype: ir.DataType) -> ir.Value:
        bits, width = self.bits, self.width

        def numbers(array: Array) -> Array:
            rows = _unpacked(array, bits, width, count) if source.dtype == _Type.UINT8 else array.reshape(width, count)
            return np.asarray(rows - (1 << bits - 1)).T

        return self.b.constant(tensors.derived(numbers, [source], dtype, (count, width)))

    def weight(self, dtype: ir.DataType) -> tuple[ir.Value, IntegerGrid]:
        scale = tensors.transposed(tensors.reshaped(self.scales, (self.width, self.blocks)))
        offset_type = self.dtype if self.has_float_zero_points else dtype
        zero_point = None if self.zero_points is None else self._signed(self.zero_points, self.blocks, offset_type)
        grid = IntegerGrid(self.b.constant(scale), zero_point, 0, self.block)
        return self._signed(self.packed, self.blocks * self.block, dtype), grid

    def applied(self, weight: ir.Value) -> ir.Value:
        """The input is padded with zeros to whole blocks, as some engines take no others."""
        b, x = self.b, self.x
        if missing := self.blocks * self.block - self.depth:
            x = b.Pad(x, pads=[*[0] * (2 * len(known_shape(b, x)) - 1), missing])
        return plus(b, b.MatMul(x, weight), self.bias)


@lowering("com.microsoft::MatMulNBits")
def lower_blocked_product(b: Builder, node: ir.Node) -> Replacement:
    """MatMulNBits is a MatMul with a blocked DequantizeLinear, from opset 21 and with whole zero points.

    The input stays in floats, whatever `accuracy_level` allowed.
    """
    product = _BlockedProduct(b, node)
    if b.opset < _BLOCKS_SINCE or product.has_float_zero_points:
        return None
    levels, grid = product.weight(_Type.INT8 if product.bits == 8 else _Type.INT4)
    return product.applied(b.DequantizeLinear(levels, grid.scale, grid.zero_point, axis=0, block_size=grid.block))


@lowering("com.microsoft::MatMulNBits")
def lower_blocked_product_by_cast(b: Builder, node: ir.Node) -> Replacement:
    """MatMulNBits is a MatMul with an int8 weight that is cast and scaled."""
    product = _BlockedProduct(b, node)
    levels, grid = product.weight(_Type.INT8)
    return product.applied(grid.dequantized(b, legal_cast(b, levels, product.dtype)))


@lowering("com.microsoft::MatMulNBits")
def lower_blocked_product_to_floats(b: Builder, node: ir.Node) -> Replacement:
    """As a last resort, MatMulNBits is a MatMul with a float weight."""
    product = _BlockedProduct(b, node)
    levels, grid = product.weight(_Type.INT8)
    return product.applied(grid.stored_floats(b, levels, product.dtype))


class _BlockedTable:
    """A GatherBlockQuantized that picks rows of a matrix whose blocks run along those rows."""

    def __init__(self, b: Builder, node: ir.Node) -> None:
        given = checked_inputs(node, 4, "bits block_size gather_axis quantize_axis", required=3)
        self.b, (self.data, self.indices, self.scales, self.zero_points) = b, given
        axes = b.attribute(node, "gather_axis", 0) % 2, b.attribute(node, "quantize_axis", 1) % 2
        require(b.rank(self.data) == 2 and axes == (0, 1), "it does not pick rows of a matrix with blocks along them")
        self.stored_type, self.dtype = known_type(b, self.data), known_type(b, self.scales)
        require(self.stored_type in (_Type.UINT8, _Type.INT4, _Type.UINT4), "its table does not hold integers")
        self.is_bytes, self.block = self.stored_type == _Type.UINT8, b.attribute(node, "block_size", 128)
        self.bits = b.attribute(node, "bits", 4) if self.is_bytes else 4
        self.rows, self.blocks = fixed_size(b, self.data, 0), fixed_size(b, self.scales, 1)
        self.width = fixed_size(b, self.data, 1) * (8 // self.bits if self.is_bytes else 1)
        self.middle = 0 if self.stored_type == _Type.UINT4 else 1 << self.bits - 1
        """The zero point if none is given, once all numbers count from 0."""

    def as_bytes(self, value: ir.Value) -> ir.Value:
        """No Gather takes 4-bit types, so such numbers are packed in pairs, counting from 0."""
        if self.is_bytes:
            return value
        source, middle = _stored(self.b, value), self.middle
        rows, columns = tensors.shape_of(source)

        def pairs(array: Array) -> Array:
            digits = np.pad(array.astype(np.int16) + middle, [(0, 0), (0, columns % 2)])
            return np.asarray(digits[:, 0::2] + 16 * digits[:, 1::2])

        return self.b.constant(tensors.derived(pairs, [source], _Type.UINT8, (rows, (columns + 1) // 2)))

    def picked(self, rows_at: Callable[[ir.Value], ir.Value]) -> ir.Value:
        """`rows_at` gives the rows for a vector of indices. An index that is out of range gives zeros."""
        b = self.b
        indices = reshaped(b, heads.as_index(b, self.indices), -1)
        inside = b.Min(b.Max(indices, -self.rows), self.rows - 1)
        rows = b.Where(b.Unsqueeze(b.Equal(inside, indices), axes=[1]), rows_at(inside), 0.0)
        return reshaped(b, rows, *sizes_of(b, self.indices), self.width)


@lowering("com.microsoft::GatherBlockQuantized")
def lower_blocked_gather(b: Builder, node: ir.Node) -> Replacement:
    """GatherBlockQuantized of a matrix's rows gathers their bytes, and unpacks and scales only those."""
    table = _BlockedTable(b, node)

    def numbers(packed: ir.Value, indices: ir.Value, count: int) -> ir.Value:
        found, base = legal_cast(b, b.Gather(table.as_bytes(packed), indices), table.dtype), 1 << table.bits
        if table.bits == 8:
            return found
        places = [float(base) ** -place for place in range(8 // table.bits)]
        shifted = b.Floor(b.Mul(b.Unsqueeze(found, axes=[2]), places))
        digits = b.Flatten(b.Sub(shifted, b.Mul(b.Floor(b.Mul(shifted, 1 / base)), base)), axis=1)
        return digits if known_shape(b, digits)[1] == count else heads.part(b, digits, 1, 0, count)

    def rows_at(indices: ir.Value) -> ir.Value:
        if table.zero_points is None:
            zero_point = b.constant(table.middle, table.dtype)
        else:
            zero_point = numbers(table.zero_points, indices, table.blocks)
        grid = IntegerGrid(b.Gather(table.scales, indices), zero_point, 1, table.block)
        return grid.dequantized(b, numbers(table.data, indices, table.width))

    return table.picked(rows_at)


@lowering("com.microsoft::GatherBlockQuantized")
def lower_blocked_gather_to_floats(b: Builder, node: ir.Node) -> Replacement:
    """As a last resort, GatherBlockQuantized of a matrix's rows is a Gather from a float table."""
    table = _BlockedTable(b, node)

    def numbers(packed: ir.Value, count: int) -> ir.Value:
        source, bits, rows = _stored(b, table.as_bytes(packed)), table.bits, table.rows
        return b.constant(
            tensors.derived(lambda array: _unpacked(array, bits, rows, count), [source], _Type.UINT8, (rows, count))
        )

    zero_point = b.constant(table.middle) if table.zero_points is None else numbers(table.zero_points, table.blocks)
    floats = IntegerGrid(table.scales, zero_point, 1, table.block).stored_floats(
        b, numbers(table.data, table.width), table.dtype
    )
    return table.picked(lambda indices: b.Gather(floats, indices))


@lowering("DequantizePacked")
def lower_symmetric_payload(b: Builder, node: ir.Node) -> Replacement:
    """DequantizePacked of a constant in GGUF's Q4_0 or Q8_0 is a blocked DequantizeLinear."""
    if (bits := _GGUF_BITS.get(b.attribute(node, "format"))) is None:
        return None
    payload, shape, stride = _stored(b, first(node)), b.attribute(node, "shape"), 2 + _GGUF_BLOCK * bits // 8
    require(payload.size * _GGUF_BLOCK == math.prod(shape) * stride, "its payload does not fit its shape")

    def levels(array: Array) -> Array:
        numbers = array.reshape(-1, stride)[:, 2:]
        return numbers.view(np.int8) if bits == 8 else np.hstack([numbers & 15, numbers >> 4]).astype(np.int8) - 8

    def scales(array: Array) -> Array:
        return np.ascontiguousarray(array.reshape(-1, stride)[:, :2]).view("<f2")

    weight = b.constant(tensors.derived(levels, [payload], _Type.INT8 if bits == 8 else _Type.INT4, shape))
    scale = b.constant(tensors.derived(scales, [payload], _Type.FLOAT, [*shape[:-1], shape[-1] // _GGUF_BLOCK]))
    result = b.DequantizeLinear(weight, scale, axis=len(shape) - 1, block_size=_GGUF_BLOCK)
    return legal_cast(b, result, known_type(b, node.outputs[0]))


@lowering("DequantizePacked")
def lower_payload_to_floats(b: Builder, node: ir.Node) -> Replacement:
    """As a last resort, DequantizePacked of a constant is a float weight, which onnx's reference decodes."""
    from onnx.reference import ReferenceEvaluator

    payload, shape = _stored(b, first(node)), dims.static(b.shape(node.outputs[0]))
    require(shape is not None, "its payload does not fit its shape")
    decoder = ReferenceEvaluator(encode_node(node, ["payload"], ["weight"]), opsets={"": b.opset})

    def floats(array: Array) -> Array:
        (weight,) = decoder.run(None, {"payload": array})
        return np.asarray(weight)

    return b.constant(tensors.derived(floats, [payload], known_type(b, node.outputs[0]), shape or ()))
