"""Predicts from the shapes how much memory one run takes beside the weights."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import onnx_ir as ir

from onnxkit.graph import constants, walk
from onnxkit.io.copy import copy
from onnxkit.rewrite.inlining import inline_all
from onnxkit.shapes import dims
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.facts import Assumptions, Facts
from onnxkit.shapes.polynomial import Sizes, symbols

_HEAD_COUNTS = {"Attention": "q_num_heads", "com.microsoft::MultiHeadAttention": "num_heads"}
_USUAL_ITEM_SIZE = 4


class _Tensor(NamedTuple):
    shape: Shape
    item_size: float
    first_step: int
    last_step: int


class MemoryProfile:
    """The nodes run in their order, and each tensor is freed after its last reader. A body counts as run once."""

    def __init__(self, model: ir.Model, facts: Facts) -> None:
        """`facts` are those of the main graph, in which a call hides the tensors of its function."""
        if model.functions:
            inline_all(model := copy(model))
            facts = Facts(model.graph, Assumptions(facts.assumptions.distinct_dims))
        self._facts = facts
        nodes = list(walk.nodes(facts.root))
        self._steps = len(nodes) + 1
        self._tensors = Counter(self._lifetimes(nodes))

    def peak_bytes(self, sizes: Sizes, unknown: int = 0) -> int:
        """The most that is held at once. Each size that does not follow from `sizes` is taken to be `unknown`."""
        by_key = {symbol.key: size for symbol, size in sizes.items()}

        @cache
        def elements(shape: Shape) -> int:
            known = {atom: by_key.get(atom.key, unknown) for size in shape for atom in symbols(size)}
            return math.prod(max(0, dims.evaluate(size, known)) for size in shape)

        changes = [0] * (self._steps + 1)
        for tensor, count in self._tensors.items():
            size = int(count * elements(tensor.shape) * tensor.item_size)
            changes[tensor.first_step] += size
            changes[tensor.last_step + 1] -= size
        return max(accumulate(changes))

    def _lifetimes(self, nodes: list[ir.Node]) -> Iterator[_Tensor]:
        first_steps = {value: 0 for value in self._facts.root.inputs if not value.is_initializer()}
        last_steps: dict[ir.Value | None, int] = {}
        for step, node in enumerate(nodes):
            first_steps.update(dict.fromkeys(node.outputs, step))
            last_steps.update(dict.fromkeys(node.inputs, step))
            if (scores := self._scores(node)) is not None:
                yield _Tensor(scores, _USUAL_ITEM_SIZE, step, step)
        last_steps.update(dict.fromkeys(self._facts.root.outputs, len(nodes)))
        for value, step in first_steps.items():
            fact = self._facts[value]
            if fact.shape is not None and constants.tensor_of(value) is None:
                yield _Tensor(fact.shape, _item_size(fact.dtype), step, max(step, last_steps.get(value, step)))

    def _scores(self, node: ir.Node) -> Shape | None:
        """The shape of the matrix that a fused attention op holds while it runs."""
        if (attribute := _HEAD_COUNTS.get(walk.op_name(node))) is None:
            return None
        shapes = [self._facts[value].shape or () for value in node.inputs[:2] if value is not None]
        if len(shapes) < 2 or not all(len(shape) in (3, 4) for shape in shapes):
            return None
        queries, keys = shapes
        heads = node.attributes.get_int(attribute, 1) if len(queries) == 3 else 1
        return heads, *queries[:-1], keys[-2]


def _item_size(dtype: ir.DataType | None) -> float:
    return _USUAL_ITEM_SIZE if dtype is None or dtype == ir.DataType.STRING else dtype.itemsize
