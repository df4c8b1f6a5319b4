"""Counts the arithmetic of products and convolutions: two operations for each multiply-add."""

from __future__ import annotations

import math
from collections.abc import Callable

import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.shapes import dims
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Sizes, symbols


class _UnknownSizeError(Exception):
    pass


class _Operands:
    """One node, with the shapes of its values as numbers."""

    def __init__(self, node: ir.Node, facts: Facts, sizes: Sizes) -> None:
        self.node, self._facts, self._sizes = node, facts, sizes

    def input(self, index: int) -> list[int]:
        return self._shape(self.node.inputs[index])

    def past(self, index: int) -> int:
        """The length of an optional cache."""
        return self.input(index)[2] if any(self.node.inputs[index : index + 1]) else 0

    @property
    def output_size(self) -> int:
        return math.prod(self._shape(self.node.outputs[0]))

    def _shape(self, value: ir.Value | None) -> list[int]:
        if (shape := shape_at(self._facts, value, self._sizes)) is None:
            raise _UnknownSizeError
        return shape


def shape_at(facts: Facts, value: ir.Value | None, sizes: Sizes) -> list[int] | None:
    """The value's shape at these sizes of the inputs, or None if it does not follow from them."""
    shape = None if value is None else facts[value].shape
    if shape is None or not all(symbols(size) <= sizes.keys() for size in shape):
        return None
    return [max(0, dims.evaluate(size, sizes)) for size in shape]


def _matrix_product(of: _Operands) -> int:
    return of.output_size * of.input(0)[-1]


def _gemm(of: _Operands) -> int:
    return of.output_size * of.input(0)[0 if of.node.attributes.get_int("transA", 0) else 1]


def _convolution(weight: int) -> Callable[[_Operands], int]:
    return lambda of: of.output_size * math.prod(of.input(weight)[1:])


def _recurrence(of: _Operands) -> int:
    return math.prod(of.input(0)[:2]) * (math.prod(of.input(1)) + math.prod(of.input(2)))


def _attention(past_key: int) -> Callable[[_Operands], int]:
    return lambda of: (math.prod(of.input(0)) + of.output_size) * (of.input(1)[-2] + of.past(past_key))


def _projected_attention(of: _Operands) -> int:
    batch, length, depth = of.input(0)
    width = of.input(1)[1]
    return batch * length * (depth * width + length * width * 2 // 3)


def _einsum(of: _Operands) -> int:
    terms = of.node.attributes.get_string("equation", "").replace(" ", "").partition("->")[0].split(",")
    extents: dict[str | int, int] = {}
    for index, term in enumerate(terms):
        shape = of.input(index)
        head, _, tail = term.partition("...")
        labels: list[str | int] = [*head, *range(len(head + tail) - len(shape), 0), *tail]
        for label, size in zip(labels, shape, strict=False):
            extents[label] = max(size, extents.get(label, 0))
    return math.prod(extents.values()) if len(terms) > 1 else 0


_MICROSOFT_PRODUCTS = ("MatMulNBits", "DynamicQuantizeMatMul", "MatMulIntegerToFloat")
_MULTIPLY_ADDS: dict[str, Callable[[_Operands], int]] = {
    **dict.fromkeys(("MatMul", "MatMulInteger", "QLinearMatMul"), _matrix_product),
    **dict.fromkeys((f"com.microsoft::{name}" for name in _MICROSOFT_PRODUCTS), _matrix_product),
    **dict.fromkeys(("Gemm", "com.microsoft::FusedGemm"), _gemm),
    **dict.fromkeys(("Conv", "ConvInteger", "DeformConv", "com.microsoft::FusedConv"), _convolution(weight=1)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), _recurrence),
    "QLinearConv": _convolution(weight=3),
    "ConvTranspose": lambda of: math.prod(of.input(0)) * math.prod(of.input(1)[1:]),
    "Einsum": _einsum,
    "Attention": _attention(past_key=4),
    "com.microsoft::FusedMatMul": lambda of: of.output_size * of.input(0)[-1 - of.node.attributes.get_int("transA", 0)],
    "com.microsoft::Attention": _projected_attention,
    "com.microsoft::MultiHeadAttention": _attention(past_key=6),
    "com.microsoft::GroupQueryAttention": _attention(past_key=3),
}


def flops(node: ir.Node, facts: Facts, sizes: Sizes) -> int | None:
    """0 for the other ops, and None where a shape is unknown."""
    if (count := _MULTIPLY_ADDS.get(walk.op_name(node))) is None:
        return 0
    try:
        return 2 * count(_Operands(node, facts, sizes))
    except (_UnknownSizeError, IndexError):  # a malformed node lacks inputs or axes
        return None
