"""Where onnxruntime 1.32 cannot load an op that it runs at other opsets."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.graph import schemas
from onnxkit.passes.opset.adapter import NodeAdapter, require
from onnxkit.targets.target import kernels

NEWEST_OPSET = 28

_END = NEWEST_OPSET + 1
_GAPS = {
    **kernels(f"{' '.join(schemas.RANDOM_OPS)} GlobalLpPool MaxRoiPool RoiAlign", opsets=range(22, _END)),
    **kernels("Swish", opsets=range(25, _END)),
    **kernels("QuantizeLinear DequantizeLinear DynamicQuantizeLinear", opsets=range(28, _END)),
    **kernels("Optional OptionalGetElement OptionalHasElement", opsets=range(28, _END)),
    **kernels("Max Min MaxPool", "double", range(7, 8)),
    **kernels("DepthToSpace", "int8 uint8", range(7, 11)),
    **kernels("GridSample", "double", range(16, 20)),
}


_RETIRED = frozenset(
    "Affine Crop DynamicSlice GivenTensorFill GRUUnit ImageScaler ParametricSoftplus Scale ScaledTanh".split()  # noqa: SIM905
)
"""Experimental ops, which onnx has no schema for and onnxruntime loads up to opset 9."""


def require_not_retired(node: ir.Node, source: int, opset: int) -> None:
    """For an op that may have been a runtime's own at the source opset."""
    require(node.op_type not in _RETIRED or not source < 10 <= opset, "its last version is that of opset 9")
    if schemas.schema(node.op_type, source) is None and (standard := schemas.schema(node.op_type, opset)):
        require(node.attributes.keys() <= standard.attribute_types.keys(), "another op has its name there")


def has_gap(op: str, opset: int) -> bool:
    """Whether the op does not load at this opset, for some type or for all."""
    return op in _GAPS and opset in (_GAPS[op].opsets or ())


def require_loadable(adapter: NodeAdapter) -> None:
    if not has_gap(adapter.op, adapter.opset):
        return
    gap = _GAPS[adapter.op]
    require(gap.dtypes, f"onnxruntime cannot load it from opset {min(gap.opsets or ())} on")
    require(
        adapter.facts[adapter.data].dtype not in (gap.dtypes or ()), "onnxruntime cannot load it for this type there"
    )
