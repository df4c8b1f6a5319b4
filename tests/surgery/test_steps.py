"""`--append` finds the axis of a step, and how a detector's output is laid out."""

import numpy as np
import pytest
from models import parse, run

import onnxkit
from onnxkit.edits import Append


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def appended(model, *steps):
    result = onnxkit.edit(model, [Append("y", *steps)])
    return result.to_proto(), result.report


STEPS = {
    "softmax": softmax,
    "argmax": np.argmax,
    "l2norm": lambda y, axis: y / np.linalg.norm(y, axis=axis, keepdims=True),
    "softmax,topk=2": lambda y, axis: -np.sort(-softmax(y, axis), axis).take([0, 1], axis),
}
CLASSIFIERS = {
    "pooled": ("n,5,1,1", "y = GlobalAveragePool(c)", 1),
    "map": ("n,5,4,6", "r = Relu(c) y = Add(r, c)", 1),
    "channels last": ("n,4,6,5", "y = Transpose<perm=[0,2,3,1]>(c)", 3),
    "column": ("n,5,1", "m = ReduceMean<axes=[3],keepdims=0>(c) y = ReduceMax<axes=[2]>(m)", 1),
}


@pytest.mark.parametrize(("step", "opset"), [("softmax", 11), *((step, 17) for step in STEPS)])
@pytest.mark.parametrize("form", CLASSIFIERS)
def test_a_step_works_along_the_classes(form, step, opset):
    shape, body, axis = CLASSIFIERS[form]
    text = f"g (float[n,3,4,6] x) => (float[{shape}] y) <float[5,3,1,1] w = random> {{ c = Conv(x, w) {body} }}"
    feed = {"x": normal(2, 3, 4, 6)}
    model, report = appended(original := parse(text, opset), step)
    assert report.verification.status == "passed"
    found, *_ = run(model, feed).values()
    np.testing.assert_allclose(found, STEPS[step](run(original, feed)["y"], axis), atol=1e-5)


def test_an_axis_that_the_graph_does_not_show_is_a_guess_until_it_is_given():
    original, x = parse("g (float[2,3,4,5] x) => (float[2,3,4,5] y) { y = Neg(x) }"), normal(2, 3, 4, 5)
    _, report = appended(original, "softmax")
    assert report.verification.status == "skipped" and "axis=N" in report.warnings[0]
    model, report = appended(original, "softmax:axis=1,topk=2")
    assert report.verification.status == "passed"
    np.testing.assert_allclose(run(model, {"x": x})["y_values"], STEPS["softmax,topk=2"](-x, 1), atol=1e-6)


@pytest.mark.parametrize(("step", "message"), [("softmax", "use sigmoid"), ("argmax:axis=2", "no axis 2")])
def test_a_step_without_an_axis_to_work_along_is_refused(step, message):
    with pytest.raises(onnxkit.OptionError, match=message):
        appended(parse("g (float[n,1] x) => (float[n,1] y) { y = Neg(x) }"), step)


@pytest.mark.parametrize(("shape", "perm"), [("t,n,4", [1, 0, 2]), ("n,4,t", [0, 2, 1])])
def test_the_mask_shows_where_the_positions_are(shape, perm):
    original = parse(f"g (float[n,t,4] x, int64[n,t] m) => (float[{shape}] y) {{ y = Transpose<perm={perm}>(x) }}")
    feed = {"x": (x := normal(2, 3, 4)), "m": np.array([[1, 1, 0], [1, 0, 0]])}
    pooled, last = (run(appended(original, step)[0], feed)["y"] for step in ("mean-pool=m", "last-token=m"))
    np.testing.assert_allclose(pooled, [x[0, :2].mean(0), x[1, 0]], atol=1e-6)
    np.testing.assert_array_equal(last, [x[0, 1], x[1, 0]])


def test_steps_on_several_outputs_keep_their_order():
    original, x = parse("g (float[n,6] x) => (float[n,6] y, float[n,6] z) { y = Neg(x) z = Abs(x) }"), normal(2, 6)
    steps = [Append("y", "topk=3"), Append("z", "l2norm", "argmax"), Append("y_values", "softmax")]
    found = run(onnxkit.edit(original, steps, strict=True).to_proto(), {"x": x})
    assert list(found) == ["y_values", "y_indices", "z"] and found["z"].tolist() == np.abs(x).argmax(1).tolist()
    np.testing.assert_allclose(found["y_values"], softmax(-np.sort(x)[:, :3], 1), atol=1e-6)


def head(width, body, is_rows=False):
    """`box`, `one`, `two`, `three` and `seven` are the results of layers of so many channels, on six places."""
    widths = {"box": 4, "one": 1, "two": 2, "three": 3, "seven": 7}
    weights = ", ".join(f"float[{size},8,1] w_{name} = random" for name, size in widths.items())
    layers = " ".join(f"{name} = Conv(x, w_{name})" for name in widths)
    shape, end = (f"6,{width}", "Transpose<perm=[0,2,1]>") if is_rows else (f"{width},6", "Identity")
    return parse(f"""g (float[n,8,6] x) => (float[n,{shape}] y)
        <{weights}, float side = {{9}}, int64[2] halves = {{2,2}}, int64[2] parts = {{4,3}}> {{
        {layers} unit = Sigmoid(box) b = Mul(unit, side) {body} y = {end}(all) }}""")


CORNERS = """near, far = Split<axis=1>(b, halves) low = Sub(side, near) high = Add(side, far)
    s = Sigmoid(seven) all = Concat<axis=1>(low, high, s)"""
ANCHORS = "u = Sigmoid(seven) a, s = Split<axis=1>(u, parts) m = Mul(a, side) all = Concat<axis=1>(m, s)"
HEADS = {
    "fewer boxes than classes": (head(11, "s = Sigmoid(seven) all = Concat<axis=1>(b, s)"), False, 7),
    "keypoints": (head(12, "s = Sigmoid(one) k = Mul(seven, side) all = Concat<axis=1>(b, s, k)"), False, 1),
    "mask coefficients": (head(9, "s = Sigmoid(three) all = Concat<axis=1>(b, s, two)"), False, 3),
    "corners": (head(11, CORNERS), False, 7),
    "anchors": (head(7, ANCHORS, True), True, 2),
    "objectness": (head(8, "o = Sigmoid(one) s = Sigmoid(three) all = Concat<axis=1>(b, o, s)", True), True, 3),
}


@pytest.mark.parametrize("form", HEADS)
def test_the_layout_of_a_head_is_read_from_the_graph(form):
    (original, has_objectness, classes), feed = HEADS[form], {"x": normal(1, 8, 6)}
    model, report = appended(original, "nms:iou=1,score=0")
    assert report.verification.status == "passed"
    rows = run(original, feed)["y"][0]
    rows = rows if has_objectness else rows.T
    first = 4 + has_objectness
    scores = rows[:, first : first + classes] * (rows[:, 4:5] if has_objectness else 1)
    centres, halves = rows[:, :2], rows[:, 2:4] / 2
    corners = rows[:, :4] if form == "corners" else np.hstack([centres - halves, centres + halves])
    want = np.column_stack([np.zeros(6), corners, scores.max(1), scores.argmax(1), rows[:, first + classes :]])
    found = run(model, feed)["y"]
    np.testing.assert_allclose(found[found[:, 5].argsort()], want[want[:, 5].argsort()], atol=1e-5)


OPAQUE = parse("g (float[1,9,3] x) => (float[1,9,3] y) { y = Abs(x) }")


@pytest.mark.parametrize(
    ("model", "step", "setting"),
    [
        (OPAQUE, "nms", "classes=N"),
        (OPAQUE, "nms:classes=2", "objectness=0"),
        (parse("g (float[1,9,8] x) => (float[1,9,8] y) { y = Abs(x) }"), "nms:classes=1,objectness=0", "layout=rows"),
        (head(7, "s = Sigmoid(three) all = Concat<axis=1>(b, s)", True), "nms", "objectness=0"),
    ],
)
def test_what_the_graph_leaves_open_is_named(model, step, setting):
    _, report = appended(model, step)
    assert report.verification.status == "skipped" and any(setting in warning for warning in report.warnings)


@pytest.mark.parametrize(("setting", "count"), [("", 2), (",agnostic", 1)])
def test_settings_describe_a_head_and_agnostic_suppresses_across_classes(setting, count):
    boxes = np.float32([[8, 8, 4, 4, 0, 0.9, 50, 60, 1], [8, 8.5, 4, 4, 0.7, 0, 70, 80, 2], [1] * 4 + [0] * 5])
    model, report = appended(OPAQUE, f"nms:layout=columns,classes=2,objectness=0{setting}")
    want = [[0, 6, 6, 10, 10, 0.9, 1, 50, 60, 1], [0, 6, 6.5, 10, 10.5, 0.7, 0, 70, 80, 2]]
    assert report.verification.status == "passed"
    np.testing.assert_allclose(sorted(run(model, {"x": boxes.T[None]})["y"].tolist()), want[:count], atol=1e-6)


def convolved(shape, body):
    weights = "<float[5,3,1,1] w = random, float[1,3,1,1] one = random, float[5,4] m = random, int64 zero = {0}>"
    return parse(f"g (float[2,3,4,6] x) => (float[{shape}] y) {weights} {{ c = Conv(x, w) {body} }}")


@pytest.mark.parametrize(
    ("shape", "body", "step"),
    [
        ("2,5,6", "y = ReduceMean<axes=[2], keepdims=0>(c)", "softmax"),
        ("2,5,6", "y = Gather<axis=2>(c, zero)", "argmax"),
        ("2,5,6", "r = Gather<axis=1>(x, zero) y = MatMul(m, r)", "softmax"),
        ("2,1,6", "o = Conv(x, one) y = Gather<axis=2>(o, zero)", "softmax"),
        ("4,2,6", "r = Gather<axis=1>(x, zero) y = Transpose<perm=[1,0,2]>(r)", "mean-pool"),
        ("2,5", "y = ReduceMean<axes=[2,3], keepdims=0>(c)", "last-token"),
    ],
)
def test_an_axis_that_the_layers_speak_against_is_a_guess(shape, body, step):
    _, report = appended(convolved(shape, body), step)
    assert report.verification.status == "skipped" and "axis=N" in report.warnings[0]


def test_a_feature_map_without_its_batch_has_its_classes_first():
    original, feed = convolved("5,4,6", "y = Gather(c, zero)"), {"x": normal(2, 3, 4, 6)}
    model, _ = appended(original, "argmax")
    np.testing.assert_array_equal(run(model, feed)["y"], run(original, feed)["y"].argmax(0))


def test_the_positions_after_a_recurrent_layer_are_its_steps():
    original = parse("""g (float[7,2,3] x) => (float[7,2,4] y)
        <float[1,4,3] w = random, float[1,4,4] r = random, int64[1] one = {1}> {
        every = RNN<hidden_size=4>(x, w, r) y = Squeeze(every, one) }""")
    (model, report), feed = appended(original, "last-token"), {"x": normal(7, 2, 3)}
    assert report.verification.status == "passed"
    np.testing.assert_array_equal(run(model, feed)["y"], run(original, feed)["y"][-1])


@pytest.mark.parametrize("after", ["Relu({})", "Clip({}, , side)", "Add({}, side)"])
def test_corners_are_found_behind_a_clip_or_a_shift(after):
    body = f"""near, far = Split<axis=1>(b, halves) low = Sub(side, near) high = Add(side, far)
        corners = Concat<axis=1>(low, high) moved = {after.format("corners")}
        s = Sigmoid(seven) all = Concat<axis=1>(moved, s)"""
    original, feed = head(11, body), {"x": normal(1, 8, 6)}
    found = run(appended(original, "nms:iou=1,score=0")[0], feed)["y"]
    np.testing.assert_allclose(np.sort(found[:, 1:5], 0), np.sort(run(original, feed)["y"][0, :4].T, 0))
