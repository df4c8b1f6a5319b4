"""Where onnxruntime 1.32 cannot load an op that it runs at other opsets."""

from __future__ import annotations

from onnxkit.graph.schemas import RANDOM_OPS
from onnxkit.surgery.opset.call import Call, require
from onnxkit.targets.target import kernels

NEWEST_OPSET = 28

_END = NEWEST_OPSET + 1
_GAPS = {
    **kernels(f"{' '.join(RANDOM_OPS)} GlobalLpPool MaxRoiPool RoiAlign", opsets=range(22, _END)),
    **kernels("Swish", opsets=range(25, _END)),
    **kernels("QuantizeLinear DequantizeLinear DynamicQuantizeLinear", opsets=range(28, _END)),
    **kernels("Optional OptionalGetElement OptionalHasElement", opsets=range(28, _END)),
    **kernels("Max Min MaxPool", "double", range(7, 8)),
    **kernels("DepthToSpace", "int8 uint8", range(7, 11)),
    **kernels("GridSample", "double", range(16, 20)),
}


def has_gap(op: str, opset: int) -> bool:
    """Whether the op does not load at this opset, for some type or for all."""
    return op in _GAPS and opset in (_GAPS[op].opsets or ())


def require_loadable(call: Call) -> None:
    if not has_gap(call.op, call.opset):
        return
    gap = _GAPS[call.op]
    require(gap.dtypes, f"onnxruntime cannot load it from opset {min(gap.opsets or ())} on")
    require(call.facts[call.data].dtype not in (gap.dtypes or ()), "onnxruntime cannot load it for this type there")
