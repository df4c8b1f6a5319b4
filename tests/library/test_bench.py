import numpy as np
import pytest
from generative import write_folder
from models import parse

from onnxkit import OptionError
from onnxkit.api.bench import Timing, bench, time_in_turns

RELU = parse("g (float[n,3] x) => (float[n,3] y) { y = Relu(x) }")


def test_calls_take_turns_after_warming_up():
    order = []
    timings = time_in_turns({name: lambda name=name: order.append(name) for name in "ab"}, runs=2, warmup=3)
    assert "".join(order) == "aaaabbbbaabb"
    assert [timing.runs for timing in timings.values()] == [2, 2]


def test_a_timing_is_the_median_and_the_interquartile_range():
    assert Timing.of([1, 2, 3, 4, 100]) == Timing(median_ms=3000, spread_ms=2000, min_ms=1000, runs=5)


def test_a_function_gets_the_model_s_feed_at_each_batch_size():
    seen = set()
    result = bench({"onnx": RELU, "numpy": lambda feed: seen.add(feed["x"].shape)}, batch_sizes=[1, 5], runs=2)
    assert seen == {(1, 3), (5, 3)}
    assert [(row.model, row.provider, row.batch_size) for row in result.measurements[2:]] == [
        ("onnx", "CPUExecutionProvider", 5),
        ("numpy", "python", 5),
    ]
    assert result.measurements[0].speedup == 1
    assert "5x3" in str(result)


def test_the_batch_is_found_on_any_axis_by_its_name():
    cached = parse("g (float[n,s] x, float[2,n,s] cache) => (float[2,n,s] y) { y = Add(x, cache) }")
    (row,) = bench(cached, batch_sizes=[4], feeds="x:1,9", runs=1).measurements
    assert row.inputs == {"x": [4, 9], "cache": [2, 4, 9]}


def test_a_torch_module_stands_beside_a_model():
    torch = pytest.importorskip("torch")
    module, seen = torch.nn.ReLU(), []
    module.register_forward_hook(lambda _, inputs, output: seen.append(output.tolist()))
    result = bench([module, RELU], feeds={"x": np.array([[-1, 0, 1]])}, runs=1, warmup=0)
    assert seen == [[[0, 0, 1]]]
    assert [row.provider for row in result.measurements] == ["torch", "CPUExecutionProvider"]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (parse("g (float[1,3] x) => (float[1,3] y) { y = Relu(x) }"), {"batch_sizes": [2]}, "no dynamic batch axis"),
        (RELU, {"batch_sizes": [0]}, "1 or more"),
        (RELU, {"runs": 0}, "1 or more"),
        (RELU, {"providers": ["abacus"]}, "abacus"),
        (print, {}, "needs a feed"),
    ],
)
def test_what_cannot_be_measured_is_refused(model, options, message):
    with pytest.raises(OptionError, match=message):
        bench(model, **options)


def test_a_profile_counts_each_node_once():
    model = parse(
        """g (float[n,64] x, bool c) => (float[n,64] y) <float[64,64] w = random> {
        [product] p = MatMul(x, w)
        y = If<then_branch = a () => (float[n,64] t) { t = Tanh(p) },
            else_branch = b () => (float[n,64] e) { e = Sin(p) }>(c)
    }"""
    )
    result = bench(model, feeds={"c": np.array(True), "x": np.ones((512, 64), "f")}, runs=3, profile=True, threads=1)
    (profile,) = result.to_dict()["profiles"]
    assert profile["ops"].keys() == {"MatMul", "Tanh"}
    assert {it["node"]: it["ms"] for it in profile["nodes"]}["product"] == profile["ops"]["MatMul"] > 0
    assert "outside products" in str(result)


def test_the_profile_of_a_folder_is_that_of_a_step(tmp_path):
    write_folder(tmp_path / "llm")
    (profile,) = bench(tmp_path / "llm", contexts=[8], runs=1, profile=True).profiles
    assert (profile.context, "Softmax" in profile.ops) == (8, True)
