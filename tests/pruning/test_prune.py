import json

import numpy as np
import onnx
import pytest
from models import parse, run
from prunable import ATTENTION, CASES, CHANNELS, MLP, NEURONS, Case, rows
from quantizable import build, feeds, normal
from units import assert_alike

import onnxkit
from onnxkit.cli import main
from onnxkit.compress.statistics.calibration import Calibration
from onnxkit.data.feeds import NamedFeed

PLAIN = NEURONS["plain"]


def data(case, count=8, start=0):
    """Enough rows for the Gram matrices."""
    feeds = ([case.feed(100 * at + it) for it in range(8)] for at in range(start, start + count))
    return [{"x": np.concatenate([feed["x"] for feed in each])} for each in feeds]


def section(result):
    return result.report.to_dict()["pruning"]


def error(model, result, feed):
    want, got = run(model, feed)["y"], run(result.to_proto(), feed)["y"]
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def fading(array):
    """The first half of the last layer's inputs hardly count."""
    (array.swapaxes(0, 1) if array.ndim == 4 else array)[: 8 if array.ndim == 4 else 16] *= 0.002


def twinned(array):
    array[:, 16:] = 2 * array[:, :16]


@pytest.mark.parametrize("name", CASES)
def test_the_units_that_hardly_count_go_within_the_budget(name):
    case = CASES[name]
    result = onnxkit.prune(model := case.model(last=fading), calibration=data(case), max_error=0.02)
    assert [(it["kind"], it["kept"]) for it in section(result)["layers"]] == [(case.kind, case.units // 2)]
    assert section(result)["held_out_error"] <= section(result)["error"] <= 0.02
    assert error(model, result, *data(case, 1, start=50)) <= 0.02
    assert result.report.verification.status == "passed"


def test_a_twin_takes_over_from_the_neuron_that_goes():
    result = onnxkit.prune(model := PLAIN.model(first=twinned), calibration=data(PLAIN), max_error=0.02)
    (removed,) = section(result)["plan"]["removed"].values()
    assert sorted(it % 16 for it in removed) == [*range(16)]
    assert error(model, result, PLAIN.feed(7)) < 0.01


def test_the_bias_takes_over_from_a_neuron_that_hardly_varies():
    case = Case(rows("a = MatMul(x, first) h = Sigmoid(a)"))
    model = case.model(first=lambda it: it[:, :16].__imul__(1e-4))
    result = onnxkit.prune(model, calibration=data(case), max_error=0.001)
    assert [*section(result)["plan"]["removed"].values()] == [[*range(16)]]


def test_padded_positions_do_not_keep_a_neuron():
    """Half the neurons fire only on the padding."""
    case = Case(rows(MLP, inputs=", int64[B,S] attention_mask"))
    model, feeds = case.model(first=lambda it: (it[1:, :16].fill(0), it[0, :16].fill(1))), data(case)
    for feed in feeds:
        feed["attention_mask"] = (np.arange(5) < 3) * np.ones((len(feed["x"]), 1), np.int64)
        feed["x"][..., 0] = np.where(feed["attention_mask"], -1, 50)
    assert [*section(onnxkit.prune(model, calibration=feeds))["plan"]["removed"].values()] == [[*range(16)]]


def test_with_nothing_removed_the_result_is_exact():
    case = ATTENTION["unfused"]
    result = onnxkit.prune(model := case.model(), calibration=data(case), max_error=1e-4)
    assert (section(result)["flops"], section(result)["error"]) == (1, 0)
    np.testing.assert_array_equal(run(result.to_proto(), case.feed())["y"], run(model, case.feed())["y"])
    assert any("nothing was pruned" in it for it in result.report.warnings)


@pytest.mark.parametrize("share", [0.8, 0.5, 0.3])
def test_a_share_of_the_flops_is_met_and_the_error_reported(share):
    result = onnxkit.prune(model := PLAIN.model(), calibration=(feeds := data(PLAIN)), flops=share)
    kept = section(result)["layers"][0]["kept"]
    assert kept == 32 * share // 8 * 8
    assert section(result)["flops"] == pytest.approx(kept / 32, abs=0.02)
    assert section(result)["error"] == pytest.approx(max(error(model, result, it) for it in feeds), rel=1e-3)


def test_a_share_that_breaks_a_given_budget_writes_nothing(tmp_path):
    with pytest.raises(onnxkit.VerificationError):
        onnxkit.prune(PLAIN.model(), tmp_path / "out.onnx", calibration=data(PLAIN), flops=0.3, max_error=0.01)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("excluded", ["writer", "reader", "last"])
def test_an_excluded_layer_keeps_its_units(excluded):
    result = onnxkit.prune(PLAIN.model(last=fading), calibration=data(PLAIN), exclude=excluded)
    assert section(result)["flops"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": None}, "needs real data"),
        ({"flops": 0}, "above 0"),
        ({"flops": 0.01}, "cannot leave less than 0.25"),
        ({"flops": 0.5, "plan": {"format_version": 1, "removed": {}}}, "cannot go with --flops"),
        ({"plan": {"format_version": 1, "layers": {}}}, "a plan for pruning"),
        ({"plan": {"format_version": 1, "removed": {"writter": [0]}}}, "writer"),
        ({"plan": {"format_version": 1, "removed": {"writer": [32]}}}, "0 to 31"),
        ({"plan": {"format_version": 1, "removed": {"writer": [*range(32)]}}}, "must stay"),
    ],
)
def test_bad_options_are_refused_with_the_cause(options, message):
    with pytest.raises(onnxkit.OptionError, match=message):
        onnxkit.prune(PLAIN.model(), **{"calibration": data(PLAIN), **options})


def test_the_input_model_is_left_as_it_was():
    model = onnxkit.load(source := PLAIN.model(last=fading))
    onnxkit.prune(model, calibration=data(PLAIN))
    assert_alike(source, onnxkit.to_proto(model), PLAIN.feed())
    assert model.graph.initializers["last"].shape[0] == 32


def test_quantize_spends_one_budget_on_both_and_its_plan_holds_both():
    model, options = PLAIN.model(last=fading), {"calibration": data(PLAIN), "max_error": 0.05}
    result = onnxkit.quantize(model, prune=True, prefer="size", **options)
    report = result.report.to_dict()
    assert report["pruning"]["layers"][0]["kept"] == 16
    assert report["quantization"]["quantized_layers"]
    assert max(error(model, result, it) for it in options["calibration"]) <= 0.05
    plan = report["quantization"]["plan"] | report["pruning"]["plan"]
    assert onnxkit.quantize(model, plan=plan, **options).to_proto() == result.to_proto()


def test_the_command_reports_and_its_plan_gives_the_same_bytes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    case = CHANNELS["depthwise"]
    onnx.save(case.model(last=fading), "model.onnx")
    np.save("data.npy", np.concatenate([it["x"] for it in data(case)]))
    line = ["prune", "model.onnx", "--calibration", "data.npy"]
    assert main([*line, "--save-plan", "plan.json", "--verbose"]) == 0
    text = "".join(capsys.readouterr())
    assert all(it in text for it in ("of the FLOPs are left", "times the speed", "'y' is an output", "chosen"))
    assert json.loads((tmp_path / "plan.json").read_text())["removed"] == {"writer": [*range(8)]}
    assert main([*line, "--plan", "plan.json", "-o", "again.onnx"]) == 0
    assert (tmp_path / "again.onnx").read_bytes() == (tmp_path / "model.pruned.onnx").read_bytes()
    assert main(["prune", "model.onnx"]) == 2


def test_a_classifier_is_probed_on_its_closest_calls():
    leads = [np.array([5.0, 0.1, 3.0]), np.array([4.0, 6.0, 7.0]), np.array([0.3, 9.0, 0.2])]
    feeds = [NamedFeed("", {"x": it}) for it in leads]
    calibration = Calibration(feeds, 0, False, True, leads=[*zip(feeds, leads, strict=True)])
    chosen, share = calibration.closest_calls(feeds[1:2])
    assert ([it["x"].tolist() for it in chosen], share) == ([[0.1], [0.3, 0.2]], 1 / 3)


def test_too_few_rows_get_a_warning_and_no_rows_are_refused():
    result = onnxkit.prune(PLAIN.model(), calibration=[PLAIN.feed()], flops=0.5)
    assert "fewer rows than it has inputs" in result.report.warnings[-1]
    with pytest.raises(onnxkit.OptionError, match=r"can go;.* of 'writer'.*got no finite data"):
        onnxkit.prune(PLAIN.model(), calibration=[{"x": np.zeros((0, 5, 24), np.float32)}], flops=0.5)


@pytest.mark.parametrize("wobble", [0, 0.01])
def test_channels_that_the_data_never_wakes_are_removed(wobble):
    """Most columns of the Gemm's input are constant, or nearly so."""
    model = parse("""g (float[n,1,8,8] x) => (float[n,4] y)
        <float[4,1024] head = random, float[4] bias = random> {
        a = Conv(x, w, b) r = Relu(a) f = Flatten(r) y = Gemm<transB=1>(f, head, bias) }""")
    slopes, offsets = np.float32([1] * 4 + [wobble] * 12).reshape(16, 1, 1, 1), np.float32([0] * 4 + [3.3] * 12)
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (slopes, offsets), "wb"))
    batches = np.random.default_rng(0).standard_normal((17, 5, 1, 8, 8), np.float32)
    pruned = onnxkit.prune(model, calibration=[{"x": x} for x in batches[1:]], max_error=0.05).to_proto()
    want, found = (run(side, {"x": batches[0]})["y"] for side in (model, pruned))
    assert pruned.ByteSize() < model.ByteSize() and np.linalg.norm(found - want) < 0.1 * np.linalg.norm(want)


def test_a_tagger_keeps_finding_its_rare_class():
    """One token in a hundred is an entity, so tagging none would be within a budget for all decisions alike."""
    model = build(
        """g (float[N,24] x) => (float[N,2] y) <float[24,64] first, float[64,2] last, float[2] bias> {
        a = MatMul(x, first)  h = Relu(a)  y = Gemm(h, last, bias) }""",
        bias=np.zeros_like,
    )
    fresh = {"x": normal(20_000, 24, seed=99)}
    lead = np.diff(run(model, fresh)["y"])
    model.graph.initializer[2].CopyFrom(onnx.numpy_helper.from_array(np.float32([np.quantile(lead, 0.99), 0]), "bias"))
    result = onnxkit.prune(model, calibration=feeds(1000, 24, count=8), metric="top1", max_error=0.05)
    is_entity, is_tagged = (run(side, fresh)["y"].argmax(1) == 1 for side in (model, result.to_proto()))
    assert is_tagged[is_entity].mean() > 0.75
