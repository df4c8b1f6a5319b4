import json

import numpy as np
import onnx
import pytest
from quantizable import MLP, build, error, feeds, normal, planned, section

import onnxkit
from onnxkit import quantize
from onnxkit.cli import main

DATA = feeds(32, 64)
FEW = {"activations": "dynamic", "block_sizes": "channel"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(build(MLP), "mlp.onnx")
    (tmp_path / "data").mkdir()
    for index, feed in enumerate(DATA):
        np.savez(f"data/{index}.npz", **feed)
    return tmp_path


def test_a_larger_budget_buys_a_smaller_model_and_holds_on_new_data():
    model, sizes = build(MLP), []
    before = model.SerializeToString()
    for budget in (0.008, 0.03, 0.3):
        result = quantize(model, calibration=DATA, max_error=budget, prefer="size")
        assert section(result)["held_out_error"] <= section(result)["error"] <= budget
        assert error(model, result, {"x": normal(64, 64, seed=9)}) < 1.2 * budget
        sizes.append(result.report.after.size_bytes)
    assert result.report.before.size_bytes > sizes[0] > sizes[1] > sizes[2]
    assert model.SerializeToString() == before


def test_the_layer_whose_error_is_amplified_is_the_one_left_alone():
    model = build(
        """g (float[N,64] x) => (float[N,64] y) <float[64,64] u, float[64,64] v, float[1] k> {
        [touchy] a = MatMul(x, u)  [calm] b = MatMul(x, v)  c = Mul(a, k)  s = Sin(c)  y = Add(s, b) }""",
        k=lambda it: np.full(1, 50),
    )
    found = section(quantize(model, calibration=DATA, weights=8, rules=[], **FEW))
    assert found["plan"]["layers"]["touchy"] == "float" != found["plan"]["layers"]["calm"]
    (chosen,) = (row for row in found["thresholds"] if row["chosen"])
    assert chosen["predicted_error"] == pytest.approx(chosen["measured_error"], rel=0.3)


def test_speed_prefers_integer_products_and_size_four_bits():
    options = {"calibration": DATA, "max_error": 0.4, "activations": "float,dynamic"}
    assert all("dynamic" in name for name in section(quantize(build(MLP), prefer="speed", **options))["schemes"])
    assert all("int4" in name for name in section(quantize(build(MLP), prefer="size", **options))["schemes"])


def test_a_model_that_returns_only_labels_is_judged_by_how_many_change():
    model = build("g (float[N,64] x) => (int64[N,1] y) <float[64,32] w> { s = MatMul(x, w)  y = ArgMax<axis=1>(s) }")
    found = section(quantize(model, calibration=feeds(400, 64), max_error=0.08, prefer="size", **FEW))
    assert 0 < found["error"] <= 0.08
    assert all("int8" in name for name in found["schemes"])


@pytest.mark.parametrize(
    ("data", "held_out"), [(feeds(4, 64, count=8), 2), (feeds(16, 64, count=1), 1), (feeds(4, 64, count=3), 0)]
)
def test_data_is_held_out_where_there_is_enough(data, held_out):
    assert section(planned(build(MLP), iter(data), {"first": "int8/channel/float"}))["held_out_feeds"] == held_out


def test_held_out_data_does_not_calibrate_but_does_count():
    data = [*DATA[:3], {"x": 10 * DATA[3]["x"]}]
    with pytest.raises(onnxkit.VerificationError, match="the plan has an error of"):
        planned(build(MLP), data, {"first": "int8/channel/static-minmax"}, max_error=0.05)


@pytest.mark.parametrize("odd_one", [1, 17, 62])
def test_the_budget_holds_on_every_feed_of_many(odd_one):
    """One feed of 64 has the only inputs for which the first layer's error is large beside the output."""
    model = build(
        """g (float[N,64] x, float[N,1] k) => (float[N,64] y) <float[64,64] u, float[64,64] v> {
        [touchy] a = MatMul(x, u)  [calm] b = MatMul(x, v)  c = Mul(a, k)  s = Sin(c)  y = Add(s, b) }"""
    )
    data = [{**feed, "k": np.full((4, 1), 0.1, np.float32)} for feed in feeds(4, 64, count=64)]
    data[odd_one]["k"] *= 500
    result = quantize(model, calibration=data, max_error=0.03, weights=8, **FEW)
    assert max(error(model, result, feed) for feed in data) <= 0.03
    with pytest.raises(onnxkit.VerificationError, match="the plan has an error of"):
        planned(model, data, {"touchy": "int8/channel/float"}, max_error=0.03)


def test_an_empty_feed_is_harmless():
    data = [{"x": np.zeros((0, 64), np.float32)}, *DATA]
    assert section(quantize(build(MLP), calibration=data, **FEW))["quantized_layers"] == 2


def test_the_command_reports_and_a_plan_gives_the_same_bytes(folder, capsys):
    common = ["quantize", "mlp.onnx", "--calibration", "data"]
    assert main([*common, "--weights", "8", "--save-plan", "plan.json", "--report", "r.json"]) == 0
    assert {"threshold", "chosen", "scheme"} <= set((printed := capsys.readouterr().out).split())
    assert "2 layers could be quantised, and 2 were" in printed
    report = json.loads((folder / "r.json").read_text())
    assert report["after"]["size_bytes"] == (folder / "mlp.quant.onnx").stat().st_size

    assert main([*common, "--plan", "plan.json", "-o", "again.onnx"]) == 0
    assert (folder / "again.onnx").read_bytes() == (folder / "mlp.quant.onnx").read_bytes()

    plan = json.loads((folder / "plan.json").read_text())
    plan["layers"]["second"] = "int4/32/float"
    assert section(quantize("mlp.onnx", calibration="data", plan=plan))["schemes"]["int4/32/float"] == 1


def test_a_budget_that_cannot_be_met_exits_1_and_writes_no_model(folder, capsys):
    assert main(["quantize", "mlp.onnx", "--calibration", "data", "--max-error", "1e-5", "--report", "r.json"]) == 1
    assert "the error budget of 1e-05 cannot be met" in capsys.readouterr().err
    assert json.loads((folder / "r.json").read_text())["verification"]["status"] == "failed"
    assert not (folder / "mlp.quant.onnx").exists()


def test_generated_feeds_are_owned_up_to(folder, capsys):
    assert main(["quantize", "mlp.onnx", "--activations", "dynamic"]) == 0
    assert "calibrated on generated feeds" in capsys.readouterr().err


@pytest.mark.parametrize("word", ["first", "fir*", "Gemm", "w1"])
def test_an_excluded_layer_keeps_its_weights(word):
    result = quantize(model := build(MLP), calibration=DATA, exclude=word, **FEW)
    assert list(section(result)["plan"]["layers"]) == ["second"]
    assert result.model.graph.initializers["w1"].const_value.tobytes() == model.graph.initializer[0].raw_data


def test_a_named_opset_is_kept():
    assert quantize(build(MLP), calibration=DATA, max_error=0.5, prefer="size", opset=17).report.after.opsets == {
        "": 17
    }


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"y": normal(2, 64)}, "input 'x' is missing"),
        ({"x": normal(2, 63)}, "input 'x' has the shape"),
        ({"x": np.full((2, 64), np.nan)}, "input 'x' holds NaN"),
        ({"x": normal(2, 64), "z": normal(1)}, "no input is named 'z'"),
    ],
)
def test_bad_calibration_data_is_refused_by_file_and_input(folder, capsys, feed, message):
    np.savez("data/bad.npz", **feed)
    assert main(["quantize", "mlp.onnx", "--calibration", "data"]) == 2
    assert f"bad.npz: {message}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "holds no feed"),
        ({"calibration": "nowhere"}, "nowhere is neither"),
        ({"calibration": normal(2, 64)}, "maps input names to arrays"),
        ({"max_error": float("nan")}, "above 0"),
        ({"weights": "8,3"}, "weights must be among 8, 4"),
        ({"block_sizes": [48]}, "block sizes must be among"),
        ({"exclude": "frist"}, "did you mean 'first'"),
        ({"exclude": "*"}, "every layer is left out"),
        ({"activations": "dynamic", "target": "tensorrt"}, "no scheme that fits"),
        ({"plan": {"format_version": 2, "layers": {}}}, "format_version 2"),
        ({"plan": {"format_version": 1, "layers": {"third": "float"}}}, "no layer is named 'third'"),
        ({"plan": {"format_version": 1, "layers": {"first": "int3"}}}, "layer 'first': no scheme is named"),
        ({"plan": {"format_version": 1, "layers": {"first": "int8/32/static-minmax"}}}, "it can be float, int8"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(onnxkit.OptionError, match=message):
        quantize(build(MLP), **{"calibration": DATA} | options)


def test_a_model_without_weights_is_refused():
    with pytest.raises(onnxkit.ModelError, match="nothing to quantise"):
        quantize(build("g (float[N,4] x) => (float[N,4] y) <float[4,4] w> { y = MatMul(x, w) }"))


def test_a_table_with_infinite_entries_is_left_alone():
    model = build(
        "g (int64[N] x) => (float[N,32] y) <float[64,64] t, float[64,32] w> { e = Gather(t, x) [it] y = MatMul(e, w) }",
        t=lambda it: np.where(np.arange(64)[:, None] == 63, -np.inf, it),
    )
    found = section(quantize(model, calibration={"x": np.arange(6)}, **FEW))
    assert list(found["plan"]["layers"]) == ["it"]
