"""Reports as text for a terminal."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from colorama import Fore, Style
from tabulate import SEPARATING_LINE, tabulate

from onnxkit.metrics.tolerance import worst
from onnxkit.report.section import Section
from onnxkit.report.summary import Summary
from onnxkit.terminal import printable
from onnxkit.verify.verdict import Verification

if TYPE_CHECKING:
    from onnxkit.report.report import Report

RULE = SEPARATING_LINE
"""A row that draws a line."""
WIDTH = 80
_LONGEST_HEADER = 20
_MOST_PORTS = 8
_STATUS_COLOURS = {"passed": Fore.GREEN, "skipped": Fore.YELLOW, "failed": Fore.RED}


def render(report: Report, colour: bool = False, headers: Sequence[str] = ("before", "after")) -> str:
    before, after = report.before, report.after
    rows: list[Sequence[str] | str] = []
    for op in sorted(before.op_counts | after.op_counts):
        counts = before.op_counts.get(op, 0), after.op_counts.get(op, 0)
        rows.append([printable(op), *map(str, counts), _change(f"{counts[1] - counts[0]:+}", *counts, colour)])
    rows.append(RULE)
    for label, old, new, spell in (
        ("nodes", before.nodes, after.nodes, str),
        ("size", before.size_bytes, after.size_bytes, spell_bytes),
    ):
        rows.append([label, spell(old), spell(new), _change(spell_change(old, new), old, new, colour)])
    lines = [
        interface([before, after], headers, [["opset", *map(spell_opsets, (before, after))]]),
        "",
        tabulate(
            rows,
            ["", *(_ending(header, _LONGEST_HEADER) for header in headers), "change"],
            disable_numparse=True,
            colalign=("left", "right", "right", "right"),
        ),
    ]
    if report.rules:
        lines += ["", tabulate([(printable(name), count) for name, count in report.rules.items()], ["rule", "applied"])]
    for section in report.sections:
        lines += ["", render_section(section)]
    if report.is_approximate and (outputs := report.verification.outputs):
        worst_first = sorted(outputs.items(), key=lambda item: -item[1].relative_l2)[:_MOST_PORTS]
        errors = [(name, f"{error.relative_l2:.2g}", f"{error.cosine:.6f}") for name, error in worst_first]
        lines += ["", grid(("output", "relative L2", "cosine"), errors, 3)]
    lines += ["", *(f"hint: {printable(hint)}" for hint in report.hints)]
    lines.append(f"checker: {'passed' if report.checker_passed else _painted('failed', Fore.YELLOW, colour)}")
    status, *details = _verdict_parts(report.verification, colour)
    lines += [f"verification: {status}", *(f"  {line}" for line in details)]
    return "\n".join([*lines, f"time: {report.seconds:.1f} s"])


def render_section(section: Section) -> str:
    lines = [f"{printable(section.title)}:", *map(printable, section.lines)]
    for part in section.tables:
        lines += ["", grid(part.headers, part.rows, len(part.headers))]
    return "\n".join(lines)


def interface(summaries: Sequence[Summary], headers: Sequence[str], further: Sequence[list[str]] = ()) -> str:
    """The inputs and outputs, with a column for each model if that fits, and otherwise one below the other."""
    rows = [*port_rows(summaries), *further]
    wide = grid(["", *headers], rows, 1 + len(headers)) if rows else ""
    if max(map(len, wide.splitlines()), default=0) <= WIDTH:
        return wide
    lines = []
    for label, *cells in rows:
        if len(set(cells)) > 1:
            lines += [label, *(f"  {printable(header)}: {cell}" for header, cell in zip(headers, cells, strict=True))]
        else:
            lines.append(": ".join([label, *cells[:1]]))
    return "\n".join(textwrap.fill(line, WIDTH, subsequent_indent="    ", break_on_hyphens=False) for line in lines)


def _ending(text: str, length: int) -> str:
    text = printable(text)
    return text if len(text) <= length else "..." + text[3 - length :]


def grid(headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """A plain table, with the first columns to the left and the others to the right."""
    cells = [row if row == RULE else [printable(cell) for cell in row] for row in rows]
    sides = ["left" if index < text_columns else "right" for index in range(len(headers))]
    return tabulate(cells, [*map(printable, headers)], disable_numparse=True, colalign=sides if cells else None)


def changes(report: Report) -> str:
    before, after = report.before, report.after
    return f"{before.nodes} -> {after.nodes} nodes, {spell_bytes(before.size_bytes)} -> {spell_bytes(after.size_bytes)}"


def verdict(verification: Verification) -> str:
    return "; ".join(_verdict_parts(verification, colour=False))


def _verdict_parts(verification: Verification, colour: bool) -> list[str]:
    status, reason = _painted(verification.status, _STATUS_COLOURS[verification.status], colour), verification.reason
    if verification.errors and verification.status == "passed":  # a budget bounds no single element
        status, reason = f"{status}, {printable(reason or '')}", None
    elif (
        not verification.errors
        and verification.outputs
        and not (total := worst(verification.outputs.values())).mismatch
    ):
        status += f", largest error {total.max_abs_error:.2g} ({total.relative_error:.2g} of the output's scale)"
    coverage = str(verification.coverage or "")
    if verification.provider:
        count = len(verification.feeds)
        feeds = f"{count} {'feed' if count == 1 else 'feeds'} on {verification.provider}"
        lines = [status, feeds, coverage, printable(reason or "")]
    else:
        lines = [f"{status}; {printable(reason)}" if reason else status, coverage]
    return [line for line in lines if line]


def port_rows(summaries: Sequence[Summary]) -> Iterator[list[str]]:
    """A row for each input and output, with a column for each model. A long list shows what differs."""
    for side in ("input", "output"):
        columns = [{port.name: str(port) for port in getattr(summary, f"{side}s")} for summary in summaries]
        names = dict.fromkeys(name for column in columns for name in column)
        rows = [[f"{side} {name}", *(column.get(name, "-") for column in columns)] for name in names]
        differing = [row for row in rows[_MOST_PORTS:] if len(set(row[1:])) > 1]
        shown = [*rows[:_MOST_PORTS], *differing[:_MOST_PORTS]]
        yield from ([printable(cell) for cell in row] for row in shown)
        if len(shown) < len(rows):
            yield [f"and {len(rows) - len(shown)} more {side}s"]


def spell_opsets(summary: Summary) -> str:
    return printable(", ".join(f"{domain} {version}".strip() for domain, version in summary.opsets.items()))


def spell_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000 or unit == "GB":
            break
        count /= 1000
    return f"{count:.{0 if unit == 'B' else 2}f} {unit}"


def spell_count(count: int) -> str:
    power = min(max(len(str(count)) - 1, 0) // 3, 5)
    return f"{count / 1000**power:.2f} {' kMGTP'[power]}" if power else str(count)


def spell_change(old: int, new: int) -> str:
    return f"{(new - old) / max(old, 1):+.1%}"


def _change(text: str, old: int, new: int, colour: bool) -> str:
    return "" if old == new else _painted(text, Fore.GREEN if new < old else Fore.YELLOW, colour)


def _painted(text: str, paint: str, colour: bool) -> str:
    return f"{paint}{text}{Style.RESET_ALL}" if colour else text


def finite(data: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(data, dict):
        return {key: finite(value) for key, value in data.items()}
    if isinstance(data, list):
        return [*map(finite, data)]
    return None if isinstance(data, float) and not math.isfinite(data) else data
