"""Compares inner tensors that have the same name in two models, where the outputs prove nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

import onnx_ir as ir

from onnxkit.engines.session import RunError
from onnxkit.graph import walk
from onnxkit.shapes.facts import Facts
from onnxkit.verify import evidence
from onnxkit.verify.claims import Approximate, Exact
from onnxkit.verify.executable import Executable
from onnxkit.verify.reference import Reference
from onnxkit.verify.taps import showing

_MOST_TENSORS = 48
"""They are all in memory at once."""


@dataclass(frozen=True)
class Inner:
    agreeing: list[str] = field(default_factory=list)
    """The tensors that respond to the feeds, and are the same in both models."""
    failure: str | None = None


def compare_inner(
    reference: Reference, result: Executable, claim: Exact | Approximate, also: Sequence[ir.Value] = ()
) -> Inner:
    """The last responsive tensors before each silent output must agree. Those in `also` need not."""
    assert reference.original is not None
    model, theirs = reference.original.model, {value.name for value in walk.own_values(result.model.graph)}
    facts, ends = Facts(model.graph), [it for it in model.graph.outputs if it.name in reference.silent_outputs]
    common = (it for it in (*also, *evidence.before(ends)) if it.name in theirs and facts[it].dtype is not None)
    if not (values := list(islice(common, _MOST_TENSORS))):
        return Inner()
    try:
        probe = reference.on(showing(model, [it.name or "" for it in values], alone=True))
        lively = {it.name for it in values} - {*evidence.silent(model, values, probe.feeds, probe.expected)}
        needed = [it.name or "" for it in evidence.before(ends, lively) if it.name in lively]
        if not (names := list(dict.fromkeys([*needed, *(it.name or "" for it in also if it.name in lively)]))):
            return Inner()
        probe = reference.on(showing(model, names, alone=True))
    except RunError:  # as when they do not fit in memory, so that they are no evidence either
        return Inner()
    found = probe.judge(showing(result.model, names, alone=True), claim)
    wrong = next((name for name in needed if name in found.outputs and not found.outputs[name].passed), None)
    if found.status == "failed" and wrong is not None:
        return Inner(failure=f"{wrong!r} differs, before an output that proves nothing: {found.outputs[wrong]}")
    return Inner([name for name, difference in found.outputs.items() if difference.passed])
