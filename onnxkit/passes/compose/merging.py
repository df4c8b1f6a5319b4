"""Makes one graph of several."""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import constants, edges, identity, marks, walk
from onnxkit.graph.names import Names, rename_at_once
from onnxkit.graph.structure import Structure
from onnxkit.passes.compose.wiring import Parts, sources_of
from onnxkit.passes.edit.input_shapes import Size, set_shapes
from onnxkit.passes.opset import convert_opset
from onnxkit.shapes.annotate import relabel
from onnxkit.shapes.facts import PLACEHOLDERS, Facts
from onnxkit.shapes.polynomial import lone_atom

WHOLE = "onnxkit.whole"
"""In the metadata of a part's graph: the names of the inputs and outputs of the model that it was split from."""
_SMALLEST_WEIGHT = 16


@dataclass(frozen=True)
class Merged:
    model: ir.Model
    inputs: list[dict[str, str]]
    outputs: list[dict[str, str]]
    """For each part, what its own are called in the model."""
    warnings: list[str]


def merged(parts: Parts, connections: Iterable[tuple[str, str]] = ()) -> Merged:
    """The parts are used up."""
    models = list(parts.values())
    _agree_on_opsets(parts)
    sources, whole = sources_of(parts, connections), _whole_interface(models)
    ports = [
        [{it.name or "": it for it in side} for side in (model.graph.inputs, model.graph.outputs)] for model in models
    ]
    inputs = [it for own, _ in ports for it in own.values() if it not in sources]
    used = {source for source in sources.values() if source.name not in whole[1]}
    outputs = [it for _, own in ports for it in own.values() if it not in used]
    for side, order in zip((inputs, outputs), whole, strict=True):
        side.sort(key=lambda it: order.index(it.name) if it.name in order else len(order))
    if not any(whole):
        _part_dimensions(models, sources)
    warnings = _part_names(parts, [*inputs, *outputs], sources)
    for model in models[1:]:
        _part_functions(models[0], model)
        notes = models[0].metadata_props
        lost = (key for key, text in model.metadata_props.items() if notes.get(key, text) != text)
        warnings += (f"the models differ in their metadata {key!r}, and the first is kept" for key in lost)
        _move(model, models[0])

    def resolved(value: ir.Value) -> ir.Value:
        return resolved(sources[value]) if value in sources else value

    for taker in sources:
        edges.redirect(taker, resolved(taker))
    graph = models[0].graph
    graph.inputs[:], graph.outputs[:] = inputs, list(dict.fromkeys(map(resolved, outputs)))
    for taker in (taker for taker in sources if graph.initializers.get(taker.name or "") is taker):
        del graph.initializers[taker.name or ""]
    graph.metadata_props.pop(WHOLE, None)
    warnings += _fix_sizes(models[0], {taker: resolved(taker) for taker in sources})
    names = [[{name: resolved(it).name or "" for name, it in side.items()} for side in each] for each in ports]
    return Merged(models[0], [it[0] for it in names], [it[1] for it in names], warnings)


def share_weights(graph: ir.Graph) -> None:
    constants.lift_constant_nodes(graph)
    equal = identity.EqualTensors()
    for name, value in list(graph.initializers.items()):
        tensor = None if value.is_graph_output() else constants.tensor_of(value)
        if tensor is not None and tensor.size >= _SMALLEST_WEIGHT and (twin := equal.first_like(value)) is not value:
            edges.redirect(value, twin)
            del graph.initializers[name]


def _agree_on_opsets(parts: Parts) -> None:
    newest, versions = max(model.opset_imports.get("", 0) for model in parts.values()), dict[str, int]()
    for index, (label, model) in enumerate(parts.items()):
        if index and any(it.meta.get(marks.EXTRA_FIELDS) for it in (model, model.graph)):
            raise OptionError(f"{label} has sparse weights or training data, which only the first model may have")
        if model.ir_version < 4:
            constants.freeze_initializers(model)
        if model.opset_imports.get("", newest) < newest:
            convert_opset(model, newest)
        for domain in {node.domain for node in walk.model_nodes(model)} & model.opset_imports.keys():
            if versions.setdefault(domain, version := model.opset_imports[domain]) != version:
                raise OptionError(
                    f"{label} needs version {version} of {domain!r}, and another model {versions[domain]}"
                )
    next(iter(parts.values())).opset_imports.update(versions)


def _whole_interface(models: list[ir.Model]) -> tuple[list[str | None], ...]:
    """If all are parts of one model."""
    notes = {model.graph.metadata_props.get(WHOLE, "") for model in models}
    try:
        inputs, outputs = map(list, json.loads(notes.pop() if len(notes) == 1 else ""))
    except (ValueError, TypeError):
        return [], []
    return inputs, outputs


def _part_dimensions(models: list[ir.Model], sources: Mapping[ir.Value, ir.Value]) -> None:
    """Dimensions of one name are taken to be equal, so two models may share a name only where they are joined."""
    names = Names()
    for model in models:
        values = [it for graph in walk.graphs(model.graph) for it in walk.own_values(graph) if it.shape is not None]
        labels: dict[str, str] = {}
        for taker in (it for it in model.graph.inputs if it in sources):
            for own, theirs in zip(taker.shape or (), sources[taker].shape or (), strict=False):
                if _is_named(own) and _is_named(theirs):
                    labels.setdefault(str(own), str(theirs))
        used = (str(size) for value in values for size in value.shape or () if _is_named(size))
        relabel(model, labels | {it: names.fresh(it) for it in dict.fromkeys(used) if it not in labels})


def _fix_sizes(model: ir.Model, takers: Mapping[ir.Value, ir.Value]) -> list[str]:
    """A size of the inputs that a later model has fixed. Returns a warning for each."""
    facts, shapes, warnings = Facts(model.graph), dict[str, list[Size]](), []
    for taker, source in takers.items():
        for number, size in zip(taker.shape or (), facts[source].shape or (), strict=False):
            if not isinstance(number, int) or number < 0 or (symbol := lone_atom(size)) is None or symbol.function:
                continue
            value, axis = facts.origins[symbol]
            if value in model.graph.inputs and axis is not None:
                shapes.setdefault(value.name or "", [None] * len(value.shape or ()))[axis] = number
                warnings.append(
                    f"axis {axis} of {value.name!r} is fixed at {number}, since a later model takes no other"
                )
    if shapes:
        set_shapes(model, shapes, {})
    return warnings


def _is_named(size: int | ir.SymbolicDim) -> bool:
    return not isinstance(size, int) and str(size) not in PLACEHOLDERS


def _part_names(parts: Parts, interface: list[ir.Value], sources: Mapping[ir.Value, ir.Value]) -> list[str]:
    """The inputs and outputs choose first. Returns a warning for each of them that has to give way."""
    owners = {model.graph: label for label, model in parts.items()}
    tensors, nodes, warnings, wanted = Names(), Names(), [], dict[ir.Value, str]()
    for value in dict.fromkeys(it for it in interface if it not in sources):
        name, label = value.name or "", owners[value.graph or next(iter(owners))]
        wanted[value] = name if tensors.claim(name, None) else tensors.fresh(f"{label}_{name}")
        warnings += [f"{name!r} of {label} is now {wanted[value]!r}, since that name is taken"] * (
            wanted[value] != name
        )
    for model in parts.values():
        values = [it for graph in walk.graphs(model.graph) for it in walk.own_values(graph)]
        new = {it: wanted.get(it) or tensors.fresh(it.name or "") for it in values}
        changing = [value for value in values if value.name != new[value]]
        for value in marks.pinned(model.graph).intersection(changing):
            raise OptionError(
                f"{value.name!r} would need another name, but a field that onnxkit only carries refers to it"
            )
        rename_at_once({value: new[value] for value in changing})
        for node in (node for node in walk.nodes(model.graph) if node.name):
            node.name = nodes.fresh(node.name or "")
    return warnings


def _part_functions(first: ir.Model, later: ir.Model) -> None:
    """Functions of one name stay one if they compute the same."""
    numbers: dict[Hashable, int] = {}

    def meaning(model: ir.Model, key: ir.OperatorIdentifier) -> object:
        function = model.functions.get(key)
        return function and (
            Structure(model, numbers).of(function.outputs),
            repr(function.attributes),
            len(function.inputs),
        )

    keys = [
        {*it.functions, *(node.op_identifier() for node in walk.model_nodes(it) if node.domain)}
        for it in (first, later)
    ]
    names = Names(part for each in keys for key in each for part in key[1:])
    for key in [key for key in sorted(keys[0] & keys[1]) if meaning(first, key) != meaning(later, key)]:
        model = later if key in later.functions else first
        function = model.functions.pop(key)
        if marks.OPAQUE in function.metadata_props:  # a kernel goes by the name
            function.overload, first.ir_version = names.fresh("merged"), max(first.ir_version, 10)
        else:
            function.name = names.fresh(function.name)
        model.functions[function.identifier()] = function
        for node in (node for node in walk.model_nodes(model) if node.op_identifier() == key):
            node.op_type, node.overload = function.name, function.overload


def _move(source: ir.Model, target: ir.Model) -> None:
    graph = source.graph
    nodes, weights = list(graph), list(graph.initializers.values())
    for part in (graph.inputs, graph.outputs, graph.initializers):
        part.clear()
    graph.remove(nodes)
    target.graph.extend(nodes)
    for value in weights:
        target.graph.initializers.add(value)
    target.functions.update({**source.functions, **target.functions})
    target.opset_imports.update({**source.opset_imports, **target.opset_imports})
    target.metadata_props.update({**source.metadata_props, **target.metadata_props})
    target.doc_string = "\n\n".join(dict.fromkeys(filter(None, (target.doc_string, source.doc_string)))) or None
    target.ir_version = max(target.ir_version, source.ir_version)
    files = (*target.meta.get(marks.EXTERNAL_DATA, {}).values(), *source.meta.get(marks.EXTERNAL_DATA, {}).values())
    target.meta[marks.EXTERNAL_DATA] = {str(file.path): file for file in files}
