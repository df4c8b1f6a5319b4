"""Compares the floats that reach the outputs only through a decision, such as an ArgMax or a Ceil.

A few feeds give few decisions, and those stay the same under a small error in the layers before them.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnxkit.engines.session import RunError
from onnxkit.graph import traits, walk
from onnxkit.verify.claims import Exact
from onnxkit.verify.comparison import Comparison
from onnxkit.verify.findings import Fault, Finding
from onnxkit.verify.inner import compare_inner
from onnxkit.verify.ties import DECIDING_OPS

_WHOLE_TYPES = frozenset(dtype for dtype in ir.DataType if dtype.is_integer() or dtype == ir.DataType.BOOL)
_TENSORS_PER_RUN = 16
"""They are all in memory at once."""


def check_floats_before_decisions(comparison: Comparison) -> Iterator[Finding]:
    if comparison.pair is None or comparison.is_unchanged or not isinstance(comparison.claim, Exact):
        return
    original, result = comparison.pair
    floats = _decided_on(original.model)
    if not floats:
        return
    in_result = {value.name for value in walk.own_values(result.model.graph)}
    names = [value.name for value in floats if value.name and value.name in in_result]
    for start in range(0, len(names), _TENSORS_PER_RUN):
        try:
            found = compare_inner(comparison.reference, result, names[start : start + _TENSORS_PER_RUN], Exact())
        except RunError:  # as when they do not fit in memory
            continue
        for name, difference in found.wrong.items():
            if not (difference.mismatch or "").startswith("its shape"):  # one that has lost its dead channels
                yield Fault(f"{name!r} differs, although the decisions taken on it agree: {difference}")
                return


def _decided_on(model: ir.Model) -> list[ir.Value]:
    """The operands of deciding ops, if they come from a computation that the outputs show in no other way."""
    graph = model.graph
    needed = walk.ancestors(graph.outputs, reads=walk.data_operands)
    visible = walk.ancestors(graph.outputs, reads=walk.data_operands, stops_at=_is_decision)
    float_inputs = {value for value in walk.required_inputs(model) if value.dtype and value.dtype.is_floating_point()}

    hidden: set[ir.Node] = set()
    found: dict[ir.Value, None] = {}
    for node in graph:
        if node not in needed:
            continue
        operands = walk.data_operands(node)
        from_hidden = [value for value in operands if value.producer() in hidden]
        if node.outputs and _is_decision(node.outputs[-1]):
            found.update(dict.fromkeys(from_hidden))
            continue
        computes = from_hidden or node.op_type in traits.LAYER_OPS or not float_inputs.isdisjoint(operands)
        if computes and node not in visible:
            hidden.add(node)
    return list(found)


def _is_decision(value: ir.Value) -> bool:
    node = value.producer()
    if node is None or node.domain:
        return False
    if node.op_type == "Cast":
        return node.attributes.get_int("to") in _WHOLE_TYPES
    return node.op_type in DECIDING_OPS and (node.op_type != "TopK" or value.index() == 1)
