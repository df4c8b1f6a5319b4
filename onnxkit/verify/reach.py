"""Finds the nodes whose results the feeds did not carry to any evidence."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.verify.branches import Branch

_READS_ONLY_SIZES = ("Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike")


def uncovered(
    model: ir.Model, evidence: Sequence[ir.Value], live: Sequence[Branch], ran: Collection[int]
) -> set[ir.Node]:
    """The nodes that may reach an output on some input, but reached no evidence. A size is none for the elements."""
    every, gap = {branch.number for branch in live}, set[ir.Node]()
    for follows_sizes in (True, False):
        reaching = _Walk(model, live, every, follows_sizes).upstream(model.graph.outputs)
        gap |= reaching - _Walk(model, live, ran, follows_sizes).upstream(evidence)
    calls = [node for node in gap if node.op_identifier() in model.functions]
    for call in calls:  # another call may have covered the function, but with other attributes and operands
        inside = [node for node in walk.nodes(model.functions[call.op_identifier()].graph) if node not in gap]
        gap.update(inside)
        calls += (node for node in inside if node.op_identifier() in model.functions)
    return gap


class _Walk:
    def __init__(self, model: ir.Model, live: Sequence[Branch], ran: Collection[int], follows_sizes: bool) -> None:
        self._functions, self._follows_sizes = model.functions, follows_sizes
        self._entered = {branch.body for branch in live if branch.number in ran}
        self._partial = {branch.owner for branch in live if branch.number not in ran}
        self._seen: set[ir.Value] = set()
        self._pending: list[ir.Value | None] = []
        self._given: defaultdict[ir.Value, list[ir.Value | None]] = defaultdict(list)
        """For an input of a body or a function, the values that it stands for."""

    def upstream(self, ends: Iterable[ir.Value]) -> set[ir.Node]:
        """The nodes that reach these values through the bodies that ran. An If counts only if all its sides did."""
        found, self._pending = set[ir.Node](), [*ends]
        while self._pending:
            if (value := self._pending.pop()) is None or value in self._seen:
                continue
            self._seen.add(value)
            self._pending += self._given.get(value, ())
            if (node := value.producer()) is not None:
                if node not in self._partial:
                    found.add(node)
                self._follow(node, value.index() or 0)
        return found

    def _follow(self, node: ir.Node, index: int) -> None:
        op, bodies = walk.op_name(node), walk.subgraphs(node)
        entered = [body for body in bodies if body in self._entered]
        if (function := self._functions.get(node.op_identifier())) is not None:
            self._pending += function.outputs[index : index + 1]
            self._link(function.inputs, node.inputs)
        elif op == "If":
            self._pending += (value for body in entered for value in body.outputs[index : index + 1])
            if node not in self._partial:
                self._pending += node.inputs
        elif op == "Loop":
            if not entered:  # a carried value then leaves as it came
                self._pending += node.inputs[2 + index : 3 + index]
            for body in entered:
                self._pending += [*node.inputs[:2], *body.outputs[:1], *body.outputs[1 + index : 2 + index]]
                self._link(body.inputs, node.inputs)
                self._link(body.inputs[1:], body.outputs)
        elif op == "Scan":
            for body in entered:
                self._pending += body.outputs[index : index + 1]
                self._link(body.inputs, node.inputs[-len(body.inputs) :])
                self._link(body.inputs[: -node.attributes.get_int("num_scan_inputs", 1)], body.outputs)
        elif node not in self._partial and (self._follows_sizes or op not in _READS_ONLY_SIZES):
            self._pending += [*node.inputs, *(value for body in bodies for value in body.outputs)]

    def _link(self, inputs: Iterable[ir.Value], values: Iterable[ir.Value | None]) -> None:
        for formal, value in zip(inputs, values, strict=False):
            if formal in self._seen:
                self._pending.append(value)
            else:
                self._given[formal].append(value)
