"""Puts new nodes between a model and its inputs or outputs, which keep their names."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from onnxkit.errors import OptionError, unknown_name
from onnxkit.graph import edges, marks, walk
from onnxkit.rewrite import Builder, Rewriter
from onnxkit.shapes.annotate import describe
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Dim

Sizes = Sequence[int | str | ir.SymbolicDim | None]


def port_named(kind: str, name: str, ports: Sequence[ir.Value]) -> ir.Value:
    known = {value.name or "": value for value in ports}
    if name not in known:
        raise unknown_name(kind, name, known)
    require_plain(known[name])
    return known[name]


def require_plain(port: ir.Value) -> None:
    """Refuse a port that is no tensor, or that something else ties to its present form."""
    if type(port.type) is not ir.TensorType:
        raise OptionError(f"{port.name!r} is not a tensor")
    if port.graph is not None and port in marks.pinned(port.graph):
        raise OptionError(f"{port.name!r} cannot change: a field that onnxkit only carries refers to it")
    if port.is_graph_input() and port.is_graph_output():
        raise OptionError(f"{port.name!r} is both an input and an output; --drop-outputs leaves the input")


def wrap_input(
    rewriter: Rewriter,
    old: ir.Value,
    dtype: ir.DataType,
    shape: Sizes | None,
    build: Callable[[Builder, ir.Value], ir.Value],
) -> ir.Value:
    """Give the input this type and shape. Returns what `build` makes of it, which its readers then read."""
    graph, name = rewriter.model.graph, old.name or ""
    if old.is_initializer():
        raise OptionError(f"input {name!r} has a stored default, which would no longer fit it")
    new = ir.Value(name=name, type=ir.TensorType(dtype), shape=None if shape is None else ir.Shape(shape))
    _carry_notes(old, new)
    graph.inputs[graph.inputs.index(old)] = new
    inner = build(rewriter.inside(graph), new)
    rewriter.insert(inner)
    inner.type, inner.shape = old.type, old.shape
    edges.redirect(old, inner)
    return inner


def return_instead(rewriter: Rewriter, old: ir.Value, new: Mapping[str, ir.Value]) -> None:
    return_instead_of_each(rewriter, {old: new})


def return_instead_of_each(rewriter: Rewriter, results: Mapping[ir.Value, Mapping[str, ir.Value]]) -> None:
    """In place of each output, which is renamed if it must be, the model returns these values under these names."""
    for old, new in results.items():
        name = old.name or ""
        rewriter.insert(*new.values())
        if name in new:
            old.name = rewriter.names().fresh(f"{name}/before")
        for label, value in new.items():
            if label != name and not rewriter.names().claim(label, value.name):
                raise OptionError(f"the new output cannot be called {label!r}, because that name is taken")
            value.name = label
            _carry_notes(old, value)
    outputs = rewriter.model.graph.outputs
    outputs[:] = [value for old in outputs for value in (results[old].values() if old in results else [old])]


def describe_outputs_of_each(model: ir.Model, results: Mapping[ir.Value, Sequence[ir.Value]]) -> None:
    """Give the results the types and shapes that follow from those of their former output, and its names for sizes."""
    facts = Facts(model.graph)
    for like in results:
        if like.shape is not None and len(facts[like].shape or ()) != len(like.shape):
            facts.assume([like], [facts.declared(like)])
    describe(facts, [value for values in results.values() for value in values])
    for like, values in results.items():
        declared = zip(facts[like].shape or (), like.shape or (), strict=False)
        names: dict[Dim, int | ir.SymbolicDim] = {size: label for size, label in declared if not isinstance(size, int)}
        for value in values:
            if value.shape is not None:
                pairs = zip(facts[value].shape or (), value.shape or (), strict=True)
                value.shape = ir.Shape([names.get(size, own) for size, own in pairs])


def _carry_notes(old: ir.Value, new: ir.Value) -> None:
    new.doc_string = old.doc_string
    new.metadata_props.update(old.metadata_props)


def all_named(model: ir.Model) -> dict[str, list[ir.Value]]:
    """The values of the main graph and its bodies, by name. Branches may each have a tensor of one name."""
    found: dict[str, list[ir.Value]] = {}
    for value in walk.all_values(model.graph):
        found.setdefault(value.name or "", []).append(value)
    return found
