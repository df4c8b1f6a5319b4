"""Names the layers of a model, and finds those that the user means."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxkit.analysis.layers import Layer, layers_at
from onnxkit.errors import unknown_name
from onnxkit.graph import walk
from onnxkit.graph.select import NameList, matching, select, split_names
from onnxkit.rewrite import VERBATIM, Rewriter


def named_layers(model: ir.Model, is_wanted: Callable[[Layer], bool]) -> list[Layer]:
    """In the order in which they run. Each has its node's name, or its result's where that is not unique.

    The names of their values hold for any copy of the model.
    """
    found = []
    with Rewriter(model, VERBATIM) as rewriter:
        outer, every = (Counter(it.name for it in nodes) for nodes in (model.graph, walk.nodes(model.graph)))
        for node in walk.nodes(model.graph):
            for layer in filter(is_wanted, layers_at(rewriter.at(node), node)):
                is_nested = node.graph is not model.graph
                name = layer.name if (every if is_nested else outer)[node.name] == 1 else layer.result.name or ""
                name += ("", "/W", "/R")[layer.position * (layer.kind == "recurrent")]
                found.append(replace(layer, name=name, is_nested=is_nested))
    return found


def excluded_among(layers: Sequence[Layer], exclude: NameList, is_strict: bool = True) -> set[str]:
    """By the name of a layer, its op, its weight or its result. A strict search refuses a name that matches nothing."""
    labels = {it.name: (it.name, it.op, it.weight.name or "", it.result.name or "") for it in layers}
    known = dict.fromkeys(label for each in labels.values() for label in each)
    names = [it for it in split_names(exclude, known) if is_strict or matching(it, known)]
    excluded = set(select("layer", names, known))
    return {name for name, each in labels.items() if not excluded.isdisjoint(each)}


def unknown_among(models: Sequence[ir.Model], exclude: NameList) -> list[str]:
    """The names that match no node, op or tensor of any of them."""
    nodes = (node for model in models for node in walk.model_nodes(model)) if exclude else ()
    each = ((node.name, node.op_type, *(it.name for it in (*node.inputs, *node.outputs) if it)) for node in nodes)
    known = dict.fromkeys(label for labels in each for label in labels if label)
    return [it for it in split_names(exclude, known) if not matching(it, known)]


def require_known(names: Collection[str], layers: Sequence[Layer]) -> None:
    known = {layer.name: layer for layer in layers}
    for name in (name for name in names if name not in known):
        raise unknown_name("layer", name, known)
