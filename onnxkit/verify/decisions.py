"""Compares the floats that reach the outputs only through a decision, such as an ArgMax or a Ceil.

A few feeds give few decisions, and those stay the same under a small error in the layers before them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

from onnxkit.engines.session import RunError
from onnxkit.graph import walk
from onnxkit.verify.claims import Exact
from onnxkit.verify.executable import Executable
from onnxkit.verify.reference import Reference
from onnxkit.verify.taps import showing
from onnxkit.verify.ties import DECIDING_OPS

_LAYERS = frozenset({"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "RNN", "GRU", "LSTM"})
_WHOLE_TYPES = frozenset(it for it in ir.DataType if it.is_integer() or it == ir.DataType.BOOL)
_MOST_TENSORS = 16


def fault_before_decisions(reference: Reference, result: Executable) -> str | None:
    assert reference.original is not None
    if not (floats := _decided_on(model := reference.original.model)):
        return None
    theirs = {value.name for value in walk.own_values(result.model.graph)}
    if not (names := [it.name or "" for it in floats if it.name in theirs][-_MOST_TENSORS:]):
        return None
    try:
        probe = reference.on(showing(model, names, alone=True))
    except RunError:  # as when they do not fit in memory
        return None
    found = probe.judge(showing(result.model, names, alone=True), Exact())
    # One that has lost its dead channels has another shape.
    wrong = (name for name, it in found.outputs.items() if not it.passed and not it.mismatch)
    if found.status != "failed" or (name := next(wrong, None)) is None:
        return None
    return f"{name!r} differs, although the decisions taken on it agree: {found.outputs[name]}"


def _decided_on(model: ir.Model) -> list[ir.Value]:
    """The operands of deciding ops, if they come from a layer that the outputs show in no other way."""
    shown = _upstream(model.graph.outputs, lambda node, value: not _is_decision(node, value))
    hidden = {node for node in model.graph if node.op_type in _LAYERS and node not in shown}
    if not hidden:
        return []
    found: dict[ir.Value, None] = {}
    needed = _upstream(model.graph.outputs, lambda node, value: True)
    for node in (it for it in model.graph if it in needed):
        if behind := [it for it in node.inputs if it is not None and it.producer() in hidden]:
            if node.outputs and _is_decision(node, node.outputs[-1]):
                found.update(dict.fromkeys(behind))
            elif node not in shown:
                hidden.add(node)
    return [*found]


def _is_decision(node: ir.Node, result: ir.Value) -> bool:
    if node.domain:
        return False
    if node.op_type == "Cast":
        return node.attributes.get_int("to") in _WHOLE_TYPES
    return node.op_type in DECIDING_OPS and (node.op_type != "TopK" or result.index() == 1)


def _upstream(ends: Iterable[ir.Value], passes: Callable[[ir.Node, ir.Value], bool]) -> set[ir.Node]:
    found, pending = set[ir.Node](), [*ends]
    while pending:
        value = pending.pop()
        if (node := value.producer()) is not None and node not in found and passes(node, value):
            found.add(node)
            pending += () if node.op_type in ("Shape", "Size") else walk.operands(node)
    return found
