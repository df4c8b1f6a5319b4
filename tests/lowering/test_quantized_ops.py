"""Quantisation ops and packed weights, in plainer types and in floats."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from lowering import assert_lowers, assert_stays, lacking, lowered
from models import parse, run
from onnx.reference import ReferenceEvaluator

from onnxkit.targets import target_named
from onnxkit.targets.limits import Limit, LimitTable, Objection

MICROSOFT = {"com.microsoft": 1}


def with_integers(text, opset=21, **weights):
    """Each weight is a type and a shape, and gets seeded numbers from the type's whole range."""
    model, rng = parse(text, opset, MICROSOFT, ir_version=10), np.random.default_rng(0)
    for name, (type_name, *shape) in weights.items():
        dtype = ir.DataType[type_name.upper()]
        low = -(1 << dtype.bitwidth - 1) if dtype.is_signed() else 0
        numbers = rng.integers(low, low + (1 << dtype.bitwidth), shape).astype(dtype.numpy())
        model.graph.initializer.append(ir.serde.serialize_tensor(ir.Tensor(numbers, name=name)))
    return model


def weight_types(model, *limits):
    result = lowered(model, lacking(*limits))[0]
    return {
        onnx.TensorProto.DataType.Name(each.data_type)
        for each in result.graph.initializer
        if np.prod(each.dims) >= 1024
    }


def dequantized(dtype, attributes="<axis = 0, block_size = 16>", scale=(3, 32)):
    declared = f"float{list(scale)} s = positive" if scale else "float s = {0.3}"
    text = f"""g (float[n,40] x) => (float[n,32] y) <{declared}> {{
        w = DequantizeLinear{attributes}(q, s, z)  y = MatMul(x, w) }}"""
    return with_integers(text, q=(dtype, 40, 32), z=(dtype, *scale))


@pytest.mark.parametrize(
    ("name", "dtype", "limits", "stored"),
    [
        ("lower_unsigned_weight", "uint4", ["DequantizeLinear: on uint4"], "INT4"),
        ("lower_unsigned_weight", "uint8", ["DequantizeLinear: on uint8"], "INT8"),
        ("lower_packed_weight", "int4", ["DequantizeLinear: on int4"], "INT8"),
        ("lower_dequantize", "int8", ["DequantizeLinear"], "INT8"),
        ("lower_weight_to_floats", "int8", ["DequantizeLinear", "Cast"], "FLOAT"),
    ],
)
def test_weights_stay_as_narrow_as_they_can(name, dtype, limits, stored):
    assert_lowers(name, dequantized(dtype), *limits)
    assert weight_types(dequantized(dtype), *limits) == {stored}


@pytest.mark.parametrize(("attributes", "scale"), [("", ()), ("<axis = 0>", (40,)), ("<axis = -1>", (32,))])
def test_dequantize_by_tensor_and_by_axis(attributes, scale):
    assert_lowers("lower_dequantize", dequantized("int16", attributes, scale), "DequantizeLinear")
    assert_lowers("lower_weight_to_floats", dequantized("int16", attributes, scale), "DequantizeLinear", "Cast")


def quantized(dtype, nodes, result, domain=""):
    text = f"""g (float[n,4] x) => ({result}[n,4] y) <float[4] s = {{0.01, 0.5, 0.02, 1}}> {{ {nodes} }}"""
    return with_integers(text.replace("= Quant", f"= {domain}Quant").replace("= Deq", f"= {domain}Deq"), z=(dtype, 4))


PAIR = "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_quantize_rounds_ties_to_even(dtype):
    model = quantized(dtype, "y = QuantizeLinear(x, s, z)", dtype)
    assert_lowers("lower_quantize", model, "QuantizeLinear", feed={"x": [[9, 0.25, -900, 1.5], [0.3, 0.75, 0, 2.5]]})
    assert_stays("lower_quantize", model, "QuantizeLinear", f"Cast: to {dtype}")


@pytest.mark.parametrize("dtype", ["int4", "uint16"])
def test_a_pair_needs_no_integers(dtype):
    assert "Cast" not in assert_lowers("lower_quantized_pair", quantized(dtype, PAIR, "float"), "QuantizeLinear")


def test_wide_integers_are_not_held_in_half_floats():
    table = LimitTable("the test's engine").adding("QuantizeLinear", Limit("", Objection.REFUSED))
    target = replace(target_named("qnn"), limits=(table,))
    assert lowered(quantized("uint16", PAIR, "float"), target)[2] == ["QuantizeLinear"]


def test_onnxruntimes_pair():
    model = quantized("uint16", PAIR, "float", "com.microsoft.")
    assert_lowers("lower_runtime_quantizer", model, "com.microsoft::QuantizeLinear", "com.microsoft::DequantizeLinear")


@pytest.mark.parametrize("feed", [{}, {"x": np.zeros((2, 4))}])
def test_dynamic_quantize(feed):
    model = "g (float[n,4] x) => (uint8[n,4] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }"
    assert_lowers("lower_dynamic_quantize", model, "DynamicQuantizeLinear", feed=feed)


def integer_product(depth, tail="y = Identity(p)", result="int32"):
    text = f"g (uint8[n,{depth}] x) => ({result}[n,3] y) {{ p = MatMulInteger(x, w, a, c) {tail} }}"
    return with_integers(text, w=("uint8", depth, 3), a=("uint8",), c=("uint8", 3))


def test_integer_products_use_floats_only_where_that_rounds_nothing_more():
    assert_lowers("lower_integer_product_in_floats", integer_product(258), "MatMulInteger")
    assert_lowers(
        "lower_integer_product_in_floats", integer_product(999, "y = Cast<to = 1>(p)", "float"), "MatMulInteger"
    )
    assert_lowers("lower_integer_matmul", integer_product(259), "MatMulInteger")


def test_integer_conv():
    text = "g (uint8[n,2,4,4] x) => (int32[n,3,4,4] y) { y = ConvInteger<pads = [1,1,1,1]>(x, w, a, a) }"
    assert_lowers(
        "lower_integer_product_in_floats", with_integers(text, w=("uint8", 3, 2, 3, 3), a=("uint8",)), "ConvInteger"
    )


@pytest.mark.parametrize(
    ("name", "lacks"), [("lower_scaled_integer_matmul", ()), ("lower_scaled_matmul_in_floats", ["Cast"])]
)
@pytest.mark.parametrize("call", ["DynamicQuantizeMatMul(x, w, s, c, s)", "MatMulIntegerToFloat(q, w, t, s, a, c, s)"])
def test_scaled_integer_products(name, lacks, call):
    text = f"""g (float[n,5] x, uint8[n,5] q) => (float[n,3] y) <float[3] s = positive, float t = {{0.1}}> {{
        y = com.microsoft.{call} }}"""
    model = with_integers(text, w=("uint8", 5, 3), a=("uint8",), c=("uint8", 3))
    assert_lowers(name, model, f"com.microsoft::{call.split('(')[0]}", *lacks)


@pytest.mark.parametrize(
    ("call", "rank"),
    [
        ("QLinearMatMul(q, s, z, w, c, v, t, z)", 4),
        ("QLinearConv<pads = [1,0,1,0]>(q, s, z, k, c, v, t, z, bias)", 4),
        ("com.microsoft.QLinearConv<channels_last = 1>(q, s, z, k, c, v, t, z, bias)", 4),
        ("com.microsoft.QGemm<alpha = 0.5, transB = 1>(flat, s, z, m, c, v, bias, t, z)", 2),
        ("com.microsoft.QLinearAdd(q, s, z, q, t, z, t, z)", 4),
        ("com.microsoft.QLinearMul(q, s, z, q, s, z, t, z)", 4),
        ("com.microsoft.QLinearSigmoid(q, s, z, s, z)", 4),
        ("com.microsoft.QLinearLeakyRelu<alpha = 0.2>(q, s, z, s, z)", 4),
        ("com.microsoft.QLinearSoftmax<opset = 13, axis = 1>(q, s, z, fine, zero)", 4),
        ("com.microsoft.QLinearGlobalAveragePool<channels_last = 1>(q, s, z, s, z)", 4),
        ("com.microsoft.QLinearAveragePool<kernel_shape = [2,2]>(q, s, z, s, z)", 4),
        ("com.microsoft.QLinearConcat<axis = 1>(t, z, q, s, z, q, t, z)", 4),
        ("com.microsoft.QLinearWhere(chosen, q, s, z, q, t, z, t, z)", 4),
    ],
)
def test_quantized_layers_are_within_one_level(call, rank):
    text = f"""g (uint8[2,3,3,3] q, bool[2,3,3,3] chosen) => (uint8[{",".join("?" * rank)}] y)
    <float s = {{0.021}}, float t = {{0.07}}, float fine = {{0.00390625}}, uint8 z = {{120}}, uint8 zero = {{0}},
     float[3] c = {{0.01, 0.003, 0.007}}, uint8[3] v = {{128, 128, 128}}, int32[3] bias = {{900, -4000, 7000}}> {{
        flat = Flatten(q)  y = {call} }}"""
    model = with_integers(text, w=("uint8", 3, 3), k=("uint8", 3, 3, 2, 2), m=("uint8", 3, 27))
    result, _, left = lowered(model, lacking(call.split("(")[0].split("<")[0].replace("microsoft.", "microsoft::")))
    assert not left and "DequantizeLinear" in {node.op_type for node in result.graph.node}
    levels = np.random.default_rng(0).integers(0, 256, (2, 3, 3, 3), np.uint8)
    feed = {"q": levels, "chosen": levels % 2 == 0}
    np.testing.assert_allclose(run(result, feed)["y"].astype(int), run(model, feed)["y"], atol=1)


@pytest.mark.parametrize("scales", [(2,), (2, 12)])
def test_quantized_lstm(scales):
    text = f"""g (float[n,1,2] x, int32[1] lengths) => (float[n,2,1,3] y, float[2,1,3] h)
    <float{list(scales)} s = positive, float[2,24] c = random, float small = {{0.01}}, int8{list(scales)} z = {{
        {", ".join("0" * np.prod(scales))} }}> {{ t = Mul(s, small)
        y, h = com.microsoft.DynamicQuantizeLSTM<hidden_size = 3, direction = "bidirectional">
            (x, w, r, c, %s, , , , t, z, t, z) }}"""
    weights, op = {"w": ("int8", 2, 2, 12), "r": ("int8", 2, 3, 12)}, "com.microsoft::DynamicQuantizeLSTM"
    assert_lowers("lower_quantized_lstm", with_integers(text % "", **weights), op)
    assert_stays("lower_quantized_lstm", with_integers(text % "lengths", **weights), op)
    assert_stays("lower_quantized_lstm", with_integers(text.replace("n,1,2", "n,b,2") % "", **weights), op)


def blocked_product(bits, zero_points="", depth=40, opset=21):
    text = f"""g (float[n,{depth}] x) => (float[n,32] y)
    <float[32,3] s = positive, float[32,3] f = random, float[32] c = random> {{
        y = com.microsoft.MatMulNBits<K = {depth}, N = 32, bits = {bits}, block_size = 16>
            (x, q, s, {zero_points}, , c) }}"""
    return with_integers(text, opset, q=("uint8", 32, 3, 2 * bits), z=("uint8", 32, -(-3 * bits // 8)))


@pytest.mark.parametrize("zero_points", ["", "z"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_blocked_product(bits, zero_points):
    model, op = blocked_product(bits, zero_points), "com.microsoft::MatMulNBits"
    assert_lowers("lower_blocked_product", model, op)
    assert weight_types(model, op) == {"INT8" if bits == 8 else "INT4"}


def test_blocked_product_without_blocked_dequantize():
    op, old = "com.microsoft::MatMulNBits", blocked_product(4, "z", 48, opset=17)
    assert_lowers("lower_blocked_product_by_cast", old, op)
    assert_lowers("lower_blocked_product_by_cast", blocked_product(4, "f"), op)
    assert weight_types(old, op) == {"INT8"}
    assert_lowers("lower_blocked_product_to_floats", old, op, "Cast")


@pytest.mark.parametrize(
    ("name", "lacks"), [("lower_blocked_gather", ()), ("lower_blocked_gather_to_floats", ["Cast: on uint8"])]
)
@pytest.mark.parametrize("zero_points", ["", ", z"])
@pytest.mark.parametrize(("dtype", "bits"), [("uint8", 2), ("uint8", 4), ("uint8", 8), ("int4", 4), ("uint4", 4)])
def test_blocked_gather(dtype, bits, zero_points, name, lacks):
    text = f"""g (int64[2,n] at) => (float[2,n,48] y) <float[5,3] s = positive> {{
        y = com.microsoft.GatherBlockQuantized<bits = {bits}, block_size = 16>(q, at, s{zero_points}) }}"""
    packing = 8 // bits if dtype == "uint8" else 1
    model = with_integers(text, q=(dtype, 5, 48 // packing), z=(dtype, 5, -(-3 // packing)))
    assert_lowers(name, model, "com.microsoft::GatherBlockQuantized", *lacks, feed={"at": [[0, 4, -5], [-1, 5, 2]]})


@pytest.mark.parametrize(
    ("name", "layout", "size"),
    [
        ("lower_symmetric_payload", "q4_0", 18),
        ("lower_symmetric_payload", "q8_0", 34),
        ("lower_payload_to_floats", "q5_1", 24),
    ],
)
def test_packed_payload(name, layout, size):
    text = f'g () => (float[2,64] y) {{ y = DequantizePacked<format = "gguf:{layout}", shape = [2, 64]>(x) }}'
    model = parse(text, 29)
    payload = np.random.default_rng(0).integers(0, 256, (4, size), np.uint8)
    payload[:, [1, 3]] &= 0x3F  # finite scales
    model.graph.initializer.append(onnx.numpy_helper.from_array(payload.ravel(), "x"))
    result, fired, _ = lowered(model, lacking("DequantizePacked"))
    assert name in fired
    np.testing.assert_array_equal(ReferenceEvaluator(result).run(None, {}), ReferenceEvaluator(model).run(None, {}))
