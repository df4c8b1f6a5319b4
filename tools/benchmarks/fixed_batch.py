"""Exports five models with a fixed batch of 1, by both torch exporters, and gives them their batch back.

python tools/benchmarks fixed_batch FOLDER [--models vit,gpt2]
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import onnxruntime

import onnxkit

TEXT = {"input_ids": (5, 20000, [32]), "attention_mask": (1, 2, [32])}
MODELS = {
    "resnet": ("AutoModelForImageClassification", "microsoft/resnet-50", {"pixel_values": [3, 224, 224]}),
    "vit": ("AutoModelForImageClassification", "google/vit-base-patch16-224", {"pixel_values": [3, 224, 224]}),
    "minilm": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", TEXT),
    "gpt2": ("AutoModelForCausalLM", "distilbert/distilgpt2", TEXT),
    "whisper": (
        "WhisperModel",
        "openai/whisper-tiny",
        {"input_features": [80, 3000], "decoder_input_ids": (5, 20000, [12])},
    ),
}


def feed_for(name, batch):
    rng, feed = np.random.default_rng(batch), {}
    for key, kind in MODELS[name][2].items():
        is_float = isinstance(kind, list)
        feed[key] = rng.standard_normal([batch, *kind], "f") if is_float else rng.integers(*kind[:2], [batch, *kind[2]])
    if "attention_mask" in feed:
        feed["attention_mask"][-1, 20:] = 0
    return feed


def export(name, path, dynamo):
    import torch
    import transformers

    kind, repository, inputs = MODELS[name]

    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = getattr(transformers, kind).from_pretrained(repository)

        def forward(self, *tensors):
            settings = {"use_cache": False} if name in ("gpt2", "whisper") else {}
            if name == "whisper":
                settings["decoder_attention_mask"] = torch.ones_like(tensors[1])
            return self.model(**dict(zip(inputs, tensors, strict=True)), **settings)[0]

    example = tuple(map(torch.from_numpy, feed_for(name, 1).values()))
    path.parent.mkdir(parents=True, exist_ok=True)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        names = {"input_names": list(inputs), "output_names": ["result"]}
        torch.onnx.export(Positional().eval(), example, path, opset_version=18, dynamo=dynamo, verbose=False, **names)


def row_error(name, fixed, freed):
    feed, alone = feed_for(name, 3), onnxruntime.InferenceSession(fixed)
    want = np.concatenate([alone.run(None, {key: it[[row]] for key, it in feed.items()})[0] for row in range(3)])
    return np.abs(onnxruntime.InferenceSession(freed).run(None, feed)[0] - want).max() / np.abs(want).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", default=",".join(MODELS), help="only these, separated by commas")
    parser.add_argument("--export-only", action="store_true")
    arguments = parser.parse_args()
    print("| Model | Exporter | Slimmed first | Verdict | Error of the rows | Time |\n|---|---|---|---|--:|--:|")
    for name in arguments.models.split(","):
        for exporter in ("TorchScript", "dynamo"):
            source = arguments.folder / f"{name}-{exporter}" / "model.onnx"
            if not source.exists():
                export(name, source, dynamo=exporter == "dynamo")
                onnxkit.slim(source, source.with_name("slim.onnx"), verify=False)
            for path in () if arguments.export_only else (source, source.with_name("slim.onnx")):
                edits = [onnxkit.edits.Dynamic(key, 0, "batch") for key in MODELS[name][2]]
                started, freed = time.perf_counter(), arguments.folder / "freed.onnx"
                status = onnxkit.edit(path, edits, freed).report.verification.status
                seconds, slimmed = time.perf_counter() - started, "no" if path == source else "yes"
                error = row_error(name, source, freed)
                print(f"| `{name}` | {exporter} | {slimmed} | {status} | {error:.1e} | {seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
