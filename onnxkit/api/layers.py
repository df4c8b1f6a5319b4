"""`compare --layers`: finds the first tensor at which two models part."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnxkit.engines.session import RunError
from onnxkit.graph import walk
from onnxkit.metrics.tolerance import Difference
from onnxkit.report.section import Section, Table
from onnxkit.terminal import progress
from onnxkit.verify.claims import Exact
from onnxkit.verify.executable import Executable
from onnxkit.verify.inner import compare_inner
from onnxkit.verify.reference import Reference

_TENSORS_PER_RUN = 256
"""All of a model's tensors at once might not fit in memory."""
_ROWS = 4
"""The table shows the tensor that differs, and a few before it."""


def layers_section(reference: Reference, result: Executable) -> Section:
    """Compare the tensors that have the same name in both models, in the original's order."""
    assert reference.original is not None
    ours, theirs = _computed(reference.original.model), _computed(result.model)
    seen: list[tuple[str, Difference]] = []
    try:
        for name, difference in _differences(reference, result, [name for name in ours if name in theirs]):
            seen.append((name, difference))
            if not difference.passed:
                break
    except RunError as error:
        return Section("layers", "layers", [f"they cannot be compared: {error}"], data={"error": str(error)})
    if not seen or seen[-1][1].passed:
        line = f"the {len(seen)} tensors that have the same name in both models agree"
        return Section("layers", "layers", [line], data={"agreeing": len(seen), "first_difference": None})

    rows = [[name, _source(ours[name]), _source(theirs[name]), str(difference)] for name, difference in seen[-_ROWS:]]
    name, difference = seen[-1]
    return Section(
        "layers",
        "layers",
        [f"the models part at {name!r}, after {len(seen) - 1} tensors that agree: {difference}"],
        [Table(["tensor", "in the original", "in the result", "difference"], rows)],
        data={"agreeing": len(seen) - 1, "first_difference": name, "reason": str(difference)},
    )


def _differences(reference: Reference, result: Executable, names: Sequence[str]) -> Iterator[tuple[str, Difference]]:
    with progress("comparing layers", len(names), "tensor") as bar:
        for start in range(0, len(names), _TENSORS_PER_RUN):
            batch = names[start : start + _TENSORS_PER_RUN]
            found = compare_inner(reference, result, batch, Exact())
            if not found.by_name:
                raise RunError(found.obstacle)
            yield from ((name, found.by_name[name]) for name in batch)
            bar.update(len(batch))


def _computed(model: ir.Model) -> dict[str, ir.Value]:
    nodes = (node for node in model.graph if node.op_type != "Constant")
    return {value.name: value for node in nodes for value in node.outputs if value.name}


def _source(value: ir.Value) -> str:
    node = value.producer()
    assert node is not None
    return walk.describe(node) if node.name else walk.op_name(node)
