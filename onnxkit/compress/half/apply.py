"""Carries out a plan: changes types and weights, and puts a Cast wherever two units disagree."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.compress.half.plan import HalfPlan
from onnxkit.compress.half.units import Read
from onnxkit.graph import constants, edges, tensors
from onnxkit.graph.retype import retype_attributes, with_element
from onnxkit.graph.tensors import Tensor
from onnxkit.rewrite import VERBATIM, Rewriter

_LARGEST_COPY = 256
"""A constant of more elements that is read in both types is stored once, and cast."""


def apply(plan: HalfPlan) -> None:
    with Rewriter(plan.units.model, VERBATIM) as rewriter:
        _Application(plan, rewriter).run()


class _Application:
    def __init__(self, plan: HalfPlan, rewriter: Rewriter) -> None:
        self._plan, self._units, self._half = plan, plan.units, plan.units.half
        self._rewriter, self._names = rewriter, rewriter.names()

    def run(self) -> None:
        reads: dict[ir.Value, tuple[list[Read], list[Read]]] = {}  # those in float32, and those in half
        for unit in self._units:
            is_half = self._plan.is_half(unit)
            for read, value in zip(unit.reads, unit.operands, strict=True):
                single, half = reads.setdefault(value, ([], []))
                (half if is_half else single).append(read)
            if is_half:
                for value in unit.results:
                    self._halve(value)
                if unit.node is not None:
                    self._retype(unit.node)
        for value, (single, half) in reads.items():
            if self._plan.is_half(self._units.source.get(value)):
                self._serve(single, value, ir.DataType.FLOAT)
            elif self._units.constant(value) is not None and len(half) >= edges.use_count(value) and not single:
                self._halve(value)
            else:
                self._serve(half, value, self._half.dtype)

    def _halve(self, value: ir.Value) -> None:
        value.type = with_element(value.type, self._half.dtype) if self._is_typed(value) else None
        if value.const_value is not None:
            value.const_value = self._rounded(value.const_value)

    def _is_typed(self, value: ir.Value) -> bool:
        return value.type is not None or self._units.facts[value].container is None

    def _rounded(self, tensor: Tensor) -> Tensor:
        return tensors.derived(self._half.rounded, [tensor], self._half.dtype, tensors.shape_of(tensor))

    def _retype(self, node: ir.Node) -> None:
        if node.op_type == "Constant" and (tensor := constants.tensor_of(node.outputs[0])) is not None:
            node.attributes.clear()
            node.attributes.add(ir.AttrTensor("value", tensor))
        elif node.op_type == "ConstantOfShape" and "value" not in node.attributes:
            node.attributes.add(ir.AttrTensor("value", tensors.from_array(np.zeros(1, np.float32))))
        elif node.op_type == "SequenceEmpty":
            node.attributes.add(ir.AttrInt64("dtype", ir.DataType.FLOAT.value))
        retype_attributes(node, ir.DataType.FLOAT, self._half.dtype, self._rounded)

    def _serve(self, reads: list[Read], value: ir.Value, dtype: ir.DataType) -> None:
        """Give the reads one shared copy of the value in the other type."""
        if not reads:
            return
        b, name, tensor = self._rewriter.after(value), value.name, self._units.constant(value)
        is_copied = tensor is not None and tensor.size <= _LARGEST_COPY
        twin = b.constant(self._rounded(tensor)) if tensor is not None and is_copied else b.Cast(value, to=dtype.value)
        twin.type, twin.shape = with_element(value.type, dtype), value.shape
        if any(read.reader is self._units.graph for read in reads):  # an output keeps its name and its notes
            value.name = self._fresh_name(value, self._half.dtype if dtype == ir.DataType.FLOAT else ir.DataType.FLOAT)
            twin.name, twin.doc_string, value.doc_string = name, value.doc_string, None
            twin.metadata_props.update(value.metadata_props)
        else:
            twin.name = self._fresh_name(value, dtype)
        if (cast := twin.producer()) is not None:
            cast.name = self._names.fresh(f"{twin.name}/Cast")
        for read in reads:
            self._rewriter.rewire(read.reader, read.position, twin)

    def _fresh_name(self, value: ir.Value, dtype: ir.DataType) -> str:
        return self._names.fresh(f"{value.name}/{dtype.numpy().name}")
