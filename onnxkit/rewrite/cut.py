"""Chooses a model's outputs and inputs."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import constants, edges, marks, walk
from onnxkit.graph.erase import sweep
from onnxkit.graph.select import NameList, select
from onnxkit.io.copy import copy
from onnxkit.rewrite.inlining import inline_all
from onnxkit.shapes.annotate import describe
from onnxkit.shapes.facts import Facts


def select_outputs(model: ir.Model, names: NameList) -> None:
    """Make these tensors the outputs, in this order, and remove what they do not need. The inputs stay."""
    expose(model, names)
    sweep(model.graph, marks.pinned(model.graph))


def expose(model: ir.Model, names: NameList) -> None:
    """Make these tensors the outputs, with their inferred types."""
    chosen = _tensors(model, names)
    give_types(model, [value for value in chosen if not value.is_graph_output() and not value.is_graph_input()])
    model.graph.outputs[:] = chosen


def select_inputs(model: ir.Model, names: NameList) -> None:
    """Make these tensors the inputs, in this order. Other inputs stay, after them, only if the outputs need them."""
    graph, chosen = model.graph, _tensors(model, names)
    if model.ir_version < 4:
        constants.freeze_initializers(model)
    fresh = [value for value in chosen if not value.is_graph_input()]
    give_types(model, fresh)
    for value in fresh:
        if value.is_graph_output():
            raise OptionError(f"{value.name!r} is an output, so it cannot become an input")
        chosen[chosen.index(value)] = cut = ir.Value(name=value.name, type=value.type, shape=value.shape)
        edges.redirect(value, cut)
        if value.is_initializer():
            del graph.initializers[value.name or ""]
        else:  # its node may live on for its other outputs
            value.name = f"{value.name}/unused"
    sweep(graph, marks.pinned(graph))
    graph.inputs[:] = [*chosen, *(value for value in graph.inputs if value not in chosen and edges.is_read(value))]
    sweep(graph, marks.pinned(graph))


def _tensors(model: ir.Model, names: NameList) -> list[ir.Value]:
    values = {value.name or "": value for value in (*model.graph.outputs, *walk.own_values(model.graph))}
    if not (chosen := select("tensor in the main graph", names, values)):
        raise OptionError("no tensor was named")
    return [values[name] for name in chosen]


def give_types(model: ir.Model, values: Sequence[ir.Value]) -> None:
    """Declare the inferred types and shapes of these tensors of the main graph, which are to be inputs or outputs."""
    describe(Facts(model.graph), values)
    if model.functions and values:  # inference does not enter them
        inline_all(inlined := copy(model))
        twins = {value.name: value for value in walk.own_values(inlined.graph)}
        pairs = [(value, twins[value.name]) for value in values if value.name in twins]
        describe(Facts(inlined.graph), [twin for _, twin in pairs])
        for value, twin in pairs:
            value.type = twin.type or value.type
            value.shape = value.shape if twin.shape is None else twin.shape
    for value in (value for value in values if value.type is None):
        raise OptionError(f"the type of {value.name!r} cannot be inferred, so it cannot be an input or an output")
