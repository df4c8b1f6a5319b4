import numpy as np
import pytest
from models import parse, run

import onnxkit

X = np.random.default_rng(0).standard_normal((3, 4)).astype(np.float32)


def diagnosed(body, constants="", output=None, opset=18):
    """`low` is minus infinity."""
    text = f"g (float[3,4] x) => (float[3,4] y) <float zero = {{0}}, float big = {{100}} {constants}> {{ {body} }}"
    model = parse(text.replace("MASK", "float[4] mask = {0, 0, -inf, -inf}"), opset)
    return onnxkit.debug(model, output, feeds=[{"x": X}])


def names(diagnosis):
    return [node.name for node in diagnosis.nodes]


def test_a_sound_model_has_no_fault():
    assert not diagnosed("y = Tanh(x)").found


def test_the_first_infinity_is_blamed_and_its_inputs_are_shown():
    found = diagnosed("a = Abs(x)  b = Add(a, big)  e = Exp(b)  s = ReduceSum(e)  p = Div(e, s)  y = Tanh(p)")
    assert (found.trouble, names(found)) == ("not finite", ["e"])
    (given,) = found.nodes[0].inputs
    assert (given.low, given.high) == pytest.approx((100 + np.abs(X).min(), 100 + np.abs(X).max()))


@pytest.mark.parametrize(
    "body",
    [
        "s = Add(x, mask)  y = Softmax(s)",
        "y = Add(x, mask)",
        "l = Log(x)  positive = Greater(x, zero)  y = Where(positive, l, x)",
    ],
)
def test_what_does_not_reach_an_output_or_is_meant_is_no_fault(body):
    assert not diagnosed(body, ", MASK").found


@pytest.mark.parametrize(
    "body",
    [
        "m = Add(x, mask)  r = Sqrt(x)  s = Add(m, r)  y = Softmax(s)",
        "k = Relu(mask)  z = Cast<to = 9>(k)  n = Not(z)  f = Cast<to = 1>(n)  t = Mul(f, half)  l = Log(t)"
        "  r = Sqrt(x)  s = Add(l, r)  y = Softmax(s)",
    ],
    ids=["stored mask", "computed mask"],
)
def test_a_mask_that_comes_first_is_not_blamed(body):
    assert names(diagnosed(body, ", MASK, float[4] half = {1, 1, 0, 0}")) == ["r"]


def test_a_row_that_is_wholly_masked_is_the_fault_of_its_softmax():
    assert names(diagnosed("s = Add(x, rows)  p = Softmax(s)  y = Neg(p)", ", float[3,1] rows = {0, -inf, 0}")) == ["p"]


def test_the_iteration_of_a_loop_is_named(tmp_path):
    body = """y = Loop<body = b (int64 i, bool c, float[3,4] v) => (bool d, float[3,4] w) {
        d = Identity(c)  a = Abs(v)  t = Add(a, big)  w = Mul(t, t) }>(count, , x)"""
    found = diagnosed(body, ", int64 count = {9}", tmp_path / "small.onnx")
    assert (names(found), list(found.within)) == (["w"], ["iteration 4 of Loop 'y'"])
    assert np.isinf(next(iter(run(tmp_path / "small.onnx", dict(np.load(tmp_path / "small.npz"))).values()))).any()


def test_only_the_branch_that_ran_is_searched():
    body = """m = ReduceMax<keepdims = 0>(x)  c = Less(m, zero)
        y = If<then_branch = a () => (float[3,4] p) { p = Sqrt(x) },
               else_branch = b () => (float[3,4] q) { n = Neg(x)  q = Log(n) }>(c)"""
    assert names(diagnosed(body)) == ["q"]


def test_a_function_is_searched():
    text = """g (float[3,4] x) => (float[3,4] y) { a = Abs(x)  r = own.Root(a)  n = Neg(r)  y = own.Root(n) }
        <domain: "own", opset_import: ["": 17]> Root (v) => (w) { t = Tanh(v)  w = Sqrt(t) }"""
    (node,) = onnxkit.debug(parse(text, domains={"own": 1}), feeds=[{"x": X}]).nodes
    assert node.op == "Sqrt" and node.inputs[0].high < 0


HALF_NORM = """g (float16[3,4] x) => (float16[3,4] y) {{
    ["square"] s = Mul(x, x)  m = ReduceMean<axes = [1]>(s)  r = Sqrt(m)  {} }}"""


@pytest.mark.parametrize("end", ["y = Div(x, r)", "n = Div(s, m)  y = Tanh(n)"], ids=["zeros", "NaN"])
def test_an_overflow_that_the_cpu_hides_is_found_and_cured(end, tmp_path):
    model, feed = parse(HALF_NORM.format(end)), {"x": (X * 400).astype(np.float16)}
    assert np.isfinite(run(model, feed)["y"]).all()
    found = onnxkit.debug(model, tmp_path / "small.onnx", feeds=[feed], layers=True)
    assert (found.trouble, names(found)) == ("float16 overflow", ["square"])
    assert "--keep-fp32 square" in found.remedy
    assert found.layers.data["first_difference"] == "s"
    assert [node.op_type for node in found.small.model.graph] == ["Mul"]
    assert not onnxkit.debug(model, feeds=[{"x": X.astype(np.float16)}]).found


def test_a_half_mask_that_overflows_is_harmless():
    text = """g (float16[3,4] x) => (float16[3,4] y) <float[4] wide = {0, 0, -65504, -65504}> {
        mask = Cast<to = 10>(wide)  s = Add(x, mask)  y = Softmax(s) }"""
    assert not onnxkit.debug(parse(text), feeds=[{"x": (X * 30).astype(np.float16)}]).found


def test_a_mask_hides_no_overflow_beside_it():
    found = diagnosed("m = Add(x, mask)  a = Mul(m, big)  y = Mul(a, huge)", ", MASK, float huge = {3e38}")
    assert (found.trouble, names(found)) == ("not finite", ["y"])


def test_a_random_op_hides_no_nan():
    found = diagnosed("r = Sqrt(x)  p = Sigmoid(x)  b = Bernoulli(p)  y = Mul(r, b)")
    assert (found.trouble, names(found)) == ("not finite", ["r"])


def test_the_stand_in_for_noise_makes_no_nan():
    assert not diagnosed("u = RandomUniformLike(x)  v = RandomUniformLike(x)  d = Sub(u, v)  y = Div(x, d)").found


def test_an_infinity_that_a_branch_stores_is_no_fault():
    masking = "t () => (float[3,4] a) { k = Constant<value = float[4] {0, 0, 0, -inf}>()  a = Add(x, k) }"
    branches = f"then_branch = {masking}, else_branch = e () => (float[3,4] b) {{ b = Neg(x) }}"
    assert not diagnosed(f"s = ReduceMax<keepdims=0>(x)  c = Greater(s, zero)  y = If<{branches}>(c)").found


def test_a_nan_in_the_feed_is_named():
    model = parse("g (float[2] x) => (float[2] y) { y = Tanh(x) }")
    assert "the input 'x'" in onnxkit.debug(model, feeds=[{"x": np.float32([1, np.nan])}]).words


def test_an_overflow_that_changes_a_decision():
    model = parse("g (float16[4] x) => (int64[1] y) { q = Mul(x, x)  y = ArgMax(q) }")
    found = onnxkit.debug(model, feeds=[{"x": np.float16([1, 300, 400, 500])}], remedy=False)
    assert (found.trouble, names(found)) == ("float16 overflow", ["q"])
