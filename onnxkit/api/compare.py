"""Compares any two models, and finds the tensor at which they part."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx_ir as ir

from onnxkit.api.options import Options
from onnxkit.api.sources import executable_of, summary_of
from onnxkit.graph import walk
from onnxkit.io.load import PathLike
from onnxkit.passes.half.request import Request
from onnxkit.report.report import Report
from onnxkit.report.section import Section, Table
from onnxkit.runtime.session import RunError
from onnxkit.terminal import progress
from onnxkit.verify.checker import check
from onnxkit.verify.claims import Approximate, Exact
from onnxkit.verify.comparison import verdict
from onnxkit.verify.difference import Difference, compare_runs
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.files import FeedSource
from onnxkit.verify.reference import Reference
from onnxkit.verify.taps import showing

_TENSORS_PER_RUN = 256
"""All of a model's tensors at once might not fit in memory."""
_CONTEXT = 4


def compare(
    original: Any,
    result: Any,
    *,
    layers: bool = False,
    feeds: FeedSource | Iterable[FeedSource] = (),
    rtol: float | None = None,
    atol: float | None = None,
    provider: str | None = None,
    distinct_dims: bool = False,
    timeout: float | None = None,
    custom_op_libraries: Sequence[PathLike] = (),
) -> Report:
    """Run two models on the same feeds. The verdict is in the report's `verification`, and is never raised.

    `layers` also compares the tensors that have the same name in both, up to the first that differs.
    """
    started = time.perf_counter()
    given = {"feeds": feeds, "rtol": rtol, "atol": atol, "provider": provider, "timeout": timeout}
    conditions = Options.of(
        {**given, "distinct_dims": distinct_dims, "custom_op_libraries": custom_op_libraries}
    ).conditions()
    first, second = executable_of(original), executable_of(result)
    faults = {"original": check(first.model).first, "result": check(second.model).first}
    claim: Exact | Approximate = Exact()
    if (conversion := Request.stamped_on(second.model)) is not None and Request.stamped_on(first.model) != conversion:
        claim = Approximate(conversion.max_error, conversion.half.dtype)
    reference = Reference.of(first, conditions, [second.model])
    return Report(
        before=summary_of(first),
        after=summary_of(second),
        verification=verdict(reference, second, claim),
        checker_passed=not any(faults.values()),
        warnings=[f"the {side} fails the ONNX checker: {fault}" for side, fault in faults.items() if fault],
        sections=[_layers(reference, second)] if layers and reference.feeds else [],
        seconds=time.perf_counter() - started,
    )


def _layers(reference: Reference, result: Executable) -> Section:
    seen: list[tuple[str, Difference]] = []
    try:
        result = reference.comparable(result)
        assert reference.original is not None
        ours, theirs = _computed(reference.original.model), _computed(result.model)
        for name, difference in _differences(
            reference, [reference.original, result], [name for name in ours if name in theirs]
        ):
            seen.append((name, difference))
            if not difference.passed:
                break
    except RunError as error:
        return Section("layers", "layers", [f"they cannot be compared: {error}"], data={"error": str(error)})
    if not seen or seen[-1][1].passed:
        line = f"the {len(seen)} tensors that have the same name in both models agree"
        return Section("layers", "layers", [line], data={"agreeing": len(seen), "first_difference": None})
    name, difference = seen[-1]
    rows = [[it, _source(ours[it]), _source(theirs[it]), str(error)] for it, error in seen[-_CONTEXT:]]
    return Section(
        "layers",
        "layers",
        [f"the models part at {name!r}, after {len(seen) - 1} tensors that agree: {difference}"],
        [Table(["tensor", "in the original", "in the result", "difference"], rows)],
        data={"agreeing": len(seen) - 1, "first_difference": name, "reason": str(difference)},
    )


def _differences(
    reference: Reference, models: Sequence[Executable], names: list[str]
) -> Iterator[tuple[str, Difference]]:
    with progress("comparing layers", len(names), "tensor") as bar:
        for start in range(0, len(names), _TENSORS_PER_RUN):
            batch = names[start : start + _TENSORS_PER_RUN]
            expected, actual = (showing(it.model, batch).run(reference.feeds, reference.runtime) for it in models)
            differences = compare_runs(expected, actual, reference.tolerance)
            yield from ((name, differences[name]) for name in batch)
            bar.update(len(batch))


def _computed(model: ir.Model) -> dict[str, ir.Value]:
    nodes = (node for node in model.graph if node.op_type != "Constant")
    return {value.name: value for node in nodes for value in node.outputs if value.name}


def _source(value: ir.Value) -> str:
    node = value.producer()
    assert node is not None
    return walk.describe(node) if node.name else walk.op_name(node)
