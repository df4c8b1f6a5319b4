"""What full-integer quantisation adds to the report's section."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace

from onnxkit.compress.quantize.npu.network import FloatOp
from onnxkit.compress.quantize.summary import QuantizationSummary
from onnxkit.report.section import Section, Table


def section_with_tensors(summary: QuantizationSummary, float_ops: Sequence[FloatOp]) -> Section:
    section = summary.section()
    precisions = Counter((summary.plan.tensors or {}).values())
    tables = [Table(("activations", "scales"), [(name, str(count)) for name, count in precisions.most_common()])]
    if float_ops:
        kinds = Counter((node.op, node.reason) for node in float_ops)
        rows = [(op, str(count), reason) for (op, reason), count in kinds.most_common()]
        tables.append(Table(("left in float", "nodes", "because"), rows))
    line = (
        f"{len(float_ops)} ops stay in float" if len(float_ops) > 1 else f"{len(float_ops) or 'no'} op stays in float"
    )
    data = {**section.data, "precisions": dict(precisions), "float_ops": [asdict(node) for node in float_ops]}
    return replace(section, lines=[*section.lines, line], tables=tables, data=data)
