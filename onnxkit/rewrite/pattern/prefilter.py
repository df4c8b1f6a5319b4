"""A quick test, on op types alone, that rules out most nodes before a pattern is matched in full."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from onnxkit.rewrite.pattern import language as p

_CONSTANT = "Constant"


def source_ops(node: ir.Node) -> frozenset[str]:
    """The op types that its inputs come from. An initializer's is Constant, and a graph input's is empty."""
    return frozenset([_source_op(value) for value in node.inputs if value is not None])


def _source_op(value: ir.Value) -> str:
    if (node := value.producer()) is not None:
        return node.op_type
    return "" if value.const_value is None else _CONSTANT


class OpPrefilter:
    """By op type, the prefilters that must each pass some input of the node, for each way in which it may match."""

    def __init__(self, pattern: p.Pattern) -> None:
        self._ways: defaultdict[str, list[list[OpPrefilter]]] = defaultdict(list)
        self._passes_all = False
        for op, inputs in _alternatives(pattern):
            if op is None:
                self._passes_all = True
            else:
                self._ways[op].append([operand for operand in map(OpPrefilter, inputs) if not operand._passes_all])

    def admits(self, op_type: str, sources: Collection[str]) -> bool:
        """The test at a depth of one, whose answer holds for every node of this op with these `source_ops`."""
        ways = self._ways.get(op_type, ())
        return any(all(not operand._ways.keys().isdisjoint(sources) for operand in way) for way in ways)

    def passes(self, node: ir.Node) -> bool:
        ways = self._ways.get(node.op_type, ())
        return any(all(operand._passes_one(node.inputs) for operand in way) for way in ways)

    def _passes_one(self, values: Sequence[ir.Value | None]) -> bool:
        for value in values:
            if value is None or _source_op(value) not in self._ways:
                continue
            if (node := value.producer()) is None or self.passes(node):
                return True
        return False


def _alternatives(pattern: p.Pattern) -> Iterator[tuple[str | None, Sequence[p.Pattern]]]:
    """The op type and the inputs of each node that the pattern may stand for. None where it may be anything."""
    match pattern:
        case p.Output(call):
            yield call.op.rpartition("::")[2], call.inputs
        case p.Either(options):
            yield from (each for option in options for each in _alternatives(option))
        case p.Named(_, inner) | p.Shared(inner):
            yield from _alternatives(inner)
        case p.Numbers() | p.Capture(kind="constant" | "scalar"):
            yield _CONSTANT, ()
        case _:
            yield None, ()
