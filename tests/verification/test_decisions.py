"""A small error does not hide behind a decision that it happens not to flip."""

import pytest
from models import parse

import onnxkit
from onnxkit import op

MODEL = """g (float[N,32] x) => (%s y) <float[32,8] w = random, int64[1] k = {2}, float zero = {0}> {
    i = Identity(x) p = MatMul(i, w) scores = Sin(p) %s }"""
ENDINGS = [
    ("int64[N,1]", "y = ArgMax<axis=1>(scores)"),
    ("float[N,8]", "half = Constant<value_float=0.5>() m = Add(scores, half) y = Ceil(m)"),
    ("bool[N,8]", "y = Greater(scores, zero)"),
    ("int64[N,2]", "best, y = TopK(scores, k)"),
    ("float[N,8]", "ten = Constant<value_float=1.5>() m = Mul(scores, ten) c = Cast<to=7>(m) y = Cast<to=1>(c)"),
]


@onnxkit.rule(lambda x: op.Sin(x))
def nearly_sine(b, x):
    return b.Mul(b.Cos(b.Sub(x, 1.5707963)), 1.0005)


@pytest.mark.parametrize("ending", ENDINGS, ids=lambda it: it[1])
def test_a_wrong_rule_before_a_decision_is_named(ending):
    with pytest.raises(onnxkit.VerificationError, match=r"decisions taken on it agree.*rule nearly_sine"):
        onnxkit.slim(parse(MODEL % ending), rules=onnxkit.DEFAULT_RULES + nearly_sine)


@pytest.mark.parametrize("ending", ENDINGS, ids=lambda it: it[1])
def test_right_rules_before_a_decision_pass(ending):
    assert onnxkit.slim(parse(MODEL % ending), strict=True).report.verification.status == "passed"
