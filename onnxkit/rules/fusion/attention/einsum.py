"""Reads an Einsum as a MatMul between Transposes."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.analysis.operands import inputs
from onnxkit.rewrite import Builder


def as_matmul(b: Builder, einsum: ir.Node, left: ir.Value | None = None) -> list[ir.Node]:
    """New nodes that compute the same: a MatMul, and a Transpose unless its result is in order. Empty if none do.

    `left` must be the MatMul's first operand as it stands. Without it, the Einsum's result sets the order.
    """
    operands = inputs(einsum)
    if len(operands) != 2 or (terms := _terms(b, einsum)) is None:
        return []
    *given, result = terms
    is_swapped = operands[0] is not left if left is not None else result[-2:-1] not in given[0]
    rows, columns = operands[:: -1 if is_swapped else 1]
    first, second = given[:: -1 if is_swapped else 1]
    summed = [label for label in first if label not in result]
    own = [[label for label in one if label not in other] for one, other in ((first, second), (second, first))]
    if list(map(len, (summed, *own))) != [1, 1, 1] or set(first + second) - set(summed) != set(result):
        return []
    (depth,), ((row,), (column,)) = summed, own
    lead = "".join(label for label in (result if left is None else first) if label not in (depth, row, column))
    if depth == row or (left is not None and first != lead + row + depth):
        return []
    # Einsum broadcasts the axis that it sums over, and MatMul does not.
    if (b.shape(rows) or ())[first.index(depth)] != (b.shape(columns) or ())[second.index(depth)]:
        return []
    product = b.MatMul(
        _ordered(b, rows, first, lead + row + depth), _ordered(b, columns, second, lead + depth + column)
    )
    steps = dict.fromkeys([product, _ordered(b, product, lead + row + column, result)])
    return [node for value in steps if (node := value.producer()) is not None]


def _terms(b: Builder, einsum: ir.Node) -> list[str] | None:
    """The labels of each operand and of the result, with digits for an ellipsis."""
    given, arrow, result = b.attribute(einsum, "equation").replace(" ", "").partition("->")
    terms = [*given.split(","), result]
    ranks = [b.rank(value) for value in (*inputs(einsum), *einsum.outputs)]
    if not arrow or len(terms) != len(ranks) or None in ranks:
        return None
    spelled = [
        term.replace("...", "0123456789"[: max(0, (rank or 0) - len(term) + 3)][::-1])
        for term, rank in zip(terms, ranks, strict=True)
    ]
    return (
        spelled if all(len(set(term)) == len(term) == rank for term, rank in zip(spelled, ranks, strict=True)) else None
    )


def _ordered(b: Builder, value: ir.Value, labels: str, wanted: str) -> ir.Value:
    return value if labels == wanted else b.Transpose(value, perm=[labels.index(label) for label in wanted])
