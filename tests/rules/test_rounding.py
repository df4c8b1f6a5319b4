"""No rule may move a last digit that a rounding or a comparison reads."""

import numpy as np
import pytest
from models import ops, parse, run

import onnxkit

NUMBERS = """<float c = {41}, float two = {2}, float three = {3}, float six = {6}, float zero = {0}, float one = {1},
    float[1,1] unit = {1}, float[1,1,1] tap = {1}, int64[1] a = {1}, int64[3] signal = {1,1,-1}, bool yes = {1},
    int64 once = {1}, float[1,64] trained = random>"""
FLOOR = '<domain: "local", opset_import: ["": 17]> F (u) => (v) { v = Floor(u) }'
SCALE = """<domain: "local", opset_import: ["": 17]> F (u) => (v)
    { c = Constant<value_float=41.0>() k = Constant<value_float=2.0>() q = Div(u, c) v = Mul(q, k) }"""
SCALED = "q = Div(x, c) s = Mul(q, two)"


def slimmed(body, function="", **options):
    model = parse(f"g (float[n,1] x) => (float[m,k] y) {NUMBERS} {{ {body} }} {function}", 17, {"local": 1})
    return model, onnxkit.slim(model, verify=False, **options)


def assert_exact(model, result):
    feed = {"x": np.arange(-2000, 9000, dtype=np.float32)[:, None] / 2}
    np.testing.assert_array_equal(run(result.to_proto(), feed)["y"], run(model, feed)["y"])


@pytest.mark.parametrize(
    "body",
    [
        f"{SCALED} r = Relu(s) i = Cast<to=7>(r) y = Cast<to=1>(i)",
        f"{SCALED} r = Abs(s) y = Ceil(r)",
        f"{SCALED} r = Less(s, two) y = Cast<to=1>(r)",
        f"{SCALED} r = Sub(s, two) y = Sign(r)",
        f"{SCALED} r = MatMul(s, unit) y = Floor(r)",
        f"{SCALED} r = Where(yes, s, x) w = Cast<to=11>(r) f = Floor(w) y = Cast<to=1>(f)",
        f"{SCALED} i = QuantizeLinear(s, two) y = DequantizeLinear(i, two)",
        f"""{SCALED} y = If(yes) <then_branch = t () => (p) {{ p = Floor(s) }},
            else_branch = e () => (o) {{ o = Neg(x) }}>""",
        """l = Loop(once, yes, x) <body = b (int64 i, bool go, float[n,1] v) => (bool on, float[n,1] s)
            { on = Identity(go) q = Div(v, c) s = Mul(q, two) }> y = Floor(l)""",
        "q = Div(x, c) s = MatMul(q, unit) y = Floor(s)",
        "r = Reshape(x, signal) s = Conv(r, tap) q = Div(s, c) f = Floor(q) y = Flatten(f)",
        "p = Div(x, c) t = Div(unit, three) u = Mul(t, three) q = Mul(p, two) s = MatMul(q, u) y = Floor(s)",
        "p = Div(x, c) t = Add(p, three) k = Clip(t, zero, six) h = Div(k, six) s = Mul(h, six) y = Floor(s)",
        "r = Add(x, c) i = Reciprocal(r) s = Mul(r, i) y = Floor(s)",
    ],
)
def test_a_rounded_result_is_exact(body):
    assert_exact(*slimmed(body))


@pytest.mark.parametrize("skip", [(), "inline_functions"])
@pytest.mark.parametrize(
    ("body", "function"), [(f"{SCALED} y = local.F(s)", FLOOR), ("s = local.F(x) y = Floor(s)", SCALE)]
)
def test_a_rounding_is_seen_through_a_function(body, function, skip):
    assert_exact(*slimmed(body, function, skip=skip))


def test_a_rounding_is_seen_after_two_nodes_were_merged():
    assert_exact(*slimmed("p = Div(x, c) t = Mul(p, two) f = Floor(t) q = Div(x, c) s = Mul(q, two) y = Max(f, s)"))


@pytest.mark.parametrize(
    "tail",
    ["r = MatMul(s, trained) y = Floor(r)", "r = Softmax(s) y = Round(r)", "r = Equal(s, s) y = Cast<to=1>(r)"],
)
def test_a_rounding_behind_a_trained_layer_holds_nothing_back(tail):
    assert "Div" not in ops(slimmed(f"{SCALED} {tail}")[1])


def test_the_epsilon_of_one_channel_is_kept():
    text = """g (float[n,2] x) => (float[n,2] y) <float one = {1}, float[2] eps = {1e-8, 1}>
        { a = Sub(x, one) b = Add(a, eps) y = Log(b) }"""
    assert ops(onnxkit.slim(parse(text), verify=False)) == {"Sub": 1, "Add": 1, "Log": 1}


@pytest.mark.parametrize(
    "constant",
    [
        "r = Range(zero, five, tenth) t = Mul(r, ten)",
        "r = Range(one, many, one) l = Log(r) h = Log(two) t = Div(l, h)",
    ],
)
def test_a_constant_that_is_rounded_folds_as_the_runtime_computes_it(constant):
    text = f"""g (float[1] x) => (float[n] y)
        <float zero = {{0}}, float one = {{1}}, float two = {{2}}, float five = {{5}}, float tenth = {{0.1}},
        float ten = {{10}}, float many = {{200}}> {{ {constant} f = Floor(t) y = Add(x, f) }}"""
    assert ops(onnxkit.slim(parse(text), strict=True, rtol=0)) == {"Add": 1}


@pytest.mark.parametrize(
    "rounding",
    [
        "k = com.microsoft.QuantizeLinear(s, one, offset) y = Cast<to=1>(k)",
        "y = ai.onnx.ml.Binarizer<threshold=-2.0>(s)",
    ],
)
def test_a_rounding_of_another_domain_counts(rounding):
    text = f"""g (float[n,1] x) => (float[n,1] y) <float c = {{41}}, float two = {{2}}, float one = {{1}},
        uint8 offset = {{0}}> {{ {SCALED} {rounding} }}"""
    model = parse(text, 17, {"com.microsoft": 1, "ai.onnx.ml": 3})
    assert {"Div", "Mul"} <= set(ops(onnxkit.slim(model, verify=False)))


def test_a_call_that_comes_out_of_a_known_branch_still_counts():
    branches = f"then_branch = t () => (float[] o) {{ {SCALED} o = local.F(s) }}, else_branch = e () => (float[] p)"
    assert_exact(*slimmed(f"y = If(yes) <{branches} {{ p = local.F(x) }}>", FLOOR, skip="inline_functions"))


def test_float16_constants_are_not_folded_with_other_digits_before_a_rounding():
    numbers = ", ".join(str(bits) for bits in np.arange(200, dtype=np.float16).view(np.uint16))
    text = f"""g (float16[200] x) => (float16[200] y) <float16[200] k = {{{numbers}}}, float16 c = {{20768}}> {{
        q = Div(k, c) s = Mul(q, c) f = Floor(s) y = Add(f, x) }}"""
    feed, result = {"x": np.zeros(200, np.float16)}, onnxkit.slim(parse(text), verify=False)
    np.testing.assert_array_equal(run(result.to_proto(), feed)["y"], run(parse(text), feed)["y"])
