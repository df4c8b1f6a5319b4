"""Writes inferred shapes into the model, where viewers show them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import onnx
import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.io.types import decode_type
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.fact import Fact
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.ops import ML
from onnxkit.shapes.polynomial import Atom, Dim, lone_atom, symbols

_LONGEST_LABEL = 80


def annotate(facts: Facts, with_formulas: bool = True) -> None:
    """Replace the stored type and shape of each intermediate value. An output keeps its own, unless that is wrong.

    Engines such as tract check stored shapes against an algebra of their own. Without formulas, all that is stored is
    numbers, and the inputs' dimensions as far as they are only handed on.
    """
    computed = (value for value in facts.root.outputs if value.producer() is not None)
    describe(facts, [value for value in computed if _contradicts(value.shape, facts[value].shape)], keep_names=True)
    labels = _Labels(facts)
    values = [value for node in walk.nodes(facts.root) for value in node.outputs if value.name]
    inferred = [(value, facts[value]) for value in values]
    computed_with = {} if with_formulas else _symbols_computed_with(facts)

    @cache
    def stored_shape(shape: Shape, doubtful: frozenset[Atom]) -> ir.Shape:
        return ir.Shape([None if symbols(size) & doubtful else labels.of(size) for size in shape], frozen=True)

    for value, fact in inferred:
        if value.is_graph_output():
            continue
        if fact.dtype is None or (value.graph is not facts.root and facts.always_fails(value.graph)):
            value.shape = None
            continue
        if type(value.type) is not ir.TensorType or value.type.dtype != fact.dtype:
            value.type = ir.TensorType(fact.dtype)
        if fact.shape is None or _is_normalized(value):
            value.shape = None
        elif value.graph is facts.root:
            value.shape = stored_shape(fact.shape, computed_with.get(value, frozenset()))
        else:  # a runtime takes stored sizes as promises, and inside a body they change with each iteration
            value.shape = labels.numbers(fact.shape)


def _is_normalized(value: ir.Value) -> bool:
    """Given the shape of a Normalizer's result, onnxruntime works in place, and its L2 norm then loses the signs."""
    node = value.producer()
    return node is not None and node.op_type == "Normalizer" and node.domain == ML


def _symbols_computed_with(facts: Facts) -> dict[ir.Value, frozenset[Atom]]:
    """For each value, the symbols in those of its own and its ancestors' sizes that are no dimension of an input."""

    @cache
    def in_formulas(shape: Shape) -> frozenset[Atom]:
        return frozenset().union(*(symbols(size) for size in shape if lone_atom(size) not in facts.labels))

    found: dict[ir.Value, frozenset[Atom]] = {}
    for node in facts.root:
        inherited = frozenset().union(*(found.get(value, ()) for value in walk.operands(node)))
        for value in node.outputs:
            own = in_formulas(facts[value].shape or ())
            # Only the inputs' symbols are handed down: any other is left out wherever it stands.
            found[value] = frozenset(filter(facts.labels.__contains__, inherited)) | own
    return found


def annotate_attention(facts: Facts) -> None:
    """Label only what a model cannot load without."""
    for value in _attended(walk.nodes(facts.root)):
        if (fact := facts[value]).dtype is not None and fact.shape is not None:
            value.type = ir.TensorType(fact.dtype)
            value.shape = _Labels.numbers(fact.shape)


def forget_shapes(root: ir.Graph) -> None:
    forget_shapes_of([*walk.nodes(root)])


def strip_shapes(model: ir.Model) -> bool:
    """Drop the stored types and shapes of inner tensors that inference finds again. Returns whether there were any."""
    nodes = list(walk.model_nodes(model))
    is_changed = False
    needed = set(_attended(nodes))
    for node in nodes:
        if not onnx.defs.has(node.op_type, node.domain) and node.op_identifier() not in model.functions:
            continue
        for value in node.outputs:
            if value.type is not None and not value.is_graph_output() and value not in needed:
                value.shape, value.type, is_changed = None, None, True
    return is_changed


def forget_shapes_of(nodes: Sequence[ir.Node]) -> None:
    needed = {value: value.shape for value in _attended(nodes)}
    for value in (value for node in nodes for value in node.outputs if not value.is_graph_output()):
        shape = needed.get(value)
        value.shape = ir.Shape([None, None, shape[2]]) if shape is not None and len(shape) == 3 else None


def _attended(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    """Attention's computed values. If onnx cannot infer their width it takes 0, and the next product does not load."""
    values = (node.inputs[2] for node in nodes if node.op_type == "Attention" and len(node.inputs) > 2)
    return [
        value for value in values if value is not None and value.producer() is not None and not value.is_graph_output()
    ]


def relabel(model: ir.Model, labels: Mapping[str, str]) -> None:
    """Rename dimensions wherever the main graph and its bodies declare them."""
    for value in walk.all_values(model.graph):
        for axis, size in enumerate(value.shape or ()):
            if not isinstance(size, int) and size.value in labels and value.shape is not None:
                value.shape = value.shape.copy()
                value.shape[axis] = labels[str(size)]


def describe(facts: Facts, values: Iterable[ir.Value], keep_names: bool = False) -> None:
    """Give inputs or outputs their inferred types. With `keep_names`, only numbers replace what they declare."""
    labels = _Labels(facts, name_unknowns=False)
    for value in values:
        _describe(value, facts[value], labels, keep_names)


def _describe(value: ir.Value, fact: Fact, labels: _Labels, keep_names: bool) -> None:
    if fact.dtype is None:
        if value.type is None and fact.container is not None:
            value.type = decode_type(fact.container).type
        return
    value.type = ir.TensorType(fact.dtype)
    if fact.shape is None:
        return
    sizes: list[int | str | ir.SymbolicDim | None] = [labels.of(size) for size in fact.shape]
    if keep_names and value.shape is not None and len(value.shape) == len(sizes):
        pairs = zip(sizes, value.shape, strict=True)
        sizes = [new if isinstance(new, int) or old == ir.SymbolicDim(None) else old for new, old in pairs]
    value.shape = ir.Shape(sizes)


def _contradicts(declared: ir.Shape | None, shape: tuple[Dim, ...] | None) -> bool:
    if declared is None or shape is None:
        return False
    pairs = zip(declared, shape, strict=False)
    return len(declared) != len(shape) or any(
        isinstance(a, int) and isinstance(b, int) and 0 <= a != b for a, b in pairs
    )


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
