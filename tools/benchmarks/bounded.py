"""Bounds real models, and holds each to its original at many true sizes, with NaN in the padding.

    python tools/benchmarks bounded CORPUS TASKS FOLDER [--only ocr_rec,lstm] [--qnn] [--time]

The torch modules are exported to FOLDER, with random weights. The judge runs none of onnxkit. "Plain" is the model
that is only fixed at the bound: its error is on a zero-padded input of half that size.
"""

from __future__ import annotations

import argparse
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from _engines import ask, distance
from _task import Feed, first_feed, seconds
from harm import spelled

import onnxkit
from onnxkit.edits import Bound

_TRIED = 12


@dataclass(frozen=True)
class Subject:
    path: Path
    feed: Feed
    """At the bounds, which are those of its first input."""
    axes: tuple[int, ...]
    least: int = 1
    step: int = 1
    """The original runs only at multiples of this."""

    def at(self, sizes: dict[int, int]) -> Feed:
        shape = next(iter(self.feed.values())).shape
        window = tuple(slice(sizes.get(axis)) for axis in range(len(shape)))
        return {name: data[window] if data.shape == shape else data for name, data in self.feed.items()}


def exported(folder: Path, name: str, shape: tuple[int, ...]) -> tuple[Path, Feed]:
    path, x = folder / f"{name}.onnx", np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    if not path.exists():
        import torch

        torch.manual_seed(0)
        module, names = _module(name).eval(), {"input_names": ["x"], "output_names": ["y"]}
        torch.onnx.export(module, (torch.tensor(x),), path, dynamo=False, dynamic_axes={"x": {1: "length"}}, **names)
    return path, {"x": x}


def _module(name: str):
    import torch
    import transformers

    class Last(torch.nn.Module):
        def __init__(self, inner: torch.nn.Module) -> None:
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return self.inner(x)[0]

    if name == "lstm":
        return Last(torch.nn.LSTM(40, 128, 2, batch_first=True, bidirectional=True))
    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
    sizes["conv_dim"] = (128,) * 7
    if name == "wav2vec2":
        return Last(transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes)))
    return Last(transformers.Wav2Vec2ConformerModel(transformers.Wav2Vec2ConformerConfig(**sizes)))


def vocoder(corpus: Path, folder: Path) -> tuple[Path, Feed]:
    """The part of piper from the last Conv before its first ConvTranspose."""
    path, model = folder / "vocoder.onnx", onnxkit.load(corpus / "piper" / "model.onnx")
    node = next(node for node in model.graph if node.op_type == "ConvTranspose")
    while node.op_type != "Conv":
        node = node.inputs[0].producer()
    name, channels = node.inputs[0].name, node.inputs[1].shape[1]
    onnxkit.slim(model, path, inputs=[name], input_shapes={name: [1, channels, "frames"]}, verify=False)
    return path, {name: np.random.default_rng(0).standard_normal((1, channels, 128)).astype(np.float32)}


def subject(name: str, corpus: Path, tasks: Path, folder: Path) -> Subject:
    if name == "vocoder":
        return Subject(*vocoder(corpus, folder), (2,))
    if name == "lstm":
        return Subject(*exported(folder, name, (1, 64, 40)), (1,))
    if name in ("wav2vec2", "conformer"):
        return Subject(*exported(folder, name, (1, 32000)), (1,), least=400)
    feed = {port: data[:1] for port, data in first_feed(tasks / name).items()}
    path = tasks / name / "model.onnx"
    if name == "ocr_det":
        return Subject(path, feed, (2, 3), 32, 32)
    return Subject(path, feed, (3,), 8) if name == "ocr_rec" else Subject(path, feed, (1,))


def padded(feed: Feed, like: Feed, number: float) -> Feed:
    found = {}
    for name, data in feed.items():
        found[name] = np.full(like[name].shape, number if data.dtype.kind == "f" else 0, data.dtype)
        found[name][tuple(map(slice, data.shape))] = data
    return found


def on_one_thread(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def error_of(expected: list[np.ndarray], actual: list[np.ndarray]) -> float:
    return max(distance(want, got[tuple(map(slice, want.shape))]) for want, got in zip(expected, actual, strict=True))


def row(it: Subject, arguments: argparse.Namespace, scratch: Path) -> str:
    (port, data), bounded, plain = next(iter(it.feed.items())), scratch / "bounded.onnx", scratch / "plain.onnx"
    fixed = {name: array.shape for name, array in it.feed.items()}
    free = {name: [-1 if axis in it.axes else size for axis, size in enumerate(fixed[name])] for name in fixed}
    options = {"input_shapes": free, "edits": [Bound(port, axis, data.shape[axis]) for axis in it.axes]}
    report = onnxkit.slim(it.path, bounded, strict=True, **options).report
    onnxkit.slim(it.path, plain, input_shapes=fixed, verify=False)
    original, ours, theirs = (on_one_thread(path) for path in (it.path, bounded, plain))
    added = [given.name for given in ours.get_inputs()][len(it.feed) :]

    def feed_at(sizes: dict[int, int]) -> Feed:
        true = {name: np.array([size], np.int32) for name, size in zip(added, sizes.values(), strict=False)}
        return padded(it.at(sizes), it.feed, np.nan) | true

    rng, errors = np.random.default_rng(0), []
    settings = [dict.fromkeys(it.axes, it.least), {axis: data.shape[axis] for axis in it.axes}]
    for _ in range(_TRIED):
        settings.append({axis: int(rng.choice(range(it.least, data.shape[axis], it.step))) for axis in it.axes})
    for sizes in settings:
        errors.append(error_of(original.run(None, it.at(sizes)), ours.run(None, feed_at(sizes))))
    half = {axis: data.shape[axis] // 2 // it.step * it.step for axis in it.axes}
    plain_error = error_of(original.run(None, it.at(half)), theirs.run(None, padded(it.at(half), it.feed, 0)))
    cells = [f"{max(errors):.0e}", f"{plain_error:.2g}", f"{report.after.nodes}, {len(onnx.load(plain).graph.node)}"]

    if arguments.time:
        feed = feed_at(settings[1])
        runs = [lambda: ours.run(None, feed), lambda: theirs.run(None, it.feed)]
        ours_best, theirs_best = np.min([[*map(seconds, runs)] for _ in range(25)], 0)
        cells.append(f"{ours_best / theirs_best:.2f}")
    if arguments.qnn:
        onnxkit.slim(it.path, bounded, target="qnn", verify=False, **options)
        cells.append(spelled(ask("qnn", bounded, feed_at(half), None, 900)))
    return " | ".join(cells)


def main() -> None:
    names = ["ocr_rec", "ocr_det", "embedder", "wav2vec2", "lstm", "conformer", "vocoder"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for place in ("corpus", "tasks", "folder"):
        parser.add_argument(place, type=Path)
    parser.add_argument("--only", type=lambda text: text.split(","), default=names)
    parser.add_argument("--qnn", action="store_true", help="also load the result for --target qnn there")
    parser.add_argument("--time", action="store_true", help="also give the time over the plain model's")
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(4)
    warnings.simplefilter("ignore")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                cells = row(
                    subject(name, arguments.corpus, arguments.tasks, arguments.folder), arguments, Path(scratch)
                )
            except onnxkit.OnnxkitError as error:
                cells = f"onnxkit fails: {error}"
        print(f"| `{name}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
