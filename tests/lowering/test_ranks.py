"""Ops on more or fewer axes than an engine takes."""

import numpy as np
import onnx
import pytest
from lowering import assert_lowers, assert_stays
from models import parse

FIVE = ["*: on 6 or more axes"]
FOUR = [*FIVE, "*: on 5 axes"]


def listed(name, numbers):
    return f"int64[{len(numbers)}] {name} = {{{', '.join(map(str, numbers))}}}"


def between_reshapes(shape, call, *constants, opset=20):
    """A flat input in that shape, the call, and a flat result."""
    stored = ", ".join([listed("shape", shape), listed("all", [-1]), *constants])
    text = f"""g (float[{np.prod(shape)}] flat) => (y) <{stored}> {{
        x = Reshape(flat, shape)  r = {call}  y = Reshape(r, all) }}"""
    return onnx.shape_inference.infer_shapes(parse(text, opset), strict_mode=True)


@pytest.mark.parametrize("limits", [FIVE, FOUR])
@pytest.mark.parametrize("perm", [[0, 1, 4, 2, 5, 3], [0, 1, 3, 2, 4, 5], [5, 4, 3, 2, 1, 0], [6, 0, 2, 4, 1, 3, 5]])
def test_a_transpose_is_split_and_its_reshapes_vanish(perm, limits):
    model = between_reshapes([2, 3, 2, 4, 3, 2, 2][: len(perm)], f"Transpose<perm={perm}>(x)")
    assert_lowers("split_transpose", model, *limits)


def test_windows_with_a_dynamic_batch_take_one_transpose():
    model = f"""g (float[n,4,6,5] x) => (float[m,6,5] y)
        <{listed("s", [-1, 2, 2, 2, 3, 5])}, {listed("t", [-1, 6, 5])}> {{
        r = Reshape(x, s)  p = Transpose<perm=[0,1,3,2,4,5]>(r)  y = Reshape(p, t) }}"""
    assert assert_lowers("split_transpose", model, *FOUR)["Transpose"] == 1


def test_a_transpose_of_four_separate_axes_stays():
    assert_stays("split_transpose", between_reshapes([2, 3, 4, 5], "Transpose(x)"), "Transpose: on 4 axes")


@pytest.mark.parametrize(
    ("name", "call", "constants"),
    [
        ("merge_elementwise_axes", "Add(x, w)", ["float[2,1,1,2] w = random"]),
        ("expand_operands", "Mul(x, w)", ["float[3,1,3,1,2] w = random"]),
        ("regroup_other_axes", "Softmax<axis=2>(x)", []),
        ("regroup_other_axes", "ArgMax<axis=-1>(x)", []),
        ("regroup_other_axes", "CumSum(x, axis)", ["int64 axis = {1}"]),
        ("regroup_other_axes", "Concat<axis=3>(x, w)", ["float[2,3,2,1,2,2] w = random"]),
        ("regroup_reduced_axes", "ReduceMean(x, axes)", [listed("axes", [2, 3, 5])]),
        ("reduce_axis_by_axis", "ReduceSum(x, axes)", [listed("axes", [1, 3, 5])]),
        ("merge_gathered_axes", "Gather<axis=3>(x, i)", ["int64[2,2] i = {0, 2, -1, 1}"]),
        ("slice_axis_by_axis", "Slice(x, s, e, a)", [listed("s", [1, 0]), listed("e", [9, -1]), listed("a", [1, 3])]),
        ("repeat_axis_by_axis", "Tile(x, counts)", [listed("counts", [1, 2, 1, 1, 3, 1])]),
        ("repeat_axis_by_axis", "Expand(x, s)", [listed("s", [2, 1, 1, 1, 1, 1, 1])]),
        ("normalize_as_image", "InstanceNormalization(x, s, s)", ["float[3] s = random"]),
    ],
)
def test_six_axes_become_four(name, call, constants):
    assert_lowers(name, between_reshapes([2, 3, 2, 3, 2, 2], call, *constants), *FOUR)


@pytest.mark.parametrize("call", ["Tanh(x)", "Clip(x, low)"])
def test_an_op_with_one_operand_merges_any_axes(call):
    model = f"g (float[n,2,3,2,2] x) => (float[n,2,3,2,2] y) <float low = {{0.5}}> {{ y = {call} }}"
    assert_lowers("merge_elementwise_axes", model, f"{call[:4]}: on 5 axes")


def test_operands_are_expanded_for_an_engine_that_does_not_broadcast():
    model = "g (float[%s,1] x, float[3] z) => (float[%s,3] y) { y = Sub(x, z) }"
    assert assert_lowers("expand_operands", model % (2, 2), "Sub: with broadcasting") == {"Expand": 2, "Sub": 1}
    assert_stays("expand_operands", model % ("n", "n"), "Sub: with broadcasting")


def test_an_axis_that_may_or_may_not_broadcast_is_not_merged():
    model = "g (float[a,2,2,3,2] x, float[c,2,2,3,2] z) => (float[d,2,2,3,2] y) { y = Add(x, z) }"
    feed = {"x": np.arange(24).reshape(1, 2, 2, 3, 2), "z": np.arange(72).reshape(3, 2, 2, 3, 2)}
    assert_lowers("merge_elementwise_axes", model, "Add: on 5 axes", feed=feed)


@pytest.mark.parametrize(
    ("name", "model", "limit"),
    [
        ("add_elementwise_axes", "g (float x) => (float y) { y = Exp(x) }", "Exp: on 0 axes"),
        ("add_elementwise_axes", "g (float[n] x, float z) => (float[n] y) { y = Sub(z, x) }", "Sub: on 1 axis"),
        ("regroup_other_axes", "g (float[n] x) => (float[n] y) { y = Softmax(x) }", "Softmax: on 1 axis"),
        ("regroup_reduced_axes", "g (float[n] x) => (float[1] y) { y = ReduceMax(x) }", "ReduceMax: on 1 axis"),
    ],
)
def test_too_few_axes(name, model, limit):
    assert_lowers(name, model, limit)


@pytest.mark.parametrize(
    ("name", "call", "limit", "opset"),
    [
        ("count_axis_forwards", "Softmax<axis=-2>(x)", "Softmax: with a negative axis", 20),
        ("move_axis_last", "Softmax<axis=0>(x)", "Softmax: along the first axis", 20),
        ("move_axis_last", "ArgMin<axis=0, keepdims=0>(x)", "ArgMin: along the first axis", 20),
        ("flatten_softmax", "Softmax<axis=1>(x)", "Softmax: along an inner axis", 11),
    ],
)
def test_another_axis(name, call, limit, opset):
    assert_lowers(name, between_reshapes([2, 3, 4], call, opset=opset), limit)
