"""The flags that stand for the library's options. A flag that is not given is None."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from onnxkit.cli.edit_flags import FLAGS, InOrder, add_edit_flags, parsed
from onnxkit.cli.reporting import add_report_flag


def add_interface_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("inputs and outputs").add_argument
    add("--outputs", action=InOrder, metavar="A,B", help="keep only these outputs; any tensor may be named")
    add("--inputs", action=InOrder, metavar="A,B", help="start the graph at these tensors")
    add("--input-shape", action=InOrder, type=input_shape, metavar="NAME:1,3,224,224", help="set an input's shape")
    add("--dim", action=InOrder, type=dimensions, metavar="NAME=SIZE", help="fix a named dimension")
    add_like_flag(add)
    add("--freeze-initializers", action=InOrder, nargs=0, help="treat inputs with a stored default as constants")
    add_distinct_dims_flag(add)
    add_edit_flags(parser)


def add_like_flag(add: Callable[..., object]) -> None:
    text = "the same module exported at another size, which shows what a freed size changes; may be repeated"
    add("--like", action="append", metavar="OTHER.onnx", help=text)


def add_distinct_dims_flag(add: Callable[..., object]) -> None:
    add("--distinct-dims", action="store_true", default=None, help="do not trust that dimensions of one name are equal")


def add_tokenizer_flag(add: Callable[..., object]) -> None:
    add("--tokenizer", metavar="FILE", help="the tokenizer.json for text (default: the one beside the model)")


def add_threads_flag(add: Callable[..., object]) -> None:
    add("--threads", type=int, metavar="N", help="for each run of a model (default: the runtime's choice)")


def add_external_data_flag(add: Callable[..., object]) -> None:
    add("--external-data", action="store_true", default=None, help="write the weights to OUT.data")


def add_rewrite_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("rewriting").add_argument
    add("--opset", type=int, metavar="N", help="convert to this opset (default: the model's own)")
    add(
        "--target",
        metavar="NAME",
        help="what runs it: onnx (default), onnxruntime, onnxruntime-genai, web, openvino, tensorrt or npu",
    )
    add("--runtime-version", metavar="1.22", help="the onnxruntime that will run it (default: the installed one)")
    add(
        "--spelling",
        dest="spellings",
        action="extend",
        type=spellings,
        metavar="FAMILY=NAME",
        help="write a part of the model in this way, as in attention=unfused; slim --tune finds the fastest",
    )
    add("--skip", action="append", metavar="RULE,RULE", help="leave these rules out; `onnxkit rules` lists them")
    add("--plugin", dest="plugins", action="append", metavar="FILE_OR_MODULE", help="also run the rules defined there")
    add_external_data_flag(add)


def add_precision_flags(parser: argparse.ArgumentParser, has_own_budget: bool = False) -> None:
    add = parser.add_argument_group("precision").add_argument
    add("--fp16", action="store_true", default=None, help="convert to float16, except for what would overflow")
    add("--bf16", action="store_true", default=None, help="convert to bfloat16")
    add(
        "--keep-fp32",
        action="append",
        metavar="A,B",
        help="leave these inputs, outputs, nodes or op types in float32; globs work",
    )
    add("--keep-io-types", action="store_true", default=None, help="leave all inputs and outputs in float32")
    if not has_own_budget:
        add("--max-error", type=float, metavar="E", help="keep nodes in float32 until the error is under E")
        add_metric_flag(add)


def add_metric_flag(add: Callable[..., object]) -> None:
    add(
        "--metric",
        action="append",
        metavar="METRIC",
        help="what --max-error bounds: l2 (default), cosine, top1 or kl; OUTPUT=METRIC is for one, and may be none",
    )


def add_comparison_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("verification")
    add = group.add_argument
    add(
        "--feed",
        dest="feeds",
        action="append",
        metavar="FEED",
        help="data or sizes: FILE.npz, .txt, .jsonl or .wav, a FOLDER of them, NAME:FILE.npy or NAME:2,77",
    )
    add_tokenizer_flag(add)
    add("--rtol", type=float, help="the error allowed, as a share of an output's scale (default: 1e-4 for float32)")
    add("--atol", type=float, help="the absolute error allowed on top of that")
    add("--provider", metavar="NAME", help="cpu (default), another of onnxruntime's such as cuda, or openvino")
    add_threads_flag(add)
    add("--timeout", type=float, metavar="SECONDS", help="for each run of a model with a Loop (default: 30)")
    add(
        "--custom-op-library",
        dest="custom_op_libraries",
        action="append",
        metavar="FILE",
        help="kernels for custom ops",
    )
    return group


def add_verification_flags(parser: argparse.ArgumentParser) -> None:
    add = add_comparison_flags(parser).add_argument
    add("--no-verify", dest="verify", action="store_false", default=None, help="do not run the models")
    add("--verify-edits", action="store_true", default=None, help="check each edit alone, even if the feeds show it")
    add("--strict", action="store_true", default=None, help="fail if the result could not be verified")


def add_surgery_flags(parser: argparse.ArgumentParser) -> None:
    """Those that `merge` and `split` share."""
    add_distinct_dims_flag(parser.add_argument)
    add_external_data_flag(parser.add_argument)
    add_verification_flags(parser)
    add_report_flag(parser, has_brief=True)


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The library options that flags set."""
    from onnxkit.api.options import Options

    found = {item.name: getattr(arguments, item.name, None) for item in fields(Options)}
    found["spellings"] = found["spellings"] and dict(found["spellings"])
    return {name: value for name, value in found.items() if value is not None} | _given_edits(arguments)


def _given_edits(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags that cut the graph and set sizes act together, where the first of them stands."""
    from onnxkit.passes.edit.interface import Interface

    options: dict[str, Any] = {}
    for flag, value in getattr(arguments, "given_edits", ()):
        if flag in FLAGS:
            options.setdefault("edits", []).extend(parsed([(flag, value)]))
            continue
        if options.keys() == {"edits"}:
            options["edits"].append(Interface())
        if flag in ("--outputs", "--inputs"):
            options.setdefault(flag.removeprefix("--"), []).append(value)
        elif flag == "--freeze-initializers":
            options["freeze_initializers"] = True
        else:
            options.setdefault("dims" if flag == "--dim" else "input_shapes", {}).update(value)
    return options


def input_shape(word: str) -> dict[str, list[int | str | None]]:
    name, colon, sizes = word.rpartition(":")
    parts = [part.strip() for part in sizes.split(",")] if sizes else []
    if not colon or not all(part.removeprefix("-").isdecimal() or part.isidentifier() or part == "?" for part in parts):
        raise argparse.ArgumentTypeError(f"expected NAME:1,3,224,224, not {word!r}")
    return {name: [part if part.isidentifier() else None if part == "?" else int(part) for part in parts]}


def dimensions(word: str) -> dict[str, int]:
    pairs = [part.rpartition("=") for part in (word.split(",") if word.count("=") > 1 else [word])]
    if not all(name.strip() and size.strip().isdecimal() for name, _, size in pairs):
        raise argparse.ArgumentTypeError(f"expected NAME=SIZE, such as batch=1, not {word!r}")
    return {name.strip(): int(size) for name, _, size in pairs}


def spellings(argument: str) -> list[tuple[str, str]]:
    pairs = [part.partition("=") for part in argument.split(",")]
    if not all(family.strip() and name.strip() for family, _, name in pairs):
        raise argparse.ArgumentTypeError(f"expected FAMILY=NAME, such as attention=unfused, not {argument!r}")
    return [(family.strip(), name.strip()) for family, _, name in pairs]
