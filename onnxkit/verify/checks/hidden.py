"""Compares the last tensors that respond to the feeds, before an output that proves nothing or a missed branch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

import onnx_ir as ir

from onnxkit.engines.session import RunError
from onnxkit.graph import walk
from onnxkit.shapes.facts import Facts
from onnxkit.verify import evidence
from onnxkit.verify.claims import Approximate
from onnxkit.verify.comparison import Comparison
from onnxkit.verify.findings import Fault, Finding
from onnxkit.verify.inner import compare_inner, tapped
from onnxkit.verify.reference import Reference

_MOST_TENSORS = 48
"""They are all in memory at once."""


def check_hidden_tensors(comparison: Comparison) -> Iterator[Finding]:
    """The tensors before a constant output must agree. Those that a missed branch reads only add to `agreeing`."""
    reference, claim = comparison.reference, comparison.claim
    if comparison.pair is None or comparison.is_unchanged:
        return
    if isinstance(claim, Approximate) and reference.has_budget(claim):  # which is about the outputs alone
        return
    original, result = comparison.pair
    ends = [value for value in original.model.graph.outputs if value.name in reference.silent_outputs]
    # Known rewrites in a branch are checked locally, which needs nothing from outside it.
    branch_operands = _branch_operands(reference, original.model) if comparison.rewrites is None else []
    if not ends and not branch_operands:
        return
    try:
        responsive = _responsive(reference, [*branch_operands, *evidence.before(ends)], result.model)
        required = [value.name or "" for value in evidence.before(ends, responsive) if value.name in responsive]
        optional = [value.name or "" for value in branch_operands if value.name in responsive]
        if not required and not optional:
            return
        found = compare_inner(reference, result, list(dict.fromkeys([*required, *optional])), claim)
    except RunError:  # as when they do not fit in memory, so that they are no evidence either
        return
    for name in required:
        if name in found.wrong:
            yield Fault(f"{name!r} differs, before an output that proves nothing: {found.wrong[name]}")
            return
    comparison.agreeing += [name for name, difference in found.by_name.items() if difference.passed]


def _branch_operands(reference: Reference, model: ir.Model) -> list[ir.Value]:
    """The computed tensors of the main graph that the missed branches read."""
    operands = (value for branch in reference.branches_not_run for value in walk.operands(branch.owner))
    return [value for value in dict.fromkeys(operands) if value.graph is model.graph and value.producer()]


def _responsive(reference: Reference, candidates: Sequence[ir.Value], result: ir.Model) -> set[str | None]:
    """The names of the first of the original's tensors that the result has too, if they respond to the feeds."""
    assert reference.original is not None
    model = reference.original.model
    facts = Facts(model.graph)
    in_result = {value.name for value in walk.own_values(result.graph)}
    common = (value for value in candidates if value.name in in_result and facts[value].dtype is not None)
    values = list(islice(common, _MOST_TENSORS))
    if not values:
        return set()
    probe = tapped(reference, [value.name or "" for value in values])
    constant = evidence.constant(model, values, probe.feeds, probe.expected)
    return {value.name for value in values}.difference(constant)
