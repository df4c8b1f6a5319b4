"""Makes one graph of several."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import constants, edges, identity, marks, walk
from onnxkit.graph.names import Names, rename_at_once
from onnxkit.graph.structure import Structure
from onnxkit.io.copy import copy
from onnxkit.passes.compose.wiring import Parts, sources_of
from onnxkit.passes.edit.input_shapes import Size, set_shapes
from onnxkit.passes.opset import convert_opset
from onnxkit.rewrite.inlining import inline_all
from onnxkit.shapes.annotate import relabel
from onnxkit.shapes.facts import PLACEHOLDERS, Facts
from onnxkit.shapes.polynomial import Dim, lone_atom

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
    """One model that runs the parts in turn. The parts are used up."""
    models = list(parts.values())
    _agree_on_opsets(parts)
    sources, whole = sources_of(parts, connections), _whole_interface(models)
    own_inputs = [{value.name or "": value for value in model.graph.inputs} for model in models]
    own_outputs = [{value.name or "": value for value in model.graph.outputs} for model in models]
    inputs, outputs = _interface(models, sources, whole)
    if not any(whole):
        _part_dimensions(models, sources)
    warnings = _part_names(parts, [*inputs, *outputs], sources)
    functions = _Functions(models[0])
    files = models[0].meta.get(marks.EXTERNAL_DATA, {}).values()
    models[0].meta[marks.EXTERNAL_DATA] = {str(file.path): file for file in files}
    for label, model in list(parts.items())[1:]:
        functions.make_room_for(model)
        warnings += _merge_metadata(model, label, models[0])
        _move(model, models[0])
    models[0].doc_string = "\n\n".join(dict.fromkeys(filter(None, (model.doc_string for model in models)))) or None

    ends: dict[ir.Value, ir.Value] = {}
    for taker in (value for own in own_inputs for value in own.values() if value in sources):
        ends[taker] = ends.get(sources[taker], sources[taker])  # a model may only pass an input on
        edges.redirect(taker, ends[taker])

    def resolved(value: ir.Value) -> ir.Value:
        return ends.get(value, value)

    graph = models[0].graph
    graph.inputs[:], graph.outputs[:] = inputs, _once_each(outputs, resolved)
    for taker in (taker for taker in sources if graph.initializers.get(taker.name or "") is taker):
        del graph.initializers[taker.name or ""]
    graph.metadata_props.pop(WHOLE, None)
    if not any(whole):
        _forget_untrue_sizes(graph, ends.values())
    warnings += _fix_sizes(models[0], ends)

    def new_names(ports: list[dict[str, ir.Value]]) -> list[dict[str, str]]:
        return [{name: resolved(value).name or "" for name, value in own.items()} for own in ports]

    return Merged(models[0], new_names(own_inputs), new_names(own_outputs), warnings)


def _interface(
    models: list[ir.Model], sources: Mapping[ir.Value, ir.Value], whole: tuple[list[str | None], ...]
) -> tuple[list[ir.Value], list[ir.Value]]:
    """The inputs and outputs of the result. Parts of one model get its order back, and any output that it repeats."""
    input_places, output_places = ({name: place for place, name in enumerate(dict.fromkeys(side))} for side in whole)
    inputs = [value for model in models for value in model.graph.inputs if value not in sources]
    inputs.sort(key=lambda value: input_places.get(value.name, len(input_places)))
    used = {source for source in sources.values() if source.name not in output_places}
    outputs = [value for model in models for value in model.graph.outputs if value not in used]
    by_name = {value.name: value for value in reversed(outputs)}
    original = [by_name[name] for name in whole[1] if name in by_name]
    placed = set(original)
    return inputs, [*original, *(value for value in outputs if value not in placed)]


def _once_each(outputs: list[ir.Value], resolved: Callable[[ir.Value], ir.Value]) -> list[ir.Value]:
    """Outputs of several parts that turn out to be one tensor are returned once. One that a part repeats stays so."""
    firsts: dict[ir.Value, ir.Value] = {}
    return [resolved(value) for value in outputs if firsts.setdefault(resolved(value), value) is value]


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
        if index and any(holder.meta.get(marks.EXTRA_FIELDS) for holder in (model, model.graph)):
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
    """The names of the inputs and outputs of the model that all these were split from, if there is one."""
    notes = {model.graph.metadata_props.get(WHOLE, "") for model in models}
    try:
        inputs, outputs = map(list, json.loads(notes.pop() if len(notes) == 1 else ""))
    except (ValueError, TypeError):
        return [], []
    return inputs, outputs


def _part_dimensions(models: list[ir.Model], sources: Mapping[ir.Value, ir.Value]) -> None:
    """Dimensions of one name are taken to be equal, so two models share a name only where they are joined.

    The name that an output declares may be untrue, as an upscaler's often is, so only inferred sizes count.
    """
    names, feeders = Names(), set(sources.values())
    proved: dict[ir.Value, list[str | None]] = {}
    for model in models:
        values = [value for value in _all_values(model) if value.shape is not None]
        labels: dict[str, str] = {}
        for taker in (value for value in model.graph.inputs if value in sources):
            for own, theirs in zip(taker.shape or (), proved[sources[taker]], strict=False):
                if _is_named(own) and theirs is not None:
                    labels.setdefault(str(own), theirs)
        used = (str(size) for value in values for size in value.shape or () if _is_named(size))
        relabel(model, labels | {label: names.fresh(label) for label in dict.fromkeys(used) if label not in labels})
        proved |= _input_labels(model, feeders.intersection((*model.graph.inputs, *model.graph.outputs)))


def _input_labels(model: ir.Model, ports: set[ir.Value]) -> dict[ir.Value, list[str | None]]:
    """For each axis of these ports, the name of the inputs' dimension that it provably equals."""
    if model.functions:  # inference does not enter them
        inline_all(model := copy(model))
    facts, twins = Facts(model.graph), {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}
    labels: dict[Dim, str] = {symbol.as_dim(): label for symbol, label in facts.labels.items()}
    return {port: [labels.get(size) for size in facts[twins[port.name]].shape or ()] for port in ports}


def _forget_untrue_sizes(graph: ir.Graph, joints: Iterable[ir.Value]) -> None:
    """Runtimes take a stored size as a promise. A -1 is none, and what an output declared may not hold."""
    inner = [value for value in joints if value.producer() is not None and not value.is_graph_output()]
    facts = Facts(graph)
    for value in inner:
        sizes = facts[value].shape or value.shape
        value.shape = None if sizes is None else ir.Shape([size if isinstance(size, int) else None for size in sizes])
    for value in (value for body in walk.graphs(graph) for value in walk.own_values(body)):
        if value.shape is not None and any(isinstance(size, int) and size < 0 for size in value.shape):
            value.shape = ir.Shape([None if isinstance(size, int) and size < 0 else size for size in value.shape])


def _fix_sizes(model: ir.Model, takers: Mapping[ir.Value, ir.Value]) -> list[str]:
    """Fix each size of the inputs that a later model has fixed. Returns a warning for each."""
    facts, shapes, warnings = Facts(model.graph), dict[str, list[Size]](), []
    for taker, source in takers.items():
        for number, size in zip(taker.shape or (), facts[source].shape or (), strict=False):
            if not isinstance(number, int) or number < 0 or (symbol := lone_atom(size)) is None or symbol.function:
                continue
            value, axis = facts.origins[symbol]
            if value.is_graph_input() and value.graph is model.graph and axis is not None:
                shapes.setdefault(value.name or "", [None] * len(value.shape or ()))[axis] = number
                warnings.append(
                    f"axis {axis} of {value.name!r} is fixed at {number}, since a later model takes no other"
                )
    if shapes:
        set_shapes(model, shapes, {})
    return warnings


def _all_values(model: ir.Model) -> list[ir.Value]:
    return [value for graph in walk.graphs(model.graph) for value in walk.own_values(graph)]


def _is_named(size: int | ir.SymbolicDim) -> bool:
    return not isinstance(size, int) and str(size) not in PLACEHOLDERS


def _part_names(parts: Parts, interface: list[ir.Value], sources: Mapping[ir.Value, ir.Value]) -> list[str]:
    """The inputs and outputs choose first. Returns a warning for each of them that has to give way."""
    owners = {model.graph: label for label, model in parts.items()}
    tensors, nodes, warnings, wanted = Names(), Names(), [], dict[ir.Value, str]()
    for value in dict.fromkeys(port for port in interface if port not in sources):
        name, label = value.name or "", owners[value.graph or next(iter(owners))]
        wanted[value] = name if tensors.claim(name, None) else tensors.fresh(f"{label}_{name}")
        if wanted[value] != name:
            warnings.append(f"{name!r} of {label} is now {wanted[value]!r}, since that name is taken")
    for model in parts.values():
        values = _all_values(model)
        new = {value: wanted.get(value) or tensors.fresh(value.name or "") for value in values}
        changing = [value for value in values if value.name != new[value]]
        for value in marks.pinned(model.graph).intersection(changing):
            raise OptionError(
                f"{value.name!r} would need another name, but a field that onnxkit only carries refers to it"
            )
        rename_at_once({value: new[value] for value in changing})
        for node in (node for node in walk.nodes(model.graph) if node.name):
            node.name = nodes.fresh(node.name or "")
    return warnings


class _Functions:
    """The functions and the custom ops of the result so far. Those of one name stay one if they compute the same."""

    def __init__(self, whole: ir.Model) -> None:
        self._whole, self._names = whole, Names()
        self._numbers: dict[Hashable, int] = {}
        self._meanings: dict[ir.OperatorIdentifier, object] = {}
        self.make_room_for(whole)

    def make_room_for(self, part: ir.Model) -> None:
        """Rename each function of the part whose name means something else in the result, or the other way round."""
        keys = sorted({*part.functions, *(node.op_identifier() for node in walk.model_nodes(part) if node.domain)})
        for name in (name for key in keys for name in key[1:]):
            self._names.claim(name, None)
        structure = Structure(part, self._numbers)
        meanings = {
            key: (structure.of(function.outputs), repr(function.attributes), len(function.inputs))
            for key, function in part.functions.items()
        }
        for key in keys:
            meaning = meanings.get(key)
            if self._meanings.setdefault(key, meaning) == meaning:
                continue
            if key in part.functions:
                self._meanings[self._rename(part, key)] = meaning
            else:
                self._meanings[self._rename(self._whole, key)] = self._meanings[key]
                self._meanings[key] = None

    def _rename(self, model: ir.Model, key: ir.OperatorIdentifier) -> ir.OperatorIdentifier:
        function = model.functions.pop(key)
        if marks.OPAQUE in function.metadata_props:  # a kernel goes by the name
            function.overload = self._names.fresh("merged")
            self._whole.ir_version = max(self._whole.ir_version, 10)
        else:
            function.name = self._names.fresh(function.name)
        model.functions[function.identifier()] = function
        for node in (node for node in walk.model_nodes(model) if node.op_identifier() == key):
            node.op_type, node.overload = function.name, function.overload
        return function.identifier()


def _merge_metadata(part: ir.Model, label: str, whole: ir.Model) -> list[str]:
    """An entry whose key is taken gets the part's label before it. Returns a warning for each."""
    warnings = []
    for notes, target in (
        (part.metadata_props, whole.metadata_props),
        (part.graph.metadata_props, whole.graph.metadata_props),
    ):
        for key, text in notes.items():
            if target.setdefault(key, text) != text and not key.startswith("onnxkit."):
                target[new_key := Names(target).fresh(f"{label}_{key}")] = text
                warnings.append(f"the metadata {key!r} of {label} is now {new_key!r}, since the models differ in it")
    return warnings


def _move(source: ir.Model, target: ir.Model) -> None:
    graph = source.graph
    nodes, weights = list(graph), list(graph.initializers.values())
    for part in (graph.inputs, graph.outputs, graph.initializers):
        part.clear()
    graph.remove(nodes)
    target.graph.extend(nodes)
    for value in weights:
        target.graph.initializers.add(value)
    for key, function in source.functions.items():
        target.functions.setdefault(key, function)
    target.opset_imports.update({**source.opset_imports, **target.opset_imports})
    target.ir_version = max(target.ir_version, source.ir_version)
    files = source.meta.get(marks.EXTERNAL_DATA, {}).values()
    target.meta[marks.EXTERNAL_DATA].update({str(file.path): file for file in files})
