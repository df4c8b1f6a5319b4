"""Activations, elementary functions, arithmetic and logic."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from lowering import assert_lowers, assert_stays, lacking, lowered
from models import parse, run
from onnx.reference import ReferenceEvaluator

from onnxkit.targets.target import HALF_ARITHMETIC

INF, NAN = np.inf, np.nan
EDGES = [-INF, -300, -20, -2.5, -1.5, -0.5, -0.1, -1e-6, 0, 1e-6, 0.1, 0.5, 1, 1.5, 2.5, 20, 300, INF, NAN]
FINITE = EDGES[1:-2]


def model_of(call, dtype="float", result=None, constants=""):
    return f"g ({dtype}[n] x, {dtype}[n] z) => ({result or dtype}[n] y) <{constants}> {{ y = {call} }}"


def assert_each_element(name, call, numbers, *others, opset=20, floor=1e-6, z=None, **types):
    """Each element is right relative to its own size, or within `floor`. Infinities and NaNs agree."""
    proto = parse(model_of(call, **types), opset)
    result, fired, left = lowered(proto, lacking(proto.graph.node[0].op_type, *others))
    assert name in fired and not left
    dtype = onnx.helper.tensor_dtype_to_np_dtype(proto.graph.input[0].type.tensor_type.elem_type)
    feed = {"x": np.array(numbers, dtype), "z": np.array(numbers[::-1] if z is None else z, dtype)}
    with np.errstate(all="ignore"):
        compute = run if opset < 28 else lambda model, feed: {"y": ReferenceEvaluator(model).run(None, feed)[0]}
        np.testing.assert_allclose(compute(result, feed)["y"], compute(proto, feed)["y"], 2e-6, floor, strict=True)


@pytest.mark.parametrize(
    ("name", "call", "numbers"),
    [
        ("lower_relu", "Relu(x)", EDGES),
        ("lower_leaky_relu", "LeakyRelu<alpha=0.2>(x)", EDGES),
        ("lower_leaky_relu", "LeakyRelu<alpha=-3.0>(x)", EDGES),
        ("lower_prelu", "PRelu(x, z)", FINITE),
        ("lower_thresholded_relu", "ThresholdedRelu<alpha=1.5>(x)", EDGES),
        ("lower_shrink", "Shrink<bias=0.3, lambd=1.5>(x)", EDGES[:-1]),
        ("lower_selu", "Selu<gamma=2.0>(x)", EDGES),
        ("celu_as_elu", "Celu<alpha=2.0>(x)", EDGES[:-1]),
        ("lower_elu", "Celu<alpha=0.5>(x)", EDGES[:-1]),
        ("lower_elu", "Elu<alpha=0.5>(x)", EDGES),
        ("lower_gelu", "Gelu(x)", FINITE),
        ("lower_gelu", 'Gelu<approximate="tanh">(x)', FINITE),
        ("lower_mish", "Mish(x)", FINITE),
        ("lower_softsign", "Softsign(x)", FINITE),
        ("lower_sigmoid", "Sigmoid(x)", EDGES),
        ("lower_tanh", "Tanh(x)", EDGES),
        ("lower_cos", "Cos(x)", EDGES),
        ("lower_sum", "Sum(x, z, x)", EDGES),
        ("lower_mean", "Mean(x, z, x)", FINITE),
        ("extreme_as_choice", "Min(x, z, x)", EDGES),
        ("extreme_as_choice", "Max(x, z)", EDGES),
        ("lower_neg", "Neg(x)", EDGES),
        ("lower_sub", "Sub(x, z)", EDGES),
        ("lower_abs", "Abs(x)", EDGES),
        ("lower_sign", "Sign(x)", EDGES),
        ("lower_reciprocal", "Reciprocal(x)", EDGES),
        ("lower_sqrt", "Sqrt(x)", EDGES[1:]),
        ("lower_round", "Round(x)", [*EDGES, 0.49999997, -0.49999997, 2**23 + 1, 2**23 - 0.5]),
        ("mirror_rounding", "Ceil(x)", EDGES),
    ],
)
def test_an_op_keeps_its_values(name, call, numbers):
    assert_each_element(name, call, numbers)


@pytest.mark.parametrize(
    "op", ["Softplus", "Erf", "Tan", "Atan", "Asin", "Acos", "Cosh", "Sinh", "Asinh", "Acosh", "Atanh"]
)
def test_a_function_keeps_its_small_results_and_its_range(op):
    numbers = [*EDGES, -1, 0.99, 89 if "h" in op else 3, 1e30 if op.startswith("A") else 0.14]
    assert_each_element(f"lower_{op.lower()}", f"{op}(x)", numbers, floor=1e-12)


@pytest.mark.parametrize(
    ("name", "call", "opset"),
    [
        ("lower_expm1", "Expm1(x)", 29),
        ("lower_log1p", "Log1p(x)", 29),
        ("lower_geglu", 'GeGLU<approximate="tanh">(x, z)', 29),
        ("lower_swiglu", "SwiGLU<alpha=0.5>(x, z)", 28),
        ("lower_swish", "Swish<alpha=0.5>(x)", 24),
    ],
)
def test_recent_ops(name, call, opset):
    if opset > onnx.defs.onnx_opset_version():
        pytest.skip("the installed onnx lacks the op")
    is_gated = name not in ("lower_expm1", "lower_log1p")
    assert_each_element(name, call, FINITE if is_gated else EDGES, opset=opset, floor=1e-5 if is_gated else 1e-12)


@pytest.mark.parametrize(
    ("name", "call", "others"),
    [
        ("sigmoid_as_tanh", "Sigmoid(x)", ["Exp"]),
        ("round_by_cast", "Floor(x)", ["Ceil"]),
        ("round_by_cast", "Ceil(x)", ["Floor"]),
        ("nan_is_unequal", "IsNaN(x)", ["Greater", "Less"]),
        ("nan_is_unordered", "IsNaN(x)", ["Not"]),
        ("inf_is_equal", "IsInf(x)", []),
        ("inf_is_equal", "IsInf<detect_positive=0>(x)", []),
        ("inf_is_equal", "IsInf<detect_positive=0, detect_negative=0>(x)", []),
        ("inf_is_beyond", "IsInf<detect_negative=0>(x)", ["Equal", "LessOrEqual", "GreaterOrEqual"]),
        ("mirror_comparison", "Less(x, z)", []),
        ("lower_or_equal", "LessOrEqual(x, z)", ["GreaterOrEqual"]),
        ("lower_equal", "Equal(x, z)", []),
    ],
)
def test_spellings_for_engines_that_lack_more(name, call, others):
    result = "float" if call.startswith(("Sigmoid", "Floor", "Ceil")) else "bool"
    assert_each_element(name, call, [*EDGES, 3e38, -3e38], *others, result=result)


def test_an_extreme_of_several_is_a_chain():
    assert assert_lowers("pair_extremes", model_of("Min(x, z, x)"), "Min: with several inputs")["Min"] == 2


@pytest.mark.parametrize("dtype", ["float", "double"])
def test_a_float_remainder_is_exact(dtype):
    rng = np.random.default_rng(0)
    divisors = [7, 0.1, 2 * np.pi, 0.1, *np.exp(rng.uniform(-5, 5, 2000))]
    numbers = [1e9, 0.5, 1e6, 1, *(divisors[4:] * np.round(np.exp(rng.uniform(0, 22, 2000)), 1))]
    assert_each_element("lower_mod", "Mod<fmod=1>(x, z)", numbers, floor=0, z=divisors, dtype=dtype)


@pytest.mark.parametrize(("dtype", "fmod"), [("float", 1), ("int32", 0), ("int32", 1), ("int64", 0)])
def test_a_remainder_has_the_right_sign(dtype, fmod):
    numbers, divisors = [7, -7, 7, -7, 6, -6, 0, 2.5], [3, 3, -3, -3, 3, 3, -2, INF if dtype == "float" else 9]
    assert_each_element("lower_mod", f"Mod<fmod={fmod}>(x, z)", numbers, z=divisors, dtype=dtype)


@pytest.mark.parametrize(
    ("name", "call", "number"),
    [
        *(("multiply_out_power", "Pow(x, c)", power) for power in (2, 3, 6, -2, 0.5, -0.5)),
        ("power_as_exponential", "Pow(x, c)", 0.75),
        ("power_as_exponential", "Pow(c, x)", 1.01),
        ("extreme_as_clip", "Max(x, c)", 2),
        ("extreme_as_clip", "Min(c, x)", 2),
        ("prelu_as_leaky_relu", "PRelu(x, c)", 0.3),
    ],
)
def test_a_constant_operand(name, call, number):
    assert_each_element(name, call, EDGES[1:], constants=f"float c = {{{number}}}")


def test_an_exponent_takes_the_type_of_its_base():
    assert_lowers("match_exponent_type", model_of("Pow(x, c)", constants="int64 c = {3}"), "Pow: with int64 Y")
    assert_stays("match_exponent_type", model_of("Pow(x, c)", constants="int64 c = {16777217}"), "Pow: with int64 Y")


@pytest.mark.parametrize(
    ("name", "model", "op"),
    [
        ("lower_erf", model_of("Erf(x)", "double"), "Erf"),
        ("lower_atan", model_of("Atan(x)", "double"), "Atan"),
        ("round_by_cast", model_of("Floor(x)", "double"), "Floor"),
        ("lower_shrink", model_of("Shrink(x)", "int32"), "Shrink"),
        ("prelu_as_leaky_relu", model_of("PRelu(x, z)"), "PRelu"),
        ("power_as_exponential", model_of("Pow(x, z)"), "Pow"),
        ("power_as_exponential", model_of("Pow(x, c)", constants="float c = {17}"), "Pow"),
        ("multiply_out_power", model_of("Pow(x, c)", "int32", constants="int32 c = {-1}"), "Pow"),
        ("lower_bit_by_bit", model_of("BitwiseOr(x, z)", "int8"), "BitwiseOr"),
        ("mask_as_remainder", model_of("BitwiseAnd(x, c)", "int32", constants="int32 c = {6}"), "BitwiseAnd"),
        ("lower_bit_shift", model_of('BitShift<direction="LEFT">(x, z)', "uint32"), "BitShift"),
        ("lower_det", "g (float[5,5] x) => (float y) { y = Det(x) }", "Det"),
    ],
)
def test_near_misses(name, model, op):
    assert_stays(name, model, op)


@pytest.mark.parametrize(
    ("name", "call", "others"),
    [
        ("lower_not", "Not(x)", []),
        *(("logic_as_arithmetic", f"{op}(x, z)", []) for op in ("And", "Or", "Xor")),
        ("apply_de_morgan", "Or(x, z)", ["Add", "Sub"]),
        ("lower_xor", "Xor(x, z)", ["Add", "Sub"]),
        ("lower_equal", "Equal(x, z)", []),
    ],
)
def test_truth_tables(name, call, others):
    assert_each_element(name, call, [0, 0, 1, 1], *others, z=[0, 1, 0, 1], dtype="bool")


@pytest.mark.parametrize(
    ("name", "call", "dtype"),
    [
        *(("lower_bit_by_bit", f"Bitwise{op}(x, z)", "uint8") for op in ("And", "Or", "Xor")),
        ("lower_bitwise_not", "BitwiseNot(x)", "int32"),
        ("lower_bitwise_not", "BitwiseNot(x)", "uint32"),
        ("mask_as_remainder", "BitwiseAnd(x, c)", "int32"),
        ("lower_bit_shift", 'BitShift<direction="RIGHT">(x, c)', "uint32"),
        ("lower_bit_shift", 'BitShift<direction="LEFT">(x, c)', "uint32"),
    ],
)
def test_bits(name, call, dtype):
    numbers = [0, 1, 77, 128, 255, -9 if dtype == "int32" else 9]
    assert_each_element(name, call, numbers, dtype=dtype, constants=f"{dtype} c = {{3}}", floor=0)


def test_a_choice_between_integers_is_arithmetic():
    model = "g (bool[n] c, int32[n] x, int32[3,1] z) => (int32[3,n] y) { y = Where(c, x, z) }"
    assert_lowers("where_as_arithmetic", model, "Where")


def test_a_choice_keeps_out_the_infinity_that_it_does_not_choose():
    model = "g (bool[4] c, float[2,4] x) => (float[2,4] y) <float low = {-inf}> { y = Where(c, x, low) }"
    assert_lowers("where_as_gather", model, "Where", feed={"c": [0, 1, 1, 0]})


def test_infinity_is_not_sought_in_float16_arithmetic():
    target = replace(lacking("IsInf"), features=frozenset({HALF_ARITHMETIC}))
    assert lowered(parse(model_of("IsInf(x)", result="bool")), target)[2] == ["IsInf"]


def test_a_nan_guard_needs_no_negation():
    model = "g (float[4] x) => (float[4] y) <float zero = {0}> { c = IsNaN(x)  y = Where(c, zero, x) }"
    ops = assert_lowers("turn_nan_guard", model, "IsNaN", feed={"x": [NAN, -INF, -5, 2]})
    assert set(ops) == {"Abs", "Greater", "Where"}
    assert_stays("turn_nan_guard", model.replace("zero, x)", "x, zero)"), "IsNaN")


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_determinants(size):
    assert_lowers("lower_det", f"g (float[n,{size},{size}] x) => (float[n] y) {{ y = Det(x) }}", "Det")


def test_dropout_gives_a_full_mask_unless_it_trains():
    model = "g (float[n,2] x, bool t) => (float[n,2] y, bool[n,2] m) { y, m = Dropout(%s) }"
    assert not lowered(parse(model % "x"), lacking("Dropout"))[2]
    assert_stays("lower_dropout", model % "x, , t", "Dropout")
