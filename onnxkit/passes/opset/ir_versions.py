"""The IR version that a model needs. A runtime that needs an old opset also refuses a new IR version."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from onnxkit.graph import marks, walk

_LAST_TYPES = {
    4: ir.DataType.BFLOAT16,
    9: ir.DataType.FLOAT8E5M2FNUZ,
    10: ir.DataType.INT4,
    11: ir.DataType.FLOAT4E2M1,
    12: ir.DataType.FLOAT8E8M0,
    13: ir.DataType.INT2,
}
"""Types are numbered in the order in which IR versions added them."""


def for_opset(opset: int) -> int:
    return max(4, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)], ignore_unknown=True))


def for_opsets(model: ir.Model) -> int:
    imports = [onnx.helper.make_opsetid(*item) for item in model.opset_imports.items()]
    return max(4, onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True))


def least(model: ir.Model) -> int:
    """The oldest IR version that can hold the model."""
    graphs = list(walk.model_graphs(model))
    last_type = max((value.dtype or 0 for graph in graphs for value in walk.own_values(graph)), default=0)
    needed = [next((version for version, last in _LAST_TYPES.items() if last_type <= last), model.ir_version)]
    if model.functions:
        needed.append(10 if any(function.overload for function in model.functions.values()) else 9)
    if any(meta.get(marks.EXTRA_FIELDS) for meta in (model.meta, *(graph.meta for graph in graphs))):
        needed.append(model.ir_version)  # a field that onnxkit only passes through may be of any version up to that
    return max(for_opsets(model), min(max(needed), model.ir_version))
