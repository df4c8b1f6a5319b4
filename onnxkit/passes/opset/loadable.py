"""Where onnxruntime cannot load an op that it runs at other opsets, or runs it otherwise."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import schemas, traits, walk
from onnxkit.passes.opset.adapter import NodeAdapter, require
from onnxkit.targets.releases import NEWEST, Flaw, Release
from onnxkit.targets.target import kernels

_END = NEWEST.newest_opset + 1
_GAPS = {
    **kernels(f"{' '.join(traits.RANDOM_OPS)} GlobalLpPool MaxRoiPool RoiAlign", opsets=range(22, _END)),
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
    """Refuse an op that was a runtime's own at the source opset, and is gone or means another op at the new one."""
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


def require_opset(opset: int, release: Release) -> None:
    newest, judge = release.newest_opset, f"onnxruntime {release} loads"
    if (known := onnx.defs.onnx_opset_version()) < newest:
        newest, judge = known, f"onnx {onnx.__version__} defines"
    if not schemas.OLDEST_OPSET <= opset <= newest:
        raise OptionError(f"the opset must be between {schemas.OLDEST_OPSET} and {newest}, which {judge}, not {opset}")


def require_same_on(release: Release, model: ir.Model, opset: int) -> None:
    """Refuses a conversion that is right by the standard, and that an older release would not bear out."""
    for root in walk.roots(model):
        source = root.opset_imports.get("", opset)
        for node in walk.nodes(root):
            if not node.domain and (flaw := _flaw_between(node, source, opset)) and release.has(flaw):
                cause = f"in onnxruntime {release}, {flaw.value[0]}"
                raise OptionError(f"cannot convert {node.name or node.outputs[0].name!r} to opset {opset}: {cause}")


def _flaw_between(node: ir.Node, source: int, opset: int) -> Flaw | None:
    if node.op_type == "AveragePool" and (source < 19) != (opset < 19):
        settings = (node.attributes.get(name) for name in ("ceil_mode", "count_include_pad"))
        return (
            Flaw.POOL_OVERHANG if all(flag is not None and (flag.is_ref() or flag.value) for flag in settings) else None
        )
    return Flaw.NO_LP_NORM if node.op_type == "LpNormalization" and source < 22 <= opset else None
