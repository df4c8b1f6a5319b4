"""Names the layers of a model, and finds those that the user means."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxkit.analysis.layers import Layer, layers_at
from onnxkit.errors import unknown_name
from onnxkit.graph import walk
from onnxkit.graph.select import NameList, matching, select, split_names
from onnxkit.rewrite import VERBATIM, Rewriter

_RECURRENT_SUFFIXES = {1: "/W", 2: "/R"}
"""A recurrent node has two weights, and so two layers. They are told apart by the weight's position."""


def named_layers(model: ir.Model, is_wanted: Callable[[Layer], bool]) -> list[Layer]:
    """The layers in the order in which they run. Each has its node's name, or its result's where that is not unique.

    The names of their values hold for any copy of the model.
    """
    outer_names = Counter(node.name for node in model.graph)
    all_names = Counter(node.name for node in walk.nodes(model.graph))
    found = []
    with Rewriter(model, VERBATIM) as rewriter:
        for node in walk.nodes(model.graph):
            is_nested = node.graph is not model.graph
            is_unique = (all_names if is_nested else outer_names)[node.name] == 1
            for layer in filter(is_wanted, layers_at(rewriter.at(node), node)):
                name = layer.name if is_unique else layer.result_name
                if layer.kind == "recurrent":
                    name += _RECURRENT_SUFFIXES[layer.position]
                found.append(replace(layer, name=name, is_nested=is_nested))
    return found


def excluded_among(layers: Sequence[Layer], exclude: NameList, is_strict: bool = True) -> set[str]:
    """The names of the layers that match by their own name, their op, their weight or their result.

    A strict search refuses a name that matches nothing.
    """
    labels = {layer.name: (layer.name, layer.op, layer.weight.name or "", layer.result_name) for layer in layers}
    known = dict.fromkeys(label for own in labels.values() for label in own)
    patterns = [pattern for pattern in split_names(exclude, known) if is_strict or matching(pattern, known)]
    excluded = set(select("layer", patterns, known))
    return {name for name, own in labels.items() if not excluded.isdisjoint(own)}


def unknown_among(models: Sequence[ir.Model], exclude: NameList) -> list[str]:
    """The names in `exclude` that match no node, op or tensor of any of the models."""
    if not exclude:
        return []
    known = dict.fromkeys(label for model in models for label in _labels_in(model) if label)
    return [pattern for pattern in split_names(exclude, known) if not matching(pattern, known)]


def require_known(names: Collection[str], layers: Sequence[Layer]) -> None:
    known = {layer.name: layer for layer in layers}
    for name in names:
        if name not in known:
            raise unknown_name("layer", name, known)


def _labels_in(model: ir.Model) -> Iterator[str | None]:
    for node in walk.model_nodes(model):
        yield node.name
        yield node.op_type
        yield from (value.name for value in (*node.inputs, *node.outputs) if value is not None)
