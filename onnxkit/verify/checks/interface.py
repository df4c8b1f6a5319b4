"""Compares the inputs and outputs that two models declare. Runs go by name, and a metric may leave outputs out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.metrics.choice import IGNORED
from onnxkit.verify.claims import Exact
from onnxkit.verify.comparison import Comparison
from onnxkit.verify.findings import Fault, Finding, Remark


def check_interface(comparison: Comparison) -> Iterator[Finding]:
    """The result must give every output. Exact passes must also keep the order and the types."""
    original, result = comparison.reference.original, comparison.result.single
    if original is None or result is None:
        return
    lost = _lost_outputs(comparison, original.model, result.model)
    if lost:
        yield Fault(f"the result lacks the output {lost[0]!r}")
        return
    changes = list(_changes(original.model, result.model, compares_types=isinstance(comparison.claim, Exact)))
    is_from_exact_passes = comparison.rewrites is not None
    for change in changes:
        yield Fault(change) if is_from_exact_passes else Remark(change)


def _lost_outputs(comparison: Comparison, original: ir.Model, result: ir.Model) -> list[str]:
    """The outputs that the result lacks, apart from those that the user has set to `none` by name."""
    wanted, given = _names(original.graph.outputs), _names(result.graph.outputs)
    lost = [name for name in wanted if name not in given]
    if not lost:
        return []
    chosen = comparison.reference.conditions.metrics.among(wanted)
    return [name for name in lost if chosen.get(name) != IGNORED]


def _changes(original: ir.Model, result: ir.Model, compares_types: bool) -> Iterator[str]:
    """What would mislead a caller that passes its inputs or reads the outputs by position."""
    sides = {
        "input": (walk.required_inputs(original), walk.required_inputs(result)),
        "output": (original.graph.outputs, result.graph.outputs),
    }
    for side, (old_values, new_values) in sides.items():
        old = {value.name: value.dtype for value in old_values}
        new = {value.name: value.dtype for value in new_values}
        shared = [name for name in old if name in new]
        if shared != [name for name in new if name in old]:
            yield f"the result has its {side}s in another order"
        for name in shared if compares_types else ():
            old_type, new_type = old[name], new[name]
            if old_type and new_type and old_type != new_type:
                yield f"{side} {name!r} is {new_type.name.lower()} in the result, and not {old_type.name.lower()}"
    old_outputs = _names(original.graph.outputs)
    for name in _names(result.graph.outputs):
        if name not in old_outputs:
            yield f"only the result has the output {name!r}"


def _names(values: Sequence[ir.Value]) -> list[str]:
    return [value.name or "" for value in values]
