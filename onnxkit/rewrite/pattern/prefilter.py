"""A quick test, on op types alone, that rules out most nodes before a pattern is matched in full."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from onnxkit.rewrite.pattern import language as p


class OpPrefilter:
    """By op type, the prefilters that must each pass some input of the node, for each way in which it may match."""

    def __init__(self, pattern: p.Pattern) -> None:
        self._ways: defaultdict[str, list[list[OpPrefilter]]] = defaultdict(list)
        self._passes_all = False
        for call in _calls(pattern):
            if call is None:
                self._passes_all = True
            else:
                operands = [prefilter for prefilter in map(OpPrefilter, call.inputs) if not prefilter._passes_all]
                self._ways[call.op.rpartition("::")[2]].append(operands)

    def passes(self, node: ir.Node | None) -> bool:
        if node is None or node.op_type not in self._ways:
            return False
        sources = [value.producer() for value in node.inputs if value is not None]
        return any(all(any(map(prefilter.passes, sources)) for prefilter in way) for way in self._ways[node.op_type])


def _calls(pattern: p.Pattern) -> Iterator[p.OpPattern | None]:
    """Each node that the pattern may stand for. None where it need not be a node's output."""
    match pattern:
        case p.Output(call):
            yield call
        case p.Either(options):
            yield from (call for option in options for call in _calls(option))
        case p.Named(_, inner) | p.Shared(inner):
            yield from _calls(inner)
        case _:
            yield None
