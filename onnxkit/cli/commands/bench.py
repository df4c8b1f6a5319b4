"""`onnxkit bench`."""

from __future__ import annotations

import argparse
import json

from onnxkit.cli import console, flags

SUMMARY = "measure the latency of models, which take turns"
EXAMPLES = """examples:
  onnxkit bench model.onnx model.slim.onnx --profile
  onnxkit bench model.onnx --batch 1,8,32 --provider cpu,cuda
  onnxkit bench model.onnx --feed input_ids:1,128        set the other sizes
  onnxkit bench llm/ llm.slim/ --context 128,2000        the time to the first token, and tokens a second
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="the models to run; speed-ups are over the first")
    add("--batch", action="extend", type=sizes, default=[], metavar="1,8", help="the batch sizes to try")
    add(
        "--provider", action="append", default=[], metavar="NAME,NAME", help="onnxruntime's, or openvino (default: cpu)"
    )
    add("--feed", action="append", default=[], help="data or sizes: FILE.npz, NAME:FILE.npy or NAME:2,77")
    flags.add_tokenizer_flag(add)
    add("--context", action="extend", type=sizes, default=[], metavar="128,2000", help="prompt lengths for folders")
    add("--runs", type=int, default=30, metavar="N", help="timed runs of each model (default: 30)")
    add("--warmup", type=int, default=3, metavar="N", help="runs before those, which do not count (default: 3)")
    flags.add_threads_flag(add)
    add("--profile", action="store_true", help="also show the time by op and by node")
    add("--json", action="store_true", help="print JSON")


def sizes(word: str) -> list[int]:
    return [int(part) for part in word.split(",")]


def run(arguments: argparse.Namespace) -> int:
    from onnxkit.api.bench import bench
    from onnxkit.graph.select import split_names

    result = bench(
        arguments.models,
        batch_sizes=arguments.batch,
        providers=split_names(arguments.provider, ()),
        feeds=arguments.feed,
        contexts=arguments.context,
        tokenizer=arguments.tokenizer,
        runs=arguments.runs,
        warmup=arguments.warmup,
        threads=arguments.threads,
        profile=arguments.profile,
    )
    for warning in result.warnings:
        console.say(f"warning: {warning}")
    print(json.dumps(result.to_dict(), indent=2) if arguments.json else result)
    return 0
