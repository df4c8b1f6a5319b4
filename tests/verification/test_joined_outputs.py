"""Neither the larger part of a joined output nor its padding hides an error in the rest."""

import numpy as np
import onnx
import pytest
from models import run

import onnxkit
from onnxkit import op
from onnxkit.metrics.choice import Metrics
from onnxkit.metrics.layout import Layouts
from onnxkit.metrics.scoring import Scorer
from onnxkit.metrics.tolerance import Tolerance, compare_runs

RNG = np.random.default_rng(0)
FEED = {"boxes": RNG.uniform(100, 640, (6, 4)).astype("f4"), "scores": RNG.uniform(0.1, 0.5, (6, 2)).astype("f4")}
JOIN = "c = Concat<axis=1>(boxes, scores)"
BRANCH = "t () => (float[n,6] r) { r = Concat<axis=1>(boxes, scores) }"


def ints(name, *numbers):
    return f"{name} = Constant<value_ints={list(numbers)}>()"


def parsed(text, functions="", **weights):
    head = '<ir_version: 10, opset_import: ["": 21, "own": 1]>'
    model = onnx.parser.parse_model(f"{head} g {text} {functions}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(w), name) for name, w in weights.items())
    return model


BODIES = {
    "plain": "y = Concat<axis=-1>(boxes, scores)",
    "views": f"{JOIN} t = Transpose(c) {ints('s', 1, -1)} y = Reshape(t, s)",
    "nested": f"{ints('s', 2, 2)} xy, wh = Split<axis=1>(boxes, s) one, two = Split<axis=1, num_outputs=2>(scores) "
    "a = Concat<axis=1>(xy, wh) b = Concat<axis=1>(one, two) y = Concat<axis=1>(a, b)",
    "levels": f"{JOIN} d = Concat<axis=1>(boxes, scores) y = Concat<axis=0>(c, d)",
    "many": f"s = Abs(scores) y = Concat<axis=1>({'boxes, ' * 20} s)",
    "function": "y = own.join(boxes, scores)",
    "if": f"k = Constant<value=bool{{1}}>() y = If<then_branch={BRANCH}, else_branch={BRANCH}>(k)",
    "columns": f"{JOIN} {ints('s', 2)} {ints('e', 99)} {ints('a', 1)} y = Slice(c, s, e, a)",
    "split": f"{JOIN} {ints('s', 1, 5)} first, y = Split<axis=1>(c, s)",
    "kept rows": f"{JOIN} m = ReduceMax(boxes) b = Greater(m, m) k = Not(b) z = Sub(c, c) y = Where(k, c, z)",
    "found rows": f"{JOIN} {ints('a', 1)} m = ReduceMax<keepdims=0>(boxes, a) i = NonZero(m) t = Transpose(i) "
    "y = GatherND(c, t)",
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_scores_are_judged_apart_from_their_boxes(body):
    function = '<domain: "own", opset_import: ["": 21]> join (a, b) => (r) { r = Concat<axis=1>(a, b) }'
    model = parsed(f"(float[n,4] boxes, float[n,2] scores) => (y) {{ {body} }}", function)
    want, got = run(model, FEED), run(model, FEED | {"scores": FEED["scores"] * np.float32(1.05)})
    layouts = Layouts(onnxkit.load(model), [FEED])
    assert Scorer(Metrics(), [want], layouts).score([got]).error == pytest.approx(0.05, rel=1e-3)
    for tolerance in (Tolerance(), Tolerance(half="float16")):
        assert compare_runs([want], [got], tolerance, Layouts())["y"].passed
        difference = compare_runs([want], [got], tolerance, layouts)["y"]
        assert not difference.passed
        assert "0.05 of the scale of its part" in str(difference)


@pytest.mark.parametrize("metric", ["cosine", "top1", "kl"])
def test_the_metrics_of_rows_see_the_scores_too(metric):
    model = parsed(f"(float[n,4] boxes, float[n,2] scores) => (y) {{ {BODIES['plain']} }}")
    feed = FEED | {"scores": np.tile(np.float32([0.9, 0.1]), (6, 1))}
    want, got = run(model, feed), run(model, feed | {"scores": 1 - feed["scores"]})
    error = Scorer(Metrics.of(metric), [want], Layouts(onnxkit.load(model), [feed])).score([got]).error
    assert error == pytest.approx({"cosine": 1 - 0.18 / 0.82, "top1": 1, "kl": 0.8 * np.log(9)}[metric], rel=1e-4)


def test_padding_does_not_set_the_scale_and_is_still_compared():
    layouts = Layouts(None, [{"attention_mask": np.array([[1, 0]])}])
    want = np.float32([[[1, 2], [1e4, 1e4]]])
    for change, passed in [([[0.01], [0]], False), ([[0], [0.01]], True), ([[0], [10]], False)]:
        assert (
            compare_runs([{"y": want}], [{"y": want + np.float32(change)}], Tolerance(), layouts)["y"].passed is passed
        )


def detector(scores, **weights):
    text = f"""(float[n,16] x) => (float[n,8] y) {{ b = MatMul(x, w)  s = Sigmoid(b)  boxes = Mul(s, side)
        {scores}  y = Concat<axis=1>(boxes, scores) }}"""
    rng = np.random.default_rng(1)
    return parsed(text, w=rng.normal(0, 0.2, (16, 4)), v=rng.normal(0, 0.2, (16, 4)), side=640, **weights)


@pytest.mark.parametrize("shift", [0.02, 2e-4])
def test_a_rule_that_spoils_only_the_scores_fails_although_the_boxes_are_noisier(shift):
    @onnxkit.rule(lambda x: op.Softsign(x))
    def shifted(b, x):
        return b.Add(b.Div(x, b.Add(b.Abs(x), 1)), shift)

    with pytest.raises(onnxkit.VerificationError, match="shifted"):
        onnxkit.slim(detector("d = MatMul(x, v)  scores = Softsign(d)"), rules=shifted)


@pytest.mark.parametrize("options", [{}, {"fp16": True}])
def test_a_part_that_is_nearly_zero_raises_no_alarm(options):
    model = detector("d = MatMul(x, v)  e = Mul(d, k)  f = Sub(e, far)  scores = Sigmoid(f)", k=0.3, far=16)
    assert onnxkit.slim(model, strict=True, **options).report.verification.status == "passed"
