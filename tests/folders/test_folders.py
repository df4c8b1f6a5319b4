import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from generative import write_folder
from models import files_in, parse

import onnxkit
from onnxkit import op
from onnxkit.cli import main
from onnxkit.workloads.decode.wiring import chains_of

KINDS = ("decoder", "text", "speech")
FUSED, HALF, HALF_INSIDE = {"target": "onnxruntime"}, {"fp16": True}, {"fp16": True, "keep_io_types": True}
PLAIN = "g (float[n,4] x) => (float[n,4] y) { t = Identity(x) y = Relu(t) }"


def generation(report):
    return report.to_dict()["generation"]["stacks"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *(("decoder", options) for options in ({}, FUSED, HALF, HALF_INSIDE)),
        *(("text", options) for options in (FUSED, HALF_INSIDE)),
        *(("speech", options) for options in ({}, HALF)),
    ],
)
def test_a_folder_is_verified_by_generating(kind, options):
    report = onnxkit.slim(write_folder(Path("in"), kind), "out", strict=True, **options).report
    assert files_in(Path("out")) == files_in(Path("in"))
    assert report.after.nodes < report.before.nodes or "fp16" in options
    assert (report.warnings, report.verification.coverage.branches_not_run) == ([], [])
    assert len(generation(report)) == (1 if kind == "decoder" else 2)
    for it in generation(report):
        assert it["kl_divergence"] < (1e-4 if "fp16" in options else 1e-6)
        assert "fp16" in options or (it["equal_top_tokens"], it["first_different_step"]) == (1, None)


def test_the_hub_layout_and_its_other_files(capsys):
    folder = write_folder(Path("in"), "text", "onnx")
    for name in ("README.md", ".gitattributes", "assets/logo.png", ".git/HEAD"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    assert main(["slim", "in", "--strict", "--report", "report.json"]) == 0
    assert set(files_in(folder)) - set(files_in(Path("in.slim"))) == {Path(".git/HEAD")}
    report = json.loads(Path("report.json").read_text())
    assert report["after"]["nodes"] == sum(it["after"]["nodes"] for it in report["files"].values())
    assert (len(report["files"]), report["warnings"]) == (4, [])
    assert "onnx/encoder_model.onnx" in capsys.readouterr().out
    assert main(["slim", "in", "--brief", "--report", "report.html"]) == 0


def test_a_data_file_keeps_its_name():
    path = write_folder(Path("in")) / "model.onnx"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.onnx_data")
    onnxkit.slim("in", "out")
    onnxkit.slim("in").save("saved")
    assert files_in(Path("out")) == files_in(Path("saved")) == files_in(Path("in"))
    assert onnxkit.compare("in", "saved").verification.status == "passed"


def test_check_and_in_place():
    write_folder(Path("in"), "text")
    assert [main(["slim", "in", flag]) for flag in ("--check", "--in-place", "--check")] == [1, 0, 0]


def test_each_file_gets_its_own_settings():
    write_folder(Path("in"), "text")
    Path("onnxkit.toml").write_text('[[overrides]]\nfiles = "encoder*"\nopset = 21')
    assert main(["slim", "in", "-o", "out"]) == 0
    assert [it.opsets[""] for it in onnxkit.inspect("out").files.values()] == [18, 18, 18, 21]


@pytest.mark.parametrize(
    ("output", "cause"),
    [("in", "is the folder"), ("in/small", "outside"), ("mine", "would be lost"), ("no/where", "no folder")],
)
def test_a_destination_that_would_lose_something_is_refused(output, cause):
    write_folder(Path("in"))
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    before = files_in(Path())
    with pytest.raises(onnxkit.OnnxkitError, match=cause):
        onnxkit.slim("in", output)
    assert files_in(Path()) == before


def test_a_folder_without_models_or_with_a_broken_one_is_refused():
    Path("empty").mkdir()
    with pytest.raises(onnxkit.ModelError, match=r"holds no \.onnx"):
        onnxkit.slim("empty", "out")
    (write_folder(Path("in")) / "broken.onnx").write_text("<html>")
    with pytest.raises(onnxkit.ModelError, match=r"broken\.onnx"):
        onnxkit.slim("in", "out")
    assert not Path("out").exists()


def test_what_is_not_understood_goes_file_by_file():
    folder = write_folder(Path("in"), "text")
    (folder / "encoder_model.onnx").unlink()
    onnx.save(parse(PLAIN), folder / "plain.onnx")
    report = onnxkit.slim("in", "out").report
    assert "generation" not in report.to_dict()
    assert "decoder_model_merged.onnx generates is not understood" in report.warnings[0]
    assert report.to_dict()["files"]["plain.onnx"]["after"]["nodes"] == 1


def test_without_a_tokenizer_the_prompts_are_made_up():
    (write_folder(Path("in")) / "tokenizer.json").unlink()
    report = onnxkit.slim("in", strict=True).report
    assert "made up" in report.warnings[0]
    assert generation(report)[0]["equal_top_tokens"] == 1


def test_variants_pair_up_by_their_endings():
    folder = write_folder(Path("in"), "speech")
    models = {f"{it.stem}{end}.onnx": onnxkit.load(it) for it in folder.glob("*.onnx") for end in ("", "_fp16", "_q4")}
    stacks = chains_of(models)
    assert len(stacks) == 6
    assert all(len({("fp16" in name, "q4" in name) for name in it.names}) == 1 for it in stacks)


def wrong_where(has_cache):
    @onnxkit.rule(lambda x: op.Neg(op.Neg(x)))
    def shrink(b, x):
        return b.Mul(x, 0.9) if any(it.op_type == "Concat" for it in b.node.graph) == has_cache else None

    return [shrink]


@pytest.mark.parametrize("has_cache", [True, False])
@pytest.mark.parametrize("kept", ["merged", "unmerged"])
def test_a_rule_that_is_wrong_in_one_kind_of_step_is_named(has_cache, kept):
    folder = write_folder(Path("in"), "text")
    for path in folder.glob("decoder*"):
        path.unlink() if ("merged" in path.name) != (kept == "merged") else None
    culprit = "decoder_model_merged" if kept == "merged" else "decoder_with_past" if has_cache else "decoder_model"
    with pytest.raises(onnxkit.VerificationError, match=f"{culprit}.*rule shrink") as caught:
        onnxkit.slim("in", "out", rules=wrong_where(has_cache))
    assert caught.value.report.verification.status == "failed"
    assert [it.name for it in Path().iterdir()] == ["in"]


@pytest.mark.parametrize(("name", "step"), [("decoder_with_past_model", 1), ("decoder_model", 0), ("encoder_model", 0)])
def test_compare_reports_the_first_step_that_differs(name, step):
    shutil.copytree(write_folder(Path("a"), "text"), "b")
    model = onnx.load(f"b/{name}.onnx")
    table = next(it for it in model.graph.initializer if it.name == "table")
    table.CopyFrom(onnx.numpy_helper.from_array(np.roll(onnx.numpy_helper.to_array(table), 1, 0), "table"))
    onnx.save(model, f"b/{name}.onnx")
    report = onnxkit.compare("a", "b")
    unmerged = generation(report)[1]
    assert (report.verification.status, unmerged["first_different_step"]) == ("failed", step)
    assert unmerged["kl_divergence"] > 0.01
    assert unmerged["equal_top_tokens"] < 1


def test_a_fault_that_only_left_padding_shows_is_caught():
    shutil.copytree(write_folder(Path("a")), "b")
    model = onnx.load("b/model.onnx")
    next(it for it in model.graph.node if it.op_type == "And").input[1] = next(
        it.output[0] for it in model.graph.node if it.op_type == "LessOrEqual"
    )
    onnx.save(model, "b/model.onnx")
    assert main(["compare", "a", "b"]) == 1


@pytest.mark.parametrize("name", ["decoder_model_merged.onnx", "encoder_model.onnx"])
def test_a_lone_file_in_half_precision_generates_with_those_beside_it(name):
    report = onnxkit.slim(write_folder(Path("in"), "text") / name, "half.onnx", fp16=True, strict=True).report
    assert name in generation(report)[0]["models"]
    assert "float16" in onnxkit.inspect("half.onnx").weight_bytes


def test_inspect_gives_a_row_for_each_file_and_a_total(capsys):
    found = onnxkit.inspect(write_folder(Path("in"), "text"), dims={"past": 9})
    assert found.parameters == sum(onnxkit.inspect(it).parameters for it in Path("in").glob("*.onnx"))
    for flag in ("--json", "--csv", "--text"):
        assert main(["inspect", "in", flag]) == 0
        assert "encoder_model.onnx" in capsys.readouterr().out
    with pytest.raises(onnxkit.OptionError, match="nothing"):
        onnxkit.inspect("in", dims={"nothing": 1})


@pytest.mark.parametrize("kind", KINDS)
def test_bench_gives_the_first_token_and_the_rate(kind, capsys):
    onnxkit.slim(write_folder(Path("a"), kind), "b", verify=False)
    assert main(["bench", "a", "b", "--context", "4,40", "--runs", "1", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["generation"]
    assert [(it["model"], it["context"]) for it in rows] == [("a", 4), ("b", 4), ("a", 40), ("b", 40)]
    assert all(it["first_token_ms"] > 0 and it["tokens_per_second"] > 0 for it in rows)
    with pytest.raises(onnxkit.OptionError, match="room for 300"):
        onnxkit.bench("a", contexts=[400])


@pytest.mark.parametrize("name", [".git/config", "genai_config.json"])
def test_a_file_that_the_run_would_not_write_again_is_kept(name):
    for path in (write_folder(Path("in")) / ".git/config", Path("out", name)):
        path.parent.mkdir(parents=True)
        path.write_text("mine")
    with pytest.raises(onnxkit.ModelError, match="would be lost"):
        onnxkit.slim("in", "out")
    assert Path("out", name).read_text() == "mine"


def test_nothing_is_written_over_what_the_folder_is_read_from(capsys):
    write_folder(Path("out"), subfolder="onnx")
    assert main(["slim", "out", "-o", "new", "--report", "out/tokenizer.json"]) == 2
    assert "is an input too" in capsys.readouterr().err
    Path("in").mkdir()
    Path("in/onnx").symlink_to("../out/onnx")
    with pytest.raises(onnxkit.OptionError, match="is a link into it"):
        onnxkit.slim("in", "out")


def test_a_folder_that_cannot_generate_does_not_pass_beside_one_that_can():
    write_folder(Path("in"), "text")
    (write_folder(Path("other"), "text") / "encoder_model.onnx").unlink()
    assert onnxkit.compare("in", "other").verification.status == "skipped"


def test_a_layer_to_exclude_that_no_model_has_gets_a_warning():
    options = {"scheme": "int8/channel/float", "exclude": "Gather,misspelt", "verify": False}
    warnings = onnxkit.quantize(write_folder(Path("in"), "text"), **options).report.warnings
    assert [it for it in warnings if "no model has" in it] == ["no model has a layer 'misspelt'"]
