"""The report on a whole run: the total of its models, a row for each file of a folder, and how generation went."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from onnxkit.report.report import Report
from onnxkit.report.section import Section, Table
from onnxkit.report.summary import Summary
from onnxkit.report.table import spell_bytes
from onnxkit.verify.findings import Finding, placed, superseded
from onnxkit.verify.verdict import decide
from onnxkit.workloads.decode.generation import Generated


@dataclass(frozen=True)
class ModelReport:
    """The report on one model of a bundle, with the findings behind its verdict."""

    name: str
    report: Report
    findings: Sequence[Finding]
    is_input: bool = True
    is_result: bool = True
    """A model that was merged or split is no result, and what was made of it is no input."""


def bundle_report(
    models: Sequence[ModelReport], joint: Sequence[Finding], generated: Sequence[Generated], is_folder: bool
) -> Report:
    """`joint` holds the findings that are about several models. In a folder, all that is said names its model."""

    def named(model: ModelReport, text: str) -> str:
        return f"{model.name}: {text}" if is_folder else text

    reports = [model.report for model in models]
    results = [model for model in models if model.is_result] or models
    before = Summary.total([model.report.before for model in models if model.is_input])
    after = Summary.total([model.report.after for model in results])
    if is_folder:
        before, after = (replace(summary, inputs=[], outputs=[]) for summary in (before, after))
        sections = [
            replace(section, title=named(model, section.title), key="")
            for model in models
            for section in model.report.sections
        ]
        sections.append(_files_section(results, before, after))
    else:
        sections = [section for report in reports for section in report.sections]
        if len(results) > 1:  # the parts of one model
            after = replace(after, inputs=before.inputs, outputs=before.outputs)
    if generated:
        sections.append(_generation_section(generated))

    rules: Counter[str] = Counter()
    for report in reports:
        rules.update(report.rules)
    return Report(
        before=before,
        after=after,
        verification=decide(_all_findings(models, joint, generated, is_folder)),
        checker_passed=all(model.report.checker_passed for model in results),
        rules=dict(rules.most_common()),
        warnings=list(dict.fromkeys(named(model, text) for model in models for text in model.report.warnings)),
        hints=[named(model, text) for model in models for text in model.report.hints],
        sections=sections,
        refusals=[refusal for report in reports for refusal in report.refusals],
        examples={rule: example for report in reversed(reports) for rule, example in report.examples.items()},
        is_approximate=not is_folder and any(report.is_approximate for report in reports),
    )


def _all_findings(
    models: Sequence[ModelReport], joint: Sequence[Finding], generated: Sequence[Generated], is_folder: bool
) -> list[Finding]:
    """What was measured on several models together says more than what was measured on each."""
    alone: list[Finding] = []
    for model in models:
        alone += placed(model.name if is_folder else "", model.findings)
    together = list(joint)
    for found in generated:
        together += placed(str(found.chain) if is_folder else "", found.findings)
    return superseded(alone, by=together)


def _files_section(models: Sequence[ModelReport], before: Summary, after: Summary) -> Section:
    def row(name: str, old: Summary, new: Summary, status: str) -> list[str]:
        sizes = f"{spell_bytes(old.size_bytes)} -> {spell_bytes(new.size_bytes)}"
        return [name, f"{old.nodes} -> {new.nodes}", sizes, status]

    reports = {model.name: model.report for model in models}
    rows = [row(name, report.before, report.after, report.verification.status) for name, report in reports.items()]
    rows.append(row("total", before, after, ""))
    data = {name: report.to_dict() for name, report in reports.items()}
    return Section("files", "files", tables=[Table(["file", "nodes", "size", "verification"], rows)], data=data)


def _generation_section(generated: Sequence[Generated]) -> Section:
    rows, entries = [], []
    for found in generated:
        entry = {"models": found.chain.names, "status": decide(found.findings).status}
        agreement = found.agreement
        if agreement is not None:
            entry |= asdict(agreement)
            step = agreement.first_different_step
            figures = [str(agreement.tokens), f"{agreement.kl_divergence:.2g}", f"{agreement.equal_top_tokens:.1%}"]
            rows.append([found.chain.later, *figures, "none" if step is None else str(step)])
        entries.append(entry)
    table = Table(["decoder", "tokens", "mean KL", "same top", "first other step"], rows)
    return Section("generation", "generation", tables=[table], data={"stacks": entries})
