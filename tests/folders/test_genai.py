import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from generative import HEAD, HEADS, LAYERS, Graph, decoder, merged, write_folder
from models import run

import onnxkit
from onnxkit.cli import main
from onnxkit.passes.genai.probing import Probe, Visibility

TARGET = "onnxruntime-genai"
PROMPT = [1, 4, 9, 12, 7]


def greedy(path, count):
    """Without a cache."""
    tokens, names = [*PROMPT], [it.name for it in onnxkit.inspect(path).inputs]
    for _ in range(count):
        ids = np.array([tokens])
        given = {"input_ids": ids, "attention_mask": ids * 0 + 1, "position_ids": np.arange(ids.size)[None]}
        feed = {name: given.get(name, np.zeros((1, HEADS, 0, HEAD), np.float32)) for name in names}
        scores = run(path, feed)["logits"][0, -1]
        scores[2] = -np.inf
        tokens.append(int(scores.argmax()))
    return tokens


def generated(folder, count):
    genai = pytest.importorskip("onnxruntime_genai")
    parameters = genai.GeneratorParams(model := genai.Model(folder))
    parameters.set_search_options(min_length=30, max_length=30)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(np.int32(PROMPT))
    for _ in range(count):
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()


@pytest.mark.parametrize("options", [{}, {"window": 6}, {"alibi": True}], ids=["rotary", "window", "alibi"])
def test_the_runtime_generates_the_originals_tokens(options):
    result = onnxkit.slim(write_folder(Path("in"), **options), "out", target=TARGET, strict=True)
    counts = result.report.after.op_counts
    assert counts["com.microsoft::GroupQueryAttention"] == LAYERS
    assert not {"RotaryEmbedding", "Attention", "Transpose"} & counts.keys()
    assert "position_ids" not in [it.name for it in result.model.graph.inputs]
    assert not onnxkit.slim("out", target=TARGET).changed
    assert onnxkit.compare("in", "out").verification.status == "passed"

    assert generated("out", 12) == greedy("in/model.onnx", 12)
    assert onnxkit.bench("out", runs=1).generation[0].provider == TARGET


@pytest.mark.parametrize(
    ("options", "cause"), [({"sees_ahead": True}, "neither causal"), ({"kind": "text"}, "not a whole decoder")]
)
def test_what_the_runtime_cannot_do_is_refused(options, cause):
    with pytest.raises(onnxkit.OptionError, match=cause):
        onnxkit.slim(write_folder(Path("in"), **options), "out", target=TARGET)
    assert not Path("out").exists()


def test_a_wrong_conversion_is_caught(monkeypatch):
    monkeypatch.setattr(Probe, "visibility", lambda self, mask: Visibility(None, False))
    with pytest.raises(onnxkit.VerificationError, match="GroupQueryAttention"):
        onnxkit.slim(write_folder(Path("in"), window=6), target=TARGET)


def test_the_result_converts_to_half_precision():
    onnxkit.slim(write_folder(Path("in")), "out", target=TARGET)
    assert onnxkit.slim("out", fp16=True, strict=True).report.after.op_counts["Cast"] <= 4


def test_only_the_decoder_that_the_settings_name_is_converted():
    onnx.save(decoder(Graph(), False).model(), write_folder(Path("in")) / "a.onnx")
    onnxkit.slim("in/model.onnx", "in/model_fp16.onnx", fp16=True)
    result = onnxkit.slim("in", "out", target=TARGET)
    grouped = [name for name, it in result.models.items() if any(n.op_type == "GroupQueryAttention" for n in it.graph)]
    assert grouped == [json.loads(Path("out/genai_config.json").read_text())["model"]["decoder"]["filename"]]


def test_a_merged_decoder_keeps_its_cached_branch():
    onnx.save(merged(None).model(), write_folder(Path("in")) / "model.onnx")
    counts = onnxkit.slim("in", "out", target=TARGET, strict=True).report.after.op_counts
    assert (counts["com.microsoft::GroupQueryAttention"], "If" in counts) == (LAYERS, False)
    assert onnxkit.compare("in", "out").verification.status == "passed"


def test_a_bias_under_a_window_is_refused():
    with pytest.raises(onnxkit.OptionError, match="both a sliding window and a bias"):
        onnxkit.slim(write_folder(Path("in"), alibi=True, window=7), target=TARGET, verify=False)


@pytest.mark.parametrize(
    "options",
    [{"keep_io_types": True}, {"keep_fp32": "present.1.key"}, {"keep_fp32": "GroupQueryAttention"}, {}],
    ids=str,
)
def test_no_cast_stands_between_the_cache_and_its_op(options):
    graph = onnxkit.slim(write_folder(Path("in")), "out", target=TARGET, fp16=True, **options).to_proto().graph
    ports = {port.name: port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)}
    grouped = [node for node in graph.node if node.op_type == "GroupQueryAttention"]
    types = {ports[name] for node in grouped for name in (*node.input[3:5], *node.output[1:3])}
    assert types == {onnx.TensorProto.FLOAT if options else onnx.TensorProto.FLOAT16}
    assert generated("out", 4) == greedy("in/model.onnx", 4)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--bf16", "--bf16"),
        ("--io-type input_ids=int32", "cannot go with --io-type"),
        ("--io-type attention_mask=bool --no-verify", "int32 or int64"),
    ],
)
def test_flags_after_which_the_runtime_could_not_generate_are_named(flags, cause, capsys):
    write_folder(Path("in"))
    assert main(["slim", "in", "--target", TARGET, *flags.split()]) == 2
    assert cause in capsys.readouterr().err


def test_settings_that_had_to_be_assumed_are_named():
    (write_folder(Path("in")) / "config.json").unlink()
    warnings = " ".join(onnxkit.slim("in", "out", target=TARGET).report.warnings)
    assert "max_position_embeddings" in warnings
    assert "eos_token_id" in warnings


def test_a_lowered_decoder_is_still_padded_on_the_right():
    onnxkit.slim(write_folder(Path("in")), "fused", target=TARGET)
    result = onnxkit.slim("fused", "plain", lower=["com.microsoft::*", "SimplifiedLayerNormalization"], strict=True)
    assert not [op for op in result.report.after.op_counts if "::" in op]
    assert greedy("plain/model.onnx", 6) == greedy("in/model.onnx", 6)
