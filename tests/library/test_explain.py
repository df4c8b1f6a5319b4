"""explain, and the assertions that are built on it."""

import pytest

import onnxkit
from onnxkit import op
from onnxkit.testing import assert_declines, assert_rewrites


def model(body):
    return f'<ir_version: 10, opset_import: ["": 21]> g (float[3] x) => (float[3] y) {{ {body} }}'


@onnxkit.rule(lambda x: x * op.Sigmoid(x))
def fuse_swish(b, x):
    return b.Swish(x)


def test_the_nearest_miss_comes_first():
    body = "a = Mul(x, x) s = Sigmoid(x) b = Mul(a, s) t = Sigmoid(b) y = Mul(t, b)"
    assert [miss.node for miss in onnxkit.explain(fuse_swish, model(body)).misses] == [
        "Mul -> 'y'",
        "Mul -> 'b'",
        "Mul -> 'a'",
    ]
    assert str(onnxkit.explain(fuse_swish, model(body), opset=24)).splitlines() == [
        "fuse_swish fired 1 time",
        "  not at Mul -> 'b': x would be both 'a' and 'x'",
        "  not at Mul -> 'a': 'x' is an input of the graph, and does not come from Sigmoid",
    ]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda b, node: None, "the function returned None"),
        (lambda b, node: b.decline("it is Tuesday"), "it is Tuesday"),
        (lambda b, node: b.Swish(node.inputs[0]), "opset 21 has no Swish"),
        (lambda b, node: node.outputs[0], "the function returned what is there already"),
    ],
)
def test_the_function_s_reason_is_given(function, reason):
    assert [it.reason for it in onnxkit.explain(onnxkit.rule("Relu")(function), model("y = Relu(x)")).misses] == [
        reason
    ]


def test_a_model_without_the_op_says_so():
    assert "the model has no Mul node" in str(onnxkit.explain(fuse_swish, model("y = Relu(x)")))


def test_other_rules_may_clear_the_way():
    hidden = model("c = Identity(x) s = Sigmoid(c) y = Mul(x, s)")
    clearing = onnxkit.rule(lambda x: op.Identity(x))(lambda b, x: x)
    assert [onnxkit.explain(fuse_swish, hidden, opset=24, alongside=it).fired for it in ((), clearing)] == [0, 1]


def test_a_failed_assertion_says_why():
    wrong = onnxkit.rule(lambda x: op.Relu(x), name="wrong")(lambda b, x: b.Exp(x))
    with pytest.raises(AssertionError, match=r"did not fire\n.*'t' comes from Tanh, not Sigmoid"):
        assert_rewrites(fuse_swish, model("t = Tanh(x) y = Mul(x, t)"))
    with pytest.raises(AssertionError, match=r"output 'y' differs.*rule wrong"):
        assert_rewrites(wrong, model("y = Relu(x)"))
    with pytest.raises(AssertionError, match="fuse_swish fired 1 time"):
        assert_declines(fuse_swish, model("s = Sigmoid(x) y = Mul(x, s)"), opset=24)


@pytest.mark.parametrize(
    ("text", "message"), [(model("y = Relu(x"), "cannot parse"), ("g (float x) => (float y) { y = Abs(x) }", "header")]
)
def test_faulty_text_is_a_model_error(text, message):
    with pytest.raises(onnxkit.ModelError, match=message):
        onnxkit.explain(fuse_swish, text)
