"""What a model consists of and what it costs, without reading its weights."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Unpack

import onnx_ir as ir

from onnxkit.analysis.flops import flops, shape_at
from onnxkit.api.options import Options
from onnxkit.api.sources import executable_of, summary_of
from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.io.folder import ModelFolder, folder_at
from onnxkit.io.load import load
from onnxkit.options.keywords import InspectKeywords
from onnxkit.passes.edit.interface import fix_shapes
from onnxkit.report import table
from onnxkit.report.section import Section
from onnxkit.report.summary import Summary
from onnxkit.report.weights import WeightSummary, stored_tensors, type_name
from onnxkit.shapes.annotate import annotate
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Sizes
from onnxkit.targets.onnxruntime import ONNX
from onnxkit.terminal import printable
from onnxkit.verify.checker import check
from onnxkit.verify.feeds.size_solver import SizeSolver

if TYPE_CHECKING:
    from onnxkit.passes.legalize.adviser import Adviser

FORMAT_VERSION = 1
_MOST_TENSORS = 5
_MOST_SHAPES = 3
_SMALLEST_FEED = 2
"""The one among verification's feeds that has a batch of one."""


@dataclass(frozen=True)
class NodeRow:
    graph: str
    """Empty for the main graph."""
    name: str
    op: str
    inputs: str
    outputs: str
    output_types: str
    parameters: int
    """The elements of the constants that it reads."""
    flops: int | None


@dataclass(frozen=True, kw_only=True)
class Inspection(Summary):
    producer: str
    parameters: int
    """The elements of all stored tensors."""
    flops: int
    """Of products and convolutions, with each subgraph counted once."""
    flops_at: dict[str, list[int] | None]
    """The shapes taken for dynamic inputs."""
    peak_bytes: int
    """The most that a run's tensors take at once, at those shapes and without the weights."""
    uncounted_nodes: int
    """Products and convolutions of unknown size, or inside functions."""
    largest_tensors: list[WeightSummary]
    checker_error: str | None
    node_rows: list[NodeRow] = field(repr=False)
    target: Section | None = field(default=None, repr=False)
    """What the target or the engine makes of the model, if one was named."""
    files: dict[str, Inspection] = field(default_factory=dict, repr=False)
    """For a folder, of which the rest is the total."""

    def __str__(self) -> str:
        return side_by_side({"": self})

    def to_dict(self) -> dict[str, Any]:
        found = {item.name: getattr(self, item.name) for item in fields(self) if item.name != "node_rows"}
        for name in ("inputs", "outputs", "largest_tensors"):
            found[name] = [*map(asdict, found[name])]
        found["files"] = {name: file.to_dict() for name, file in self.files.items()}
        found["target"] = self.target and self.target.data
        return {"format_version": FORMAT_VERSION, **found, "checker_passed": self.checker_error is None}


def inspect(model: Any, **options: Unpack[InspectKeywords]) -> Inspection:
    """Summarise a model or a folder. `input_shapes` and `dims` set the sizes for FLOPs and memory.

    `like` is as for `slim`. With a `target` or an `engine`, it lists the nodes that are illegal there.
    """
    folder = folder_at(model)
    if options.get("like") and (folder is not None or not options.get("input_shapes")):
        raise OptionError("--like needs one model and --input-shape")
    settings = Options.of("inspect", options)
    adviser = None
    if settings.chosen_engine is not None:
        from onnxkit.passes.legalize.adviser import Adviser

        adviser = Adviser(settings.chosen_engine, checks_numbers=True)
    return _inspect_model(model, settings, adviser) if folder is None else _inspect_folder(folder, settings, adviser)


def _inspect_model(model: Any, settings: Options, adviser: Adviser | None) -> Inspection:
    input_shapes, dims, like = settings.input_shapes, settings.dims, settings.like
    with walk.collector_paused():
        executable = executable_of(model)
        copy, summary = executable.model, summary_of(executable)
        fault, weights = check(copy).first, list(stored_tensors(copy))
        dynamic = [
            value for value in walk.required_inputs(copy) if value.shape is not None and _is_dynamic(value.shape)
        ]
        if input_shapes or dims:
            fix_shapes(copy, input_shapes, dims, like=like)
        target = _outlook(copy, settings, adviser)
        facts = Facts(copy.graph)
        annotate(facts)
        solver = SizeSolver(copy, facts)
        sizes = next(solver.candidates(_SMALLEST_FEED, {}), {})
        rows = list(_rows(copy, facts, sizes))
    largest = heapq.nlargest(_MOST_TENSORS, weights, key=lambda named: named[1].nbytes)
    return Inspection(
        **vars(summary),
        producer=" ".join(filter(None, (copy.producer_name, copy.producer_version))),
        parameters=sum(tensor.size for _, tensor in weights),
        flops=sum(row.flops or 0 for row in rows),
        flops_at={value.name or "": shape_at(facts, value, sizes) for value in dynamic},
        peak_bytes=solver.memory.peak_bytes(sizes),
        uncounted_nodes=sum(row.flops is None for row in rows),
        largest_tensors=[WeightSummary.of(*named) for named in largest],
        checker_error=fault,
        node_rows=rows,
        target=target,
    )


def _outlook(model: ir.Model, settings: Options, adviser: Adviser | None) -> Section | None:
    if adviser is None and settings.target == ONNX.name:
        return None
    from onnxkit.passes.legalize.outlook import outlook

    return outlook(model, settings.settings(), adviser, settings.conditions())


def _inspect_folder(folder: ModelFolder, settings: Options, adviser: Adviser | None) -> Inspection:
    """A size applies to the models that have it, and is an error if none does."""
    known: dict[str, set[object]] = {}
    for name in folder.names:
        ports = Summary.of(load(folder.root / name), 0).inputs
        known[name] = {port.name for port in ports} | {size for port in ports for size in port.shape or ()}
    known_anywhere = set().union(*known.values())

    def share(given: Mapping[str, Any], name: str) -> dict[str, Any]:
        return {key: size for key, size in given.items() if key in known[name] or key not in known_anywhere}

    files = {}
    for name in folder.names:
        own = replace(settings, input_shapes=share(settings.input_shapes, name), dims=share(settings.dims, name))
        files[name] = _inspect_model(folder.root / name, own, adviser)
    parts = list(files.values())
    largest = (
        replace(weight, name=f"{name}: {weight.name}")
        for name, file in files.items()
        for weight in file.largest_tensors
    )
    return Inspection(
        **vars(replace(Summary.total(parts), inputs=[], outputs=[])),
        parameters=sum(part.parameters for part in parts),
        flops=sum(part.flops for part in parts),
        peak_bytes=max(part.peak_bytes for part in parts),
        uncounted_nodes=sum(part.uncounted_nodes for part in parts),
        producer=", ".join(dict.fromkeys(filter(None, (part.producer for part in parts)))),
        flops_at={},
        largest_tensors=heapq.nlargest(_MOST_TENSORS, largest, key=lambda weight: weight.size_bytes),
        checker_error=next(
            (f"{name}: {file.checker_error}" for name, file in files.items() if file.checker_error), None
        ),
        node_rows=[row for part in parts for row in part.node_rows],
        files=files,
    )


def _is_dynamic(shape: ir.Shape) -> bool:
    return not all(isinstance(size, int) and size >= 0 for size in shape)


def _rows(model: ir.Model, main: Facts, sizes: Sizes) -> Iterator[NodeRow]:
    functions = model.functions.values()
    roots = [("", main), *((function.name, Facts(function.graph, is_function=True)) for function in functions)]
    elements = {name: tensor.size for name, tensor in stored_tensors(model)}
    for place, facts in roots:
        for node in (node for node in walk.nodes(facts.root) if walk.op_name(node) != "Constant"):
            inputs = ["" if value is None else value.name or "" for value in node.inputs]
            owner = facts.owners.get(node.graph) if node.graph is not None else None
            yield NodeRow(
                graph=place if owner is None else walk.describe(owner),
                name=node.name or "",
                op=walk.op_name(node),
                inputs="; ".join(inputs),
                outputs="; ".join(value.name or "" for value in node.outputs),
                output_types="; ".join(map(_spell_type, node.outputs)),
                parameters=sum(elements.get(name, 0) for name in set(inputs)),
                flops=flops(node, facts, sizes),
            )


def _spell_type(value: ir.Value) -> str:
    sizes = ", ".join(str(size if isinstance(size, int) else size.value or "?") for size in value.shape or ())
    return type_name(value.dtype or -1) + ("" if value.shape is None else f"[{sizes}]")


def side_by_side(inspections: Mapping[str, Inspection]) -> str:
    models = list(inspections.values())

    def row(label: str, spell: Any) -> list[str]:
        return [label, *(str(spell(model)) for model in models)]

    ops = sorted({op for model in models for op in model.op_counts})
    rows = [
        row("producer", lambda model: model.producer or "-"),
        row("IR version", lambda model: model.ir_version),
        row("opset", table.spell_opsets),
        row("non-standard domains", lambda model: ", ".join(model.nonstandard_domains) or "-"),
        table.RULE,
        *([op, *(str(model.op_counts.get(op, 0)) for model in models)] for op in ops),
        *([table.RULE] if ops else []),
        row("nodes", lambda model: model.nodes),
        row("parameters", lambda model: f"{model.parameters:,}"),
        row("size", lambda model: table.spell_bytes(model.size_bytes)),
        row("FLOPs", lambda model: _spell_flops(model)),
        row("peak memory", lambda model: table.spell_bytes(model.peak_bytes)),
        row("checker", lambda model: "failed" if model.checker_error else "passed"),
    ]
    parts = [table.interface(models, list(inspections)), table.grid(["", *inspections], rows)]
    for name, model in inspections.items():
        parts += _details(f"{name}: " if len(models) > 1 else "", model)
    return "\n\n".join(filter(None, parts))


def _spell_flops(model: Inspection) -> str:
    count = table.spell_count(model.flops)
    return f"at least {count}" if model.uncounted_nodes else count


def _details(prefix: str, model: Inspection) -> Iterator[str]:
    if model.files:
        rows = [
            [
                name,
                str(row.nodes),
                f"{row.parameters:,}",
                table.spell_bytes(row.size_bytes),
                table.spell_count(row.flops),
            ]
            for name, row in (*model.files.items(), ("total", model))
        ]
        yield table.grid([f"{prefix}file", "nodes", "parameters", "size", "FLOPs"], rows)
    if tensors := model.largest_tensors:
        rows = [
            [weight.name, f"{weight.type}{weight.shape}", table.spell_bytes(weight.size_bytes)] for weight in tensors
        ]
        yield table.grid([f"{prefix}largest tensors", "type", "size"], rows, 2)
    if shapes := [f"{name} {shape}" for name, shape in model.flops_at.items()]:
        shown = ", ".join(shapes if len(shapes) <= _MOST_SHAPES else [*shapes[:_MOST_SHAPES], "..."])
        yield printable(f"{prefix}FLOPs and peak memory are for {shown}")
    if model.checker_error:
        yield printable(f"{prefix}the checker says: {model.checker_error}")
    for name, file in {"": model, **model.files}.items():
        if file.target is not None:
            title = f"{prefix}{name}: {file.target.title}" if name else prefix + file.target.title
            yield table.render_section(replace(file.target, title=title))
