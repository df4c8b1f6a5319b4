"""If, Loop, Scan, sequences and optionals, as plain nodes."""

import numpy as np
import pytest
from lowering import assert_lowers, assert_stays, lacking, lowered
from models import parse, run

import onnxkit


def choice(then, otherwise="Neg(x)", x="float[n,3]"):
    return f"""g ({x} x, bool[1] c, int64[n] at, float[m,3] other) => (float[k,3] y) <float[3,3] w = random> {{
        y = If(c) <then_branch = a () => (float[?,3] p) {{ p = {then} }},
                   else_branch = b () => (float[?,3] q) {{ q = {otherwise} }}> }}"""


GUARD = """g (float[2,3,n] x) => (float[?,?] y) <float[3,2] w = random, int64[1] last = {2}, int64[1] one = {1},
    int64[2] flat = {2, -1}, int64[2] copying = {0, -1}> {
    size = Shape<start = 2>(x)  c = Equal(size, one)
    s = If(c) <then_branch = a () => (p) { p = Squeeze(x, last) }, else_branch = b () => (q) { q = Identity(x) }>
    %s }"""


@pytest.mark.parametrize("condition", [0, 1])
@pytest.mark.parametrize("then", ["Sqrt(x)", "MatMul(x, w)"])
def test_both_branches_and_a_where(then, condition):
    assert_lowers("lower_if_as_where", choice(then), "If", feed={"c": [condition]})


@pytest.mark.parametrize(
    "then", ["Gather(x, at)", "Add(x, other)", "RandomNormalLike(x)", "Concat<axis = 0>(x, x)", "Reshape(x, at)"]
)
def test_a_branch_that_may_fail_or_differ_in_shape_stays(then):
    assert_stays("lower_if_as_where", choice(then), "If")


def test_a_branch_that_always_fails_goes():
    result, fired, left = lowered(parse(choice("MatMul(w, x)", x="float[2,3]"), 20), lacking("If"))
    assert "lower_if_to_viable_branch" in fired and not left
    assert [node.op_type for node in result.graph.node] == ["Neg"]


def test_guard_round_a_squeeze_before_a_gemm():
    model = parse(GUARD % "r = Relu(s) y = Gemm(r, w)", 20)
    result = onnxkit.to_proto(onnxkit.slim(model, lower=["If"]).model)
    assert "If" not in {node.op_type for node in result.graph.node}
    feed = {"x": np.arange(6, dtype=np.float32).reshape(2, 3, 1)}
    np.testing.assert_array_equal(run(result, feed)["y"], run(model, feed)["y"])


def test_guard_round_a_squeeze_before_a_reshape():
    assert_lowers("lower_if_before_reshape", GUARD % "y = Reshape(s, flat)", "If")
    assert_stays("lower_if_before_reshape", GUARD % "y = Reshape(s, copying)", "If")


def test_guard_stays_where_both_ranks_run():
    assert_stays("lower_if_to_viable_branch", GUARD % "y = Flatten<axis = -1>(s)", "If")


def loop(count="three", goes_on="Identity(c)", stacks=True, step="Add(s, f)"):
    return f"""g (float[n,2] x, int64 m) => (float[n,2] y{", float[k,n,2] all" if stacks else ""})
    <int64 three = {{3}}, int64 many = {{100000}}, int64 one = {{1}}, bool yes = {{1}}, float bound = {{4}}> {{
        rows = Size(x)  more = Add(rows, one)
        y{", all" if stacks else ""} = Loop({count}, yes, x) <body = b (int64 i, bool c, float[n,2] s)
            => (bool d, float[n,2] t{", float[n,2] u" if stacks else ""}) {{
            f = Cast<to = 1>(i)  t = {step}  u = Sin(t)  top = ReduceMax<keepdims = 0>(t)  d = {goes_on} }}> }}"""


@pytest.mark.parametrize("model", [loop(), loop('""', "Less(i, three)"), loop("many", "Less(i, one)")])
def test_loop_with_a_known_count(model):
    assert_lowers("lower_loop_by_unrolling", model, "Loop")


def test_loop_that_the_data_may_end():
    assert "Where" in assert_lowers("lower_loop_by_unrolling", loop(goes_on="Less(top, bound)", stacks=False), "Loop")


@pytest.mark.parametrize("model", [loop("m"), loop(goes_on="Less(top, bound)")])
def test_loop_with_an_unknown_count_stays(model):
    assert lowered(parse(model, 20), lacking("Loop"))[2] == ["Loop"]


@pytest.mark.parametrize("count", ["more", "many"])
def test_loop_as_scan(count):
    model = loop(count, stacks=count == "more", step="Max(s, f)")
    if count == "more":
        assert "Scan" in assert_lowers("lower_loop_as_scan", model, "Loop")
    else:
        assert "lower_loop_as_scan" in lowered(parse(model, 20), lacking("Loop"))[1]


SCAN = """g (float[2] start, float[2,%s] x) => (float[2] y, float[2,k] all) {
    y, all = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [-1], scan_output_directions = [%d],
        body = b (float[2] s, float[2] e) => (float[2] t, float[2] u) { h = Tanh(s) t = Add(h, e) u = Neg(t) }> }"""


@pytest.mark.parametrize("direction", [0, 1])
def test_scan(direction):
    assert_lowers("lower_scan_by_unrolling", SCAN % ("4", direction), "Scan")
    assert_lowers("lower_scan_as_loop", SCAN % ("n", direction), "Scan")


def test_scan_with_a_batch_axis():
    model = """g (float[2,3] start, float[2,4,3] x) => (float[2,3] y, float[2,4,3] all) {
    y, all = Scan("", start, x) <num_scan_inputs = 1,
        body = b (float[3] s, float[3] e) => (float[3] t, float[3] u) { t = Add(s, e) u = Neg(t) }> }"""
    assert_lowers("lower_batched_scan", model, "Scan", opset=8)


def sequence(nodes, result="float[?,?]"):
    return f"""g (float[n,3] x, float[m,3] z, int64 at) => ({result} y) <int64 three = {{3}}, bool yes = {{1}}> {{
        {nodes} }}"""


GROWN = """e = SequenceEmpty()  s = Loop(three, yes, e) <body = b (int64 i, bool c, seq(float[]) old)
    => (bool d, seq(float[]) new) { f = Cast<to = 1>(i) t = Mul(x, f) new = SequenceInsert(old, t) d = Identity(c) }>
    y = ConcatFromSequence<axis = 1>(s)"""
MAPPED = """s = SequenceConstruct(x, z)
    r = SequenceMap(s, at) <body = b (float[?,3] e, int64 i) => (float[?,3] t) { f = Cast<to = 1>(i) t = Add(e, f) }>
    y = ConcatFromSequence<axis = 0>(r)"""


@pytest.mark.parametrize(
    ("name", "nodes", "result"),
    [
        ("lower_unbound_sequence", "s = SplitToSequence(x) y = SequenceAt(s, at)", "float[1,3]"),
        ("lower_unbound_sequence", "s = SplitToSequence<keepdims = 0>(x) y = SequenceAt(s, at)", "float[3]"),
        ("lower_unbound_sequence", "s = SplitToSequence(x) y = SequenceLength(s)", "int64"),
        ("lower_sequence_at", "r = Relu(x) s = SequenceConstruct(x, r) y = SequenceAt(s, at)", "float[n,3]"),
        ("lower_concat_from_sequence", GROWN, "float[n,9]"),
        ("lower_concat_from_sequence", MAPPED, "float[?,3]"),
        ("lower_optional", "o = Optional(x) e = OptionalGetElement(o) y = Relu(e)", "float[n,3]"),
        ("lower_optional", "o = Optional(x) y = OptionalHasElement(o)", "bool"),
    ],
)
def test_containers(name, nodes, result):
    lacks = ("SequenceAt", "SequenceLength", "SequenceInsert", "ConcatFromSequence")
    assert_lowers(name, sequence(nodes, result), *lacks, "OptionalGetElement", "OptionalHasElement")


@pytest.mark.parametrize(("name", "nodes"), [("lower_loop_by_unrolling", GROWN), ("lower_sequence_map", MAPPED)])
def test_sequences_that_lowered_nodes_leave(name, nodes):
    assert_lowers(name, sequence(nodes), "Loop", "SequenceMap", "SequenceInsert", "SequenceConstruct")


def test_members_of_several_shapes_stay():
    assert_stays("lower_sequence_at", sequence("s = SequenceConstruct(x, z) y = SequenceAt(s, at)"), "SequenceAt")
