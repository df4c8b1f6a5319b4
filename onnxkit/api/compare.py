"""Compares any two models or folders. It is a reference and the checks, with no passes."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any, Unpack

import onnx_ir as ir

from onnxkit.api.jobs import for_generation, workloads_of
from onnxkit.api.options import Options
from onnxkit.api.sources import summary_of
from onnxkit.engines.session import RunError
from onnxkit.errors import OptionError
from onnxkit.interop.source import as_source
from onnxkit.metrics.tolerance import Difference
from onnxkit.options.keywords import CompareKeywords
from onnxkit.report.bundle import ModelReport, bundle_report
from onnxkit.report.layers import layers_section
from onnxkit.report.report import Report
from onnxkit.shapes.bounds import Bounds
from onnxkit.verify.bounding import claim_of, examine_bounded
from onnxkit.verify.checker import check
from onnxkit.verify.checks import examine
from onnxkit.verify.claims import Approximate, Exact
from onnxkit.verify.comparison import Comparison
from onnxkit.verify.emulation import converted_to
from onnxkit.verify.executable import Executable
from onnxkit.verify.findings import Fault, Finding, Gap, Remark, without_runs
from onnxkit.verify.inner import compare_inner
from onnxkit.verify.reference import Reference, VerificationOptions
from onnxkit.verify.verdict import decide
from onnxkit.verify.workload import Single
from onnxkit.workloads.bundle import Bundle
from onnxkit.workloads.decode.decoding import pads_right
from onnxkit.workloads.decode.generation import Generated
from onnxkit.workloads.decode.wiring import ModelChain, chains_of, context_of
from onnxkit.workloads.discovery import Workloads


def compare(original: Any, result: Any, **options: Unpack[CompareKeywords]) -> Report:
    """Run two models or folders on the same feeds. The verdict is in the report's `verification`, and is never raised.

    `layers` also compares the tensors that have the same name in both.
    With `max_error` or a `metric`, the result is held to that budget as `quantize` holds its own.
    """
    started, settings = time.perf_counter(), Options.of("compare", options)
    if _has_budget(settings) and _has_tolerance(settings):
        raise OptionError("a budget takes the place of a tolerance, so it cannot go with --rtol or --atol")
    originals, results = Bundle.of(as_source(original)), Bundle.of(as_source(result))
    if (originals.folder is None) != (results.folder is None):
        raise OptionError("compare takes two folders or two models, and not one of each")
    report = _Comparer(originals, results, settings).report()
    return replace(report, seconds=time.perf_counter() - started)


@dataclass(frozen=True)
class _Pairing:
    """Which results stand for which originals."""

    partners: Mapping[str, str]
    """For each original that has one, the name of its result."""
    chains: Mapping[ModelChain, ModelChain]
    """For each chain of originals that has one, the chain of results that generates in its place."""


class _Comparer:
    def __init__(self, originals: Bundle, results: Bundle, options: Options) -> None:
        self._options, self._is_folder = options, originals.folder is not None
        self._originals, self._results = originals.models, results.models
        if not self._is_folder:  # the result takes the original's place among any models that it generates with
            self._results = dict(zip(originals.names, results.models.values(), strict=True))
        self._halves: dict[str, ir.DataType | None] = {}
        """The half type that each original's result was converted to."""
        self._generating = for_generation(options, originals, has_text=bool(options.samples().files))
        is_lossy = any(isinstance(self._claim(name, name), Approximate) for name in self._namesakes())
        self._workloads: Workloads = workloads_of(originals, self._generating, is_run=True, is_lossy=is_lossy)

    def report(self) -> Report:
        pairing = self._pairing()
        if not pairing.partners:
            raise OptionError("the folders have no model of the same name, and do not both generate")
        generated = []
        for generation in self._workloads.generations:
            if (chain := pairing.chains.get(generation.chain)) is not None:
                claim = self._chain_claim(generation.chain, pairing)
                models = {**generation.models, **self._results}
                is_made_static = context_of(models[chain.first].model) and not generation.prompter.context
                reference = generation.followed_by(chain, models) if is_made_static else generation
                generated.append(replace(reference.examine(chain, models, claim), chain=generation.chain))
        reports = [self._compared(name, partner, generated) for name, partner in pairing.partners.items()]

        missing = [name for name in self._originals if name not in pairing.partners]
        extra = [name for name in self._results if name not in pairing.partners.values()]
        warnings = [
            *self._workloads.warnings,
            *(f"{name} is in only one of the folders" for name in (*missing, *extra)),
        ]
        report = bundle_report(reports, self._lacking(missing, pairing), generated, self._is_folder)
        return replace(report, warnings=[*warnings, *report.warnings])

    def _lacking(self, missing: Sequence[str], pairing: _Pairing) -> list[Finding]:
        """A folder may generate in another way than the first, and then it is not wrong, but cannot be compared."""
        findings: list[Finding] = []
        lost = [name for name in missing if self._workloads.generation_of(name) is None]
        if lost:
            findings.append(Fault(f"the second folder lacks {', '.join(lost)}"))
        for generation in self._workloads.generations:
            if generation.chain not in pairing.chains:
                reason = "the second folder lacks a model that it would generate with"
                findings.append(Gap(reason, place=str(generation.chain)))
        return findings

    def _namesakes(self) -> list[str]:
        return [name for name in self._originals if name in self._results]

    def _pairing(self) -> _Pairing:
        """Files pair up by name, and those that generate also by their place in a chain."""
        partners = {name: name for name in self._namesakes()}
        ours = [generation.chain for generation in self._workloads.generations]
        if not self._is_folder:
            return _Pairing(partners, {chain: chain for chain in ours})
        theirs = chains_of({name: executable.model for name, executable in self._results.items()})
        # A decoder that the first folder has too is no stand-in for one that the second has lost.
        renamed = [chain for chain in theirs if chain.later not in self._originals]
        chains = {}
        for chain in ours:
            if chain in theirs:
                chains[chain] = chain
            elif renamed:
                chains[chain] = renamed[0]
                for name, partner in zip(astuple(chain), astuple(renamed[0]), strict=True):
                    if name and partner:
                        partners.setdefault(name, partner)
        return _Pairing(partners, chains)

    def _compared(self, name: str, partner: str, generated: Sequence[Generated]) -> ModelReport:
        original, result = self._originals[name], self._results[partner]
        claim = self._claim(name, partner)
        own_generation = next((found for found in generated if name in found.chain.names), None)
        is_alike = context_of(original.model) == context_of(result.model) and _take_the_same_feeds(original, result)
        is_run_alone = own_generation is None or (isinstance(claim, Exact) and is_alike)

        conditions = self._workloads.conditions_for(name, self._options.conditions(), is_lossy=False)
        findings: list[Finding] = []
        sections = []
        bounds = None if Bounds.of(original.model) else Bounds.of(result.model)
        if bounds is not None and is_run_alone:
            loss = claim if isinstance(claim, Approximate) else None
            findings = without_runs(
                examine_bounded(original, result, claim_of(bounds), conditions.fitted(original), loss)
            )
        elif is_run_alone or self._options.layers:
            reference = Reference.of(original, conditions, [result.model])
            if is_run_alone:
                findings = without_runs(examine(Comparison(reference, Single(result), claim)))
            if self._options.layers and reference.feeds:
                compare_tensors = partial(_inner_differences, reference, result)
                sections.append(layers_section(original.model, result.model, reference.feeds[0], compare_tensors))
        if isinstance(claim, Approximate) and claim.half is not None and not self._is_limit_given:
            findings.append(
                Remark(f"the result has tensors in {claim.half.name.lower()}, so it gets that type's limits")
            )
        original_faults, result_faults = check(original.model), check(result.model)
        new_fault = result_faults.without_custom_ops().new_since(lambda: original_faults)
        if new_fault is not None:
            findings.append(Gap(f"only the result fails the ONNX checker: {new_fault}"))
        complaints = {"original": original_faults.first, "result": result_faults.first}
        report = Report(
            before=summary_of(original),
            after=summary_of(result),
            verification=decide([*findings, *(own_generation.findings if own_generation else ())]),
            checker_passed=not any(complaints.values()),
            warnings=_warnings(conditions, complaints),
            sections=sections,
        )
        return ModelReport(name, report, findings)

    @property
    def _is_limit_given(self) -> bool:
        return _has_budget(self._options) or _has_tolerance(self._options)

    def _claim(self, name: str, partner: str, options: Options | None = None) -> Exact | Approximate:
        """What the result is held to. Only the user and the types of its tensors decide that, never its metadata."""
        options = options or self._options
        if name not in self._halves:
            self._halves[name] = converted_to(self._originals[name].model, self._results[partner].model)
        half = self._halves[name]
        if _has_budget(options):
            return Approximate(options.metrics.common_budget, half, is_deployed=True)
        return Exact() if half is None else Approximate(half=half)

    def _chain_claim(self, chain: ModelChain, pairing: _Pairing) -> Exact | Approximate:
        options = self._generating if _has_budget(self._options) else self._options
        names = [name for name in chain.names if name in pairing.partners]
        claims = [self._claim(name, pairing.partners[name], options) for name in names]
        halves = (claim for claim in claims if isinstance(claim, Approximate) and claim.half is not None)
        return next(halves, claims[0])


def _inner_differences(reference: Reference, result: Executable, names: Sequence[str]) -> Mapping[str, Difference]:
    found = compare_inner(reference, result, names, Exact())
    if not found.by_name:
        raise RunError(found.obstacle)
    return found.by_name


def _has_budget(options: Options) -> bool:
    return options.budget is not None or bool(options.metrics)


def _has_tolerance(options: Options) -> bool:
    return options.rtol is not None or options.atol is not None


def _take_the_same_feeds(original: Executable, result: Executable) -> bool:
    """Whether two models that generate also do so step by step in the same way."""

    def interface(executable: Executable) -> object:
        graph = executable.model.graph
        names = [{value.name for value in side} for side in (graph.inputs, graph.outputs)]
        return names, pads_right(executable.model)

    return interface(original) == interface(result)


def _warnings(conditions: VerificationOptions, complaints: Mapping[str, str | None]) -> list[str]:
    failing = [f"the {side} fails the ONNX checker: {complaint}" for side, complaint in complaints.items() if complaint]
    return [*conditions.warnings, *failing]
