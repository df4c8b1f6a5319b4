"""Models that onnxruntime refuses. The judge is onnxruntime on a sound twin, or numpy."""

import numpy as np
import onnx
import pytest
from models import parse, run
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, InvalidGraph

import onnxkit

X = np.random.default_rng(0).standard_normal((2, 4)).astype(np.float32)
PLAIN = "g (float[n,4] x) => (float[n,4] y) { a = Relu(x) y = Tanh(a) }"


def repaired(model, feed=None, **options):
    """The result's outputs, and what the report says was done."""
    feed = feed or {"x": X}
    with pytest.raises((Fail, InvalidGraph, InvalidArgument)):
        run(model, feed)
    result = onnxkit.slim(model, strict=True, **options)
    onnx.checker.check_model(result.to_proto(), full_check=True)
    assert not onnxkit.slim(result.to_proto()).changed
    return run(result.to_proto(), feed)["y"], " ".join(result.report.to_dict()["repairs"]["done"])


def test_a_sound_model_is_not_repaired():
    assert "repairs" not in onnxkit.slim(parse(PLAIN)).report.to_dict()


def test_duplicate_node_names():
    y, done = repaired(parse(PLAIN.replace("a =", "[same] a =").replace("y =", "[same] y =")))
    np.testing.assert_allclose(y, np.tanh(X.clip(0)), rtol=1e-6)
    assert "'same'" in done


def test_a_wrong_type_of_an_output():
    y, done = repaired(parse(PLAIN.replace("(float[n,4] y)", "(float16[n,4] y)")))
    assert y.dtype == np.float32 and "'y' from float16 to float32" in done


def test_a_wrong_type_of_an_inner_tensor():
    y, done = repaired(parse(PLAIN.replace("{", "<int64[n,4] a> {")))
    np.testing.assert_allclose(y, np.tanh(X.clip(0)), rtol=1e-6)
    assert "'a' from int64" in done


def test_a_wrong_type_in_a_branch():
    text = """g (float[n,4] x, bool c) => (double[n,4] y) {
        y = If<then_branch = a () => (int32[n,4] p) { p = Relu(x) },
               else_branch = b () => (float[n,4] q) { q = Neg(x) }>(c) }"""
    y, _ = repaired(parse(text), {"x": X, "c": np.array(False)})
    np.testing.assert_array_equal(y, -X, strict=True)


@pytest.mark.parametrize(
    ("node", "expected"),
    [("com.microsoft.QuickGelu<alpha = 1.0>(x)", X / (1 + np.exp(-X))), ("ai.onnx.ml.Binarizer(x)", X > 0)],
)
def test_a_missing_import(node, expected):
    model = parse(f"g (float[n,4] x) => (float[n,4] y) {{ y = {node} }}")
    result = onnxkit.slim(model, strict=True)
    onnx.checker.check_model(result.to_proto())
    np.testing.assert_allclose(run(result.to_proto(), {"x": X})["y"], expected, atol=1e-6)
    assert "imported" in str(result.report)


def without_imports(text):
    model = parse(text)
    del model.opset_import[:]
    return model


def test_a_model_that_imports_nothing_and_has_one_meaning():
    y, done = repaired(without_imports(PLAIN))
    np.testing.assert_allclose(y, np.tanh(X.clip(0)), rtol=1e-6)
    assert "imported ai.onnx" in done


def test_a_model_that_imports_nothing_and_has_two_meanings():
    model = without_imports('g (float[2,2,2] x) => (float[2,2,2] y) { ["soft"] y = Softmax<axis = 1>(x) }')
    with pytest.raises(onnxkit.ModelError, match=r"'soft' may mean.*--opset N"):
        onnxkit.slim(model)
    y, _ = repaired(model, {"x": X.reshape(2, 2, 2)}, opset=11)
    np.testing.assert_allclose(y.sum((1, 2)), 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("body", "written_for", "declared"),
    [
        ("s = Softmax<axis = 0>(x)  y = HardSwish(s)", None, 11),
        ("m = Mish(x)  h = HardSwish(m)  y = Gelu(h)", 20, 13),
        ("y = ReduceSum<axes = [1]>(x)", 11, 13),
        ("y = ReduceMean<axes = [1]>(x)", 13, 18),
        ("u = Unsqueeze<axes = [0]>(x)  y = Squeeze<axes = [0]>(u)", 11, 17),
        ("y = Clip<min = -0.5, max = 0.5>(x)", 10, 17),
        ("y = Pad<pads = [0,1,0,2], value = 3.0>(x)", 10, 13),
        ("y = Slice<starts = [1], ends = [3], axes = [1]>(x)", 9, 13),
        ("y, z = Split<axis = 1, split = [1,3]>(x)", 11, 18),
        ("y = Upsample(x, scales)", 9, 13),
        ("y = ReduceMean(x, axes)", 18, 13),
        ("i = Cast<to = 7>(x)  m = Max(i, axes)  y = Cast<to = 1>(m)", 12, 11),
    ],
)
def test_a_node_that_is_written_for_another_opset(body, written_for, declared):
    text = f"g (float[2,4] x) => (float[?,?] y) <int64[1] axes = {{1}}, float[2] scales = {{1,2}}> {{ {body} }}"
    y, done = repaired(parse(text, declared))
    if written_for is None:  # the Softmax keeps the meaning that it has at opset 11
        soft = np.exp(X) / np.exp(X).sum()
        np.testing.assert_allclose(y, soft * (soft / 6 + 0.5), rtol=1e-5)
    else:
        np.testing.assert_allclose(y, run(parse(text, written_for), {"x": X})["y"], atol=1e-6)
    assert "opset" in done


def test_an_ir_version_that_is_too_new():
    y, done = repaired(parse(PLAIN, ir_version=99))
    assert y.shape == X.shape and "IR version from 99" in done


def test_wrong_stored_shapes_do_not_keep_a_result_from_passing():
    text = "g (float[2,4] x) => (float[2,4] y) <float[2,4,3] a, float[4,4] w = random> { a = Relu(x) y = MatMul(a, w) }"
    assert run(onnxkit.slim(parse(text), strict=True).to_proto(), {"x": X})["y"].shape == (2, 4)


MIXED = 'g (float[n,4] x) => (float[n,4] y) <{0}[1] c = {{2}}> {{ ["sum"] s = Add(x, c)  y = Neg(s) }}'


@pytest.mark.parametrize(("other", "flag"), [("double", "--fp32"), ("int64", "--promote-types")])
def test_operands_of_mixed_types_leave_a_choice(other, flag):
    with pytest.raises(onnxkit.ModelError, match=f"'sum' mixes float32 and {other}.*{flag}"):
        onnxkit.slim(parse(MIXED.format(other)))


@pytest.mark.parametrize(
    ("other", "option", "dtype"),
    [("double", "fp32", np.float32), ("double", "promote_types", np.float64), ("int64", "promote_types", np.float32)],
)
def test_a_flag_settles_mixed_types(other, option, dtype):
    y, _ = repaired(parse(MIXED.format(other)), **{option: True})
    np.testing.assert_allclose(y, -(X.astype(dtype) + 2), strict=True)


def test_a_repaired_model_that_still_does_not_load_is_not_passed():
    model = parse(
        "g (float[n] x) => (float[n] y) { [same] a = Relu(x)  [same] y = vendor.Op(a) }", domains={"vendor": 1}
    )
    assert onnxkit.slim(model).report.verification.status == "skipped"


@pytest.mark.parametrize(
    ("body", "opset", "expected"),
    [
        ("y, z = Split<axis=1>(x)", 18, X[:, :2]),
        ("s = Constant<value = float[2] {1, 2}>()  y = Resize(x, s)", 13, X.repeat(2, 1)),
    ],
)
def test_an_older_form_that_the_schema_does_not_show(body, opset, expected):
    y, _ = repaired(parse(f"g (float[2,4] x) => (float[2,m] y) {{ {body} }}", opset))
    np.testing.assert_array_equal(y, expected)


def test_a_wrong_type_after_a_function():
    header = '<ir_version: 9, opset_import: ["": 18, "l": 1]>'
    function = '<domain: "l", opset_import: ["": 18]> F (p) => (q) { q = Neg(p) }'
    y, _ = repaired(
        onnx.parser.parse_model(f"{header} g (float[n,4] x) => (double[n,4] y) {{ y = l.F(x) }} {function}")
    )
    np.testing.assert_array_equal(y, -X, strict=True)


def test_a_wrong_type_of_a_loops_state():
    body = "b (int64 i, bool c, double[n,4] s) => (bool d, float[n,4] t) { d = Identity(c)  t = Neg(s) }"
    text = f"g (float[n,4] x) => (float[n,4] y) <int64 count = {{3}}> {{ y = Loop<body = {body}>(count, , x) }}"
    np.testing.assert_array_equal(repaired(parse(text))[0], -X, strict=True)


def test_no_promotion_loses_digits():
    model = parse("g (int64[4] x, uint64[4] z) => (int64[4] y) { y = Add(x, z) }")
    with pytest.raises(onnxkit.ModelError, match="takes no type that stands for both"):
        onnxkit.slim(model, promote_types=True)
