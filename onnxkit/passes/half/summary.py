"""The report's section on half precision."""

from __future__ import annotations

from onnxkit.passes.half.converter import Conversion
from onnxkit.report.section import Curve, Section, Table
from onnxkit.verify.reference import Verification

_MOST_EXAMPLES = 2
_MOST_OUTPUTS = 8
_RANGES = {
    "user": "ranges were measured on your feeds",
    "generated": "ranges were measured on generated feeds; real data, given with --feed, is safer",
    "none": "no ranges were measured",
}


def precision_section(conversion: Conversion, verification: Verification) -> Section:
    lines = [f"{conversion.converted} nodes became {conversion.dtype}", _RANGES[conversion.ranges]]
    if not conversion.changed:
        lines = [f"nothing more can become {conversion.dtype}"]
    curve = None
    if conversion.error is not None:
        further = len(conversion.kept.get("--max-error", ()))
        lines.append(f"--max-error kept {further} more in float32, for a relative L2 error of {conversion.error:.2g}")
        counts = [count for count, _ in conversion.trials]
        marked = counts.index(further) if further in counts else None
        curve = Curve("further nodes in float32", "relative L2 error", conversion.trials, marked)
    kept = [(reason, str(len(names)), _examples(names)) for reason, names in conversion.kept.items()]
    worst_first = sorted(verification.outputs.items(), key=lambda item: -item[1].relative_l2)[:_MOST_OUTPUTS]
    errors = [(name, f"{it.relative_l2:.2g}", f"{it.cosine:.6f}") for name, it in worst_first]
    tables = [Table(("kept in float32", "count", "such as"), kept), Table(("output", "relative L2", "cosine"), errors)]
    data = {
        "dtype": conversion.dtype,
        "converted_nodes": conversion.converted,
        "kept": conversion.kept,
        "ranges": conversion.ranges,
        "search_error": conversion.error,
    }
    return Section("precision", "half precision", lines, [table for table in tables if table.rows], curve, data)


def _examples(names: list[str]) -> str:
    return ", ".join(names[:_MOST_EXAMPLES]) + (", ..." if len(names) > _MOST_EXAMPLES else "")
