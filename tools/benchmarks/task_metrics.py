"""Quantises a detector and a voice under their own metrics, and judges the results on other data.

    python tools/benchmarks task_metrics detr MODEL [--max-error 0.05]
    python tools/benchmarks task_metrics piper MODEL [--max-error 0.05]

The detector is facebook/detr-resnet-50, exported at 416x416. Its pictures are crops of scikit-image's photographs, and
the test crops are mirrored. The voice has its configuration beside it, as MODEL.json. The judges run none of onnxkit.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from _task import Feed
from PIL import Image
from skimage import data as photos

import onnxkit

_SIDE, _CONFIDENT, _FOUND = 416, 0.9, 0.5
# ruff: noqa: RUF001
_SENTENCES = [
    "ðə tɹˈeɪn lˈiːvz æt nˈaɪn ɪnðə mˈɔːɹnɪŋ.",
    "plˈiːz pˈʊt ðə mˈɪlk bˈæk ɪnðə fɹˈɪdʒ.",
    "ɪt wɪl ɹˈeɪn ˈɔːl dˈeɪ ˌɔn θˈɜːzdeɪ.",
    "ʃiː bˈɔːt θɹˈiː jˈɛloʊ tʃˈɛɹz fɚðə kˈɪtʃən.",
    "tˈɜːn lˈɛft æt ðə sˈɛkənd bɹˈɪdʒ.",
    "maɪ bɹˈʌðɚ plˈeɪz ðə pɪˈænoʊ vˈɛɹi wˈɛl.",
    "hˌaʊ mˈʌtʃ dˈʌz ɐ kˈʌp ʌv kˈɔfi kˈɔst?",
    "ðə tʃˈɪldɹən ɑːɹ ɐslˈiːp ʌpstˈɛɹz.",
    "wiː wˈɔːkt ɐlˈɔŋ ðə ɹˈɪvɚ ʌntˈɪl dˈɑːɹk.",
    "jʊɹ pˈækɪdʒ ʃˌʊd ɚɹˈaɪv nˈɛkst wˈiːk.",
    "hiː fɚɡˈɑːt tə klˈoʊz ðə ɡˈɑːɹdən ɡˈeɪt.",
    "ɐ smˈɔːl bˈoʊt keɪm ˌɪntʊ ðə hˈɑːɹbɚ.",
]
"""In the phonemes of American English."""


def pictures(count: int, is_test: bool) -> list[Feed]:
    sources = [photos.astronaut(), photos.coffee(), photos.chelsea(), photos.stereo_motorcycle()[0], photos.camera()]
    rng, feeds = np.random.default_rng(is_test), []
    for index in range(count):
        photo = Image.fromarray(sources[index % len(sources)]).convert("RGB")
        side = rng.integers(min(photo.size) * 2 // 3, min(photo.size))
        left, top = (rng.integers(length - side + 1) for length in photo.size)
        crop = np.asarray(photo.resize((_SIDE, _SIDE), box=(left, top, left + side, top + side))) / 255
        pixels = ((crop[:, ::-1] if is_test else crop) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        feeds.append({"pixel_values": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)})
    return feeds


def detections(outputs: list[np.ndarray], least: float) -> list[tuple[int, np.ndarray]]:
    (logits,), (boxes,) = outputs
    scores = (np.exp(logits) / np.exp(logits).sum(1, keepdims=True))[:, :-1]
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    return [(own.argmax(), box) for own, box in zip(scores, corners, strict=True) if own.max() >= least]


def overlap(one: np.ndarray, other: np.ndarray) -> float:
    shared = (np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2])).clip(0).prod()
    return shared / ((one[2:] - one[:2]).prod() + (other[2:] - other[:2]).prod() - shared)


def kept_detections(wanted: list, got: list) -> str:
    def share(least: float) -> str:
        kept = [
            any(label == theirs and overlap(box, other) >= 0.5 for theirs, other in detections(actual, _FOUND))
            for expected, actual in zip(wanted, got, strict=True)
            for label, box in detections(expected, least)
        ]
        return f"{sum(kept)} of {len(kept)} above {least}"

    return f"keeps {share(_CONFIDENT)}, and {share(_FOUND)}"


def utterances(model: Path) -> list[Feed]:
    """With the voice's noise off."""
    ids, feeds = json.loads(Path(f"{model}.json").read_text(encoding="utf-8"))["phoneme_id_map"], []
    for sentence in _SENTENCES:
        row = [number for sign in f"^{sentence}" for number in (*ids[sign], *ids["_"])] + ids["$"]
        feeds.append({"input": np.array([row]), "input_lengths": np.array([len(row)]), "scales": np.float32([0, 1, 0])})
    return feeds


def spectra_apart(wanted: list, got: list) -> str:
    def spectrum(sound: np.ndarray) -> np.ndarray:
        frames = np.lib.stride_tricks.sliding_window_view(sound.ravel(), 512)[::128] * np.hanning(512)
        return 10 * np.log10(np.square(np.abs(np.fft.rfft(frames))).mean(0))

    pairs = [(expected[0], actual[0]) for expected, actual in zip(wanted, got, strict=True)]
    decibels = max(np.sqrt(np.square(spectrum(ours) - spectrum(theirs)).mean()) for ours, theirs in pairs)
    stretch = max(abs(theirs.size / ours.size - 1) for ours, theirs in pairs)
    return f"mean spectra within {decibels:.2f} dB, and lengths within {stretch:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["detr", "piper"])
    parser.add_argument("model", type=Path)
    parser.add_argument("--max-error", type=float)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    if arguments.task == "detr":
        metric, judge, calibration, test = "detections", kept_detections, pictures(32, False), pictures(40, True)
    else:
        feeds = utterances(arguments.model)
        metric, judge, calibration, test = "spectral", spectra_apart, feeds[:8], feeds[8:]

    with tempfile.TemporaryDirectory() as scratch:
        options = {"metric": metric, "max_error": arguments.max_error, "threads": arguments.threads}
        result = Path(scratch, "result.onnx")
        report = onnxkit.quantize(arguments.model, result, calibration=calibration, **options).report
        sessions = map(onnxruntime.InferenceSession, (arguments.model, result))
        wanted, got = ([session.run(None, feed) for feed in test] for session in sessions)
        size = result.stat().st_size / arguments.model.stat().st_size
    print(f"{report}\n\n{size:.2f} of the size in {report.seconds:.0f} s; {judge(wanted, got)}")


if __name__ == "__main__":
    main()
