"""Layers on integers, the standard's and onnxruntime's, as layers on floats."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.lowering.quantization import IntegerGrid, legal_cast, require_exact_floats, rounded_dynamically
from onnxkit.rules.lowering.runtime_layers import CONV_ATTRIBUTES, channels_first, channels_last, settings
from onnxkit.rules.lowering.signatures import checked_inputs, padded_inputs, plus, require
from onnxkit.rules.lowering.sizes import known_shape, known_type, reshaped
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import product

_Type = ir.DataType
_DEEPEST_EXACT_SUM = 2**24 // 255**2
_POOL_ATTRIBUTES = "auto_pad ceil_mode count_include_pad kernel_shape pads strides"


def _floats(b: Builder, x: ir.Value, scale: ir.Value, zero_point: ir.Value | None, axis: int = 1) -> ir.Value:
    """DequantizeLinear where the opset has that form, since engines run the pattern round it on integers."""
    shapes = [known_shape(b, value) for value in (scale, zero_point) if value is not None]
    if b.opset >= 10 and (b.opset >= 19 or b.dtype(scale) == _Type.FLOAT) and len(set(shapes)) == 1:
        if shapes[0] in ((), (1,)):
            return b.DequantizeLinear(x, scale, zero_point)
        if len(shapes[0]) == 1 and b.opset >= 13:
            return b.DequantizeLinear(x, scale, zero_point, axis=axis % len(known_shape(b, x)))
    return IntegerGrid(scale, zero_point, axis).dequantized(b, legal_cast(b, x, known_type(b, scale)))


def _centred(b: Builder, x: ir.Value, zero_point: ir.Value | None, axis: int, dtype: ir.DataType) -> ir.Value:
    levels = legal_cast(b, x, dtype)
    offset = IntegerGrid(x, zero_point, axis).offset(b, x, dtype)
    return levels if offset is None else b.Sub(levels, offset)


def _integer_product(b: Builder, node: ir.Node, dtype: ir.DataType) -> ir.Value:
    x, weight, x_zero, weight_zero = padded_inputs(node, 4)
    if node.op_type == "ConvInteger":
        return b.Conv(
            _centred(b, x, x_zero, 1, dtype), _centred(b, weight, weight_zero, 0, dtype), **b.attributes(node)
        )
    return b.MatMul(_centred(b, x, x_zero, -2, dtype), _centred(b, weight, weight_zero, -1, dtype))


@lowering("MatMulInteger", "ConvInteger")
def lower_integer_product_in_floats(b: Builder, node: ir.Node) -> Replacement:
    """An integer product is one in float32, if its sums are too short to be rounded or are cast to float32 anyway."""
    require_exact_floats(b, 32)
    reader = b.sole_reader(node.outputs[0], "Cast")
    if reader is not None and b.dtype(reader.outputs[0]) == _Type.FLOAT:
        return {reader.outputs[0]: _integer_product(b, node, _Type.FLOAT)}
    shape = known_shape(b, padded_inputs(node, 2)[1])
    depth = product(shape[1:]) if node.op_type == "ConvInteger" else shape[-2:][0]
    require(dims.at_least(_DEEPEST_EXACT_SUM, depth), "its sums may be too long for float32 to hold exactly")
    return legal_cast(b, _integer_product(b, node, _Type.FLOAT), _Type.INT32)


@lowering("MatMulInteger")
def lower_integer_matmul(b: Builder, node: ir.Node) -> Replacement:
    """MatMulInteger is a MatMul in int32 of its operands less their zero points."""
    return _integer_product(b, node, _Type.INT32)


@lowering("com.microsoft::MatMulIntegerToFloat", "com.microsoft::DynamicQuantizeMatMul")
def lower_scaled_integer_matmul(b: Builder, node: ir.Node) -> Replacement:
    """onnxruntime's scaled integer products are MatMulInteger, a Cast, the scales and a bias."""
    if node.op_type == "DynamicQuantizeMatMul":
        x, weight, weight_scale, weight_zero, bias = checked_inputs(node, 5, required=3)
        x, x_scale, x_zero = b.DynamicQuantizeLinear(x, outputs=3)
    else:
        x, weight, x_scale, weight_scale, x_zero, weight_zero, bias = checked_inputs(node, 7, required=4)
    sums = legal_cast(b, b.MatMulInteger(x, weight, x_zero, weight_zero), _Type.FLOAT)
    scale = b.Mul(*(legal_cast(b, value, _Type.FLOAT) for value in (x_scale, weight_scale)))
    return plus(b, legal_cast(b, b.Mul(sums, scale), known_type(b, weight_scale)), bias)


@lowering("com.microsoft::MatMulIntegerToFloat", "com.microsoft::DynamicQuantizeMatMul")
def lower_scaled_matmul_in_floats(b: Builder, node: ir.Node) -> Replacement:
    """onnxruntime's scaled integer products are a MatMul of what their integers stand for, and a bias."""
    if node.op_type == "DynamicQuantizeMatMul":
        x, weight, weight_scale, weight_zero, bias = checked_inputs(node, 5, required=3)
        x = rounded_dynamically(b, x)
    else:
        x, weight, x_scale, weight_scale, x_zero, weight_zero, bias = checked_inputs(node, 7, required=4)
        require(all(size == 1 for size in known_shape(b, x_scale)), "its input has more than one scale")
        x = _floats(b, x, x_scale, x_zero)
    return plus(b, b.MatMul(x, _floats(b, weight, weight_scale, weight_zero, -1)), bias)


def _quantized(b: Builder, result: ir.Value, scale: ir.Value, zero_point: ir.Value | None, like: ir.Value) -> ir.Value:
    """Without a zero point, the result has the type of `like`."""
    require(all(size == 1 for size in known_shape(b, scale)), "its result has more than one scale")
    if zero_point is None:
        scale, zero_point = reshaped(b, scale), b.constant(0, known_type(b, like))
    return b.QuantizeLinear(result, scale, zero_point)


def _bias_floats(b: Builder, bias: ir.Value | None, x_scale: ir.Value, weight_scale: ir.Value) -> ir.Value | None:
    return None if bias is None else _floats(b, bias, b.Mul(reshaped(b, x_scale), weight_scale), None, -1)


@lowering("QLinearMatMul")
def lower_quantized_matmul(b: Builder, node: ir.Node) -> Replacement:
    """QLinearMatMul is a MatMul between DequantizeLinear and QuantizeLinear."""
    given = padded_inputs(node, 8)
    result = b.MatMul(_floats(b, given[0], given[1], given[2], -2), _floats(b, given[3], given[4], given[5], -1))
    return _quantized(b, result, given[6], given[7], given[0])


@lowering("QLinearConv", "com.microsoft::QLinearConv")
def lower_quantized_conv(b: Builder, node: ir.Node) -> Replacement:
    """QLinearConv is a Conv between DequantizeLinear and QuantizeLinear."""
    given = checked_inputs(node, 9, f"{CONV_ATTRIBUTES} channels_last", required=8)
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero_point, bias = given
    weight, bias = _floats(b, weight, weight_scale, weight_zero, 0), _bias_floats(b, bias, x_scale, weight_scale)
    attributes = settings(b, node, CONV_ATTRIBUTES)
    result = _in_its_layout(b, node, _floats(b, x, x_scale, x_zero), lambda x: b.Conv(x, weight, bias, **attributes))
    return _quantized(b, result, scale, zero_point, x)


def _in_its_layout(b: Builder, node: ir.Node, x: ir.Value, layer: Callable[[ir.Value], ir.Value]) -> ir.Value:
    return channels_last(b, layer(channels_first(b, x))) if b.attribute(node, "channels_last") else layer(x)


@lowering("com.microsoft::QGemm")
def lower_quantized_gemm(b: Builder, node: ir.Node) -> Replacement:
    """QGemm is a Gemm after DequantizeLinear, whose `alpha` scales the bias too, and perhaps a QuantizeLinear."""
    given = checked_inputs(node, 9, "alpha transA transB", required=6)
    x, x_scale, x_zero, weight, weight_scale, weight_zero, bias, scale, zero_point = given
    weight = _floats(b, weight, weight_scale, weight_zero, 0 if b.attribute(node, "transB") else 1)
    bias = _bias_floats(b, bias, x_scale, weight_scale)
    result = b.Gemm(_floats(b, x, x_scale, x_zero), weight, bias, beta=b.attribute(node, "alpha"), **b.attributes(node))
    return result if scale is None else _quantized(b, result, scale, zero_point, x)


_UNARY = {
    "Sigmoid": "",
    "LeakyRelu": "alpha",
    "Softmax": "axis",
    "ReduceMean": "axes keepdims",
    "GlobalAveragePool": "",
    "AveragePool": _POOL_ATTRIBUTES,
}
"""The float ops that onnxruntime has quantised forms of, each with its attributes."""


@lowering(*(f"com.microsoft::QLinear{op}" for op in _UNARY))
def lower_quantized_unary(b: Builder, node: ir.Node) -> Replacement:
    """onnxruntime's quantised activations and pools are the float op between DequantizeLinear and QuantizeLinear."""
    op = node.op_type.removeprefix("QLinear")
    x, x_scale, x_zero, scale, zero_point = checked_inputs(node, 5, f"{_UNARY[op]} channels_last opset", required=2)
    attributes: dict[str, Any] = {name: b.attribute(node, name) for name in _UNARY[op].split()}
    if op == "Softmax":
        attributes["axis"] = axis = b.attribute(node, "axis", -1)
        is_alike = (b.attribute(node, "opset", 13) >= 13) == (b.opset >= 13)
        require(is_alike or axis in (-1, len(known_shape(b, x)) - 1), "its axis means something else at this opset")
    result = _in_its_layout(b, node, _floats(b, x, x_scale, x_zero), lambda x: getattr(b, op)(x, **attributes))
    return _quantized(b, result, scale, zero_point, x)


@lowering("com.microsoft::QLinearAdd", "com.microsoft::QLinearMul", "com.microsoft::QLinearWhere")
def lower_quantized_binary(b: Builder, node: ir.Node) -> Replacement:
    """QLinearAdd, QLinearMul and QLinearWhere are the float op between DequantizeLinear and QuantizeLinear."""
    op = node.op_type.removeprefix("QLinear")
    given = checked_inputs(node, 9 if op == "Where" else 8, required=2)
    *condition, left, left_scale, left_zero, right, right_scale, right_zero, scale, zero_point = given
    operands = _floats(b, left, left_scale, left_zero), _floats(b, right, right_scale, right_zero)
    return _quantized(b, getattr(b, op)(*condition, *operands), scale, zero_point, left)


@lowering("com.microsoft::QLinearConcat")
def lower_quantized_concat(b: Builder, node: ir.Node) -> Replacement:
    """QLinearConcat is a Concat between DequantizeLinear and QuantizeLinear."""
    scale, zero_point, *rest = checked_inputs(node, len(node.inputs), "axis", required=5)
    require(len(rest) % 3 == 0, "some part lacks its scale or its zero point")
    parts = [_floats(b, *rest[start : start + 3]) for start in range(0, len(rest), 3)]
    return _quantized(b, b.Concat(*parts, axis=b.attribute(node, "axis")), scale, zero_point, rest[0])
