"""Models on which a plausible rule is wrong, run through all the rules together."""

import numpy as np
import pytest
from models import ops, parse, slimmed
from rule_cases import cases, declines, rewrites

import onnxkit

LOCAL = '<domain: "local", opset_import: ["": 23, "local": 1]>'
HEADS = "float[B,2,L,4] q, float[B,2,L,4] k, float[B,2,L,4] v"
SCORES = "kt = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, kt)"
MIXED = "p = Softmax(t) y = MatMul(p, v)"

MODELS = {
    "Einsum broadcasts": (
        """(float[1,3] p, float[B,3] q) => (float[1,3] y) <int64[1] axes = {0}>
        { a = Einsum<equation="bi,bi->bi">(p, q) y = ReduceMean(a, axes) }""",
        {"q": (4, 3)},
    ),
    "a stale shape after a function": (
        f"""(float[N,3] x) => (float[N,3] d, int64[2] y) <float[1,3] a>
        {{ a = local.F(x) b = local.F(a) c = local.F(b) d = local.F(c) y = Shape(a) }}
        {LOCAL} F (a) => (b) {{ c = Sin(a) d = Cos(c) b = Tanh(d) }}""",
        {"x": (2, 3)},
    ),
    "a default behind a reference": (
        f"""(float[N] x) => (float[N] y) {{ a = local.G<slope=0.3>(x) y = local.G(a) }}
        {LOCAL} F <leak: float = 0.7> (a) => (b) {{ r = LeakyRelu<alpha: float = @leak>(a) b = Sin(r) }}
        {LOCAL} G <slope> (a) => (b) {{ b = local.F<leak: float = @slope>(a) }}""",
        {"x": [-1, -2]},
    ),
    "an epsilon beside a shift": (
        "(float[2] x) => (float[2] y) <float a = {1}, float b = {1e-8}> { p = Sub(x, a) q = Add(p, b) y = Log(q) }",
        {"x": [1, 2]},
    ),
    "factors before a Floor": (
        "(float[N] x) => (float[N] y) <float a = {19}, float b = {3}> { p = Mul(x, b) q = Div(p, a) y = Floor(q) }",
        {"x": np.arange(256)},
    ),
    "a weight that would overflow": (
        """(float[1,2] x) => (float[1,2] y) <float[2,2] w = {1e35, 1, 1, 1}, float k = {1e6}>
        { a = MatMul(x, w) y = Mul(a, k) }""",
        {"x": [[1e-10, 1e-10]]},
    ),
    "an infinite bound": (
        "(float[2] x) => (float[2] y) <float a = {1}, float b = {inf}> { r = Relu(x) y = Clip(r, a, b) }",
        {"x": [np.inf, 0]},
    ),
    "a choice between strings": (
        """(float[2] x) => (string[1] y) <string a = {"yes"}, string b = {"no"}, int64[1] two = {2}>
        { s = Shape(x) m = Equal(s, two) y = Where(m, a, b) }""",
        {"x": (2,)},
    ),
    "a branch that can only fail": (
        """(float[2,3] x, bool c) => (float[?,?] y) <int64[1] one = {1}> { y = If(c) <
        then_branch = t () => (float[?,?] p) { p = Relu(x) },
        else_branch = e () => (float[?,?] q) { s = Shape(x) h = Add(s, one) r = Reshape(x, h) q = Add(r, x) }> }""",
        {"c": True},
    ),
    "a causal mask that enlarges the batch": (
        f"""(float[B,2,3,4] q, float[B,2,3,4] k, float[B,2,3,4] v, float[C,1,3,3] like) => (float[?,2,3,4] y)
        <float[3,3] causal = {{0, -inf, -inf, 0, 0, -inf, 0, 0, 0}}>
        {{ z = Shape(like) m = Expand(causal, z) {SCORES} t = Add(s, m) {MIXED} }}""",
        {"q": (1, 2, 3, 4), "like": (2, 1, 3, 3)},
    ),
    "a mask that is subtracted": (
        f"""({HEADS}, float[B,1,1,L] m) => (float[B,2,L,4] y) <float most = {{3.4028234663852886e38}}>
        {{ w = Mul(m, most) {SCORES} t = Sub(s, w) {MIXED} }}""",
        {"m": np.ones((2, 1, 1, 3))},
    ),
    "a mask that is made of the cache": (
        f"""(float[B,2,L,4] q, float[B,2,L,4] new, float[B,2,P,4] past) => (float[B,2,L,4] y) <int64[1] axes = {{2}}>
        {{ k = Concat<axis=2>(past, new) n = Neg(new) v = Concat<axis=2>(past, n) {SCORES}
        e = Mul(kt, kt) m = ReduceSum(e, axes) t = Sub(s, m) {MIXED} }}""",
        {"q": (2, 2, 3, 4)},
    ),
}


@pytest.mark.parametrize(("text", "feed"), MODELS.values(), ids=MODELS)
def test_the_outputs_stay(text, feed):
    result = onnxkit.slim(parse("g " + text, 23, {"local": 1}), feeds=[feed], rtol=1e-5)
    assert result.report.verification.status == "passed"


@pytest.mark.parametrize(
    "text",
    [
        """(float[N,50000] x) => (float[N,50000] y) <float e = {1e-5}, int64[1] axes = {1}>
        { q = Mul(x, x) v = ReduceMean(q, axes) a = Add(v, e) s = Sqrt(a) y = Div(x, s) }""",
        """(float[300,2] x) => (float[300,300] y) <float[2,300] w = random, float[300,1] b = random,
        float[300] s = positive> { a = MatMul(x, w) c = Add(a, b) y = Mul(c, s) }""",
    ],
)
def test_the_file_does_not_grow(text):
    report = slimmed("g " + text, 23).report
    assert report.after.size_bytes < report.before.size_bytes + 1024


def test_the_op_between_dequantize_and_quantize_stays():
    text = """g (int8[N,4] x) => (float[N,2] y) <int8[4,2] w = {1,2,3,4,5,6,7,8}, float s = {0.5}, float[2] c = random>
        { a = DequantizeLinear(x, s) b = DequantizeLinear(w, s) m = MatMul(a, b) y = Add(m, c) }"""
    assert ops(slimmed(text)) == {"DequantizeLinear": 2, "MatMul": 1, "Add": 1}


RESIDUAL = (
    "(float[B,S,4] x, float[B,S,4] z) => (float[B,S,4] y{}) <float[4] g = random> {{ a = Add(x, z) y = {}(a, g) }}"
)
PROJECTIONS = """(float[B,S,4] x) => (float[B,S,4] y, float[B,S,2] z) <float[4,4] u = random, float[4,2] v = random,
    float[4] c = random> { p = MatMul(x, u) y = Add(p, c) z = MatMul(x, v) }"""
RUNTIME = {"target": "onnxruntime"}
SKIP_NORM = "com.microsoft::SkipSimplifiedLayerNormalization"


@cases(
    rewrites("fuse_skip_norm", RESIDUAL.format("", "RMSNormalization"), SKIP_NORM, 23, **RUNTIME),
    rewrites("fuse_skip_norm", RESIDUAL.format(", float[B,S,4] a", "RMSNormalization"), SKIP_NORM, 23, **RUNTIME),
    declines("fuse_skip_norm", "standard target", RESIDUAL.format("", "RMSNormalization"), 23),
    declines(
        "fuse_skip_norm",
        "broadcast",
        RESIDUAL.format("", "RMSNormalization").replace("B,S,4] z", "4] z"),
        23,
        **RUNTIME,
    ),
    rewrites("shield_residual", RESIDUAL.format("", "LayerNormalization"), "Sum LayerNormalization", 23, **RUNTIME),
    declines("shield_residual", "another runtime", RESIDUAL.format("", "LayerNormalization"), 23, target="openvino"),
    rewrites("pack_projections", PROJECTIONS, "MatMul Add Split", 23, **RUNTIME),
    declines("pack_projections", "standard target", PROJECTIONS, 23),
)
def test_rules_for_one_runtime(case):
    case.check()


NEGATED = "(float[N] x, float[N] z) => (float[N] y) <float k = {{-1}}> {{ n = Mul(k, x) y = {} }}"


@cases(
    rewrites("negate_directly", NEGATED.format("Sub(z, n)"), "Add", after=["absorb_negation"]),
    rewrites("negate_directly", NEGATED.format("Neg(n)"), "Identity", after=["cancel_negations"]),
    declines("negate_directly", "nothing takes it in", NEGATED.format("Sub(n, z)")),
    rewrites(
        "choose_keepdims",
        "(float[N,3,4] x) => (float[N,3] y) { m = ReduceMax<axes=[2]>(x) y = Flatten(m) }",
        "ReduceMax",
    ),
    declines(
        "choose_keepdims",
        "merges axes",
        "(float[2,3,4] x) => (float[6,1] y) { m = ReduceMax<axes=[2]>(x) y = Flatten<axis=2>(m) }",
    ),
)
def test_respellings(case):
    case.check()
