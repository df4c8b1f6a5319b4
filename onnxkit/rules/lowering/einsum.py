"""Einsum as Transposes, sums and matrix products."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.analysis.operands import inputs
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rules.lowering.cutting import as_scalar, grouped, permuted, positions, sum_of, viewed
from onnxkit.rules.lowering.sizes import Size, known_shape, size_of, sizes_of


@dataclass(frozen=True)
class _Term:
    """A tensor with a label for each axis. Those under the ellipsis are numbered from its end."""

    value: ir.Value
    labels: list[str]

    def arranged(self, b: Builder, labels: Sequence[str]) -> ir.Value:
        return permuted(b, self.value, [self.labels.index(label) for label in labels])

    def sizes(self, b: Builder, labels: Sequence[str]) -> list[Size]:
        return [size_of(b, self.value, self.labels.index(label)) for label in labels]


def _labels(text: str, hidden: int) -> list[str]:
    before, ellipsis, after = text.partition("...")
    return [*before, *(f".{place}" for place in reversed(range(hidden if ellipsis else 0))), *after]


def _parsed(b: Builder, node: ir.Node) -> tuple[list[_Term], list[str]]:
    """The operands, and the labels of the result."""
    given, arrow, result = b.attribute(node, "equation").replace(" ", "").partition("->")
    terms, most_hidden = [], 0
    for text, value in zip(given.split(","), inputs(node), strict=False):
        rank = len(known_shape(b, value))
        hidden = rank - len(text.replace("...", ""))
        terms.append(_Term(value, _labels(text, hidden)))
        if len(terms[-1].labels) != rank or given.count(",") + 1 != len(node.inputs):
            raise UnbuildableError("its equation does not fit its operands")
        most_hidden = max(most_hidden, hidden)
    if not arrow:
        result = "..." + "".join(sorted(label for label in given if label.isalpha() and given.count(label) == 1))
    labels = _labels(result, most_hidden)
    if len(set(labels)) < len(labels) or not set(labels) <= {label for term in terms for label in term.labels}:
        raise UnbuildableError("its equation does not fit its operands")
    return terms, labels


def _without_repeats(b: Builder, term: _Term) -> _Term:
    """A label that stands twice takes the diagonal."""
    label = next((label for label in term.labels if term.labels.count(label) > 1), None)
    if label is None:
        return term
    pair = [axis for axis, other in enumerate(term.labels) if other == label][:2]
    others = [axis for axis in range(len(term.labels)) if axis not in pair]
    square = permuted(b, term.value, [*others, *pair])
    *front, size, _ = sizes_of(b, square)
    places = b.Mul(positions(b, size, ir.DataType.INT64), as_scalar(b, sum_of(b, size, 1)))
    diagonal = b.Gather(grouped(b, square, *([each] for each in front), [size, size]), places, axis=len(front))
    return _without_repeats(b, _Term(diagonal, [*(term.labels[axis] for axis in others), label]))


def _summed(b: Builder, term: _Term, needed: Collection[str]) -> _Term:
    """Without the axes whose labels are not needed."""
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    if not axes:
        return term
    kept = [label for label in term.labels if label in needed]
    if all(known_shape(b, term.value)[axis] == 1 for axis in axes):
        return _Term(b.Squeeze(term.value, axes=axes), kept)
    return _Term(b.ReduceSum(term.value, axes=axes, keepdims=0), kept)


def _unbroadcast(b: Builder, term: _Term, other: _Term) -> set[str]:
    """The term's labels, but for those of size 1 that stretch to the other's size."""
    own = dict(zip(term.labels, known_shape(b, term.value), strict=True))
    theirs = dict(zip(other.labels, known_shape(b, other.value), strict=True))
    return {label for label, size in own.items() if size != 1 or theirs.get(label, 1) == 1}


def _spread(b: Builder, term: _Term, labels: Sequence[str]) -> ir.Value:
    """With an axis for each label, to be broadcast."""
    value = term.arranged(b, [label for label in labels if label in term.labels])
    missing = [axis for axis, label in enumerate(labels) if label not in term.labels]
    return b.Unsqueeze(value, axes=missing) if missing else value


def _product(b: Builder, left: _Term, right: _Term, needed: set[str]) -> _Term:
    own, theirs = _unbroadcast(b, left, right), _unbroadcast(b, right, left)
    left, right = _summed(b, left, own & (needed | theirs)), _summed(b, right, theirs & (needed | own))
    shared = [label for label in left.labels if label in right.labels]
    batch, inner = [label for label in shared if label in needed], [label for label in shared if label not in needed]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (left, right))
    if not inner:
        labels = [*left.labels, *columns]
        return _Term(b.Mul(_spread(b, left, labels), _spread(b, right, labels)), labels)

    def matrices(term: _Term, before: list[str], after: list[str]) -> ir.Value:
        front = ([size] for size in term.sizes(b, batch))
        return grouped(
            b, term.arranged(b, [*batch, *before, *after]), *front, term.sizes(b, before), term.sizes(b, after)
        )

    product = b.MatMul(matrices(left, rows, inner), matrices(right, inner, columns))
    if len(rows) != 1 or len(columns) != 1:
        product = viewed(b, product, *sizes_of(b, product)[:-2], *left.sizes(b, rows), *right.sizes(b, columns))
    return _Term(product, [*batch, *rows, *columns])


@lowering("Einsum")
def lower_einsum(b: Builder, node: ir.Node) -> Replacement:
    """Einsum takes diagonals, sums what only one operand has, and multiplies the operands from left to right."""
    terms, labels = _parsed(b, node)
    result, *later = (_without_repeats(b, term) for term in terms)
    while later:
        right = later.pop(0)
        result = _product(b, result, right, {*labels, *(label for term in later for label in term.labels)})
    return _summed(b, result, labels).arranged(b, labels)
