"""Static decoders, driven by the manual's loop in onnxruntime, against the originals without a cache."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from generative import BANDS, FRAMES, HEAD, HEADS, VOCABULARY, write_folder
from models import parse, run

import onnxkit
from onnxkit.cli import main
from onnxkit.edits import Bound
from onnxkit.workloads.decode.leeway import with_logits_of, with_padding_of
from onnxkit.workloads.decode.recording import calibration_inputs

PROMPT = [1, 4, 9, 12, 7, 5, 6, 11, 8, 4, 13]
CONTEXT, CHUNK = 24, 4


def static(tmp_path, kind="decoder", slim_options=None, **options):
    source, edits = write_folder(tmp_path / "in", kind, **options), [Bound("context", CONTEXT, chunk=CHUNK)]
    result = onnxkit.slim(source, tmp_path / "out", edits=edits, strict=True, **slim_options or {})
    for model in map(onnx.load, (tmp_path / "out").glob("*.onnx")):
        ports = (*model.graph.input, *model.graph.output)
        assert all(size.dim_value for port in ports for size in port.type.tensor_type.shape.dim)
    return result


class Loop:
    def __init__(self, folder, given=None):
        self.prefill, self.decode = (
            onnxruntime.InferenceSession(folder / f"{it}.onnx") for it in ("prefill", "decode")
        )
        self.state = {it.name: np.zeros(it.shape, np.float32) for it in self.decode.get_inputs() if "past" in it.name}
        self.state |= given or {}
        self.mask, self.count = [0] * CONTEXT, 0

    def step(self, session, tokens, width):
        padding = [0] * (width - len(tokens))
        mask, positions = (
            [*self.mask, *padding, *[1] * len(tokens)],
            [*padding, *range(self.count, self.count + len(tokens))],
        )
        feed = self.state | {"input_ids": [padding + tokens], "attention_mask": [mask], "position_ids": [positions]}
        logits, *presents = session.run(None, {it.name: feed[it.name] for it in session.get_inputs()})
        names = (it.name.replace("present", "past_key_values") for it in session.get_outputs()[1:])
        self.state |= dict(zip(names, presents, strict=True))
        self.mask, self.count = mask[-CONTEXT:], self.count + len(tokens)
        assert logits.shape == (1, 1, VOCABULARY)
        return logits[0, 0]


def without_a_cache(path, tokens, given=None):
    ids = np.array([tokens])
    known = {
        "input_ids": ids,
        "attention_mask": ids * 0 + 1,
        "position_ids": np.arange(ids.size)[None],
        **(given or {}),
    }
    names = [port.name for port in onnx.load(path).graph.input]
    return run(path, {name: known.get(name, np.zeros((1, HEADS, 0, HEAD), np.float32)) for name in names})["logits"][
        0, -1
    ]


@pytest.mark.parametrize("options", [{}, {"window": 6}, {"alibi": True}], ids=["rotary", "window", "alibi"])
def test_chunks_and_steps_give_the_originals_logits(tmp_path, options):
    static(tmp_path, **options)
    assert {path.name for path in (tmp_path / "out").glob("*.onnx*")} == {
        "prefill.onnx",
        "decode.onnx",
        "decode.onnx.data",
    }
    loop, original, end = Loop(tmp_path / "out"), tmp_path / "in" / "model.onnx", 0
    for count, is_chunk in [(3, True), (1, False), (4, True), (1, True), (1, False), (1, False)]:
        tokens, end = PROMPT[end : end + count], end + count
        logits = loop.step(loop.prefill, tokens, CHUNK) if is_chunk else loop.step(loop.decode, tokens, 1)
        np.testing.assert_allclose(logits, without_a_cache(original, PROMPT[:end]), atol=1e-4)


def test_a_window_that_only_a_full_cache_reaches(tmp_path):
    static(tmp_path, window=CONTEXT - 6)
    loop = Loop(tmp_path / "out")
    for token in PROMPT[:6]:
        logits = loop.step(loop.prefill, [token], CHUNK)
    np.testing.assert_allclose(logits, without_a_cache(tmp_path / "in" / "model.onnx", PROMPT[:6]), atol=1e-4)
    assert onnxkit.compare(tmp_path / "in", tmp_path / "out").verification.status == "passed"


def test_the_other_models_of_the_folder(tmp_path):
    source, edits = write_folder(tmp_path / "in"), [Bound("context", CONTEXT, chunk=CHUNK)]
    onnx.save(parse("g (float[batch,n] x) => (float[batch,n] y) { y = Relu(x) }"), source / "vision.onnx")
    shutil.copy(source / "model.onnx", source / "model_fp16.onnx")
    result = onnxkit.slim(source, edits=edits, dims={"n": 4}, verify=False)
    assert set(result.models) == {"prefill.onnx", "decode.onnx", "model_fp16.onnx", "vision.onnx"}
    assert result.models["vision.onnx"].graph.inputs[0].shape[1] == 4
    shutil.copy(source / "model.onnx", source / "draft.onnx")
    with pytest.raises(onnxkit.OptionError, match=r"both draft\.onnx and model\.onnx generate"):
        onnxkit.slim(source, edits=edits)


@pytest.mark.parametrize(("kind", "only_merged"), [("text", False), ("text", True), ("speech", False)])
def test_an_encoder_with_its_decoder(tmp_path, kind, only_merged):
    source = write_folder(tmp_path / "in", kind)
    (source / "decoder_model.onnx").rename(plain := tmp_path / "plain.onnx")
    if only_merged:
        (source / "decoder_with_past_model.onnx").unlink()
    else:
        (source / "decoder_model.onnx").write_bytes(plain.read_bytes())
    onnxkit.slim(source, tmp_path / "out", edits=[Bound("context", CONTEXT, chunk=CHUNK)], strict=True)
    assert {path.stem for path in (tmp_path / "out").glob("*.onnx")} == {"encoder_model", "prefill", "decode"}

    feed = padded = {"input_features": np.random.default_rng(0).standard_normal((1, BANDS, FRAMES), np.float32)}
    if kind == "text":
        feed = {"input_ids": np.array([PROMPT]), "attention_mask": np.ones((1, len(PROMPT)), np.int64)}
        padded = {name: np.pad(data, [(0, 0), (0, CONTEXT - len(PROMPT))]) for name, data in feed.items()}

    def encoded(folder, feed):
        states = run(folder / "encoder_model.onnx", feed)["last_hidden_state"]
        return {"encoder_hidden_states": states, "encoder_attention_mask": feed.get("attention_mask")}

    loop, given = Loop(tmp_path / "out", encoded(tmp_path / "out", padded)), encoded(source, feed)
    for end in range(3, 7):
        logits = (
            loop.step(loop.prefill, PROMPT[:3], CHUNK) if end == 3 else loop.step(loop.decode, [PROMPT[end - 1]], 1)
        )
        np.testing.assert_allclose(logits, without_a_cache(plain, PROMPT[:end], given), atol=1e-4)


def test_the_two_graphs_share_their_weights_and_a_second_run_replaces_its_result(tmp_path):
    static(tmp_path)
    assert (tmp_path / "out" / "decode.onnx.data").stat().st_size < (tmp_path / "in" / "model.onnx").stat().st_size
    edits = [Bound("context", CONTEXT, chunk=CHUNK)]
    onnxkit.slim(tmp_path / "in", tmp_path / "out", edits=edits)
    again = onnxkit.slim(tmp_path / "out", tmp_path / "again", edits=edits, strict=True)
    assert not again.changed and (tmp_path / "again" / "decode.onnx.data").exists()
    assert main(["slim", str(tmp_path / "out"), "--in-place", "--no-verify", "--metadata", "a=b"]) == 2


def test_a_batch(tmp_path):
    result = static(tmp_path, slim_options={"dims": {"batch": 2}})
    assert list(result.models["decode.onnx"].graph.outputs[0].shape) == [2, 1, VOCABULARY]


def test_a_static_decoder_is_quantised(tmp_path):
    source, edits = write_folder(tmp_path / "in"), [Bound("context", CONTEXT, chunk=CHUNK)]
    (text := tmp_path / "text.txt").write_text("the a of to and in it is was on\n" * 4)
    onnxkit.quantize(source, tmp_path / "out", edits=edits, target="qnn", calibration=text, max_error=0.05)
    loop = Loop(tmp_path / "out")
    expected = without_a_cache(source / "model.onnx", PROMPT[:3])
    assert np.corrcoef(loop.step(loop.prefill, PROMPT[:3], CHUNK), expected)[0, 1] > 0.9


def test_calibration_fills_the_context_and_the_budget_is_held_on_real_tokens(tmp_path, monkeypatch):
    generations = []

    def noting(generation):
        generations.append(generation)
        raise InterruptedError

    monkeypatch.setattr("onnxkit.compress.statistics.calibration.calibration_inputs", noting)
    (tmp_path / "text.txt").write_text(f"{'the a of to and ' * 4}\n" * 4)
    with pytest.raises(InterruptedError):
        edits = [Bound("context", 64, chunk=8)]
        onnxkit.quantize(write_folder(tmp_path / "in"), edits=edits, calibration=tmp_path / "text.txt")
    (generation,) = generations
    assert generation.transcripts[0].tokens.ravel().tolist() == [4, 5, 6, 7, 8] * 2
    last_position = max(feed["position_ids"].max() for feed in calibration_inputs(generation))
    assert last_position == 55  # of the last chunk that leaves room for eight steps


def test_a_context_needs_a_folder(tmp_path):
    with pytest.raises(onnxkit.OptionError, match="takes a folder"):
        onnxkit.slim(write_folder(tmp_path / "in") / "model.onnx", edits=[Bound("context", 16)])


def test_an_engine_may_leave_any_finite_number_in_the_padding_of_a_cache():
    decoder = onnxkit.load(parse("g (int64[1,4] attention_mask) => (int64[1,4] y) { y = Neg(attention_mask) }"))
    want, got = np.zeros((1, 1, 3, 2)), np.array([[[[1, np.nan], [2, 2], [3, 3]]]])
    feed = {"attention_mask": np.array([[1, 0, 0, 1]])}
    excused = with_padding_of({"present.0.key": want}, {"present.0.key": got}, decoder, feed)
    np.testing.assert_array_equal(excused["present.0.key"][0, 0], [[0, np.nan], [0, 0], [3, 3]])


@pytest.mark.parametrize(("got", "is_excused"), [([9, 10.1, 11], True), ([3, 2, 1], False), ([1, 2, np.nan], False)])
def test_an_engine_may_move_logits_within_the_budget(tmp_path, got, is_excused):
    decoder = onnxkit.load(write_folder(tmp_path / "in") / "model.onnx")
    want = {"logits": np.float32([[[1, 2, 3]]]), "present.0.key": np.zeros(1)}
    found = with_logits_of(want, {**want, "logits": np.float32([[got]])}, decoder, 0.1)
    assert (found["logits"] is want["logits"]) == is_excused
