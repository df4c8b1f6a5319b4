"""Exports tiny transformers of many families, and checks that every attention block fuses and verifies.

    python tests/support/families.py FOLDER [FAMILY ...]

Each family is exported by both of torch's exporters, with eager and with SDPA attention, and kept in FOLDER.
Needs torch, onnxscript and transformers, and downloads nothing.
"""

import argparse
import contextlib
import io
import itertools
import sys
import warnings
from pathlib import Path

import numpy as np

import onnxkit

_TEXT = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
_DECODER = {**_TEXT, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
_SEQ2SEQ = {"vocab_size": 99, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 48}
_SEQ2SEQ |= {"decoder_ffn_dim": 48, "encoder_attention_heads": 4, "decoder_attention_heads": 4}
_SPEECH = {"conv_dim": (8, 8), "conv_stride": (4, 4), "conv_kernel": (8, 8), "num_conv_pos_embeddings": 8}

FAMILIES = {
    "roberta": ("text", _TEXT),
    "distilbert": ("text", {"vocab_size": 99, "dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48}),
    "mpnet": ("text", _TEXT),
    "opt": ("text", {**_TEXT, "ffn_dim": 48, "word_embed_proj_dim": 32}),
    "bloom": ("text", {"vocab_size": 99, "hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "gpt_neox": ("text", {**_TEXT, "hidden_size": 64}),
    "gptj": ("text", {"vocab_size": 99, "n_embd": 32, "n_layer": 2, "n_head": 4, "rotary_dim": 4}),
    "falcon": ("text", {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}),
    "qwen3": ("text", _DECODER),
    "gemma2": ("text", {**_DECODER, "sliding_window": 4, "query_pre_attn_scalar": 8}),
    "t5": ("seq2seq", {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}),
    "bart": ("seq2seq", _SEQ2SEQ),
    "swin": (
        "image",
        {"image_size": 32, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 4], "window_size": 4},
    ),
    "dinov2": (
        "image",
        {"image_size": 32, "patch_size": 8, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4},
    ),
    "wav2vec2": ("audio", {**_TEXT, **_SPEECH, "num_conv_pos_embedding_groups": 2}),
    "torch": ("native", {}),
}
_AXES = {
    "input_ids": {0: "batch", 1: "length"},
    "attention_mask": {0: "batch", 1: "length"},
    "decoder_input_ids": {0: "batch", 1: "target"},
    "pixel_values": {0: "batch"},
    "input_values": {0: "batch", 1: "samples"},
    "source": {0: "length", 1: "batch"},
    "target": {0: "target", 1: "batch"},
}


def example(kind, batch, length):
    """Inputs whose masks have left padding and a hole."""
    rng = np.random.default_rng(length)
    mask = np.ones((batch, length), np.int64)
    mask[-1, :2] = mask[0, -2] = 0
    text = {"input_ids": rng.integers(3, 99, (batch, length)), "attention_mask": mask}
    return {
        "text": text,
        "seq2seq": {**text, "decoder_input_ids": rng.integers(3, 99, (batch, length - 2))},
        "image": {"pixel_values": rng.standard_normal((batch, 3, 32, 32), np.float32)},
        "audio": {"input_values": rng.standard_normal((batch, 60 * length), np.float32)},
        "native": {
            name: rng.standard_normal((size, batch, 32), np.float32)
            for name, size in (("source", length), ("target", length - 2))
        },
    }[kind]


def build(family, attention):
    import torch
    import transformers

    kind, settings = FAMILIES[family]
    torch.manual_seed(0)
    if kind == "native":
        if attention == "eager":
            raise ValueError("torch's own Transformer has no eager attention")
        inner = torch.nn.Transformer(32, 4, 1, 1, 48)
    else:
        config = transformers.AutoConfig.for_model(family, **settings, use_cache=False, initializer_range=0.2)
        inner = transformers.AutoModel.from_config(config, attn_implementation=attention)
    names = list(example(kind, 2, 7))

    class LastState(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = inner

        def forward(self, *arguments):
            if kind == "native":
                return self.inner(*arguments)
            return self.inner(**dict(zip(names, arguments, strict=True))).last_hidden_state

    return LastState()


def export(module, feed, path, dynamo):
    import torch

    arguments, axes = tuple(map(torch.from_numpy, feed.values())), [_AXES[name] for name in feed]
    dynamic = {"dynamic_shapes": (tuple(axes),)} if dynamo else {"dynamic_axes": dict(zip(feed, axes, strict=True))}
    with contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(
            module.eval(),
            arguments,
            path,
            input_names=list(feed),
            dynamo=dynamo,
            opset_version=18 if dynamo else 17,
            external_data=False,
            **dynamic,
        )


def check(path, kind):
    """A line of results, and whether all is well."""
    feeds = [example(kind, 2, 7), example(kind, 3, 10)]
    cells, passed = [], True
    for options in ({}, {"opset": 23}, {"target": "onnxruntime"}):
        report = onnxkit.slim(path, feeds=feeds, **options).report
        blocks, left = report.before.op_counts.get("Softmax", 0), report.after.op_counts.get("Softmax", 0)
        passed &= report.verification.status == "passed" and not (options and left)
        cells.append(
            f"{report.after.nodes:4} nodes"
            + (f", {blocks - left}/{blocks} fused" if options else "")
            + f", {report.verification.status}"
        )
    reasons = {refusal.reason for refusal in report.refusals if refusal.rule == "fuse_attention"}
    return f"{report.before.nodes:5} -> " + " | ".join([*cells, *reasons]), passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    results = []
    for family, attention, exporter in itertools.product(arguments.families, ("eager", "sdpa"), ("script", "dynamo")):
        path, kind = arguments.folder / f"{family}-{attention}-{exporter}.onnx", FAMILIES[family][0]
        if not path.exists():
            try:
                export(build(family, attention), example(kind, 2, 7), path, dynamo=exporter == "dynamo")
            except (ValueError, RuntimeError) as error:
                print(f"{path.stem:24} cannot be exported: {str(error).splitlines()[0][:80]}", flush=True)
                continue
        try:
            line, passed = check(path, kind)
        except onnxkit.OnnxkitError as error:
            line, passed = str(error), False
        results.append(passed)
        print(f"{path.stem:24}{line}", flush=True)
    print(f"{sum(results)} of {len(results)} exports fuse wholly and verify")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
