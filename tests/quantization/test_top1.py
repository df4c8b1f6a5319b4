"""`top1` counts the decisions that a user would read from the outputs."""

import numpy as np
import pytest
from models import run
from quantizable import build, normal

import onnxkit
from onnxkit.metrics.choice import Metrics
from onnxkit.metrics.layout import Layouts
from onnxkit.metrics.scoring import Scorer

CONV = "<float[5,8,1,1] w> { c = Conv(x, w) "
PRODUCT = "<float[8,5] w> { c = MatMul(x, w) "


def score_of(text, shape, metric="top1"):
    """The score of the model on a shifted feed, and both runs."""
    model, feed = build(f"g (float{list(shape)} x) => {text} }}"), {"x": normal(*shape)}
    want, got = run(model, feed), run(model, {"x": feed["x"] + 0.3 * normal(*shape, seed=1)})
    return Scorer(Metrics.of(metric), [want], Layouts(onnxkit.load(model), [feed])).score([got]), want, got


@pytest.mark.parametrize(
    ("text", "shape", "axis"),
    [
        (f"(y) {CONV} y = Sigmoid(c)", (200, 8, 1, 1), 1),
        (f"(y) {CONV} y = Identity(c)", (4, 8, 7, 7), 1),
        (f"(y) {CONV} y = Softmax<axis=1>(c)", (4, 8, 5, 5), 1),
        (f"(y) {CONV} y = Transpose<perm=[0,2,3,1]>(c)", (4, 8, 6, 9), 3),
        (f"(y) {CONV} s = Constant<value_ints=[4,5,-1]>() y = Reshape(c, s)", (4, 8, 7, 7), 1),
        (f"(y) {PRODUCT} a = Constant<value_ints=[2,3]>() y = Unsqueeze(c, a)", (200, 8), 1),
        (f"(y) {PRODUCT} y = Transpose<perm=[0,2,1]>(c)", (4, 50, 8), 1),
        (f"(y) {PRODUCT} y = Identity(c)", (4, 6, 7, 8), 3),
    ],
)
def test_the_classes_are_found_on_their_axis(text, shape, axis):
    score, want, got = score_of(text, shape)
    assert 0 < score.error == pytest.approx((want["y"].argmax(axis) != got["y"].argmax(axis)).mean())


@pytest.mark.parametrize(
    "tail",
    [
        "k = Constant<value_ints=[3]>() p = Softmax(c) v, i = TopK(p, k)",
        "k = Constant<value_ints=[1]>() v, j = TopK(c, k) i = Cast<to=6>(j)",
        "v = Relu(x) i = ArgMax<axis=1>(c)",
    ],
)
def test_labels_are_judged_beside_floats(tail):
    score, want, got = score_of(f"(v, i) {PRODUCT} {tail}", (400, 8))
    assert 0 < score.outputs["i"] == pytest.approx((want["i"][:, 0] != got["i"][:, 0]).mean())


def test_sorted_scores_without_their_labels_are_judged_as_numbers():
    score, want, got = score_of(f"(v) {PRODUCT} k = Constant<value_ints=[3]>() v, i = TopK(c, k)", (400, 8))
    assert score.error == pytest.approx(np.linalg.norm(got["v"] - want["v"]) / np.linalg.norm(want["v"]))
    assert score.worst.description == "relative L2 error"


@pytest.mark.parametrize(("metric", "as_labels"), [("top1", False), ("top1", True), ("l2", True)])
def test_losing_a_rare_class_is_a_large_error(metric, as_labels):
    want = (np.arange(4000) % 200 == 0).astype(np.int64)
    runs = [[{"y": labels if as_labels else np.eye(2, dtype="f4")[labels]}] for labels in (want, 0 * want)]
    score = Scorer(Metrics.of(metric), runs[0], Layouts()).score(runs[1])
    assert score.error == pytest.approx(0.25)
    assert "rare classes" in score.worst.description


def test_an_error_is_reported_under_the_metric_that_measured_it():
    text = "g (float[N,8] x) => (float[N,5] a, float[N,5] b) <float[8,5] u, float[8,5] v> {"
    text += "a = MatMul(x, u) b = MatMul(x, v) }"
    report = onnxkit.compare(build(text), build(text, v=lambda v: 1.25 * v), metric="a=top1")
    assert report.verification.reason.startswith("the relative L2 error of 'b' is 0.25")
