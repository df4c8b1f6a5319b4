"""Reports as one HTML page, which has no script and loads nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import resources
from typing import TYPE_CHECKING

from onnxkit.report import drawing, table
from onnxkit.report.markup import Markup, tag
from onnxkit.report.section import Section
from onnxkit.report.summary import Summary
from onnxkit.rewrite.record import EditSketch, NodeSketch

if TYPE_CHECKING:
    from onnxkit.report.report import Report

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def render(reports: Mapping[str, Report]) -> str:
    articles = (tag("article", *_article(name, report)) for name, report in reports.items())
    return document(" ".join(["onnxkit report", *reports]), _style(), *articles)


def render_sections(title: str, sections: Iterable[Section], warnings: Iterable[str]) -> str:
    notes = (tag("p", f"Warning: {text}", class_="note") for text in warnings)
    parts = (part for section in sections for part in _section(section))
    return document(title, _style(), tag("article", tag("h1", title), *notes, *parts))


def _style() -> Markup:
    return Markup(resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8"))


def document(title: str, style: Markup, *body: Markup) -> str:
    head = tag("head", _HEAD, tag("title", title), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, tag('body', *body), lang='en')}\n"


def _article(name: str, report: Report) -> Iterator[Markup]:
    before, after, verification = report.before, report.after, report.verification
    yield tag("h1", name or "onnxkit report")
    yield tag(
        "div",
        _card("nodes", f"{before.nodes:,} → {after.nodes:,}", table.spell_change(before.nodes, after.nodes)),
        _card(
            "size",
            f"{table.spell_bytes(before.size_bytes)} → {table.spell_bytes(after.size_bytes)}",
            table.spell_change(before.size_bytes, after.size_bytes),
        ),
        _card("verification", verification.status, verification.provider or "", verification.status),
        _card("checker", "passed" if report.checker_passed else "failed", f"the run took {report.seconds:.1f} s"),
        class_="cards",
    )
    yield from (tag("p", f"Warning: {text}", class_="note") for text in report.warnings)
    yield from (tag("p", f"Hint: {text}", class_="note") for text in report.hints)
    yield from _verification(report)
    yield tag("h2", "Inputs and outputs")
    opsets = ["opset", *map(table.spell_opsets, (before, after))]
    yield _table(["", "before", "after"], [*table.port_rows([before, after]), opsets], text_columns=3)
    yield tag("h2", "Ops")
    yield _bars("op", before.op_counts, after.op_counts, "{:,}".format)
    yield tag("h2", "Size")
    yield _bars("part", _size_parts(before), _size_parts(after), table.spell_bytes)
    for section in report.sections:
        yield from _section(section)
    if report.rules:
        yield tag("h2", "Rules applied")
        yield _table(["rule", "applied"], [[rule, f"{count:,}"] for rule, count in report.rules.items()])
        edits = (report.examples[rule] for rule in report.rules if rule in report.examples)
        yield from (_example(edit) for edit in edits if edit.removed or edit.added)


def _card(label: str, value: str, detail: str, status: str = "") -> Markup:
    return tag("div", tag("small", label), tag("strong", value, class_=status), tag("small", detail))


def _verification(report: Report) -> Iterator[Markup]:
    yield tag("h2", "Verification")
    yield tag("p", table.verdict(report.verification))
    rows = []
    for name, difference in report.verification.outputs.items():
        if difference.mismatch:
            rows.append([name, difference.mismatch])
        else:
            errors = difference.max_abs_error, difference.relative_error, difference.relative_l2
            rows.append([name, *(f"{error:.2g}" for error in errors)])
    if rows:
        yield _table(["output", "largest error", "of its scale", "relative L2"], rows)
    coverage = report.verification.coverage
    if coverage is None:
        return
    yield from (tag("p", f"Never ran: {branch}", class_="note") for branch in coverage.branches_not_run)
    rows = [[gap.rule, gap.reason, "yes" if gap.end_to_end else "no", str(gap.count)] for gap in coverage.unchecked]
    if rows:
        yield _table(["not checked alone", "because", "ran end to end", "edits"], rows, text_columns=3)


def _section(section: Section) -> Iterator[Markup]:
    yield tag("h2", section.title[:1].upper() + section.title[1:])
    yield from (tag("p", line) for line in section.lines)
    if section.curve is not None:
        yield drawing.line_chart(section.curve)
    yield from (_table(part.headers, part.rows, len(part.headers)) for part in section.tables)


def _size_parts(summary: Summary) -> dict[str, int]:
    weights = {f"{name} weights": size for name, size in summary.weight_bytes.items()}
    return {**weights, "graph and metadata": max(0, summary.size_bytes - sum(weights.values()))}


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1, kind: str = "") -> Markup:
    def line(cell: str, texts: Sequence[str]) -> Markup:
        cells = [tag(cell, text) for text in texts[:text_columns]]
        cells += [tag(cell, text, class_="number") for text in texts[text_columns:]]
        return tag("tr", *cells)

    return tag("table", line("th", headers), *(line("td", row) for row in rows), class_=kind)


def _bars(subject: str, before: Mapping[str, int], after: Mapping[str, int], spell: Callable[[int], str]) -> Markup:
    pairs = {name: (before.get(name, 0), after.get(name, 0)) for name in sorted({*before, *after})}
    longest = max((max(pair) for pair in pairs.values()), default=0) or 1

    def bars(pair: tuple[int, int]) -> Markup:
        sides = zip(("before", "after"), pair, strict=True)
        return tag("div", *(tag("i", class_=side, style=f"width:{count / longest:.2%}") for side, count in sides))

    ordered = sorted(pairs.items(), key=lambda item: -max(item[1]))
    legend = tag("span", tag("i", class_="before"), "before", tag("i", class_="after"), "after", class_="legend")
    rows = [[name, *map(spell, pair), bars(pair)] for name, pair in ordered]
    return _table([subject, "before", "after", legend], rows, kind="chart")


def _example(edit: EditSketch) -> Markup:
    sides = _side("before", edit.removed, "No node went."), _side("after", edit.added, "No node is needed.")
    return tag("figure", tag("figcaption", edit.rule), tag("div", *sides))


def _side(side: str, nodes: Sequence[NodeSketch], otherwise: str) -> Markup:
    is_cut = len(nodes) > drawing.MOST_NODES
    label = tag("small", f"{side}: the last {drawing.MOST_NODES} of {len(nodes)} nodes" if is_cut else side)
    return tag("div", label, drawing.graph(nodes) if nodes else tag("p", otherwise), class_=f"side-{side}")
