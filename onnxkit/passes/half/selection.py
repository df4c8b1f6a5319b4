"""What `--keep-fp32` names."""

from __future__ import annotations

from collections.abc import Iterator
from fnmatch import fnmatchcase

import onnx_ir as ir

from onnxkit.errors import unknown_name
from onnxkit.graph import constants, edges, marks, walk
from onnxkit.graph.select import NameList, split_names
from onnxkit.passes.half.plan import Plan

_MARK = f"{marks.INHERITED}keep_fp32"
_REASON = "--keep-fp32"


class Selection:
    """Resolved on the input model. Nodes are remembered by their results, whose names outlive an opset change."""

    def __init__(self, model: ir.Model, words: NameList) -> None:
        values = [it for root in walk.roots(model) for graph in walk.graphs(root) for it in walk.own_values(graph)]
        nodes = list(_scoped_nodes(model))
        labels = [*(value.name for value in values), *(label for _, node in nodes for label in _labels(node))]
        known = dict.fromkeys(label for label in labels if label)
        self._names: set[str] = set()
        for word in split_names(words, known):
            if not (found := [word] if word in known else [name for name in known if fnmatchcase(name, word)]):
                raise unknown_name("input, output, node or op type", word, known)
            self._names.update(found)
        self._results = {
            (scope, value.name)
            for scope, node in nodes
            if self._names.intersection(_labels(node))
            for value in node.outputs
            if value.name
        }

    def mark(self, model: ir.Model) -> None:
        """Mark the nodes, so that whatever replaces them is kept too. An input or output keeps only its own type."""
        for root in walk.roots(model) if self._names else ():
            scope, interface = _scope(model, root), {*model.graph.inputs, *model.graph.outputs}
            for value in (value for graph in walk.graphs(root) for value in walk.own_values(graph)):
                if (scope, value.name) in self._results or (value.name in self._names and value not in interface):
                    is_constant, producer = constants.tensor_of(value) is not None, value.producer()
                    for node in edges.readers(value) if is_constant or producer is None else [producer]:
                        node.metadata_props[_MARK] = "1"

    def keep(self, plan: Plan) -> None:
        units = plan.units
        ports = [*units.inputs.items(), *units.outputs.items()]
        plan.keep((unit for value, unit in ports if value.name in self._names), _REASON)
        plan.keep(
            (it for it in units if it.node and (_MARK in it.node.metadata_props or it.op in self._names)), _REASON
        )


def unmark(model: ir.Model) -> None:
    for node in walk.model_nodes(model):
        node.metadata_props.pop(_MARK, None)


def _labels(node: ir.Node) -> tuple[str | None, ...]:
    return node.name, node.op_type, walk.op_name(node)


def _scope(model: ir.Model, root: ir.Graph) -> ir.OperatorIdentifier | None:
    return next((name for name, function in model.functions.items() if function.graph is root), None)


def _scoped_nodes(model: ir.Model) -> Iterator[tuple[ir.OperatorIdentifier | None, ir.Node]]:
    for root in walk.roots(model):
        scope = _scope(model, root)
        yield from ((scope, node) for node in walk.nodes(root))
