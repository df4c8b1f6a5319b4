"""Ops in another type, and the ranges of integers that allow that."""

from dataclasses import replace

import pytest
from lowering import assert_lowers, assert_stays, lacking, lowered
from models import parse

import onnxkit
from onnxkit.targets.audit import illegal_nodes
from onnxkit.targets.target import HALF_ARITHMETIC

NO_INT64 = [f"{op}: on int64" for op in ("Add", "Mul", "Div", "Less", "Equal", "Where", "CumSum", "Transpose", "Range")]
SOURCES = {
    "a search": "i = ArgMax<axis=1, keepdims=0>(x)",
    "a narrow type": "u = Cast<to=5>(x)  w = Cast<to=7>(u)  i = ReduceMax<keepdims=0>(w, one)",
    "a count": "c = Less(x, zero)  w = Cast<to=7>(c)  i = ReduceSum<keepdims=0>(w, one)",
    "a clip": "w = Cast<to=7>(x)  c = Clip(w, low, two)  i = ReduceMin<keepdims=0>(c, one)",
    "a size": "s = Shape(x)  n = Gather(s, first)  i = Range(first, n, step)",
}


def arithmetic_on(source, factor=2):
    return f"""g (float[n,6] x) => (float[n] y)
        <int64[1] one = {{1}}, int64 two = {{2}}, int64 low = {{-2}}, int64 first = {{0}}, int64 step = {{1}},
         int64 factor = {{{factor}}}, float zero = {{0}}> {{
        {source}  m = Mul(i, factor)  a = Add(m, i)  d = Div(a, two)  y = Cast<to=1>(d) }}"""


@pytest.mark.parametrize("source", SOURCES)
def test_a_run_of_int64_ops_becomes_one_run_of_int32_ops(source):
    before = [node.op_type for node in parse(arithmetic_on(SOURCES[source])).graph.node].count("Cast")
    assert assert_lowers("compute_in_int32", arithmetic_on(SOURCES[source]), *NO_INT64)["Cast"] <= before + 2


def test_a_result_that_may_not_fit_stays():
    assert_stays("compute_in_int32", arithmetic_on(SOURCES["a search"], 2**30), "Mul: on int64")


def test_a_large_multiple_of_a_size_is_no_count():
    model = """g (float[n] x, int8[1] z) => (int64[1] y) <int64 factor = {%d}> {
        s = Shape(x)  m = Mul(s, factor)  w = Cast<to=7>(z)  y = Add(m, w) }"""
    assert_lowers("compute_in_int32", model % 64, "Add: on int64")
    assert_stays("compute_in_int32", model % 10**8, "Add: on int64")


def test_an_input_is_bounded_only_by_the_table_that_it_indexes():
    model = """g (int64[n] i) => (float[n] y, bool[n] z) <float[5] table = random, int64 one = {1}> {
        z = Less(i, one)  y = %s }"""
    assert_lowers("compute_in_int32", model % "Gather(table, i)", *NO_INT64)
    assert_stays("compute_in_int32", model % "Cast<to=1>(i)", *NO_INT64)


def test_a_sum_that_is_an_index_fits_whatever_its_terms_are():
    model = """g (int64[2] i, int64[2] j) => (float[2] y) <float[5] table = random> {
        k = Add(i, j)  y = Gather(table, k) }"""
    assert_lowers("compute_in_int32", model, *NO_INT64, feed={"i": [2**40, 1], "j": [3 - 2**40, -2]})


def test_a_table_in_a_branch_bounds_nothing():
    model = """g (int64[n] i, bool c) => (float[n] y, bool[n] z) <float[5] table = random, int64 one = {1}> {
        z = Less(i, one)
        y = If<then_branch = a () => (float[n] p) { p = Gather(table, i) },
               else_branch = b () => (float[n] q) { q = Cast<to=1>(i) }>(c) }"""
    assert_stays("compute_in_int32", model, *NO_INT64)


def test_a_cast_that_wraps_round_is_kept():
    model = """g (int32[4] x) => (uint8[4] y) <uint8 c = {100}> { u = Cast<to=2>(x)  y = Max(u, c) }"""
    assert_lowers("compute_in_int32", model, "Max: on uint8", feed={"x": [300, -1, 7, 120]})


def test_a_sum_that_wraps_round_does_so_in_int32_and_not_in_float():
    model = "g (uint8[2] x) => (uint8[2] y) { y = Add(x, x) }"
    assert_lowers("compute_in_int32", model, "Add: on uint8", feed={"x": [200, 3]})
    assert_stays("count_in_float", model, "Add: on uint8", "Add: on int32")
    assert_lowers("compute_in_int64", model, "Add: on uint8", "Add: on int32", feed={"x": [200, 3]})


def test_booleans_move_as_numbers():
    model = "g (bool[n,2] x, bool[n,3] z) => (bool[5,n] y) { c = Concat<axis=1>(x, z)  y = Transpose(c) }"
    limits = [f"{op}: on {dtype}" for op in ("Concat", "Transpose") for dtype in ("bool", "int32")]
    assert assert_lowers("count_in_float", model, *limits)["Cast"] == 3


def test_a_target_that_computes_in_float16_counts_only_to_2048_in_floats():
    target = lacking("Neg: on int32", "Mul", "Neg: on int64")
    proto = parse("g (int16[3] x) => (int32[3] y) { w = Cast<to=6>(x)  y = Neg(w) }")
    assert not lowered(proto, target)[2]
    assert lowered(proto, replace(target, features=frozenset({HALF_ARITHMETIC})))[2] == ["Neg"]


def test_indices_are_narrowed():
    model = "g (float[4,3] x, int64[n] i) => (float[n,3] y) { y = Gather(x, i) }"
    assert_lowers("change_index_type", model, "Gather: with int64 indices")


def test_float16_runs_in_float32():
    model = "g (float16[n,4] x) => (float16[n,4] y) { y = Softmax(x) }"
    assert assert_lowers("widen_half", model, "Softmax: on float16", tolerance=1e-3)["Softmax"] == 1


DOUBLE = """g (%s[n] x) => (%s[n] y) <double c = {%s}> {
    d = Cast<to=11>(x)  m = Mul(d, c)  s = %s(m)  y = Cast<to=%d>(s) }"""


def test_an_accidental_double_runs_in_float32():
    ops = assert_lowers("narrow_double", DOUBLE % ("float", "float", 0.1, "Tanh", 1), "*: on double")
    assert set(ops) == {"Mul", "Tanh"}


@pytest.mark.parametrize(
    "changes",
    [
        ("double", "float", 0.1, "Tanh", 1),
        ("float", "double", 0.1, "Tanh", 11),
        ("float", "int32", 0.1, "Tanh", 6),
        ("float", "float", 0.1, "Floor", 1),
        ("float", "float", 277.1, "Sin", 1),
        ("float", "float", 1e60, "Log", 1),
    ],
)
def test_a_double_that_matters_stays(changes):
    assert_stays("narrow_double", DOUBLE % changes, "Mul: on double")


@pytest.mark.parametrize(
    "body",
    [
        "q = Mul(d, d)  a = ReduceMean(q)  m = ReduceMean(d)  mm = Mul(m, m)  s = Sub(a, mm)",
        "a = Add(d, late)  s = Sub(a, early)",
        "s = Sub(d, late)",
    ],
)
def test_a_double_that_guards_against_cancellation_stays(body):
    constants = "double late = {1700000000.25}, double early = {1700000000}"
    model = f"g (float[n] x) => (float[m] y) <{constants}> {{ d = Cast<to=11>(x)  {body}  y = Cast<to=1>(s) }}"
    assert_stays("narrow_double", model, "*: on double")


def cast_of(source, result):
    number = {"float": 1, "uint8": 2, "int64": 7, "bool": 9, "float16": 10}[result]
    return f"g ({source}[4] x) => ({result}[4] y) {{ y = Cast<to={number}>(x) }}"


@pytest.mark.parametrize(
    ("name", "source", "result"),
    [
        ("cast_by_int32", "uint8", "float"),
        ("cast_by_int32", "float", "uint8"),
        ("cast_by_int32", "bool", "int64"),
        ("cast_by_float", "float16", "bool"),
        ("cast_by_float", "int64", "bool"),
        ("cast_by_comparison", "float", "bool"),
    ],
)
def test_a_cast_by_another_way(name, source, result):
    numbers = [0, 0.5, 7.9, 2**32 if source == "int64" else 200]
    assert_lowers(name, cast_of(source, result), f"Cast: on {source}, to {result}", feed={"x": numbers})


def test_a_cast_from_bool_is_a_choice():
    assert set(assert_lowers("cast_by_comparison", cast_of("bool", "float"), "Cast")) == {"Where"}


@pytest.mark.parametrize(("source", "result"), [("int64", "float"), ("float", "int64"), ("float", "bool")])
def test_no_cast_goes_through_int32_if_that_loses_numbers(source, result):
    assert_stays("cast_by_int32", cast_of(source, result), f"Cast: on {source}, to {result}")


def test_a_cast_of_small_integers_is_a_lookup():
    model = """g (int64[4] x) => (float[4] y) <int64 low = {-2}, int64 high = {%d}> {
        c = Clip(x, low, high)  y = Cast<to=1>(c) }"""
    assert_lowers("cast_by_lookup", model % 3, "Cast: on int64", feed={"x": [-9, -1, 2, 9]})
    assert_stays("cast_by_lookup", model % 10**6, "Cast: on int64")


def test_positions_along_a_dynamic_axis_are_looked_up_in_a_range():
    model = "g (float[2,n] x) => (float[2,1] y) { i = ArgMax<axis=1>(x)  y = Cast<to=1>(i) }"
    assert "Range" in assert_lowers("cast_by_lookup", model, "Cast: on int64")


def test_sizes_that_went_through_a_float_are_still_no_data():
    model = """g (float[n] x) => (int64[2] y) <float half = {0.5}> {
        s = %s(x)  f = Cast<to=1>(s)  h = Mul(f, half)  i = Cast<to=7>(h)  y = Concat<axis=0>(i, i) }"""
    assert not illegal_nodes(onnxkit.load(parse(model % "Shape")), lacking("Concat"))
    assert illegal_nodes(onnxkit.load(parse(model % "ArgMax")), lacking("Concat"))


def test_bit_casts():
    model = "g (%s[2] x) => (uint32[2] y) { y = BitCast<to=12>(x) }"
    assert_lowers("lower_bit_cast", model % "int32", "BitCast", opset=26, feed={"x": [-1, 5]})
    assert_stays("lower_bit_cast", model % "float", "BitCast", opset=26)
