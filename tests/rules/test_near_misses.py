"""Every rule has a model that comes close to it, and that it must leave alone."""

import re
from pathlib import Path

from rule_cases import cases, declines

import onnxkit

KERAS = """(float[n,4] x) => (float[n,4] y) <float[4] s = random, float[4] c = random, float e = {0.001}> {
    m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) dd = Mul(d, d) v = ReduceMean<axes=[-1]>(dd) ve = Add(v, e)
    r = Sqrt(ve) i = Reciprocal(r) k = Mul(i, s) xk = Mul(x, k) mk = Mul(v, k) shift = Sub(c, mk)
    y = Add(xk, shift) }"""
ATTENTION = """(float[b,2,s,4] q, float[b,2,4,t] k, float[b,2,t,4] v) => (float[b,2,s,4] y, %s) {
    scores = MatMul(q, k) p = Softmax<axis=%d>(scores) y = MatMul(p, v) %s }"""
FUNCTION = """(float[n] x) => (float[n] y) { a = local.F(x) c = local.F(a) y = local.F(c) }
    <domain: "local", opset_import: ["": 17]> F (u) => (v) { e = Exp(u) s = Sin(e) t = Tanh(s) v = Erf(t) }"""
BRANCH = """(float[2,3] x, bool c) => (float[6] y) <int64[1] six = {6}> {
    y = If(c) <then_branch = t () => (float[6] u) { u = Reshape(x, six) },
        else_branch = e () => (float[6] v) { n = Neg(x) v = Reshape(n, six) }> }"""
FOCUS = """(float[1,1,4,4] x) => (float[1,2,2,2] y) <float[2,4,1,1] w = random, int64[2] ends = {4,4},
    int64[2] axes = {2,3}, int64[2] steps = {2,2}, int64[2] p = {0,0}, int64[2] q = {1,0}, int64[2] r = {0,1},
    int64[2] s = {1,1}> { a = Slice(x, p, ends, axes, steps) b = Slice(x, q, ends, axes, steps)
    c = Slice(x, r, ends, axes, steps) d = Slice(x, s, ends, axes, steps) j = Concat<axis=1>(a, b, c, d)
    y = Conv(j, w) }"""


@cases(
    declines("fold_focus", "slices that the target takes", FOCUS),
    declines(
        "resolve_cast_like",
        "unknown type",
        "(float[n] x) => (float[n] y) { t = local.Odd(x) y = CastLike(x, t) }",
        domains={"local": 1},
        verify=False,
    ),
    declines("rebuild_sizes", "cheapest already", "(float[n,m] x) => (int64[2] y) { y = Shape(x) }"),
    declines(
        "share_reshape_target",
        "data decides",
        "(float[n,m] x, int64[2] s) => (float[a,b] y) { y = Reshape(x, s) }",
        verify=False,
    ),
    declines("fold_constants", "random", "() => (float[2] y) <float[2] k = {1, 2}> { y = RandomNormalLike(k) }"),
    declines("fuse_keras_layer_norm", "shifts by the variance", KERAS),
    declines("fuse_attention", "other axis", ATTENTION % ("float[b,2,s,4] z", 2, "z = Neg(q)"), 23),
    declines("measure_before_scores", "reads values", ATTENTION % ("float[b,2,s,t] z", 3, "z = Neg(scores)"), 23),
    declines(
        "merge_transposes",
        "an op between",
        "(float[2,3] x) => (float[2,3] y) { a = Transpose(x) s = Softmax(a) y = Transpose(s) }",
    ),
    declines("cancel_logic", "xor", "(bool[n] x) => (bool[n] y) { y = Xor(x, x) }"),
    declines(
        "swap_where",
        "not negated",
        "(bool[n] c, float[n] x) => (float[n] y) { d = And(c, c) n = Neg(x) y = Where(d, x, n) }",
    ),
    declines("cancel_negations", "abs between", "(float[n] x) => (float[n] y) { a = Neg(x) m = Abs(a) y = Neg(m) }"),
    declines(
        "negate_directly", "adds an axis", "(float[n] x) => (float[1,n] y) <float[1,1] k = {-1}> { y = Mul(x, k) }"
    ),
    declines(
        "compute_before_expand",
        "two numbers",
        "(float[n,2] x) => (float[n,2] y) <float[2] k = {1, 2}> { s = Shape(x) e = Expand(k, s) y = Exp(e) }",
    ),
    declines(
        "share_tied_weight",
        "other values",
        "(float[n,48] x) => (float[n,48] y) <float[48,40] u = random, float[40,48] v = random> "
        "{ a = MatMul(x, u) y = MatMul(a, v) }",
    ),
    declines(
        "remove_dead_units",
        "an output shows the neuron",
        "(float[n,2] x) => (float[n,2] h, float[n,2] y) <float[2,2] u = random, float[2,2] v = {0, 0, 1, 2}> "
        "{ a = MatMul(x, u) h = Relu(a) y = MatMul(h, v) }",
    ),
    declines(
        "separate_grids",
        "one grid",
        "(float[2] x) => (float[2] y) <int8[2] w = {1, 2}, float s = {0.5}, float t = {0.5}> "
        "{ a = DequantizeLinear(w, s) b = DequantizeLinear(w, t) m = Mul(x, a) y = Add(m, b) }",
    ),
    declines("inline_functions", "more nodes", FUNCTION, domains={"local": 1}),
    declines("shield_failing_nodes", "sizes fit", BRANCH),
)
def test_near_miss(case):
    case.check()


def test_every_rule_has_one():
    texts = (path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    covered = {name for text in texts for name in re.findall(r'declines\(\s*"(\w+)"', text)}
    assert {rule.name for rule in onnxkit.DEFAULT_RULES} <= covered
