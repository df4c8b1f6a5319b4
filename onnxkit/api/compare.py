"""Compares any two models, and finds the tensor at which they part."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any, Unpack

import onnx_ir as ir

from onnxkit.api.jobs import lone_usage
from onnxkit.api.options import Options
from onnxkit.api.sources import executable_of, executables_in, summary_of
from onnxkit.compress.half.request import Request
from onnxkit.engines.session import RunError
from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.interop.source import as_source
from onnxkit.io.folder import folder_at
from onnxkit.metrics.choice import Metrics, checked_budget
from onnxkit.metrics.tolerance import Difference, compare_runs
from onnxkit.options.keywords import CompareKeywords
from onnxkit.report.folder import Generated, folder_report, lone_report
from onnxkit.report.report import Report
from onnxkit.report.section import Section, Table
from onnxkit.terminal import progress
from onnxkit.verify.checker import check
from onnxkit.verify.claims import Approximate, Exact
from onnxkit.verify.comparison import verdict
from onnxkit.verify.executable import Executable
from onnxkit.verify.generation.usage import Usage
from onnxkit.verify.generation.wiring import stacks_of
from onnxkit.verify.reference import Conditions, Reference
from onnxkit.verify.taps import showing
from onnxkit.verify.verdicts import Verification

_TENSORS_PER_RUN = 256
"""All of a model's tensors at once might not fit in memory."""
_CONTEXT = 4


def compare(original: Any, result: Any, **options: Unpack[CompareKeywords]) -> Report:
    """Run two models or folders on the same feeds. The verdict is in the report's `verification`, and is never raised.

    `layers` also compares the tensors that have the same name in both, up to the first that differs.
    With `max_error` or a `metric`, the result is held to that budget as `quantize` holds its own.
    """
    started = time.perf_counter()
    settings = Options.of("compare", options)
    layers, folders = settings.layers, [folder_at(original), folder_at(result)]
    budget = _budget(settings.max_error, Metrics.of(settings.metric), settings)
    if folders[0] is not None and folders[1] is not None:
        return _compare_folders(
            executables_in(folders[0]), executables_in(folders[1]), settings.conditions(), layers, budget, started
        )
    if any(folders):
        raise OptionError("compare takes two folders or two models, and not one of each")
    first, second = executable_of(original), executable_of(result)
    usage = lone_usage(as_source(original), settings, verify=True) if settings.samples() else None
    if usage is None or not usage.generations:
        return _compare_models(first, second, settings.conditions(), layers, budget)
    generation, name = usage.generations[0], first.path.name if first.path else next(iter(usage.models))
    report = _compare_models(first, second, usage.conditions_for(name, settings.conditions(), False), layers, budget)
    found = generation.verdict(generation.stack, {**usage.models, name: second}, budget or _claim(first, second))
    return lone_report(report, [Generated(generation.stack, *found)], usage.warnings, time.perf_counter() - started)


def _budget(max_error: float | None, metrics: Metrics, options: Options) -> Approximate | None:
    if max_error is None and not metrics:
        return None
    if options.rtol is not None or options.atol is not None:
        raise OptionError("a budget takes the place of a tolerance, so it cannot go with --rtol or --atol")
    return Approximate(checked_budget(max_error) or metrics.default_budget, is_deployed=True)


def _compare_folders(
    ours: Mapping[str, Executable],
    theirs: Mapping[str, Executable],
    conditions: Conditions,
    layers: bool,
    budget: Approximate | None,
    started: float,
) -> Report:
    """Files pair up by name, and stacks also by their place."""
    usage, stacks = Usage.of(ours, conditions), stacks_of({name: it.model for name, it in theirs.items()})
    partners = {name: name for name in ours if name in theirs}
    generated = []
    for generation in usage.generations if stacks else ():
        if (
            stack := generation.stack if generation.stack in stacks else stacks[0]
        ).later not in ours or stack == generation.stack:
            partners = {
                key: value
                for key, value in zip(astuple(generation.stack), astuple(stack), strict=True)
                if key and value
            } | partners
            claim = budget or _claim(ours[generation.stack.later], theirs[stack.later])
            generated.append(Generated(generation.stack, *generation.verdict(stack, theirs, claim)))
    if not partners:
        raise OptionError("the folders have no model of the same name, and do not both generate")
    files = {}
    for name, partner in partners.items():
        own = usage.conditions_for(name, conditions, is_lossy=False)
        known = next((it.verification for it in generated if name in it.stack.names), None)
        files[name] = _compare_models(
            ours[name], theirs[partner], own if known else replace(own, workload=None), layers, budget, known
        )
    for stack in (it.stack for it in usage.generations if all(it.stack != done.stack for done in generated)):
        reason = "the second folder lacks a model that it would generate with"
        generated.append(Generated(stack, Verification("skipped", reason), None))
    lone = [*(it for it in ours if it not in partners), *(it for it in theirs if it not in partners.values())]
    warnings = [*usage.warnings, *(f"{name} is in only one of the folders" for name in lone)]
    return folder_report(files, generated, warnings, time.perf_counter() - started)


def _claim(first: Executable, second: Executable) -> Exact | Approximate:
    if (conversion := Request.stamped_on(second.model)) is not None and Request.stamped_on(first.model) != conversion:
        return Approximate(conversion.max_error, conversion.half.dtype)
    return Exact()


def _compare_models(
    first: Executable,
    second: Executable,
    conditions: Conditions,
    layers: bool,
    budget: Approximate | None,
    known: Verification | None = None,
) -> Report:
    """A model that has a workload is judged by that, and `known` is the verdict if there is one yet."""
    started, is_judged = time.perf_counter(), conditions.workload is not None
    faults = {"original": check(first.model).first, "result": check(second.model).first}
    reference = Reference.of(first, conditions, [second.model]) if layers or not is_judged else Reference(conditions)
    return Report(
        before=summary_of(first),
        after=summary_of(second),
        verification=(known or Verification("passed"))
        if is_judged
        else verdict(reference, second, budget or _claim(first, second)),
        checker_passed=not any(faults.values()),
        warnings=[
            *conditions.warnings,
            *(f"the {side} fails the ONNX checker: {fault}" for side, fault in faults.items() if fault),
        ],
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
            differences = compare_runs(expected, actual, reference.tolerance, reference.layouts)
            yield from ((name, differences[name]) for name in batch)
            bar.update(len(batch))


def _computed(model: ir.Model) -> dict[str, ir.Value]:
    nodes = (node for node in model.graph if node.op_type != "Constant")
    return {value.name: value for node in nodes for value in node.outputs if value.name}


def _source(value: ir.Value) -> str:
    node = value.producer()
    assert node is not None
    return walk.describe(node) if node.name else walk.op_name(node)
