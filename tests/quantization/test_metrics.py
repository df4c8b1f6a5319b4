"""What a budget is about."""

import numpy as np
import onnx
import pytest
from models import parse, run
from quantizable import MLP, build, feeds, normal, planned, section

import onnxkit
from onnxkit.cli import main
from onnxkit.metrics.choice import METRICS, Metrics
from onnxkit.metrics.classes import KLDivergence
from onnxkit.metrics.layout import Layouts, OutputView
from onnxkit.metrics.metric import BudgetMetric, Sample
from onnxkit.metrics.scoring import Scorer

f32 = np.float32


def scored(metric, expected, actual, feeds=None, model=None):
    wanted, got = ([{"y": f32(it)} for it in side] for side in (expected, actual))
    return Scorer(Metrics.of(metric), wanted, Layouts(model, feeds or [{}] * len(wanted))).score(got).error


@pytest.mark.parametrize(
    ("metric", "expected", "actual", "error"),
    [
        ("l2", [[3, 4], [30, 40]], [[3, 5], [30, 41]], 0.2),
        ("cosine", [[[1, 0], [0, 2]]], [[[0, 1], [0, 7]]], 0.5),
        ("top1", [[[-1, 2]], [[5, 1], [5, 1], [1, 5]]], [[[2, -1]], [[3, 2], [9, 1], [1, 2]]], 0.25),
        ("top1", [[[2], [-1]]], [[[1], [1]]], 0.5),
        ("top1", [[[0.9], [0.4]]], [[[0.6], [0.6]]], 0.5),
        ("top1", [[[2, 2, -1]]], [[[1, 2, -1]]], 0),
        ("kl", [[[-3, -3]]], [[[0, np.log(3)]]], np.log(4 / 3) / 2),
        ("kl", [[[0.5, 0.5]]], [[[0.25, 0.75]]], np.log(4 / 3) / 2),
        ("kl", [[[-1, 4]]], [[[9, 14]]], 0),
        ("kl", [[[0.5, 0.5]]], [[[0.05, 0.05]]], np.log(10) - 0.9),
        ("l2", [[np.nan, 3, 4]], [[7, 3, 5]], 0.2),
        ("l2", [[3, 4]], [[np.nan, 4]], np.inf),
        ("l2", [[-np.inf, 3, 4]], [[-np.inf, 3, 5]], 0.2),
        ("l2", [[-np.inf, 3, 4]], [[0, 3, 4]], np.inf),
        ("top1", [[[-1, 2]]], [[[np.nan, np.nan]]], 1),
        ("kl", [[[-1, 2]]], [[[np.nan, 2]]], np.inf),
        ("l2", [[3, 4]], [[3, 4, 5]], np.inf),
    ],
)
def test_each_metric_has_its_textbook_value(metric, expected, actual, error):
    assert scored(metric, expected, actual) == pytest.approx(error, abs=1e-6)


@pytest.mark.parametrize("metric", ["l2", "cosine", "top1", "kl"])
def test_padded_positions_do_not_count(metric):
    want, feed = normal(2, 3, 5), {"attention_mask": np.array([[1, 1, 1], [1, 0, 0]])}
    real, padded = want.copy(), want.copy()
    real[1, 0], padded[1, 1:] = -want[1, 0], np.nan
    assert scored(metric, [want], [padded], [feed]) < 1e-6 < scored(metric, [want], [real], [feed])


def test_the_parts_of_a_final_concat_are_judged_apart():
    body = "{ c = Concat<axis=1>(boxes, scores) y = Transpose(c) }"
    model = onnxkit.load(parse(f"g (float[2,4] boxes, float[2,1] scores) => (float[5,2] y) {body}"))
    feed = {"boxes": np.full((2, 4), 300, f32), "scores": np.full((2, 1), 0.5, f32)}
    want = np.concatenate([*feed.values()], 1).T
    assert scored("l2", [want], [want * f32([[1], [1], [1], [1], [0.7]])], [feed], model) == pytest.approx(0.3)


@pytest.mark.parametrize(("metric", "budget"), [("cosine", 0.001), ("top1", 0.05), ("kl", 0.001)])
def test_the_search_holds_each_metric_on_new_data(metric, budget):
    model, fresh = build(MLP), {"x": normal(2000, 64, seed=99)}
    result = onnxkit.quantize(model, calibration=feeds(256, 64), metric=metric, max_error=budget, prefer="size")
    assert section(result)["metric"] == metric
    assert section(result)["quantized_layers"] == 2
    assert scored(metric, [run(model, fresh)["y"]], [run(result.to_proto(), fresh)["y"]]) < 1.3 * budget


def test_an_output_can_have_a_metric_of_its_own_or_none():
    model = build(
        "g (float[N,64] x) => (float[N,32] a, float[N,32] b) <float[64,32] u, float[64,32] v> {"
        "[first] a = MatMul(x, u) [second] b = MatMul(x, v) }"
    )
    options = {"calibration": feeds(64, 64), "max_error": 1e-4, "prefer": "size"}
    layers = section(onnxkit.quantize(model, metric=["b=none"], **options))["plan"]["layers"]
    assert (layers["first"], "int4" in layers["second"]) == ("float", True)
    assert (
        section(onnxkit.quantize(model, metric={"a": "cosine", "b": "kl"}, **options))["metric"] == "l2,a=cosine,b=kl"
    )


def test_a_function_is_a_metric():
    def largest_change(expected, actual):
        return max(np.abs(got["y"] - want["y"]).max() for want, got in zip(expected, actual, strict=True))

    model, data = build(MLP), feeds(64, 64)
    result = onnxkit.quantize(model, calibration=data, metric=largest_change, max_error=0.2, prefer="size")
    sides = ([run(it, feed) for feed in data] for it in (model, result.to_proto()))
    assert section(result)["metric"] == "largest_change"
    assert 0 < largest_change(*sides) <= 0.2


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("top5", "top1"),
        ("l2,kl", "only one metric"),
        ("z=kl", "output is named 'z'"),
        ("y=none", "no output to judge"),
        (lambda expected, actual: "fine", "must return a number"),
    ],
)
def test_a_bad_metric_is_named(metric, message):
    with pytest.raises(onnxkit.OptionError, match=message):
        onnxkit.quantize(build(MLP), calibration=feeds(8, 64), metric=metric)


def test_compare_and_half_precision_take_the_metrics(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(build(MLP), "m.onnx")
    np.savez("x.npz", x=normal(500, 64))
    planned("m.onnx", feeds(64, 64), {"first": "int4/32/float"}, output="q.onnx")
    compare = ["compare", "m.onnx", "q.onnx", "--feed", "x.npz", "--metric", "top1", "--max-error"]
    assert (main([*compare, "0.3"]), main([*compare, "0.01"])) == (0, 1)
    assert main(["slim", "m.onnx", "--fp16", "--keep-io-types", "--metric", "kl", "--max-error", "1e-4"]) == 0
    assert "KL divergence" in capsys.readouterr().out


@pytest.mark.parametrize(("changed", "bound"), [(4, 0.06), (36, 0.42)])
def test_changed_decisions_on_held_out_data_count_in_full_and_a_search_keeps_a_margin(changed, bound):
    expected = [{"y": np.tile(f32([-1, 2]), (100, 1))}] * 4
    fresh = {"y": expected[0]["y"] * np.where(np.arange(100) < changed, -1, 1)[:, None]}
    score = Scorer(Metrics.of("top1"), expected, Layouts(None, [{}] * 4), held_out=[3]).score([*expected[:3], fresh])
    assert (score.error, score.held_out, score.upper_bound) == pytest.approx((changed / 100, changed / 100, bound))


def test_decisions_are_counted_on_more_feeds_where_each_makes_only_one():
    result = planned(build(MLP), feeds(1, 64, count=100), {"first": "int8/channel/float"}, metric="top1")
    assert len(result.report.verification.feeds) == 100


@pytest.mark.parametrize(
    ("tail", "rows"),
    [
        ("k = Constant<value_float=2.0>() y = Mul(k, c)", 3),
        ("i = Constant<value_ints=[2,0]>() y = Gather(c, i)", 2),
        ("s = Constant<value_ints=[0]>() e = Constant<value_ints=[2]>() y = Slice(c, s, e)", 2),
    ],
)
def test_parts_stay_apart_through_a_factor_or_a_choice_of_rows(tail, rows):
    body = f"{{ c = Concat<axis=1>(boxes, scores) {tail} }}"
    model = onnxkit.load(parse(f"g (float[3,4] boxes, float[3,1] scores) => (float[{rows},5] y) {body}"))
    feed = {"boxes": np.full((3, 4), 300, f32), "scores": np.full((3, 1), 0.5, f32)}
    want = np.concatenate([*feed.values()], 1)[:rows]
    assert scored("l2", [want], [want * f32([1, 1, 1, 1, 0.7])], [feed], model) == pytest.approx(0.3)


def test_a_score_for_each_sample_is_a_decision_of_its_own():
    assert scored("top1", [[0.9, 0.6, 0.2, 0.1]], [[0.8, 0.4, 0.2, 0.1]], [{"x": normal(4, 8)}]) == 0.25


def test_an_output_that_is_only_named_like_a_cache_is_judged():
    want = {"y": normal(2, 5), "present_value": normal(2, 5)}
    assert (
        Scorer(Metrics.of("top1"), [want], Layouts(None, [{}])).score([want | {"present_value": -want["y"]}]).error == 1
    )


def test_the_margin_of_a_mean_divergence_is_some_standard_errors():
    metric, uneven = (
        KLDivergence(OutputView("y", lambda index, array: array, [f32([[1, -1]])])),
        [Sample(0.5, 10), Sample(1.5, 10)],
    )
    assert metric.upper_bound([Sample(1.0, 10)] * 8, []) == 0.1
    assert metric.upper_bound(uneven * 4, []) == pytest.approx(0.1 + 2.5 * 0.05 / 7**0.5)
    assert metric.upper_bound(uneven, []) == 0.1


class LengthChange(BudgetMetric):
    """A metric that allows an output another shape than the original's."""

    description = "change of length"

    def sample(self, index, run, is_estimate=False):
        return self.measure(index, run[self.view.name])

    def measure(self, index, actual):
        return Sample(abs(np.linalg.norm(actual) / np.linalg.norm(self.view.expected[index]) - 1))


def test_a_new_metric_is_one_class_and_one_line(monkeypatch):
    monkeypatch.setitem(METRICS, "length", LengthChange)
    assert scored("length", [[3, 4]], [[0, 6, 0]]) == pytest.approx(0.2)

    model, data = build(MLP), feeds(64, 64)
    result = onnxkit.quantize(model, calibration=data, metric="length", max_error=0.002, prefer="size")
    ratios = [
        np.linalg.norm(run(result.to_proto(), feed)["y"]) / np.linalg.norm(run(model, feed)["y"]) for feed in data
    ]
    assert 0 < np.abs(np.subtract(ratios, 1)).max() <= 0.002
    assert "change of length" in result.report.verification.reason
