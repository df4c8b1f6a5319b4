import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from generative import WORDS, write_folder
from models import parse

import onnxkit
from onnxkit.cli import main
from onnxkit.data import sound
from onnxkit.data.samples import Samples

CHAT = [{"role": "user", "content": "where is it"}]


def words(path):
    samples = Samples([Path(path)]).beside(Path("in/model.onnx"))
    return [" ".join(WORDS[it] for it in ids) for ids in samples.tokens(100)]


def test_passages_and_chats():
    write_folder(Path("in"))
    Path("a.txt").write_bytes(b"\xef\xbb\xbfThe a\r\n\r\nof\n")
    Path("a.jsonl").write_text("\n".join(map(json.dumps, (CHAT, {"messages": CHAT}, {"text": "it is"}))))
    assert words("a.txt") == ["the a", "of"]
    assert words("a.jsonl") == ["<s> user : where is it"] * 2 + ["it is"]
    report = onnxkit.slim("in", feeds="a.jsonl", strict=True).report
    assert report.verification.feeds == [{"prompt": [1, 6]}, {"prompt": [2, 6]}]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b" \n", "no text"),
        ("a.txt", b"\xff", "UTF-8"),
        ("a.jsonl", b'"a"\n{', "line 2"),
        ("a.jsonl", b"[1]", "role"),
        ("a.wav", b"", "takes text"),
    ],
)
def test_bad_text_is_named(name, content, cause):
    Path(name).write_bytes(content)
    with pytest.raises(onnxkit.OptionError, match=cause):
        onnxkit.slim(write_folder(Path("in")), feeds=name)


def test_a_chat_template_cannot_reach_python():
    (write_folder(Path("in")) / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    Path("a.jsonl").write_text(json.dumps(CHAT))
    with pytest.raises(onnxkit.OptionError, match="template"):
        words("a.jsonl")


def test_text_for_a_lone_encoder(capsys):
    (write_folder(Path("in"), "text") / "encoder_model.onnx").rename("encoder.onnx")
    Path("a.txt").write_text("the a of\nit is\n")
    assert main(["slim", "encoder.onnx", "--feed", "a.txt"]) == 2
    assert "--tokenizer" in capsys.readouterr().err
    options = {"feeds": "a.txt", "tokenizer": "in"}
    for report in (
        onnxkit.slim("encoder.onnx", **options).report,
        onnxkit.compare("encoder.onnx", "encoder.onnx", **options),
    ):
        assert report.verification.feeds == [{"input_ids": [2, 3], "attention_mask": [2, 3]}]
    assert onnxkit.bench("encoder.onnx", runs=1, **options).measurements[0].inputs["input_ids"] == [2, 3]


def test_recordings_are_mixed_down_and_resampled():
    Path("speech").mkdir()
    tone = np.sin(2 * np.pi * 440 * np.arange(44100) / 44100) / 2
    soundfile.write("speech/a.wav", np.stack([tone, tone], 1), 44100)
    heard = sound.read_sound(Path("speech/a.wav"), 16000, 8000)
    np.testing.assert_allclose(
        heard[100:-100], np.sin(2 * np.pi * 440 * np.arange(8000) / 16000)[100:-100] / 2, atol=1e-3
    )
    assert onnxkit.slim(write_folder(Path("in"), "speech"), feeds="speech", strict=True).report.warnings == []
    Path("speech/b.wav").write_text("no sound")
    with pytest.raises(onnxkit.OptionError, match=r"b\.wav"):
        onnxkit.slim("in", feeds="speech")


def test_the_spectrogram_is_whispers():
    extractor, samples = pytest.importorskip("transformers").WhisperFeatureExtractor(), sound.built_in_sound(0, 16000)
    expected = extractor(samples, sampling_rate=16000).input_features[0]
    np.testing.assert_allclose(sound.log_mel(samples, 16000, 80, 3000, 400, 160), expected, atol=1e-3)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "utf-8-sig"])
def test_text_in_any_encoding_of_unicode(encoding):
    write_folder(Path("in"))
    Path("A.TXT").write_bytes("the a\r\nof\rit\n".encode(encoding))
    assert words("A.TXT") == ["the a", "of", "it"]


def test_empty_rows_are_left_out_and_half_an_emoji_is_no_error():
    write_folder(Path("in"))
    rows = [{"text": ""}, {"text": None}, {"messages": []}, {}, None, " ", {"text": "it \ud83d"}]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert words("a.jsonl") == ["it <unk>"]


def test_sound_follows_the_settings_within_a_processors():
    model = onnxkit.load(parse("g (float[1,n] input_values) => (float[1,n] y) { y = Neg(input_values) }"))
    soundfile.write("a.wav", 0.1 * np.sin(np.arange(16000) / 9), 16000)
    settings = {"feature_extractor": {"do_normalize": True, "sampling_rate": 8000}}
    Path("processor_config.json").write_text(json.dumps(settings))
    (row,) = Samples([Path("a.wav")]).beside(Path("m.onnx")).rows_for(model)
    assert (len(row), row.std()) == (8000, pytest.approx(1, abs=1e-3))
