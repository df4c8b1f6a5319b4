import numpy as np
import onnx
import pytest
from models import ops, parse, slimmed

import onnxkit

CONSTANTS = """float[2,3] f = {-1.5, -0.5, 0.25, 1.5, 2.5, 3}, float[3] g = {2, -3, 0.5}, float k = {0.3},
    float top = {2},
    int64[4] a = {-9, 9, 7, 9007199254740995}, int64[4] b = {4, -4, -2, 1}, int64[1] last = {-1},
    int64[1] far = {-99}, int64[1] one = {1},
    int64[4] pads = {1, 0, 0, 2}, int64[2] two = {2, 1}, int64 zero = {0}, bool[3] flags = {1, 0, 1},
    string[2] words = {"ab", "c"}"""


def folded(expression):
    model = parse(f"g () => (float y) <{CONSTANTS}> {{ y = {expression} }}")
    model.graph.output[0].ClearField("type")
    return onnxkit.slim(onnx.shape_inference.infer_shapes(model), strict=True)


@pytest.mark.parametrize(
    "expression",
    [
        *(
            f"{op}(f)"
            for op in ("Abs", "Round", "Floor", "Sign", "Erf", "Sigmoid", "Softplus", "Relu", "Softmax", "NonZero")
        ),
        *(f"{op}(f, g)" for op in ("Add", "Div", "Pow", "Max", "Less", "MatMul", "Mod<fmod=1>")),
        *("Div(a, b)", "Mod(a, b)", "Cast<to=7>(f)", "Cast<to=9>(f)", "Cast<to=10>(f)", "Where(flags, f, g)"),
        *(
            "Slice(f, last, far, one, last)",
            "Pad(f, pads, k)",
            'Pad<mode="edge">(f, pads)',
            "Clip(f, k, top)",
            "Tile(f, two)",
        ),
        *("ReduceMean<axes=[1]>(f)", "ReduceSum<keepdims=0>(f)", "CumSum(f, zero)", "Trilu<upper=0>(f)", "ArgMax(f)"),
        *(
            "Range(k, top, k)",
            "Gather(words, last)",
            "Concat<axis=0>(words, words)",
            "Transpose(f)",
            "ConstantOfShape(two)",
        ),
    ],
)
def test_a_fold_gives_what_the_runtime_gives(expression):
    assert ops(folded(expression)) == {}


@pytest.mark.parametrize(
    "text",
    [
        "() => (float[512,512] y) <int64[2] s = {512, 512}> { y = ConstantOfShape(s) }",
        "() => (int64[100000] y) <int64 a = {0}, int64 b = {100000}, int64 c = {1}> { y = Range(a, b, c) }",
        "() => (float[2] y) <int8[2] q = {1, 2}, float s = {0.5}> { y = DequantizeLinear(q, s) }",
        "() => (float[2] y) <float[2] k = {1, 2}> { y = RandomUniformLike(k) }",
        "(float[2] k = {1, 2}) => (float[2] y) { y = Neg(k) }",
        "() => (int32[1] y) <float[1] k = {1e20}> { y = Cast<to=6>(k) }",
    ],
)
def test_what_would_grow_or_vary_is_not_folded(text):
    assert sum(ops(slimmed("g " + text)).values()) == 1


def test_a_node_that_fails_at_run_time_is_left_to_do_so():
    model = parse("g () => (int64[1] y) <int64[1] a = {1}, int64[1] b = {0}> { y = Div(a, b) }")
    assert ops(onnxkit.slim(model, verify=False)) == {"Div": 1}


def test_a_shared_weight_is_not_copied():
    text = """g (float[N,3,40] x) => (float[N,3,40] y) <float[40,50] w = random>
    { t = Transpose(w) a = MatMul(x, w) y = MatMul(a, t) }"""
    assert ops(slimmed(text)) == {"Transpose": 1, "MatMul": 2}


def test_a_weight_that_is_sliced_up_is_folded():
    text = """g (float[N,40] x) => (float[N,50] y)
    <float[80,50] w = random, int64[1] a = {0}, int64[1] b = {40}, int64[1] c = {80}>
        { u = Slice(w, a, b) v = Slice(w, b, c) p = MatMul(x, u) q = MatMul(x, v) y = Mul(p, q) }"""
    assert ops(slimmed(text)) == {"MatMul": 2, "Mul": 1}


def test_a_large_fold_is_computed_as_it_is_written(tmp_path):
    weight = np.random.default_rng(0).standard_normal((200, 300), np.float32)
    model = parse("g (float[N,3,300] x) => (float[N,3,200] y) { t = Transpose(w) n = Neg(t) y = MatMul(x, n) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnxkit.slim(model, tmp_path / "out.onnx")
    (saved,) = onnx.load(tmp_path / "out.onnx").graph.initializer
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(saved), -weight.T)


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ('Resize<mode="cubic">(table, , scales)', 17),
        ("Resize(table, scales)", 10),
        ("Conv(table, kernel)", 17),
        ("AveragePool<kernel_shape=[2,2]>(table)", 17),
        ("GlobalMaxPool(table)", 17),
        ("LayerNormalization(table, gain)", 17),
        ("InstanceNormalization(table, pair, pair)", 17),
        ("Softmax<axis=1>(table)", 11),
        ("HardSwish(table)", 17),
    ],
)
def test_a_layer_on_constants_is_folded(node, opset):
    text = f"""g (float[1] x) => (float[a,b,c,d] y) <float[1,2,7,7] table = random, float[2,2,3,3] kernel = random,
        float[4] scales = {{1, 1, 0.59, 0.59}}, float[7] gain = random, float[2] pair = random>
        {{ k = {node} y = Add(x, k) }}"""
    assert ops(slimmed(text, opset)) == {"Add": 1}


def test_a_resize_that_would_grow_the_file_stays():
    text = """g (float[1] x) => (float[a,b,c,d] y) <float[1,2,7,7] table = random, float[4] scales = {1, 1, 9.1, 9.1}>
        { k = Resize(table, , scales) y = Add(x, k) }"""
    assert ops(slimmed(text)) == {"Resize": 1, "Add": 1}


def test_a_float16_fold_passes_although_the_runtime_would_carry_more_digits():
    text = """g (float[2] x) => (float[2] y) <float16[2] k = {13517, 15565}> {
        root = Sqrt(k) wide = Cast<to=1>(root) y = Mul(wide, x) }"""
    assert ops(slimmed(text)) == {"Mul": 1}
