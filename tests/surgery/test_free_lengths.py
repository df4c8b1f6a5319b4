"""A freed length gives what the same graph gives when it is written for another, or else the guess is named."""

import numpy as np
import onnx
import pytest
from models import parse, run

import onnxkit
from onnxkit.edits import Dynamic, InputShapes, Outputs, Rename

RNG = np.random.default_rng(0)


def table(name, array, kind="float"):
    array = np.asarray(array)
    return f"{kind}{list(array.shape)} {name} = {{{','.join(map(repr, array.ravel().tolist()))}}}"


def ints(name, *numbers):
    return table(name, numbers, "int64")


def number(name, value):
    return f"float {name} = {{{float(value)!r}}}"


def distances(n):
    return np.arange(n) - np.arange(n)[:, None]


def anchors(h, w):
    levels = [np.indices((-(-h // step), -(-w // step)))[::-1].reshape(2, -1) + 0.5 for step in (1, 2)]
    return np.concatenate(levels, 1)


def strides(h, w):
    return np.concatenate([np.full(-(-h // step) * -(-w // step), 8.0 * step) for step in (1, 2)])


def slicing(start, end, source="x", axis=2):
    return f"{ints('s', start)}, {ints('e', end)}, {ints('a', axis)}", f"y = Slice({source}, s, e, a)"


SCORES = "t = Transpose<perm=[0,2,1]>(x) q = MatMul(t, x)"
SUM = "r = ReduceSum(x, a)"
# Each gives the constants and the nodes of a graph on x [1, 4, n].
SETTLED = {
    "the last by its sign": lambda n: ("int64 i = {-1}", "y = Gather<axis=2>(x, i)"),
    "the first": lambda n: ("int64 i = {0}", "y = Gather<axis=2>(x, i)"),
    "a sum": lambda n: (ints("a", 2), "y = ReduceSum(x, a)"),
    "a halving pool": lambda n: ("", "y = MaxPool<kernel_shape=[2], strides=[2]>(x)"),
    "scores over the root of a width": lambda n: (
        number("c", 0.25),
        "w = Concat<axis=1>(x, x, x, x) t = Transpose<perm=[0,2,1]>(w) q = MatMul(t, w) y = Mul(q, c)",
    ),
    "a causal mask": lambda n: (
        table("m", np.triu(np.full((n, n), -1e9), 1)),
        f"{SCORES} b = Add(q, m) y = Softmax(b)",
    ),
    "a trim that meets its input": lambda n: (
        f"float[4,4,3] w = random, {slicing(0, n)[0]}",
        "c = Conv<pads=[2,2]>(x, w) cut = Slice(c, s, e, a) y = Add(cut, x)",
    ),
    "frames that a weight takes in pairs": lambda n: (
        f"float[8,3] w = random, {ints('s', 1, n // 2, 8)}",
        "t = Transpose<perm=[0,2,1]>(x) r = Reshape(t, s) y = MatMul(r, w)",
    ),
    "a mask of booleans": lambda n: (
        f"{table('m', 1 * (distances(n) > 0), 'bool')}, {ints('a', 0)}, {number('low', -1e9)}, {number('z', 0)}",
        f"{SCORES} u = Unsqueeze(m, a) w = Where(u, low, z) b = Add(q, w) y = Softmax(b)",
    ),
    "types from a buffer": lambda n: (
        f"{table('b', [[0] * 32], 'int64')}, {table('p', [range(n)], 'int64')}, {table('e', [3.0, 5.0])}",
        "t = GatherElements<axis=1>(b, p) v = Gather(e, t) y = Add(x, v)",
    ),
    "a causal padding": lambda n: (
        f"float[4,4,6] w = random, {ints('p', 0, 0, 5, 0, 0, 0)}",
        "q = Pad(x, p) y = Conv(q, w)",
    ),
}
GUESSED = {
    "a global pool": lambda n: ("", f"y = MaxPool<kernel_shape=[{n}], strides=[{n}]>(x)"),
    "an adaptive pool": lambda n: ("", f"y = AveragePool<kernel_shape=[{n // 4}], strides=[{n // 4}]>(x)"),
    "a pool of 4": lambda n: ("", "y = AveragePool<kernel_shape=[4], strides=[4]>(x)"),
    "the last": lambda n: (f"int64 i = {{{n - 1}}}", "y = Gather<axis=2>(x, i)"),
    "the sixteenth": lambda n: ("int32 i = {15}", "y = Gather<axis=2>(x, i)"),
    "the last three": lambda n: slicing(n - 3, 2**62),
    "the first eight": lambda n: slicing(0, 8),
    "a cap": lambda n: slicing(0, 16),
    "a trim": lambda n: (
        f"{ints('p', 0, 0, 2, 0, 0, 2)}, {slicing(0, n)[0]}",
        f"q = Pad(x, p) {slicing(0, n, 'q')[1]}",
    ),
    "a mean": lambda n: (f"{ints('a', 2)}, {number('c', n)}", f"{SUM} y = Div(r, c)"),
    "a mean by a factor": lambda n: (f"{ints('a', 2)}, {number('c', 1 / n)}", f"{SUM} y = Mul(r, c)"),
    "a mean that divides first": lambda n: (f"{ints('a', 2)}, {number('c', n)}", "d = Div(x, c) y = ReduceSum(d, a)"),
    "a mean of all": lambda n: (number("c", 4 * n), "r = ReduceSum(x) y = Div(r, c)"),
    "a sum over 16": lambda n: (f"{ints('a', 2)}, {number('c', 16)}", f"{SUM} y = Div(r, c)"),
    "an unbiased variance": lambda n: (
        number("c", n / (n - 1)),
        "q = Mul(x, x) r = ReduceMean<axes=[2]>(q) y = Mul(r, c)",
    ),
    "windows of 4": lambda n: (ints("s", 1, 4, n // 4, 4), "r = Reshape(x, s) y = ReduceMax<axes=[3]>(r)"),
    "4 windows": lambda n: (ints("s", 1, 4, 4, n // 4), "r = Reshape(x, s) y = ReduceMax<axes=[3]>(r)"),
    "a repeated mean": lambda n: (ints("s", 1, 1, n), "r = ReduceMean<axes=[2]>(x) y = Tile(r, s)"),
    "a ramp": lambda n: (table("c", np.arange(n) / n), "y = Mul(x, c)"),
    "a reversal": lambda n: (ints("i", *range(n)[::-1]), "y = Gather<axis=2>(x, i)"),
    "a band": lambda n: (table("m", 1.0 * (abs(distances(n)) < 3)), f"{SCORES} y = Mul(q, m)"),
    "a slope": lambda n: (table("m", -0.5 * abs(distances(n))), f"{SCORES} y = Add(q, m)"),
    "a split": lambda n: (ints("s", n - 5, 5), "y, z = Split<axis=2>(x, s)"),
    "a resize by half": lambda n: (ints("s", 1, 4, n * 3 // 2), "y = Resize(x, , , s)"),
    "a fixed resize": lambda n: (ints("s", 1, 4, 32), "y = Resize(x, , , s)"),
    "zeros up to 64": lambda n: (table("z", np.zeros((1, 4, 64 - n))), "y = Concat<axis=2>(x, z)"),
    "the length as a feature": lambda n: (
        table("c", [[n]]),
        "m = ReduceMax<axes=[2], keepdims=0>(x) y = Concat<axis=1>(m, c)",
    ),
    "a position as one-hot": lambda n: (
        f"int64 d = {{{n}}}, {table('v', [0.0, 1.0])}",
        "i = ArgMax<axis=2>(x) y = OneHot(i, d, v)",
    ),
    "a diagonal": lambda n: (f"int64 k = {{{n - 5}}}", f"{SCORES} y = Trilu(q, k)"),
    "all sorted": lambda n: (ints("k", n), "y, i = TopK(x, k)"),
    "a loop over positions": lambda n: (
        f"int64 n = {{{n}}}, bool t = {{1}}",
        """y = Loop(n, t) <body = l (int64 i, bool c) => (bool d, float[1,4] e) {
            d = Identity(c) e = Gather<axis=2>(x, i) }>""",
    ),
    "a mean in a branch": lambda n: (
        f"{ints('a', 2)}, {number('c', n)}, bool t = {{1}}",
        f"""y = If(t) <then_branch = p () => (float[1,4,1] u) {{ {SUM} u = Div(r, c) }},
            else_branch = q () => (float[1,4,1] v) {{ v = ReduceSum(x, a) }}>""",
    ),
}
# And these of a graph on x [1, 2, h, w].
PICTURES = {
    "turned tokens": lambda h, w: (
        f"{ints('s', 1, 2, h * w)}, {ints('u', 1, 2, w, h)}",
        "t = Transpose<perm=[0,1,3,2]>(x) f = Reshape(t, s) m = Softmax(f) y = Reshape(m, u)",
    ),
    "anchors of two levels": lambda h, w: (
        f"{ints('s', 1, 2, -1)}, {table('g', anchors(h, w))}, {table('k', strides(h, w))}",
        """p = MaxPool<kernel_shape=[1,1], strides=[2,2]>(x) a = Reshape(x, s) b = Reshape(p, s)
        c = Concat<axis=2>(a, b) d = Add(c, g) y = Mul(d, k)""",
    ),
}


def graph(case, *sizes, opset=17, batch=1):
    constants, nodes = case(*sizes)
    shape = [batch, 4, *sizes] if len(sizes) == 1 else [batch, 2, *sizes]
    model = parse(f"g (float{shape} x) => (float y) {f'<{constants}>' if constants else ''} {{ {nodes} }}", opset)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def assert_same(result, right):
    shape = [dim.dim_value for dim in right.graph.input[0].type.tensor_type.shape.dim]
    feed = {"x": RNG.standard_normal(shape, np.float32)}
    model = result if isinstance(result, onnx.ModelProto) else result.to_proto()
    (got,), (expected,) = run(model, feed).values(), run(right, feed).values()
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


LENGTH = Dynamic("x", 2, "length")
SIDES = Dynamic("x", 2, "height", ("x", 3, "width"))


@pytest.mark.parametrize("name", SETTLED)
def test_what_the_graph_settles_passes(name):
    assert_same(onnxkit.edit(graph(SETTLED[name], 16), [LENGTH], strict=True), graph(SETTLED[name], 26))


@pytest.mark.parametrize("name", PICTURES)
def test_a_square_keeps_its_axes_apart(name):
    assert_same(onnxkit.edit(graph(PICTURES[name], 8, 8), [SIDES], strict=True), graph(PICTURES[name], 5, 12))


@pytest.mark.parametrize("name", GUESSED)
def test_what_one_export_leaves_open_is_named(name):
    report = onnxkit.edit(graph(GUESSED[name], 16), [LENGTH]).report
    assert report.verification.status == "skipped" and "--like" in report.warnings[0]


@pytest.mark.parametrize("name", GUESSED)
def test_another_export_settles_it(name):
    other = graph(GUESSED[name], 36 if "pool" in name or "windows" in name or "cap" in name else 29)
    assert_same(onnxkit.edit(graph(GUESSED[name], 16), [LENGTH], like=other, strict=True), graph(GUESSED[name], 44))


@pytest.mark.parametrize("name", ["a global pool", "the last", "a trim", "a mean", "windows of 4"])
def test_a_guess_is_the_likeliest_reading(name):
    assert_same(onnxkit.edit(graph(GUESSED[name], 16), [LENGTH]), graph(GUESSED[name], 24))


def test_two_even_sizes_leave_the_rounding_open():
    def half(n):
        return slicing(0, (n + 1) // 2)

    report = onnxkit.edit(graph(half, 16), [LENGTH], like=graph(half, 28)).report
    assert report.verification.status == "skipped" and "fits too" in report.warnings[0]
    result = onnxkit.edit(graph(half, 16), [LENGTH], like=[graph(half, 28), graph(half, 11)], strict=True)
    assert_same(result, graph(half, 21))


def test_two_squares_leave_the_side_open():
    def boxes(h, w):
        return table("c", [[[w]], [[h]]]), "y = Mul(x, c)"

    assert onnxkit.edit(graph(boxes, 8, 8), [SIDES], like=graph(boxes, 12, 12)).report.verification.status == "skipped"
    assert_same(onnxkit.edit(graph(boxes, 8, 8), [SIDES], like=graph(boxes, 12, 10), strict=True), graph(boxes, 5, 7))


def test_a_table_reaches_as_far_as_the_longest_export():
    def positions(n):
        return table("p", np.sin(np.arange(n))), "y = Add(x, p)"

    model, longer = graph(positions, 16), graph(positions, 40)
    result = onnxkit.edit(model, [LENGTH], like=longer)
    assert result.report.verification.status == "skipped" and "up to 40" in result.report.warnings[0]
    assert_same(result, graph(positions, 33))
    assert_same(onnxkit.edit(model, [InputShapes({"x": [1, 4, 33]}, like=longer)], strict=True), graph(positions, 33))


def test_a_length_of_1_shows_nothing():
    def positions(n):
        return table("p", np.sin(np.arange(n))), "y = Add(x, p)"

    assert onnxkit.edit(graph(positions, 1), [LENGTH]).report.verification.status == "skipped"


@pytest.mark.parametrize("is_own_node", [False, True])
def test_same_padding_needs_an_odd_size(is_own_node):
    def same(n):
        if is_own_node:
            return (
                f"float[4,4,3] w = random, {ints('p', 0, 0, n % 2, 0, 0, 1)}",
                "q = Pad(x, p) y = Conv<strides=[2]>(q, w)",
            )
        return "float[4,4,3] w = random", f"y = Conv<strides=[2], pads=[{n % 2},1]>(x, w)"

    assert onnxkit.edit(graph(same, 16), [LENGTH], like=graph(same, 20)).report.verification.status == "skipped"
    assert_same(
        onnxkit.edit(graph(same, 16), [InputShapes({"x": [1, 4, 20]})], strict=not is_own_node), graph(same, 20)
    )
    assert_same(onnxkit.edit(graph(same, 16), [LENGTH], like=graph(same, 21), strict=True), graph(same, 13))


def test_bounds_that_are_attributes_follow():
    def last(n):
        return "", f"y = Slice<starts=[{n - 3}], ends=[{n}], axes=[2]>(x)"

    model, other, right = (graph(last, n, opset=9) for n in (16, 21, 30))
    assert_same(onnxkit.edit(model, [LENGTH], like=other, strict=True), right)


def test_a_batch_and_a_length_are_freed_together():
    case, both = (
        GUESSED["a mean"],
        Dynamic("x", 0, "batch", ("x", 2, "length"), like=graph(GUESSED["a mean"], 9, batch=2)),
    )
    assert_same(onnxkit.edit(graph(case, 16), [both], strict=True), graph(case, 7, batch=5))


def test_the_other_export_gets_the_earlier_edits():
    case, edits = GUESSED["a mean"], [Rename({"y": "mean"}), Outputs("mean"), LENGTH]
    assert_same(onnxkit.edit(graph(case, 16), edits, like=graph(case, 9), strict=True), graph(case, 7))


@pytest.mark.parametrize("command", ["edit", "slim"])
@pytest.mark.parametrize("flags", [("--dynamic", "x:2=length"), ("--input-shape", "x:1,4,7")])
def test_the_flag(command, flags, edit):
    case = GUESSED["a mean"]
    assert "--like" in edit(graph(case, 16), *flags, command=command, code=1).err
    onnx.save(graph(case, 9), "other.onnx")
    assert_same(edit(None, *flags, "--like", "other.onnx", command=command).model, graph(case, 7))


def test_fixing_shapes_in_place_warns_of_a_guess():
    case = GUESSED["a mean"]
    with pytest.warns(UserWarning, match="scales a sum by 16"):
        onnxkit.fix_shapes(onnxkit.load(graph(case, 16)), {"x": [1, 4, 7]}, {})
    onnxkit.fix_shapes(model := onnxkit.load(graph(case, 16)), {"x": [1, 4, 7]}, {}, like=graph(case, 9))
    assert_same(onnxkit.to_proto(model), graph(case, 7))


def weighted(seed, count=5):
    return lambda n: (table("w", np.random.default_rng(seed).random((count, 4))), "y = MatMul(w, x)")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: graph(weighted(0), 16), "has the same sizes"),
        (lambda: graph(weighted(1), 9), "has other weights"),
        (lambda: graph(weighted(1, 6), 9), "other weights"),
        (lambda: graph(weighted(0), 9, batch=2), "which is not being freed"),
        (lambda: graph(GUESSED["the last"], 9), "is another model"),
        (lambda: graph(PICTURES["turned tokens"], 4, 4), "is another model"),
    ],
)
def test_an_export_that_does_not_fit_is_refused(other, message, edit):
    onnx.save(other(), "other.onnx")
    assert message in edit(graph(weighted(0), 16), "--dynamic", "x:2=length", "--like", "other.onnx", code=2).err


def test_like_needs_a_size_to_free_and_is_never_overwritten(edit):
    onnx.save(graph(weighted(0), 9), "out.onnx")
    assert "--like needs" in edit(graph(weighted(0), 16), "--strip", "--like", "m.onnx", code=2).err
    edit(None, "--dynamic", "x:2=length", "--like", "out.onnx", code=2)
    assert onnx.load("out.onnx") == graph(weighted(0), 9)
