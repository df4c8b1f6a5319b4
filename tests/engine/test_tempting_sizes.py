"""Valid models whose sizes tempt inference into a claim that does not hold, or into one that stops them loading."""

import numpy as np
import onnx
import onnxruntime
import pytest
from models import ops, parse, run, slimmed

import onnxkit


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def assert_preserved(model, feed, **options):
    result = onnxkit.slim(model, **options)
    for name, expected in run(model, feed).items():
        np.testing.assert_allclose(run(result.to_proto(), feed)[name], expected, 1e-5, 1e-5, strict=True)
    return result


@pytest.mark.parametrize(("sizes", "options"), [("None,None", {}), ("h,w", {"input_shapes": {"x": ["None", "None"]}})])
def test_none_is_not_a_name_that_makes_axes_equal(sizes, options):
    text = f"g (float[{sizes}] x) => (float[a,b] y) {{ t = Transpose(x) s = Shape(x) y = Reshape(t, s) }}"
    assert_preserved(parse(text), {"x": normal(2, 3)}, **options)


@pytest.mark.parametrize("options", [{}, {"dims": {"b": 3}}])
def test_a_default_does_not_have_the_size_that_its_input_names(options):
    model = parse("g (float[b,4] x, float[b,4] state) => (float[b,4] y) { s = Shape(x) y = Expand(state, s) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(1, 4), "state"))
    assert_preserved(model, {"x": normal(3, 4)}, **options)


@pytest.mark.parametrize(
    ("given", "op", "stale"),
    [("n,4", "com.microsoft.Trilu(x)", "1,k"), ("3,4", "com.microsoft.Trilu(x)", "1,4"), ("3,4", "local.F(x)", "3,4")],
)
def test_stale_sizes_are_not_trusted(given, op, stale):
    text = f"""g (float[{given}] x) => (int64[2] y) <float[{stale}] t> {{ t = {op} y = Shape(t) }}
        <domain: "local", opset_import: ["": 17]> F (u) => (v) {{ v = Transpose(u) }}"""
    model = parse(text, 17, {"com.microsoft": 1, "local": 1})
    onnxkit.apply_rules(loaded := onnxkit.load(model), onnxkit.DEFAULT_RULES - "inline_functions")
    assert "Shape" in onnxkit.inspect(loaded).op_counts


def test_sizes_that_the_operands_bear_out_are_trusted_after_a_custom_op():
    text = "g (float[3,4] x) => (int64[2] y) <float[3,4] t> { t = custom.Op(x) y = Shape(t) }"
    assert ops(onnxkit.slim(parse(text, 17, {"custom": 1}), verify=False)) == {}


def test_sizes_with_many_terms_do_not_crash_a_rule():
    text = """g (float[n,2,d,h,w] x, float[m,2,d,h,w] z) => (float[b,k,2] y) <int64[3] target = {0,-1,2}> {
        j = Concat<axis=0>(x, z) p = MaxPool<kernel_shape=[3,3,3], strides=[2,2,2]>(j)
        t = Transpose<perm=[0,2,3,4,1]>(p) y = Reshape(t, target) }"""
    assert_preserved(parse(text), {"x": normal(1, 2, 9, 9, 9), "z": normal(2, 2, 9, 9, 9)})


@pytest.mark.parametrize(
    "body", ["a, i = TopK(x, five)", "own = Shape(x) rest = Sub(own, five) a = ConstantOfShape(rest)"]
)
@pytest.mark.parametrize(
    "owner",
    [
        "If(c) <then_branch = t () => (float[m] a) { %s }, else_branch = e () => (float[m] b) { b = Neg(x) }>",
        "Loop(k, c, x) <body = l (int64 n, bool go, float[m] v) => (bool on, float[m] a) { on = Identity(go) %s }>",
    ],
)
def test_a_body_that_never_runs_does_not_stop_the_model_from_loading(owner, body):
    text = f"""g (float[2] x, float[5] z, int64 k) => (float[m] y) <int64 big = {{1000000}}>
        {{ c = Greater(k, big) five = Shape(z) y = {owner % body} }}"""
    result = assert_preserved(parse(text), {"x": normal(2), "z": normal(5), "k": np.array(1)})
    onnxruntime.InferenceSession(result.to_proto().SerializeToString())  # with its optimiser on
    assert not onnxkit.slim(result.model, verify=False).changed


@pytest.mark.parametrize(
    ("tail", "kernel"),
    [("q = QuantizeLinear(c, t, z) d = DequantizeLinear(q, t, z)", "q"), ("d = Relu(c)", "d")],
)
def test_no_shape_is_taken_inside_what_the_runtime_fuses(tail, kernel):
    text = f"""g (float[n,3,h,w] x) => (float[n,8,a,b] y, int64[4] size) <float t = {{0.1}}, uint8 z = {{128}},
        float[8,3,3,3] k = random> {{ c = Conv<strides=[2,2]>(x, k) {tail} y = Softplus(d) size = Shape(d) }}"""
    graph = slimmed(text).model.graph
    assert [node.outputs[0].name for node in graph if node.inputs[0].name == "c"] == [kernel]
    assert not any(node.op_type == "Shape" and node.inputs[0].name == "q" for node in graph)


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose<perm=[1,0]>(flat)",
        "d = Div(j, k) t = Cast<to=1>(d)",
        "d = Mod(j, k) t = Cast<to=1>(d)",
        "t = Slice(x, k, k, k, k)",
    ],
)
def test_a_folded_rank_divisor_or_step_does_not_stop_the_model_from_loading(body):
    text = f"""g (float[2,3] x, int64[1] j, bool c) => (float y) <int64[1] zero = {{0}}, int64[1] six = {{6}}> {{
        f = Cast<to=1>(zero) n = Neg(f) k = Cast<to=7>(n) same = Equal(six, six)
        flat = If(same) <then_branch = a () => (float[] u) {{ u = Reshape(x, six) }},
            else_branch = b () => (float[] v) {{ v = Relu(x) }}>
        y = If(c) <then_branch = p () => (float o) {{ {body} o = ReduceSum<keepdims=0>(t) }},
            else_branch = q () => (float s) {{ s = ReduceSum<keepdims=0>(x) }}> }}"""
    feed = {"x": np.ones((2, 3), np.float32), "j": np.array([1]), "c": np.array(False)}
    assert run(onnxkit.slim(parse(text), verify=False).to_proto(), feed)["y"] == 6


def test_stored_sizes_are_not_trusted_where_a_further_operand_is_dynamic():
    text = """g (float[1,4] x, int64[n,1] k) => (int64[2] y) <float[1,4] t> {
        t = com.microsoft.GatherND(x, k) y = Shape(t) }"""
    result = onnxkit.slim(parse(text, domains={"com.microsoft": 1}), verify=False)
    feed = {"x": np.ones((1, 4), np.float32), "k": np.zeros((3, 1), np.int64)}
    assert run(result.to_proto(), feed)["y"].tolist() == [3, 4]
