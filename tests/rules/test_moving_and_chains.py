"""Transposes and row choices that move through other ops, and constant chains that are folded at their end."""

import onnx
import pytest
from models import ops, parse, slimmed
from rule_cases import cases, declines, rewrites

import onnxkit
from onnxkit.edits import Append


def sandwiched(middle, constants="", down="0,2,3,1", up="0,3,1,2", result="float"):
    return f"""(float[2,3,4,5] x) => ({result}[?,?,?,?] y) <int64[1] one = {{1}}, int64[1] three = {{3}}{constants}> {{
        t = Transpose<perm=[{down}]>(x)  u = {middle}  y = Transpose<perm=[{up}]>(u) }}"""


PADS = ", int64[8] pads = {0,1,2,0,0,0,3,1}"
SCALES = ", float[4] scales = {1,2,3,1}"


@cases(
    rewrites("cancel_transposes", sandwiched("Pad(t, pads)", PADS), "Pad"),
    rewrites("cancel_transposes", sandwiched('Pad<mode="reflect">(t, pads)', PADS.replace("3,1}", "3,0}")), "Pad"),
    rewrites("cancel_transposes", sandwiched("Pad<pads=[0,1,2,0,0,0,3,1], value=2.0>(t)"), "Pad", 10),
    rewrites("cancel_transposes", sandwiched("Pad(t, pads, , three)", ", int64[2] pads = {1,2}"), "Pad", 18),
    rewrites("cancel_transposes", sandwiched("Slice(t, one, three, three)"), "Slice"),
    rewrites("cancel_transposes", sandwiched("Slice(t, a, b)", ", int32[2] a = {0,1}, int32[2] b = {1,3}"), "Slice"),
    rewrites("cancel_transposes", sandwiched("Slice<starts=[1], ends=[3], axes=[2]>(t)"), "Slice", 9),
    rewrites("cancel_transposes", sandwiched("Tile(t, counts)", ", int64[4] counts = {1,2,1,3}"), "Tile"),
    rewrites("cancel_transposes", sandwiched("Gather<axis=-1>(t, order)", ", int64[3] order = {2,0,0}"), "Gather"),
    rewrites("cancel_transposes", sandwiched("CumSum(t, axis)", ", int64 axis = {-1}"), "CumSum"),
    rewrites("cancel_transposes", sandwiched("ArgMax<axis=3>(t)", result="int64"), "ArgMax"),
    rewrites("cancel_transposes", sandwiched("LpNormalization(t)"), "LpNormalization"),
    rewrites("cancel_transposes", sandwiched('Resize<mode="linear">(t, , scales)', SCALES), "Resize"),
    rewrites("cancel_transposes", sandwiched("Resize(t, , , sizes)", ", int64[4] sizes = {2,8,7,3}"), "Resize"),
    declines(
        "cancel_transposes",
        "channels would come last",
        sandwiched("Resize(t, , scales)", ", float[4] scales = {1,1,2,2}", down="0,3,1,2", up="0,2,3,1"),
    ),
    declines(
        "cancel_transposes",
        "axis 1 would be reflected",
        sandwiched('Pad<mode="reflect">(t, pads)', ", int64[8] pads = {0,0,1,1,0,0,1,1}", "0,3,1,2", "0,2,3,1"),
    ),
    rewrites("cancel_transposes", sandwiched("PRelu(t, slopes)", ", float[3] slopes = random"), "PRelu"),
    declines(
        "cancel_transposes",
        "slopes would come last",
        sandwiched("PRelu(t, slopes)", ", float[5,1,1] slopes = random", "0,3,1,2", "0,2,3,1"),
    ),
    declines("cancel_transposes", "Softmax flattens", sandwiched("Softmax<axis=2>(t)"), 12),
)
def test_transposes_pass_ops_that_name_axes(case):
    case.check()


def chain(body, size="1,1,10,10"):
    return f"""(float[{size}] x) => (float[{size}] y) <int64[4] image = {{1,1,320,320}}, int64[4] small = {{1,1,10,10}},
        int64 axis = {{2}}, float two = {{2}}> {{ ones = ConstantOfShape<value=float[1] {{1}}>(image)  {body} }}"""


@cases(
    rewrites("fold_constants", chain("m = Resize(ones, , , small)  r = CumSum(m, axis)  y = Add(x, r)"), "Add"),
    rewrites(
        "fold_constants",
        chain("""r = CumSum(ones, axis)  e = Expand(two, image)  p = Mul(r, e)  m = Resize(p, , , small)
            s = ReduceMax(r)  a = Add(x, m)  y = Div(a, s)"""),
        "Add Div",
    ),
    rewrites(
        "fold_constants",
        chain("s = ReduceSum(ones)  a = Mul(x, s)  y = Sub(a, ones)", "1,1,320,320"),
        "ConstantOfShape Mul Sub",
    ),
    declines("fold_constants", "it stays large", chain("r = CumSum(ones, axis)  y = Add(x, r)", "1,1,320,320")),
    declines("fold_constants", "data joins it", chain("r = Mul(ones, x)  y = ReduceSum(r)", "1,1,1,1")),
    declines(
        "fold_constants",
        "it is random",
        chain("r = RandomUniformLike<seed=1.0>(ones)  m = Resize(r, , , small)  y = Add(x, m)"),
    ),
)
def test_a_chain_that_starts_large_is_folded_where_it_ends_small(case):
    case.check()


@pytest.mark.parametrize("operand", ["h", "position"])
def test_the_last_token_by_mask_is_taken_before_the_output_layer(operand):
    text = f"""g (float[b,s,8] x, float[1,s,8] position, int64[b,s] mask) => (float[b,s,50] logits)
        <float[8,50] w = random, float[8,8] v = random, float[8] scale = random> {{
        h = MatMul(x, v)  a = Add(h, {operand})  n = LayerNormalization(a, scale)  logits = MatMul(n, w) }}"""
    result = slimmed(text, edits=Append("logits", "last-token=mask"))
    last = result.model.graph.outputs[0].producer()
    assert (last.op_type, len(last.inputs[0].shape)) == ("MatMul", 2)
    assert ops(result)["GatherND"] == 1


def test_a_rule_of_the_user_that_never_fires_is_mentioned():
    @onnxkit.rule(lambda x: onnxkit.op.Cos(x))
    def idle(b, x):
        return b.Sin(x)

    @onnxkit.rule(lambda x: onnxkit.op.Relu(x))
    def busy(b, x):
        return b.Max(x, 0)

    text = "g (float[n] x) => (float[n] y) { y = Relu(x) }"
    (hint,) = slimmed(text, rules=onnxkit.DEFAULT_RULES + idle + busy).report.hints
    assert hint.startswith("the rule idle never fired")


@pytest.mark.parametrize(
    ("shape", "target", "reshape"),
    [("0,3", "zero, minus", "Reshape<allowzero=1>"), ("2,3", "minus, minus", "Reshape"), ("6", "one, zero", "Reshape")],
    ids=["onnxruntime runs it", "two unknowns", "nothing to copy"],
)
def test_a_target_that_the_checker_would_reject_stays_computed(shape, target, reshape):
    text = f"""g (float[{shape}] x) => (float[?,?] y) <int64[1] none = {{0}}, int64[1] one = {{1}}> {{
        minus = Neg(one)  zero = Abs(none)  t = Concat<axis=0>({target})  y = {reshape}(x, t) }}"""
    onnx.checker.check_model(onnxkit.slim(parse(text)).to_proto(), full_check=True)


def test_a_model_that_cannot_run_is_not_blamed_on_folding():
    text = """g (float[1,3] x) => (float[?,?] y) <int64[2] size = {5, 3}, int64[2] target = {-1, 4}> {
        t = Abs(size)  e = Expand(x, t)  [cut] y = Reshape(e, target) }"""
    verification = onnxkit.slim(parse(text)).report.verification
    assert verification.status == "skipped"
    assert verification.reason == "the original cannot run: Reshape 'cut' works only if 15 is a multiple of 4"


def test_the_last_token_is_taken_before_a_log_softmax_too():
    text = """g (float[b,s,8] x, int64[b,s] mask) => (float[b,s,50] y) <float[8,50] w = random> {
        logits = MatMul(x, w)  y = LogSoftmax(logits) }"""
    order = [node.op_type for node in slimmed(text, edits=Append("y", "last-token=mask")).model.graph]
    assert order[-3:] == ["GatherND", "MatMul", "LogSoftmax"]
