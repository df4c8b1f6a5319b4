import numpy as np
import pytest
from lowering import assert_lowers, assert_stays
from one_node import ints, model_of

SCATTERS = "ScatterND", "ScatterElements"
REDUCTIONS = ["none", "add", "mul", "max", "min"]


@pytest.mark.parametrize("size", ["4", "n"])
def test_negative_indices(size):
    model = model_of(f"float[2,{size}] x", "y = Gather<axis=1>(x, i)", ints("i", -1, 0, -3))
    assert_lowers("lower_negative_indices", model, "Gather: with negative indices")


@pytest.mark.parametrize("indices", ["int64 i = {-1}", ints("i", 1, 2, -1, 0, 0), "int64[2,2] i = {-2, -1, 0, 1}"])
def test_gather_as_slices(indices):
    assert_lowers("lower_gather_to_slices", model_of("float[2,n,3] x", "y = Gather<axis=1>(x, i)", indices), "Gather")


def test_gather_of_many_runs_or_variable_indices_stays():
    assert_stays("lower_gather_to_slices", model_of("float[3] x", "y = Gather(x, i)", ints("i", *[1] * 70)), "Gather")
    assert_stays("lower_gather_to_slices", model_of("float[3] x, int64[2] i", "y = Gather(x, i)"), "Gather")


@pytest.mark.parametrize("shape", ["3,4,3", "n,m,3"])
@pytest.mark.parametrize("axis", [0, -1])
def test_gather_elements(shape, axis):
    feed = {"i": np.arange(8).reshape(2, 2, 2) % 5 - 2}
    model = model_of(f"float[{shape}] x, int64[2,2,2] i", f"y = GatherElements<axis={axis}>(x, i)")
    assert_lowers("lower_gather_elements", model, "GatherElements", feed=feed)


def test_offsets_in_dynamic_sizes_are_int32_where_the_engine_has_no_int64():
    model = model_of("float[n,m] x, int32[n,2] i", "y = GatherElements<axis=1>(x, i)")
    assert_lowers("lower_gather_elements", model, "GatherElements", "Add: on int64")


@pytest.mark.parametrize("shape", ["2,3,4,3", "2,n,m,3"])
@pytest.mark.parametrize("batch_dims", [0, 1])
@pytest.mark.parametrize("is_constant", [True, False])
def test_gather_nd(shape, batch_dims, is_constant):
    numbers = [0, -1, 1, 2, -2, 0, -1, -3]
    constants = f"int64[2,2,2] i = {{{str(numbers)[1:-1]}}}" if is_constant else ""
    ports = f"float[{shape}] x" if is_constant else f"float[{shape}] x, int64[2,2,2] i"
    model = model_of(ports, f"y = GatherND<batch_dims={batch_dims}>(x, i)", constants)
    assert_lowers("lower_gather_nd", model, "GatherND", feed={"i": np.reshape(numbers, (2, 2, 2))})


@pytest.mark.parametrize("attributes", ["", "<axis=-1>"])
def test_compress(attributes):
    model = model_of("float[2,n] x", f"y = Compress{attributes}(x, c)", "bool[3] c = {1, 0, 1}")
    assert_lowers("lower_compress", model, "Compress")


def test_compress_by_data_stays():
    assert_stays("lower_compress", model_of("float[3] x, bool[3] c", "y = Compress(x, c)"), "Compress")


@pytest.mark.parametrize(("shape", "axes"), [("4,3,2", ""), ("n,3", ""), ("3,n,2", "<batch_axis=0, time_axis=1>")])
def test_reverse_sequence(shape, axes):
    model = model_of(f"float[{shape}] x", f"y = ReverseSequence{axes}(x, lengths)", ints("lengths", 3, 1, 2))
    assert_lowers("lower_reverse_sequence", model, "ReverseSequence")


def scatter(op, reduction, rows="4", is_constant=False):
    """Each writes twice to one place, unless there is no reduction to say what that means."""
    last = 1 if reduction == "none" else 2
    if op == "ScatterND":
        shape, numbers, updates = "3,2", [2, -1, 0, 1, last, -1], "3,2"
    else:
        shape, numbers, updates = "3,2,1", [2, -1, 0, 0, last, 1], "3,2,1"
    ports = f"float[{rows},3,2] x, float[{updates}] u"
    body = f'y = {op}<reduction="{reduction}">(x, i, u)'
    if is_constant:
        return model_of(ports, body, f"int64[{shape}] i = {{{str(numbers)[1:-1]}}}"), {}
    feed = {"i": np.reshape(numbers, [int(size) for size in shape.split(",")])}
    return model_of(f"{ports}, int64[{shape}] i", body), feed


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("op", SCATTERS)
def test_scatter_without_any_scatter(op, reduction):
    assert_lowers("lower_constant_scatter", scatter(op, reduction, is_constant=True)[0], *SCATTERS)
    model, feed = scatter(op, reduction)
    assert_lowers("lower_scatter_by_comparing", model, *SCATTERS, feed=feed)


@pytest.mark.parametrize("reduction", ["none", "add"])
@pytest.mark.parametrize("op", SCATTERS)
def test_one_scatter_as_the_other(op, reduction):
    model, feed = scatter(op, reduction, rows="n")
    assert_lowers("lower_scatter_to_rows", model, op, feed=feed)


def test_an_infinite_update_reaches_only_its_own_place():
    model, feed = scatter("ScatterND", "add")
    assert_lowers("lower_scatter_by_comparing", model, *SCATTERS, feed=feed | {"u": [[np.inf, 1], [np.nan, 2], [3, 4]]})


def test_a_large_scatter_is_not_made_quadratic():
    model = model_of("float[4096] x, int64[4096] i, float[4096] u", "y = ScatterElements(x, i, u)")
    assert_stays("lower_scatter_by_comparing", model, *SCATTERS)


@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 3]), ("circular", [4, 6])])
@pytest.mark.parametrize("heads", ["3", "n"])
def test_tensor_scatter(mode, starts, heads):
    ports = f"float[2,{heads},5,2] x, float[2,{heads},2,2] u, int64[2] i"
    model = model_of(ports, f'y = TensorScatter<mode="{mode}">(x, u, i)', opset=24)
    assert_lowers("lower_tensor_scatter", model, "TensorScatter", feed={"i": starts})


@pytest.mark.parametrize("start", [0, 1, 3])
def test_aligned_tensor_scatter(start):
    model = model_of("float[2,5,n] x, float[2,2,n] u", "y = TensorScatter(x, u, i)", ints("i", start, start), 24)
    assert assert_lowers("lower_aligned_tensor_scatter", model, "TensorScatter")["Concat"] == 1


@pytest.mark.parametrize("shape", ["", ", s"])
def test_max_unpool(shape):
    window = "<kernel_shape=[2,2], strides=[2,2]>"
    body = f"p, i = MaxPool{window}(x)  s = Shape(x)  y = MaxUnpool{window}(p, i{shape})"
    assert_lowers("lower_max_unpool", model_of("float[n,2,4,6] x", body), "MaxUnpool")


PLACES = "mask = Greater(m, zero)  found = NonZero(mask)  places = Transpose(found)"
COUNT = "size = Shape<end=1>(places)"
NUMBERS = (
    "float zero = {0}, float big = {1.5}, float[2] row = {5, 7}, float[2,2] square = random, int64 first = {0}, "
    f"int64 one = {{1}}, {ints('start', 0)}, {ints('two', 2)}, {ints('flat', -1)}, {ints('last_two', 1, 2)}"
)


@pytest.mark.parametrize(
    "update",
    [
        f"{COUNT}  s = Concat<axis=0>(size, two)  u = Expand(row, s)  y = ScatterND(x, places, u)",
        "r = GatherND(x, places)  l = Sqrt(r)  u = Mul(l, row)  y = ScatterND(x, places, u)",
        "r = GatherND(x, places)  p = MatMul(r, square)  u = Softmax<axis=1>(p)  y = ScatterND(x, places, u)",
        "r = GatherND(m, places)  l = Min(r, big)  c = Cast<to=7>(l)  i = Unsqueeze(c, flat) "
        "g = GatherND(x, places)  e = GatherElements<axis=1>(g, i)  u = Add(g, e)  y = ScatterND(x, places, u)",
        "c = Cast<to=1>(places)  y = ScatterND(x, places, c)",
        f"{COUNT}  r = GatherND(x, places)  n = Squeeze(size)  i = Range(first, n, one)  j = Unsqueeze(i, last_two) "
        "s = Shape(j)  k = Expand(one, s)  at = Concat<axis=2>(j, k)  v = ReduceMax(r, flat)  u = ScatterND(r, at, v) "
        "y = ScatterND(x, places, u)",
        f"{COUNT}  f = Flatten<axis=2>(x)  u = Slice(f, start, size)  y = ScatterND(x, places, u)",
        "r = GatherND(x, places)  u = Neg(r)  z = ScatterND(x, places, u)  w = Tanh(z) "
        "q = GatherND(w, places)  y = ScatterND(z, places, q)",
    ],
)
def test_masked_update(update):
    model = model_of("float[n,3] m, float[n,3,2] x", f"{PLACES}  {update}", NUMBERS)
    assert not {"NonZero", "GatherND"} & set(assert_lowers("lower_masked_update", model, "NonZero"))


def test_rows_that_are_written_as_flat_elements():
    body = f"""{PLACES}  r = GatherND(x, places)  u = Tanh(r)  f = Reshape(u, flat)
        column = Unsqueeze(mask, flat)  s = Shape(x)  wide = Expand(column, s)  all = NonZero(wide)  at = Transpose(all)
        size = Shape<end=1>(at)  cut = Slice(f, start, size)  y = ScatterND(x, at, cut)"""
    model = model_of("float[n] m, float[n,2] x", body, NUMBERS)
    assert "CumSum" not in assert_lowers("lower_masked_update", model, "NonZero")


@pytest.mark.parametrize(
    ("data", "update"),
    [
        ("n,3,2", "y = GatherND(x, places)"),
        ("n,3,2", "r = GatherND(x, places)  u = Softmax<axis=0>(r)  y = ScatterND(x, places, u)"),
        ("n,3,2", 'r = GatherND(x, places)  y = ScatterND<reduction="add">(x, places, r)'),
        ("n,3,2", "r = GatherND(x, places)  m0 = ReduceMean(r, start)  u = Sub(r, m0)  y = ScatterND(x, places, u)"),
        ("n,4,2", "r = GatherND(x, places)  u = Neg(r)  y = ScatterND(x, places, u)"),
    ],
)
def test_other_uses_of_non_zero_stay(data, update):
    model = model_of(f"float[n,3] m, float[{data}] x", f"{PLACES}  {update}", NUMBERS)
    assert_stays("lower_masked_update", model, "NonZero")
