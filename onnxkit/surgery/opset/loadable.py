"""Where onnxruntime 1.32 has no kernel for an op that it runs at other opsets."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.graph.schemas import RANDOM_OPS
from onnxkit.shapes.facts import Facts
from onnxkit.surgery.opset.call import require
from onnxkit.targets.target import kernels

NEWEST_OPSET = 28

_GAPS = {
    **kernels(f"{' '.join(RANDOM_OPS)} GlobalLpPool MaxRoiPool RoiAlign", opsets=range(22, 1 << 10)),
    **kernels("QuantizeLinear DequantizeLinear DynamicQuantizeLinear", opsets=range(28, 1 << 10)),
    **kernels("Optional OptionalGetElement OptionalHasElement", opsets=range(28, 1 << 10)),
    **kernels("Max Min MaxPool", "double", range(7, 8)),
    **kernels("DepthToSpace", "int8 uint8", range(7, 11)),
    **kernels("GridSample", "double", range(16, 20)),
}


def enters_gap(op: str, source: int, opset: int) -> bool:
    """Whether the op, for some type, loads at the first opset and not at the second."""
    gap = _GAPS[op].opsets or () if op in _GAPS else ()
    return opset in gap and source not in gap


def require_loadable(facts: Facts, node: ir.Node, opset: int) -> None:
    if enters_gap(node.op_type, facts.opset, opset):
        dtypes, data = _GAPS[node.op_type].dtypes, next(iter(node.inputs), None)
        is_spared = dtypes is not None and (data is None or facts[data].dtype not in dtypes)
        first = (_GAPS[node.op_type].opsets or [opset])[0]
        require(
            is_spared, f"onnxruntime cannot load it {'for this type there' if dtypes else f'from opset {first} on'}"
        )
