"""Every option, once: its type, default, kind of value, flag and help, and the commands that take it.

A row reads `name: type = group(default, kind, flag, help, commands)`, where the commands default to the group's. After
a change, run `python tools/option_list.py`, which writes `keywords.py` and docs/reference/options.md from this file.
"""

# ruff: noqa: RUF009 (each call makes a field)

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxkit.options import kinds
from onnxkit.options.rows import OptionGroup, OptionRecord, OptionSpec

if TYPE_CHECKING:
    from onnxkit.data.reader import DataSource
    from onnxkit.engines.engine import Engine
    from onnxkit.interop.torch.dynamic_axes import DynamicAxes
    from onnxkit.io.load import ModelSource, PathLike
    from onnxkit.metrics.choice import BudgetSpec, Metrics, MetricSpec
    from onnxkit.passes.edit.input_shapes import Size
    from onnxkit.passes.edit.protocol import ModelEdit
    from onnxkit.rewrite import Rule

COMPRESSING = ("quantize", "prune")
REWRITING = ("slim", *COMPRESSING, "export")
"""The commands that run the rewrite rules."""
EDITING = (*REWRITING, "edit")
WRITING = (*EDITING, "merge", "split")
"""The commands that write a model. They verify it, and they read the settings."""
COMPARING = (*WRITING, "compare")
RUNNING = (*COMPARING, "bench", "debug")
BATCHING = ("slim", *COMPRESSING, "edit")
"""The commands that take several models or folders, and write a result for each."""

GROUPS = (
    _files := OptionGroup("files", BATCHING, has_settings=False),
    _budget := OptionGroup("error budget", COMPRESSING),
    _quantize := OptionGroup("quantisation", ["quantize"]),
    _prune := OptionGroup("pruning", ["prune"]),
    _export := OptionGroup("exporting", ["export"]),
    _compose := OptionGroup("merging and splitting", ["merge", "split"]),
    _bench := OptionGroup("timing", ["bench"], has_settings=False),
    _view := OptionGroup("drawing", ["view"], has_settings=False),
    _interface := OptionGroup("inputs and outputs", EDITING),
    _edits := OptionGroup("edits, made in the order given", EDITING),
    _rewriting := OptionGroup("rewriting", REWRITING),
    _tuning := OptionGroup("tuning", ["slim"], has_settings=False),  # settings must give the same file on each run
    _precision := OptionGroup("precision", REWRITING),
    _running := OptionGroup("running models", RUNNING),
    _verification := OptionGroup("verification", COMPARING),
    _reporting := OptionGroup("reporting", WRITING, has_settings=False),
    _settings := OptionGroup("settings", WRITING, has_settings=False),
)
"""In the order of the help."""

_SEARCH_SPACE = ("prefer", "weights", "activations", "block_sizes")


@dataclass(frozen=True, kw_only=True)
class LibraryOptions(OptionRecord):
    """The options that the library takes as keywords. A list may also be given as a single item or any iterable."""

    external_data: bool = _files(
        False,
        kinds.SWITCH,
        "--external-data",
        "write the weights to a separate file, OUT.data",
        WRITING,
        is_setting=True,
    )

    by_file: Mapping[str, Mapping[str, Any]] = _files(
        {}, kinds.TABLE, "", "for a folder, the keywords that differ for single models, by their file names"
    )

    outputs: Sequence[str] = _interface(
        (), kinds.NAMES, "--outputs A,B", "keep only these outputs; any tensor may be named"
    )
    inputs: Sequence[str] = _interface((), kinds.NAMES, "--inputs A,B", "start the graph at these tensors")
    input_shapes: Mapping[str, Sequence[Size]] = _interface(
        {},
        kinds.INPUT_SHAPES,
        "--input-shape NAME:1,3,224,224",
        "set an input's shape; a size may be a name, or ? to keep it",
        [*EDITING, "inspect"],
        inspect="count FLOPs and memory at this input shape",
    )
    dims: Mapping[str, int] = _interface(
        {},
        kinds.DIMS,
        "--dim NAME=SIZE",
        "fix a named dimension in all inputs",
        [*EDITING, "inspect"],
        inspect="count FLOPs and memory at this size of a named dimension",
    )
    like: Sequence[ModelSource] = _interface(
        (),
        kinds.FILES,
        "--like OTHER.onnx",
        "an export of the same model at another size, which shows what depends on a fixed size that you change",
        [*EDITING, "inspect"],
    )
    freeze_initializers: bool = _interface(
        False, kinds.SWITCH, "--freeze-initializers", "treat inputs that have an initializer as constants"
    )
    distinct_dims: bool = _interface(
        False, kinds.SWITCH, "--distinct-dims", "do not assume that dimensions with the same name are equal", COMPARING
    )
    edits: Sequence[ModelEdit] = _edits((), kinds.OBJECTS, "", "edits from onnxkit.edits", REWRITING)

    opset: int | None = _rewriting(
        None, kinds.INTEGER, "--opset N", "convert to this opset (default: the model's own)", [*EDITING, "rules"]
    )
    target: str = _rewriting(
        "onnx",
        kinds.TEXT,
        "--target NAME",
        "what will run the result: onnx, onnxruntime, onnxruntime-genai, web, webgpu, wasm, npu, qnn, tensorrt, "
        "openvino, opencv, tract, coreml or nnapi. What it lacks is lowered",
        [*REWRITING, "rules", "inspect"],
        inspect="list the nodes that this target would refuse or leave to the CPU",
    )
    engine: str | Engine | None = _rewriting(
        None,
        kinds.TEXT_OR_OBJECT,
        "--engine ENGINE",
        "ask this installed engine, lower what it objects to, and run the result there: webgpu, qnn, tensorrt, "
        "openvino, opencv, tract, or 'COMMAND {}', which must exit with 0 if it takes the file",
        [*REWRITING, "inspect", "debug"],
        debug="the installed engine, or 'COMMAND {}', on which to try the model (default: onnxruntime)",
        inspect="list the nodes that this installed engine, or 'COMMAND {}', refuses or leaves to the CPU",
    )
    engine_timeout: float = _rewriting(
        900,
        kinds.AMOUNT,
        "--engine-timeout SECONDS",
        "the time limit for one load or run in that engine",
        [*REWRITING, "inspect", "debug"],
    )
    lower: Sequence[str] = _rewriting(
        (), kinds.NAMES, "--lower OP,OP", "spell these ops out in others; globs work, as in 'com.microsoft::*'"
    )
    promote_types: bool = _rewriting(
        False, kinds.SWITCH, "--promote-types", "repair operands of mixed types by casting them to the wider one"
    )
    runtime_version: str | None = _rewriting(
        None,
        kinds.TEXT,
        "--runtime-version 1.22",
        "the onnxruntime that will run the result (default: the installed one)",
    )
    spellings: Mapping[str, str] = _rewriting(
        {},
        kinds.SPELLINGS,
        "--spelling FAMILY=NAME",
        "choose among equivalent forms of an op, as in attention=unfused; slim --tune finds the fastest",
    )
    rules: Sequence[Rule] | None = _rewriting(
        None, kinds.OBJECTS, "", "the rules to run (default: onnxkit.DEFAULT_RULES)"
    )
    skip: Sequence[str] = _rewriting(
        (), kinds.NAMES, "--skip RULE,RULE", "do not run these rules; `onnxkit rules` lists them"
    )
    plugins: Sequence[PathLike] = _rewriting(
        (),
        kinds.PLUGINS,
        "--plugin FILE_OR_MODULE",
        "also run the rules that this Python file or module defines",
        [*REWRITING, "rules"],
        rules="list or explain the rules that this Python file or module defines",
    )
    tune: bool = _tuning(
        False, kinds.SWITCH, "--tune", "time equivalent forms of ops on this machine, and keep the fastest"
    )

    fp16: bool = _precision(
        False, kinds.SWITCH, "--fp16", "convert to float16, except for what would overflow", excludes=["bf16"]
    )
    bf16: bool = _precision(False, kinds.SWITCH, "--bf16", "convert to bfloat16")
    fp32: bool = _precision(
        False, kinds.SWITCH, "--fp32", "convert a float16, bfloat16 or double model to float32, before all else"
    )
    keep_fp32: Sequence[str] = _precision(
        (), kinds.NAMES, "--keep-fp32 A,B", "leave these inputs, outputs, nodes or op types in float32; globs work"
    )
    keep_io_types: bool = _precision(
        False, kinds.SWITCH, "--keep-io-types", "leave all inputs and outputs in the types that they have"
    )

    calibration: Sequence[DataSource] | None = _budget(
        None, kinds.DATA, "--calibration DATA", "samples of the model's real inputs, in any form that --feed takes"
    )
    max_error: BudgetSpec | None = _budget(
        None,
        kinds.BUDGETS,
        "--max-error E",
        "the error allowed in the outputs (default: by the metric, 0.05 for l2); OUTPUT=E is for one output",
        [*REWRITING, "compare"],
        slim="with --fp16 or --bf16, keep nodes in float32 until the error is under E",
        export="with --fp16 or --bf16, keep nodes in float32 until the error is under E",
        compare="allow this error, in place of a tolerance for each element",
    )
    metric: MetricSpec | Metrics | None = _budget(
        None,
        kinds.METRICS,
        "--metric METRIC",
        "how the error is measured: l2 (default), cosine, top1, kl, detections, spectral or ranking; "
        "OUTPUT=METRIC is for one output, and OUTPUT=none ignores it",
        [*REWRITING, "compare"],
    )
    exclude: Sequence[str] = _budget(
        (), kinds.NAMES, "--exclude A,B", "leave these layers or op types as they are; globs work"
    )
    plan: PathLike | Mapping[str, Any] | None = _budget(
        None,
        kinds.FILE,
        "--plan FILE",
        "apply a saved plan, with no search",
        excludes=["scheme", "flops", *_SEARCH_SPACE],
    )
    save_plan: PathLike | None = _budget(
        None, kinds.FILE, "--save-plan FILE", "write the choice for each layer as JSON"
    )

    prefer: str | None = _quantize(
        None, kinds.TEXT, "--prefer {size,speed}", "what to spend the budget on (default: speed, then size)"
    )
    weights: Sequence[str | int] | None = _quantize(
        None, kinds.CHOICES, "--weights 8,4", "the bit widths that weights may have"
    )
    activations: Sequence[str | int] | None = _quantize(
        None,
        kinds.CHOICES,
        "--activations KINDS",
        "how activations may be quantised: float (not at all), dynamic, static",
    )
    block_sizes: Sequence[str | int] | None = _quantize(
        None, kinds.CHOICES, "--block-sizes SIZES", "how many weights may share a scale: channel, 32, 64, 128, 256, 512"
    )
    scheme: str | None = _quantize(
        None,
        kinds.TEXT,
        "--scheme SCHEME",
        "quantise every layer in this way, such as int4/32/float, with no search",
        excludes=_SEARCH_SPACE,
    )
    variants: Sequence[str] = _quantize(
        (),
        kinds.NAMES,
        "--variants KINDS",
        "write each model of a folder in these types, named as transformers.js loads them: fp16, q8, q4, q4f16",
        excludes=["scheme", "plan", "save_plan", "weights", "fp16", "bf16"],
    )
    prune: bool = _quantize(
        False, kinds.SWITCH, "--prune", "first remove heads, neurons and channels, within the same budget"
    )
    flops: float | None = _prune(None, kinds.NUMBER, "--flops SHARE", "keep this share of the FLOPs, with no search")

    method: str | None = _export(None, kinds.TEXT, "--method NAME", "export this method (default: forward)")
    dynamic_axes: DynamicAxes | None = _export(
        None, kinds.AXES, "--axis INPUT:0=batch,1=length", "make these axes of an input dynamic, with these names"
    )
    input_names: Sequence[str] | None = _export(None, kinds.WORDS, "--input-names A,B", "the names of the inputs")
    output_names: Sequence[str] | None = _export(None, kinds.WORDS, "--output-names A,B", "the names of the outputs")

    connect: Mapping[str, str] | Iterable[tuple[str, str]] = _compose(
        (), kinds.CONNECTIONS, "--connect OUT=IN", "feed an output to an input of a later model", ["merge"]
    )
    at: Sequence[str] = _compose(
        (),
        kinds.NAMES,
        "--at A,B",
        "end a part at these tensors; repeat it for more parts",
        ["split"],
        excludes=["max_size"],
    )
    max_size: int | str | None = _compose(
        None, kinds.BYTES, "--max-size SIZE", "the largest size of a part, such as 1.5GB", ["split"]
    )

    batch_sizes: Sequence[int] = _bench((), kinds.INTEGERS, "--batch 1,8", "the batch sizes to time")
    contexts: Sequence[int] = _bench(
        (), kinds.INTEGERS, "--context 128,2000", "the prompt lengths, for generative models"
    )
    providers: Sequence[str] = _bench(
        (),
        kinds.WORDS,
        "--provider NAME,NAME",
        "what to time in: onnxruntime's execution providers, webgpu, qnn, openvino, opencv or tract (default: cpu)",
    )
    runs: int = _bench(30, kinds.INTEGER, "--runs N", "timed runs of each model")
    warmup: int = _bench(3, kinds.INTEGER, "--warmup N", "untimed runs before those")
    profile: bool = _bench(False, kinds.SWITCH, "--profile", "also show the time by op and by node")

    around: str | None = _view(
        None, kinds.TEXT, "--around NAME", "draw only the neighbourhood of this node or tensor; globs work"
    )
    steps: int = _view(4, kinds.INTEGER, "--steps N", "how many edges the neighbourhood reaches")
    fold: bool = _view(True, kinds.SWITCH, "--no-fold", "draw every repeated block, and not only the first")

    feeds: Sequence[DataSource] = _running(
        (),
        kinds.DATA,
        "--feed DATA",
        "the input data: arrays, images, text or sound, a folder of them, NAME:FILE.npy, or a shape as NAME:2,77 "
        "(default: random)",
    )
    tokenizer: PathLike | None = _running(
        None, kinds.FILE, "--tokenizer FILE", "the tokenizer.json for text (default: the one beside the model)"
    )
    provider: str | None = _running(
        None,
        kinds.TEXT,
        "--provider NAME",
        "an execution provider of onnxruntime, such as cuda, or another engine that can run (default: cpu)",
        [*COMPARING, "debug"],
    )
    threads: int | None = _running(
        None, kinds.COUNT, "--threads N", "the threads for each run of a model (default: the runtime's choice)"
    )
    timeout: float | None = _running(
        None,
        kinds.AMOUNT,
        "--timeout SECONDS",
        "the time limit for one run of a model with a Loop (default: 30)",
        [*COMPARING, "debug"],
    )
    custom_op_libraries: Sequence[PathLike] = _running(
        (), kinds.FILES, "--custom-op-library FILE", "load onnxruntime kernels for custom ops", [*COMPARING, "debug"]
    )

    rtol: float | None = _verification(
        None,
        kinds.AMOUNT,
        "--rtol R",
        "the error allowed, relative to an output's largest value (default: 1e-4 for float32)",
        [*COMPARING, "debug"],
        debug="the error allowed, relative to an output's largest value (default: 1e-3 for float32)",
    )
    atol: float | None = _verification(
        None, kinds.AMOUNT, "--atol A", "the absolute error allowed on top of --rtol", [*COMPARING, "debug"]
    )
    layers: bool = _verification(
        False,
        kinds.SWITCH,
        "--layers",
        "also compare the inner tensors that have the same name in both",
        ["compare", "debug"],
        is_setting=False,
        debug="also measure the error of each tensor, as --report does",
    )
    remedy: bool = _verification(
        True, kinds.SWITCH, "--no-remedy", "do not try what avoids the fault, which loads whole models", ["debug"]
    )
    verify: bool = _verification(True, kinds.SWITCH, "--no-verify", "do not run the models to compare them", WRITING)
    verify_edits: bool = _verification(
        False,
        kinds.SWITCH,
        "--verify-edits",
        "check each rewrite on its own, even where the input data covers it",
        WRITING,
        excludes=["verify"],
    )
    strict: bool = _verification(
        False, kinds.SWITCH, "--strict", "fail if the result could not be verified", excludes=["verify"]
    )


@dataclass(frozen=True, kw_only=True)
class CommandLineOptions(OptionRecord):
    """The options that only the command has: where results go, and what it prints."""

    output: Path | None = _files(
        None,
        kinds.FILE,
        "-o --output OUT",
        "where to write",
        [*WRITING, "view", "debug"],
        required_by=["merge", "split"],
        excludes=["in_place", "check"],
        slim="where to write (default: MODEL.slim.onnx)",
        quantize="where to write (default: MODEL.quant.onnx)",
        prune="where to write (default: MODEL.pruned.onnx)",
        edit="where to write (default: MODEL.edit.onnx)",
        export="where to write (default: FILE.onnx or NAME.onnx)",
        debug="write the smallest model that shows the fault, with its feed as an .npz file beside it",
        split="the folder for the parts",
        view="an .html, .svg or .dot file (default: MODEL.html)",
    )
    in_place: bool = _files(
        False, kinds.SWITCH, "--in-place", "replace each model, unless it is slim already", ["slim"], excludes=["check"]
    )
    check: bool = _files(False, kinds.SWITCH, "--check", "write nothing, and exit 1 if a model would change", ["slim"])
    jobs: int = _files(1, kinds.COUNT, "--jobs N", "work on this many models at once")
    cache: Path | None = _files(
        None, kinds.FILE, "--cache DIR", "with --check or --in-place, skip files that were slim before", ["slim"]
    )
    skip_lfs_pointers: bool = _files(
        False, kinds.SWITCH, "--skip-lfs-pointers", "skip Git LFS files that were never fetched"
    )
    example: Path | None = _export(
        None,
        kinds.FILE,
        "--example FILE.npz",
        "example inputs by parameter name (default: those in the .pt2 file)",
        is_setting=False,
    )
    explain: str | None = _rewriting(
        None,
        kinds.TEXT,
        "--explain MODEL",
        "run the rules as slim would, and say why each near match failed",
        ["rules"],
        is_setting=False,
    )
    save_spellings: Path | None = _tuning(
        None, kinds.FILE, "--save-spellings FILE", "add what --tune finds to this settings file"
    )

    report: Path | None = _reporting(
        None, kinds.FILE, "--report FILE", "also write the report to a .json or .html file", [*COMPARING, "debug"]
    )
    brief: bool = _reporting(False, kinds.SWITCH, "--brief", "print one line for each model, and no table")
    verbose: bool = _reporting(False, kinds.SWITCH, "--verbose", "say which nodes were left alone, and why", REWRITING)
    json: bool = _reporting(
        False,
        kinds.SWITCH,
        "--json",
        "print JSON",
        ["inspect", "bench", "diff"],
        excludes=["csv", "text"],
        inspect="print JSON: an object, or a list of them for several models",
        diff="print JSON, with every change",
    )
    csv: bool = _reporting(
        False, kinds.SWITCH, "--csv", "print CSV, with a row per node", ["inspect"], excludes=["text"]
    )
    text: bool = _reporting(
        False, kinds.SWITCH, "--text", "print every node, and a hash of each weight, as for git diff", ["inspect"]
    )

    config: Path | None = _settings(
        None,
        kinds.FILE,
        "--config FILE",
        "apply this settings file, with its top-level keys (default: the nearest onnxkit.toml or pyproject.toml)",
        excludes=["no_config"],
    )
    no_config: bool = _settings(False, kinds.SWITCH, "--no-config", "read no settings file")


@dataclass(frozen=True, kw_only=True)
class _EditOptions(OptionRecord):
    """The flags and settings that each stand for the class in `onnxkit.edits` whose `name` is the flag."""

    dynamic: None = _edits(None, kinds.EDIT_AT, "--dynamic NAME:AXIS=DIM", "make a fixed axis of an input dynamic")
    bound: None = _edits(
        None,
        kinds.EDIT,
        "--bound INPUT:AXIS=MOST",
        "fix a dynamic size at its largest, and add an input for the true one; also DIM=MOST, and then ,per-row",
    )
    rename: None = _edits(None, kinds.EDIT, "--rename OLD=NEW", "rename a tensor")
    rename_dim: None = _edits(None, kinds.EDIT, "--rename-dim OLD=NEW", "rename a dimension")
    set_input: None = _edits(
        None, kinds.EDIT, "--set-input NAME=VALUE", "make an input a constant: a number, a list or an .npy file"
    )
    add_outputs: None = _edits(None, kinds.EDIT, "--add-outputs A,B", "also return these tensors; globs work")
    drop_outputs: None = _edits(None, kinds.EDIT, "--drop-outputs A,B", "remove these outputs; globs work")
    io_type: None = _edits(
        None, kinds.EDIT, "--io-type NAME=TYPE", "give an input or an output another type, such as int32"
    )
    layout: None = _edits(
        None, kinds.EDIT, "--layout NAME=nhwc", "put the channels of an input or an output last (nhwc) or first (nchw)"
    )
    image_input: None = _edits(
        None,
        kinds.EDIT_AT,
        "--image-input NAME:STEPS",
        "take uint8 NHWC pixels, and preprocess them: mean=R/G/B, std=, scale=, bgr, resize, crop, letterbox",
    )
    append: None = _edits(
        None,
        kinds.EDIT_AT,
        "--append OUTPUT:STEP",
        "postprocess an output: softmax, sigmoid, argmax, topk=5, l2norm, mean-pool=MASK, last-token or nms",
    )
    replace: None = _edits(
        None,
        kinds.EDIT,
        "--replace INS:OUTS=DOMAIN.Op",
        "replace the nodes between these tensors with one node; attributes may follow as :NAME=VALUE,..",
    )
    remove: None = _edits(None, kinds.EDIT, "--remove NODE", "remove a node, and connect its input to its readers")
    set_attribute: None = _edits(None, kinds.EDIT_AT, "--set-attribute NODE:NAME=VALUE", "change an attribute")
    set_weight: None = _edits(
        None, kinds.EDIT, "--set-weight NAME=VALUE", "change a weight: a number, a list or an .npy file"
    )
    metadata: None = _edits(None, kinds.EDIT, "--metadata KEY=VALUE", "set an entry of the model's metadata")
    strip: bool = _edits(
        False,
        kinds.SWITCH,
        "--strip",
        "drop doc strings, inner shapes, and the stack traces and paths that exporters leave in",
    )


COMMAND_LINE = CommandLineOptions.rows()
KEYWORDS = LibraryOptions.rows()
EDITS = _EditOptions.rows()
OPTIONS = COMMAND_LINE | KEYWORDS | EDITS

INTERFACE = ("outputs", "inputs", "input_shapes", "dims", "freeze_initializers")
"""The options that cut the graph and set sizes. They act together, where the first of them stands among the edits."""
EDITS_OF_EDIT = (*INTERFACE, "opset")
"""For `edit`, each of these is an edit of its own, so the library takes them in its list and not as keywords."""
FOR_WHOLE_FOLDER = ("calibration", "plan", "save_plan", "variants")
"""The options that `by_file` cannot change."""
_ONLY_FLAGS = {"edit": EDITS_OF_EDIT, "compare": ("strict",)}
"""The library's `compare` returns its verdict and never raises it, so `--strict` sets only the exit code."""


def options_of(command: str) -> list[OptionSpec]:
    return [option for option in OPTIONS.values() if command in option.commands]


def keywords_of(command: str) -> list[str]:
    """The options that the library's function of this name takes."""
    only_flags = _ONLY_FLAGS.get(command, ())
    return [name for name, option in KEYWORDS.items() if command in option.commands and name not in only_flags]
