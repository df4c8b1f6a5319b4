"""A user's own passes get the verification that the built-in ones have."""

import numpy as np
import onnx_ir as ir
import pytest
from generative import write_folder
from models import parse, run

import onnxkit
from onnxkit import Approximate, Outcome, Pass, edits
from onnxkit.api.options import Options
from onnxkit.passes.compose import Merge, Split
from onnxkit.pipeline import Examination, Pipeline
from onnxkit.report.section import Section
from onnxkit.verify.findings import Gap

LAYERS = """g (float[n,32] x) => (float[n,32] y) <float[32,32] w = random> {
    h = MatMul(x, w) t = Tanh(h) y = MatMul(t, w) }"""
FEED = {"x": np.random.default_rng(0).standard_normal((64, 32), np.float32)}


class Annotate(Pass):
    def run(self, model, context):
        model.doc_string = "seen"
        return Outcome(changed=True)


class Scale(Pass):
    def __init__(self, factor, claim=None):
        self.factor, self.claim, self.is_lossy = factor, claim or onnxkit.Exact(), claim is not None

    def run(self, model, context):
        for weight in model.graph.initializers.values():
            if weight.dtype == ir.DataType.FLOAT:
                weight.const_value = ir.tensor(np.asarray(weight.const_value.numpy() * np.float32(self.factor)))
        return Outcome(True, self.claim)


def test_passes_and_edits_run_in_order():
    result = onnxkit.run_passes(parse(LAYERS), [Annotate(), edits.Rename({"y": "out"}), Annotate()], strict=True)
    assert result.model.doc_string == "seen"
    np.testing.assert_equal(run(result.to_proto(), FEED)["out"], run(parse(LAYERS), FEED)["y"])


def test_a_wrong_pass_is_named_and_nothing_is_written(tmp_path):
    with pytest.raises(onnxkit.VerificationError, match="but Scale"):
        onnxkit.run_passes(parse(LAYERS), [Annotate(), Scale(1.01)], tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


def test_a_pass_cannot_hide_behind_a_decision():
    text = LAYERS.replace("float[n,32] y", "int64[n,1] y").replace("y = MatMul(t, w)", "y = ArgMax<axis=1>(h)")
    with pytest.raises(onnxkit.VerificationError, match=r"decisions taken on it agree.*but Scale"):
        onnxkit.run_passes(parse(text), Scale(1.01))


def test_a_pass_is_not_passed_where_no_feed_reaches():
    text = "g (float[n] x) => (bool[n] y) <float far = {1e9}> { y = Greater(x, far) }"
    verification = onnxkit.run_passes(parse(text), Scale(2)).report.verification
    assert verification.status == "skipped"
    assert "an edit by Scale cannot be checked alone" in verification.reason


def test_the_errors_of_lossy_passes_add_up():
    step = Scale(1.01, Approximate(0.03))
    once = onnxkit.run_passes(parse(LAYERS), [step], feeds=FEED)
    want, got = run(parse(LAYERS), FEED)["y"], run(once.to_proto(), FEED)["y"]
    assert once.report.verification.errors["y"] == pytest.approx(
        np.linalg.norm(got - want) / np.linalg.norm(want), 1e-3
    )
    with pytest.raises(onnxkit.VerificationError, match="exceeds the budget"):
        onnxkit.run_passes(parse(LAYERS), [step] * 4, feeds=FEED)


def test_a_budget_does_not_hide_a_wrong_exact_pass():
    with pytest.raises(onnxkit.VerificationError, match="but Scale"):
        onnxkit.run_passes(parse(LAYERS), [Scale(1.001, Approximate(0.5)), Scale(1.01)])


def test_misuse_is_explained():
    undeclared = Scale(1.01, Approximate(0.5))
    undeclared.is_lossy = False
    with pytest.raises(onnxkit.OptionError, match="is_lossy = True"):
        onnxkit.run_passes(parse(LAYERS), undeclared)
    with pytest.raises(onnxkit.OptionError, match="an instance of"):
        onnxkit.run_passes(parse(LAYERS), Annotate)


def test_a_folder_generates_after_a_pass_or_an_edit(tmp_path):
    folder = write_folder(tmp_path / "in", "text")
    for result in (
        onnxkit.run_passes(folder, Annotate(), tmp_path / "passed", strict=True),
        onnxkit.edit(folder, [edits.Metadata({"origin": "here"})], tmp_path / "edited", strict=True),
    ):
        assert [chain["equal_top_tokens"] for chain in result.report.to_dict()["generation"]["stacks"]] == [1, 1]
    assert {onnxkit.load(path).metadata_props["origin"] for path in (tmp_path / "edited").glob("*.onnx")} == {"here"}
    assert (tmp_path / "edited" / "config.json").read_text() == (folder / "config.json").read_text()


def test_passes_go_on_after_a_bundle_pass():
    conditions = Options().conditions()
    result = Pipeline([Annotate(), Split(["t"]), Annotate(), Merge()], conditions, strict=True).run(parse(LAYERS))
    np.testing.assert_equal(run(result.to_proto(), FEED)["y"], run(parse(LAYERS), FEED)["y"])
    with pytest.raises(onnxkit.VerificationError, match="but Scale"):
        Pipeline([Split(["t"]), Scale(1.01)], conditions).run(parse(LAYERS))


def test_a_final_check_adds_to_the_verdict_and_the_report():
    def on_the_cpu(history, result):
        return Examination([Gap("a node is left on the CPU")], Section("engine", "engine", data={"left": 1}))

    conditions = Options().conditions()
    report = Pipeline([Annotate()], conditions, final_checks=[on_the_cpu]).run(parse(LAYERS)).report.to_dict()
    assert (report["verification"]["status"], report["engine"]) == ("skipped", {"left": 1})
    with pytest.raises(onnxkit.VerificationError, match="left on the CPU"):
        Pipeline([Annotate()], conditions, strict=True, final_checks=[on_the_cpu]).run(parse(LAYERS))


class Doing(Pass):
    def __init__(self, action, is_lossy=False):
        self.action, self.is_lossy = action, is_lossy

    def run(self, model, context):
        return self.action(model)


def test_a_change_that_a_pass_does_not_report_is_verified():
    def quietly(model):
        Scale(1.01).run(model, None)
        return Outcome(changed=False)

    text = LAYERS.replace("float[n,32] y", "int64[n,1] y").replace("y = MatMul(t, w)", "y = ArgMax<axis=1>(h)")
    with pytest.raises(onnxkit.VerificationError, match=r"'h' differs.*but Doing"):
        onnxkit.run_passes(parse(text), Doing(quietly))
    assert not onnxkit.run_passes(parse(text), Doing(lambda model: Outcome(changed=False))).changed


def test_a_pass_that_writes_into_the_originals_weights_is_refused():
    def in_place(model):
        model.graph.initializers["w"].const_value.numpy()[...] *= 2
        return Outcome(changed=True)

    model = ir.from_proto(parse(LAYERS))
    model.graph.initializers["w"].const_value = ir.tensor(FEED["x"][:32].copy(), name="w")
    with pytest.raises(onnxkit.OptionError, match="wrote into a weight"):
        onnxkit.run_passes(model, Doing(in_place))


@pytest.mark.parametrize("returned", [None, True, Outcome(True, onnxkit.Exact)])
def test_a_malformed_outcome_is_explained(returned):
    with pytest.raises(onnxkit.OptionError, match=r"Doing.* must "):
        onnxkit.run_passes(parse(LAYERS), Doing(lambda model: returned))


def test_the_smallest_budget_holds_in_any_order():
    loose, tight = Scale(1.0, Approximate(0.5)), Scale(1.1, Approximate(0.001))
    for passes in ([loose, tight], [tight, loose]):
        with pytest.raises(onnxkit.VerificationError, match=r"exceeds the budget of 0\.001"):
            onnxkit.run_passes(parse(LAYERS), passes)
    with pytest.raises(onnxkit.OptionError, match="above 0"):
        Approximate(float("nan"))


def test_a_pass_must_keep_the_outputs_and_their_order():
    text = "g (float[n,4] x) => (float[n,4] a, int64[n,1] b) { a = Relu(x) b = ArgMax<axis=1>(x) }"

    def swap(model):
        model.graph.outputs.append(model.graph.outputs.pop(0))
        return Outcome(changed=True)

    def drop(model):
        model.graph.outputs.pop()
        return Outcome(True, Approximate(0.1))

    with pytest.raises(onnxkit.VerificationError, match=r"outputs in another order.*but Doing"):
        onnxkit.run_passes(parse(text), Doing(swap))
    with pytest.raises(onnxkit.VerificationError, match="lacks the output 'b'"):
        onnxkit.run_passes(parse(text), Doing(drop, is_lossy=True))
