"""The ONNX checker, run without the weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from onnxkit.io.encode import encode

_MASK_DOMAIN = "onnxkit.unknown"
_STAGES = ("as written", "structure", "types and shapes")


@dataclass(frozen=True)
class Faults:
    """What the checker says of the model as written, and, with runtime-only ops hidden, at each depth."""

    by_stage: dict[str, str]

    @property
    def first(self) -> str | None:
        return next(iter(self.by_stage.values()), None)

    def without_custom_ops(self) -> Faults:
        """The faults that are not about an op which only a runtime knows."""
        return Faults({stage: fault for stage, fault in self.by_stage.items() if stage != _STAGES[0]})

    def new_since(self, original: Callable[[], Faults]) -> str | None:
        """A fault at a stage that the original passes."""
        before = original().by_stage if self.by_stage else {}
        return next((fault for stage, fault in self.by_stage.items() if stage not in before), None)


def check(model: ir.Model) -> Faults:
    proto = encode(model).without_data()
    if (fault := _fault(proto, full=True)) is None:
        return Faults({})
    # The checker stops at its first complaint, and one about a runtime-only op would hide all others.
    _hide_unknown_ops(proto)
    found = fault, _fault(proto, full=False), _fault(proto, full=True)
    return Faults({stage: text for stage, text in zip(_STAGES, found, strict=True) if text is not None})


def _fault(proto: onnx.ModelProto, full: bool) -> str | None:
    try:
        onnx.checker.check_model(proto, full_check=full)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError) as error:
        return " ".join(str(error).split())[:400]
    return None


def _hide_unknown_ops(proto: onnx.ModelProto) -> None:
    bodies: list[onnx.ModelProto | onnx.FunctionProto] = [proto, *proto.functions]
    for body in bodies:
        opset = next((item.version for item in body.opset_import if item.domain in ("", "ai.onnx")), 1)
        _hide(body.graph.node if isinstance(body, onnx.ModelProto) else body.node, opset)
        body.opset_import.add(domain=_MASK_DOMAIN, version=1)


def _hide(nodes: Iterable[onnx.NodeProto], opset: int) -> None:
    for node in nodes:
        if not node.domain and not onnx.defs.has(node.op_type, max(1, min(opset, 1 << 20))):
            node.domain = _MASK_DOMAIN
        for attribute in node.attribute:
            _hide(attribute.g.node, opset)
