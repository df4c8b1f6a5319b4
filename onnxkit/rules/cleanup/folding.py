"""Computes ahead of time what does not depend on the inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnxkit.analysis.evaluation import evaluate, is_foldable
from onnxkit.analysis.operands import first, inputs
from onnxkit.analysis.reshape_targets import is_rejected_target
from onnxkit.graph.tensors import Tensor
from onnxkit.rewrite import Builder, Replacement, rule
from onnxkit.shapes import dims

_Type = ir.DataType
_LONGEST_CHAIN, _DEEPEST_CHAIN = 128, 32
_MOST_AXES = 64
_MOST_CHAIN_ELEMENTS = 1 << 25


@rule()
def fold_constants(b: Builder, node: ir.Node) -> Replacement:
    """A node whose inputs are all constant becomes a constant, unless that would grow the file.

    A chain of such nodes that starts too large is folded where it has become small.
    Random ops, quantisation and unknown ops are never folded. Layers and rarer ops need onnxruntime to fold.
    """
    if not node.inputs or b.tensor(node.inputs[0]) is None:
        return None
    given = [tensor for value in inputs(node) if (tensor := b.tensor(value)) is not None]
    if len(given) < len(inputs(node)) or not is_foldable(b, node):
        return None
    if (counts := _counts(b, node)) is not None and not _is_affordable(b, node, counts):
        return _ConstantChain(b).small_ends(node) or None
    results = evaluate(b, node, given)
    if results is None or not _is_affordable(b, node, [tensor.size for tensor in results]):
        return None
    for value, tensor in zip(node.outputs, results, strict=True):
        is_list = tensor.dtype == _Type.INT64 and len(tensor.shape) == 1 and tensor.size <= _MOST_AXES
        if is_list and is_rejected_target(b, value, tensor.numpy().tolist()):
            return None
    return [b.constant(tensor) for tensor in results]


class _ConstantChain:
    """Nodes that depend on constants alone, and whose results are too large to store."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        self._is_constant: dict[ir.Node, bool] = {}
        self._results: dict[ir.Node, list[Tensor] | None] = {}
        self._elements = 0

    def small_ends(self, start: ir.Node) -> dict[ir.Value, ir.Value]:
        """Constants for the first results below the node that are small enough to store."""
        b = self._b
        large = [start]
        seen = {start}
        swaps: dict[ir.Value, ir.Value] = {}
        for node in large:
            for reader in (reader for value in node.outputs for reader in self._few_readers(value)):
                if reader in seen or len(seen) >= _LONGEST_CHAIN:
                    continue
                seen.add(reader)
                if not self._depends_on_constants(reader, _DEEPEST_CHAIN):
                    continue
                if not self._is_small(reader):
                    large.append(reader)
                elif (results := self._evaluated(reader)) is not None:
                    swaps.update(zip(reader.outputs, map(b.constant, results), strict=True))
        return swaps

    def _few_readers(self, value: ir.Value) -> list[ir.Node]:
        return self._b.readers(value) if self._b.use_count(value) <= _LONGEST_CHAIN else []

    def _is_small(self, node: ir.Node) -> bool:
        return _is_affordable(self._b, node, _counts(self._b, node) or ())

    def _depends_on_constants(self, node: ir.Node, depth: int) -> bool:
        if node not in self._is_constant:
            is_known = depth > 0 and is_foldable(self._b, node) and _counts(self._b, node) is not None
            is_known = is_known and bool(node.inputs) and self._b.dtype(node.outputs[0]) != _Type.STRING
            self._is_constant[node] = is_known and all(self._is_link(value, depth - 1) for value in inputs(node))
        return self._is_constant[node]

    def _is_link(self, value: ir.Value, depth: int) -> bool:
        """A small result is not: it is folded first, so that its reader can see it as a setting."""
        if self._b.tensor(value) is not None:
            return True
        source = self._b.producer(value)
        return source is not None and self._depends_on_constants(source, depth) and not self._is_small(source)

    def _evaluated(self, node: ir.Node) -> list[Tensor] | None:
        if node not in self._results:
            self._elements += sum(_counts(self._b, node) or ())
            is_cheap = self._elements <= _MOST_CHAIN_ELEMENTS
            given = [tensor for value in inputs(node) if is_cheap and (tensor := self._tensor(value)) is not None]
            self._results[node] = evaluate(self._b, node, given) if len(given) == len(inputs(node)) else None
        return self._results[node]

    def _tensor(self, value: ir.Value) -> Tensor | None:
        if (tensor := self._b.tensor(value)) is not None or (source := value.producer()) is None:
            return tensor
        results = self._evaluated(source)
        return None if results is None else results[value.index() or 0]


def _counts(b: Builder, node: ir.Node) -> list[int] | None:
    """The elements of each result, if all are known."""
    shapes = [dims.static(b.shape(value)) for value in node.outputs]
    return None if None in shapes else [math.prod(shape or ()) for shape in shapes]


def _is_affordable(b: Builder, node: ir.Node, counts: Sequence[int]) -> bool:
    if (dtype := b.dtype(node.outputs[0])) is None:
        return False
    size = int(sum(counts) * (_longest_string(b, node) if dtype == _Type.STRING else dtype.itemsize))
    return b.affords(size, node.inputs) or (node.op_type == "Slice" and _is_sliced_up(b, first(node)))


def _longest_string(b: Builder, node: ir.Node) -> int:
    texts = (tensor for tensor in map(b.tensor, node.inputs) if tensor is not None and tensor.dtype == _Type.STRING)
    return 2 + max((len(text) for tensor in texts for text in tensor.numpy().flat), default=0)


def _is_sliced_up(b: Builder, weight: ir.Value) -> bool:
    """Whether only Slices read the weight, which together are no larger than it is."""
    if (tensor := b.tensor(weight)) is None or b.use_count(weight) > 64:
        return False
    slices = [
        node
        for node in b.readers(weight, "Slice")
        if all(operand is None or b.tensor(operand) is not None for operand in node.inputs)
    ]
    shapes = [shape for node in slices if (shape := dims.static(b.shape(node.outputs[0]))) is not None]
    return len(shapes) == b.use_count(weight) and sum(map(math.prod, shapes)) <= tensor.size
