"""Writes inferred shapes into the model, where viewers show them."""

from __future__ import annotations

from functools import cache

import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Atom, Dim

_LONGEST_LABEL = 80


def annotate(facts: Facts) -> None:
    """Replace the stored type and shape of each intermediate value. Inputs and outputs keep theirs."""
    labels = _Labels(facts)
    shape_for = cache(lambda shape: ir.Shape([labels.of(size) for size in shape], frozen=True))
    values = [value for node in walk.nodes(facts.root) for value in node.outputs if value.name]
    for value, fact in [(value, facts[value]) for value in values if not value.is_graph_output()]:
        if fact.dtype is None:
            value.shape = None
            continue
        if type(value.type) is not ir.TensorType or value.type.dtype != fact.dtype:
            value.type = ir.TensorType(fact.dtype)
        # A runtime takes stored sizes as promises, and inside a body they change with each iteration.
        value.shape = None if fact.shape is None else shape_for(fact.shape) if value.graph is facts.root else labels.numbers(fact.shape)


def describe_output(facts: Facts, value: ir.Value) -> None:
    """Give an input or output the inferred sizes that it does not declare as numbers."""
    fact = facts[value]
    if fact.dtype is not None:
        labels = _Labels(facts, name_unknowns=False)
        value.type = ir.TensorType(fact.dtype)
        value.shape = None if fact.shape is None else ir.Shape([labels.of(size) for size in fact.shape])


def spell(facts: Facts, size: Dim) -> str:
    """A size as a formula over the names of the inputs' dimensions."""
    return str(_Labels(facts).of(size))


class _Labels:
    """Equal labels mean equal sizes, since runtimes reuse buffers on that ground."""

    def __init__(self, facts: Facts, name_unknowns: bool = True) -> None:
        self._facts, self._name_unknowns = facts, name_unknowns
        self._taken = {str(dim) for value in (*facts.root.inputs, *facts.root.outputs) for dim in value.shape or ()}
        self._own = {symbol.as_dim(): label for symbol, label in facts.labels.items()}
        self._labels: dict[Dim, str | None] = {}
        self._unknowns = 0

    @staticmethod
    def numbers(shape: tuple[Dim, ...]) -> ir.Shape:
        return ir.Shape([size if isinstance(size, int) and size >= 0 else None for size in shape])

    def of(self, size: Dim) -> int | str | None:
        if isinstance(size, int):
            return size if size >= 0 else None
        if size not in self._labels:
            self._labels[size] = self._own.get(size) or self._new_label(size)
        return self._labels[size]

    def _new_label(self, size: Dim) -> str | None:
        label = self._formula(size, depth=0)
        while label is None or label in self._taken or len(label) > _LONGEST_LABEL:
            if not self._name_unknowns:
                return None
            self._unknowns += 1
            label = f"n{self._unknowns}"
        self._taken.add(label)
        return label

    def _formula(self, size: Dim, depth: int) -> str | None:
        if isinstance(size, int):
            return str(size)
        terms = []
        for atoms, factor in size.terms.items():
            spelled = [self._atom(atom, depth) for atom in atoms]
            if None in spelled:
                return None
            parts = [*([str(abs(factor))] if abs(factor) != 1 or not atoms else []), *sorted(filter(None, spelled))]
            terms.append((not atoms, "*".join(parts), factor < 0))
        text = "".join((" - " if is_negative else " + ") + term for _, term, is_negative in sorted(terms))
        return text[3:] if text.startswith(" + ") else "-" + text[3:]

    def _atom(self, atom: Atom, depth: int) -> str | None:
        if not atom.function:
            label = self._own.get(atom.as_dim()) or self._labels.get(atom.as_dim())
            return label if label is None or label.isidentifier() else f"({label})"
        arguments = [self._formula(argument, depth + 1) if depth < 3 else None for argument in atom.arguments]
        return None if None in arguments else f"{atom.function}({', '.join(filter(None, arguments))})"
