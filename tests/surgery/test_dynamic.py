"""A freed size gives what the original gives on each row alone, or what the same net gives when built at that size."""

import numpy as np
import pytest
from models import parse, run, signature

import onnxkit
from onnxkit.edits import Dims, Dynamic

RNG = np.random.default_rng(0)
BATCHES = {
    "a head with the batch in its target": """(float[{b},3,4,4] x) => (float[{b},6,16] y)
        <float[6,3,1,1] w = random, int64[3] t = {{{b},6,-1}}> {{ c = Conv(x, w) y = Reshape(c, t) }}""",
    "heads that are merged with the batch": """(float[{b},5,8] x) => (float[{b},5,8] y)
        <int64[3] t = {{5,{b2},4}}, int64[3] u = {{5,{b},8}}, float[{b2},5,5] bias = {{{bias}}}> {{
        first = Transpose<perm=[1,0,2]>(x) split = Reshape(first, t) q = Transpose<perm=[1,0,2]>(split)
        k = Transpose<perm=[1,2,0]>(split) s = MatMul(q, k) m = Add(s, bias) p = Softmax(m) o = MatMul(p, q)
        back = Transpose<perm=[1,0,2]>(o) joined = Reshape(back, u) y = Transpose<perm=[1,0,2]>(joined) }}""",
    "rows that are merged for a Gemm": """(float[{b},5,4] x) => (float[{b},5,3] y)
        <int64[2] t = {{-1,4}}, int64[3] u = {{{b},5,3}}, float[4,3] w = random, float[3] c = random> {{
        flat = Reshape(x, t) g = Gemm(flat, w, c) y = Reshape(g, u) }}""",
    "a class token": """(float[{b},3,2] x) => (float[{b},4,2] y) <float[{b},1,2] token = {{{token}}}> {{
        y = Concat<axis=1>(token, x) }}""",
    "Expand, Tile and ConstantOfShape": """(float[{b},1,2] x) => (float[{b},9,2] y)
        <int64[3] t = {{{b},3,2}}, int64[3] r = {{{b},3,1}}, float[1,1,2] w = random> {{
        e = Expand(x, t) tiled = Tile(w, r) zeros = ConstantOfShape(t) y = Concat<axis=1>(e, tiled, zeros) }}""",
    "Resize and Slice": """(float[{b},2,3,3] x) => (float[{b},1,6,6] y)
        <int64[4] t = {{{b},2,6,6}}, int64[2] s = {{0,1}}, int64[2] e = {{{b},2}}> {{
        big = Resize(x, , , t) y = Slice(big, s, e) }}""",
    "sizes that the graph computes": """(float[{b},n,4] x) => (float[{b},n,2,2] y)
        <int64[1] z = {{0}}, int64[1] two = {{2}}> {{
        s = Shape<end=2>(x) t = Concat<axis=0>(s, two, two) y = Reshape(x, t) }}""",
    "a recurrent layer": """(float[{b},5,3] x) => (float[1,{b},2] y)
        <float[1,2,3] w = random, float[1,2,2] r = random, int64[3] t = {{1,{b},2}}> {{
        steps = Transpose<perm=[1,0,2]>(x) h = ConstantOfShape(t)
        every, y = RNN<hidden_size=2>(steps, w, r, , , h) }}""",
    "a mask that each row indexes": """(float[{b},4] x) => (float[{b},2] y)
        <int64[1] t = {{-1}}, int64[{b},2] i = {{{picks}}}> {{ flat = Reshape(x, t) y = Gather(flat, i) }}""",
    "branches": """(float[{b},6] x, bool c) => (float[{b},2,3] y) <int64[3] t = {{{b},2,3}}> {{
        y = If(c) <then_branch = a () => (float[{b},2,3] p) {{ p = Reshape(x, t) }},
            else_branch = e () => (float[{b},2,3] q) {{ q = ConstantOfShape(t) }}> }}""",
    "a loop whose state starts as a constant": """(float[{b},6] x) => (float[{b},2,3] y)
        <int64[3] t = {{{b},2,3}}, int64 n = {{3}}> {{ z = ConstantOfShape(t)
        y = Loop(n, , z) <body = l (int64 i, bool c, float[{b},2,3] s) => (bool d, float[{b},2,3] u) {{
            d = Identity(c) r = Reshape(x, t) a = Add(s, r) u = Tanh(a) }}> }}""",
    "a scan": """(float[{b},4,2] x) => (float[{b},2] y) <int64[2] t = {{{b},2}}> {{ z = ConstantOfShape(t)
        y = Scan<num_scan_inputs=1, scan_input_axes=[1],
            body = l (float[{b},2] s, float[{b},2] e) => (float[{b},2] u) {{
            a = Add(s, e) u = Tanh(a) }}>(z, x) }}""",
}
LONE_ROWS = {
    "a squeezed batch": """(float[1,5,4] x) => (float[1,5,3] y) <int64[1] z = {0}, float[4,3] w = random> {
        s = Squeeze(x, z) p = MatMul(s, w) y = Unsqueeze(p, z) }""",
    "a transpose that became a reshape": """(float[1,5,8] x) => (float[1,2,5,5] y)
        <int64[3] t = {5,2,4}, int64[4] u = {1,2,5,5}> { split = Reshape(x, t)
        q = Transpose<perm=[1,0,2]>(split) k = Transpose<perm=[1,2,0]>(split) s = MatMul(q, k) y = Reshape(s, u) }""",
    "indices into the flattened batch": """(float[1,4] x) => (float[1,2] y)
        <int64[1] t = {-1}, int64[1,2] i = {3,1}> { flat = Reshape(x, t) y = Gather(flat, i) }""",
    "indices from the data": """(float[1,4,3] x) => (float[1,1,3] y) {
        m = ReduceMax<axes=[2], keepdims=0>(x) i = ArgMax<axis=1, keepdims=0>(m) y = Gather<axis=1>(x, i) }""",
    "an assignment in place": """(float[1,3] x) => (float[1,3] y) <int64[1,1,2] i = {0,2}> {
        old = GatherND(x, i) new = Exp(old) y = ScatterND(x, i, new) }""",
}
LENGTHS = {
    "tokens from a picture and back": """(float[1,4,{h},{w}] x) => (float[1,4,{h},{w}] y)
        <int64[3] t = {{1,4,{hw}}}, int64[4] u = {{1,4,{h},{w}}}> {{
        a = Reshape(x, t) s = Softmax(a) y = Reshape(s, u) }}""",
    "a skip connection": """(float[1,4,{h},{w}] x) => (float[1,4,{h},{w}] y) <int64[4] t = {{1,4,{h},{w}}}> {{
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) big = Resize(p, , , t) y = Add(big, x) }}""",
    "a mask and positions": """(float[1,4,{h},{w}] x) => (float[1,4,{h},{w}] y)
        <int64[2] t = {{{h},{w}}}, int64 z = {{0}}, int64 n = {{{w}}}, int64 one = {{1}}> {{
        ones = ConstantOfShape<value = float[1] {{1}}>(t) m = Trilu<upper=0>(ones) r = Range(z, n, one)
        a = Mul(x, m) f = Cast<to=1>(r) y = Add(a, f) }}""",
    "a slice to the end": """(float[1,4,{h},{w}] x) => (float[1,4,?,?] y)
        <int64[2] s = {{1,2}}, int64[2] e = {{{h},{w}}}, int64[2] a = {{2,3}}> {{ y = Slice(x, s, e, a) }}""",
}


def at_batch(text, size):
    bias, token = ",".join(map(str, [*range(50)] * size)), ",".join(["1,2"] * size)
    picks = ",".join(f"{4 * row + 3},{4 * row}" for row in range(size))
    return parse("g " + text.format(b=size, b2=2 * size, bias=bias, token=token, picks=picks))


def assert_rows(fixed, single):
    freed = onnxkit.edit(fixed, [Dynamic("x", 0, "batch")], strict=True).to_proto()
    assert "batch" in signature(freed.graph.output)["y"]
    x = RNG.standard_normal([5, *(3 if it == "n" else it for it in signature(fixed.graph.input)["x"][1:])], np.float32)
    for flag in [{"c": np.array(it)} for it in (True, False)] if len(fixed.graph.input) > 1 else [{}]:
        rows = [run(single, {"x": row[None], **flag})["y"] for row in x]
        expected = np.concatenate(rows, signature(freed.graph.output)["y"].index("batch"))
        assert run(freed, {"x": x, **flag})["y"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_is_given_back(name, size):
    assert_rows(at_batch(BATCHES[name], size), at_batch(BATCHES[name], 1))


@pytest.mark.parametrize("name", LONE_ROWS)
def test_a_batch_that_left_no_trace_is_given_back(name):
    assert_rows(model := parse("g " + LONE_ROWS[name]), model)


@pytest.mark.parametrize("name", LENGTHS)
def test_a_length_is_freed(name):
    fixed, larger = (parse("g " + LENGTHS[name].format(h=h, w=w, hw=h * w)) for h, w in ((6, 6), (8, 10)))
    freed = onnxkit.edit(fixed, [Dynamic("x", 2, "height"), Dynamic("x", 3, "width")], strict=True).to_proto()
    feed = {"x": RNG.standard_normal((1, 4, 8, 10), np.float32)}
    assert run(freed, feed)["y"] == pytest.approx(run(larger, feed)["y"], abs=1e-6)


@pytest.mark.parametrize(
    ("sizes", "shape"), [("N,3,4,4", ["N", 6, 16]), ("2,3,4,4", [2, 6, 16]), ("2,3,5,6", [2, 6, 30])]
)
def test_another_input_shape_keeps_the_images_apart(sizes, shape, edit):
    fixed = at_batch(BATCHES["a head with the batch in its target"], 1)
    assert signature(edit(fixed, "--input-shape", f"x:{sizes}", command="slim").model.graph.output) == {"y": shape}


@pytest.mark.parametrize(
    ("body", "flag", "message"),
    [
        ("['mean'] m = ReduceMean<axes=[0]>(x) y = Sub(x, m)", "x:0=batch", "ReduceMean 'mean' mixes the rows"),
        ("['soft'] y = Softmax<axis=0>(x)", "x:0=batch", "Softmax 'soft' mixes the rows"),
        ("t = Transpose(x) ['gram'] g = MatMul(t, x) y = MatMul(x, g)", "x:0=batch", "MatMul 'gram' mixes the rows"),
        ("['places'] y = Add(x, w)", "x:1=length", "Add 'places' reads 'w', whose values depend on the size"),
        ("['dense'] y = MatMul(x, m4)", "x:1=length", "MatMul 'dense' needs that length equals 4"),
        ("y = Relu(x)", "x:2=length", "has no axis 2"),
        ("y = Relu(x)", "z:0=batch", "no input is named 'z'"),
    ],
)
@pytest.mark.parametrize("size", [1, 2])
def test_what_cannot_be_freed_is_named(size, body, flag, message, edit):
    text = f"g (float[{size},4] x) => (float[{size},4] y) <float[4] w = random, float[4,4] m4 = random> {{ {body} }}"
    assert message in edit(text.replace("'", '"'), "--dynamic", flag, code=2).err


def test_a_weight_with_a_row_for_each_sample_is_named(edit):
    text = 'g (float[2,4] x) => (float[2,4] y) <float[2,4] w = random> { ["own"] y = Add(x, w) }'
    assert "Add 'own'" in (error := edit(text, "--dynamic", "x:0=batch", code=2).err) and "'w' differs" in error


@pytest.mark.parametrize("target", ["1,6,16", "1,6,-1", "2,6,16"])
@pytest.mark.parametrize("declared", ["batch", "N", "?"])
def test_a_batch_that_was_only_declared_is_freed(declared, target):
    text = BATCHES["a head with the batch in its target"].replace("{b},6,-1", target)
    model = parse("g " + text.format(b=declared))
    freed = onnxkit.edit(model, [Dynamic("x", 0, "batch")], strict=True)
    x = RNG.standard_normal((5, 3, 4, 4), np.float32)
    right = at_batch(BATCHES["a head with the batch in its target"], 5)
    assert run(freed.to_proto(), {"x": x})["y"] == pytest.approx(run(right, {"x": x})["y"], abs=1e-5)
    assert not onnxkit.edit(freed.model, [Dynamic("x", 0, "batch")]).changed


def test_a_length_that_was_only_declared_is_freed():
    text = "g (float[1,n,4] x) => (float[1,n,2,2] y) <int64[4] t = {1,9,2,2}> { y = Reshape(x, t) }"
    freed = onnxkit.edit(parse(text), [Dynamic("x", 1, "length")], strict=True).to_proto()
    x = RNG.standard_normal((1, 5, 4), np.float32)
    assert np.array_equal(run(freed, {"x": x})["y"], x.reshape(1, 5, 2, 2))


@pytest.mark.parametrize("channels", [1, 2])
def test_scores_are_stacked_as_their_boxes_are(channels):
    model = parse(f"""g (float[1,3,4,4] x) => (float[{16 * channels},1] score, float[{16 * channels},4] box)
        <float[{channels},3,1,1] u = random, float[{4 * channels},3,1,1] v = random,
        int64[2] ones = {{-1,1}}, int64[2] fours = {{-1,4}}> {{
        s = Conv(x, u) st = Transpose<perm=[2,3,0,1]>(s) score = Reshape(st, ones)
        b = Conv(x, v) bt = Transpose<perm=[2,3,0,1]>(b) box = Reshape(bt, fours) }}""")
    freed = onnxkit.edit(model, [Dynamic("x", 0, "batch")], strict=True).to_proto()
    x = RNG.standard_normal((3, 3, 4, 4), np.float32)
    for name, result in run(freed, {"x": x}).items():
        assert result == pytest.approx(np.concatenate([run(model, {"x": row[None]})[name] for row in x]), abs=1e-5)


@pytest.mark.parametrize("rows", ["3", "n"])
def test_a_size_that_broadcasts_against_another_input_is_no_batch(rows, edit):
    text = f"g (float[1,4] x, float[{rows},4] z) => (float[{rows},4] y) {{ y = Add(x, z) }}"
    assert "broadcasts the axis against" in edit(text, "--dynamic", "x:0=batch", code=2).err


def test_a_size_that_broadcasts_against_a_constant_is_a_guess():
    model = parse("g (float[1,4] x) => (float[3,4] y) <float[3,4] w = random> { y = Add(x, w) }")
    report = onnxkit.edit(model, [Dynamic("x", 0, "batch")]).report
    assert report.verification.status == "skipped" and "3 rows of 'w'" in report.warnings[0]


def test_the_step_of_a_recurrent_layer_is_not_silently_a_batch(edit):
    text = """g (float[1,1,3] x) => (float[1,1,1,2] y) <float[1,2,3] w = random, float[1,2,2] r = random> {
        y = RNN<hidden_size=2>(x, w, r) }"""
    assert "steps along the axis" in edit(text, "--input-shape", "x:5,1,3", code=1).err
    x = RNG.standard_normal((5, 1, 3), np.float32)
    right = parse(text.replace("[1,1,", "[5,1,"))
    assert run(edit(text, "--dynamic", "x:0=length").model, {"x": x})["y"] == pytest.approx(run(right, {"x": x})["y"])


HELD = {
    "after a transpose": ("int64[3] t = {2,1,-1}", "s = Transpose<perm=[1,0,2]>(x) y = Reshape(s, t)", "2,?,?", 1),
    "after a flatten": ("int64[1] f = {-1}, int64[2] t = {1,-1}", "s = Reshape(x, f) y = Reshape(s, t)", "?,?", 0),
    "in a slice": ("int64[1] s = {0}, int64[1] e = {1}", "y = Slice(x, s, e)", "?,2,4", 0),
    "after a squeeze": ("int64[2] t = {1,8}", "s = Squeeze(x) n = Neg(s) y = Reshape(n, t)", "?,8", 0),
}


@pytest.mark.parametrize("form", HELD)
def test_a_declared_batch_that_the_graph_holds_at_one_is_freed(form):
    constants, body, shape, axis = HELD[form]
    original = parse(f"g (float[batch,2,4] x) => (float[{shape}] y) <{constants}> {{ {body} }}")
    model = onnxkit.edit(original, [Dynamic("x", 0, "batch")], strict=True).to_proto()
    x = RNG.standard_normal((3, 2, 4), np.float32)
    rows = [run(original, {"x": row[None]})["y"] for row in x]
    np.testing.assert_array_equal(run(model, {"x": x})["y"], np.concatenate(rows, axis))


def test_a_declared_batch_that_is_cut_across_needs_its_old_size():
    original = parse("g (float[batch,2,4] x) => (float[?,?] y) <int64[2] t = {2,-1}> { y = Reshape(x, t) }")
    with pytest.raises(onnxkit.OptionError, match="--dim"):
        onnxkit.edit(original, [Dynamic("x", 0, "batch")])
    model = onnxkit.edit(original, [Dims({"batch": 2}), Dynamic("x", 0, "batch")], strict=True).to_proto()
    x = RNG.standard_normal((3, 2, 4), np.float32)
    np.testing.assert_array_equal(run(model, {"x": x})["y"], x.reshape(3, 8))


def test_like_is_not_ignored_on_a_size_that_is_declared_free():
    original = parse("g (float[1,length] x) => (float[1,length] y) { y = Neg(x) }")
    with pytest.raises(onnxkit.OptionError, match="fixed sizes"):
        onnxkit.edit(original, [Dynamic("x", 1, "length", like=original)])


def test_rows_stay_where_a_leading_minus_one_takes_them_in():
    original = parse("g (float[1,6,4] x) => (float[6,1,4] y) <int64[3] t = {-1,1,4}> { y = Reshape(x, t) }")
    model = onnxkit.edit(original, [Dynamic("x", 0, "batch")], strict=True).to_proto()
    x = RNG.standard_normal((3, 6, 4), np.float32)
    np.testing.assert_array_equal(run(model, {"x": x})["y"], x.reshape(-1, 1, 4))
