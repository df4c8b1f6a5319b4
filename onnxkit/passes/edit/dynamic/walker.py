"""Visits a graph in order, and mends each node before anything is inferred from it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import NoReturn, TypeVar

import numpy as np
import onnx_ir as ir

from onnxkit.analysis import size_builder
from onnxkit.analysis.operands import first
from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.rewrite import Builder, Edit, Listener, Rewriter
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.shapes import dims
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.fact import Fact
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Dim, TooComplexError, product

_T = TypeVar("_T")


class Walker(Listener):
    """Visits the nodes and has each mended. Subclasses say how, with the builders here."""

    def __init__(self, rewriter: Rewriter, old: Facts, subject: str) -> None:
        """`old` has inferred everything about the model at its fixed sizes."""
        self.rewriter = rewriter
        self.facts = rewriter.facts()
        self.old = old
        self._subject = subject
        self._index = rewriter.stage(rewriter.model.graph).editor.index
        self.b = rewriter.inside(rewriter.model.graph)
        rewriter.listeners.append(self)

    def mend(self, node: ir.Node) -> None:
        raise NotImplementedError

    def committed(self, edit: Edit) -> None:
        for node in edit.added:
            if node.graph is not None:
                self._index.add_node(node)

    def visit(self, graph: ir.Graph) -> None:
        for node in list(graph):
            if node.graph is not None:
                with self.mending(node):
                    self.mend(node)
            if node.graph is not None:
                self._index.add_node(node)

    @contextmanager
    def mending(self, node: ir.Node) -> Iterator[None]:
        self.rewriter.at(node)
        try:
            yield
        except (UnbuildableError, TooComplexError) as error:
            self.refuse(node, f"cannot be rebuilt: {str(error) or 'its sizes are too complex'}")

    def refuse(self, node: ir.Node, reason: str) -> NoReturn:
        raise OptionError(f"cannot free {self._subject}: {walk.describe(node)} {reason}")

    def shape(self, value: ir.Value) -> Shape:
        if (shape := self.b.shape(value)) is None:
            raise UnbuildableError(f"the rank of {value.name!r} is unknown")
        return shape

    def sizes(self, sizes: Sequence[Dim]) -> ir.Value:
        return built(size_builder.size_list(self.b, sizes))

    def reshaped(self, value: ir.Value, shape: Sequence[Dim]) -> ir.Value:
        return self.known(built(size_builder.reshape(self.b, value, shape)), shape)

    def expanded(self, value: ir.Value, axis: int, size: Dim) -> ir.Value:
        """The value stretched to this size, along an axis that has the size 1 or lies before the first."""
        shape = padded(self.shape(value), axis)
        if shape[axis] == size:
            return value
        target = with_size((1,) * len(shape), axis, size)
        return self.known(self.b.Expand(value, self.sizes(target)), with_size(shape, axis, size))

    def known(self, value: ir.Value, shape: Sequence[Dim]) -> ir.Value:
        """Tell inference the value's shape, since it gives up on a size that might be 0. Returns the value."""
        if self.b.shape(value) != tuple(shape):
            self.facts.assume([value], [Fact(self.b.dtype(value), tuple(shape))])
        return value

    def patched(self, vector: ir.Value, entries: dict[int, Dim]) -> ir.Value:
        """The list of sizes, with these entries in place of its own."""
        elements = self.b.elements(vector) or []
        wanted = [entries.get(index, entries.get(index - len(elements), size)) for index, size in enumerate(elements)]
        if elements and (direct := size_builder.size_list(self.b, wanted)) is not None:
            return direct
        (length,) = dims.static(self.shape(vector)) or [0]
        if not length:
            raise UnbuildableError(f"the length of {vector.name!r} is unknown")
        keep = np.ones(length, np.int64)
        put = list[Dim]([0] * length)
        for index, size in entries.items():
            keep[index], put[index] = 0, size
        return self.b.Add(self.b.Mul(vector, keep), self.sizes(put))

    def set_input(self, node: ir.Node, position: int, value: ir.Value) -> None:
        if value is not node.inputs[position]:
            self.rewriter.rewire(node, position, value)

    def slice_to_the_end(self, node: ir.Node, positions: Sequence[int]) -> None:
        """Have a Slice run to the end of the axes that are at these places in its list of ends."""
        ends = self.b.sizes(node, "ends") or []
        if not (short := [index for index in positions if not dims.at_least(ends[index], dims.LARGEST_SIZE)]):
            return
        if (given := self.b.input(node, "ends")) is None:
            numbers = [
                dims.LARGEST_SIZE if index in short else end for index, end in enumerate(dims.static(ends) or ())
            ]
            self.rewriter.set_attributes(node, ir.AttrInt64s("ends", numbers))
            return
        new = self.patched(given, dict.fromkeys(short, dims.LARGEST_SIZE))
        dtype = self.b.dtype(given)
        self.set_input(node, 2, new if dtype in (None, ir.DataType.INT64) else self.b.Cast(new, to=int(dtype or 0)))

    def as_inferred(self, node: ir.Node, source: Shape | None = None) -> Shape | None:
        """The shape of the node's result as it stands, or for another shape of its first operand."""
        with self.facts.tentatively():
            if source is not None:
                self.facts.assume([first(node)], [Fact(self.b.dtype(first(node)), source)])
            return self.b.shape(node.outputs[0])

    def requested(self, node: ir.Node, source: Shape) -> Shape:
        """What a reshape makes of this shape. A computed entry of its target is taken not to be 0."""
        if node.op_type != "Reshape":
            return built(self.as_inferred(node, source))
        target = built(self.b.sizes(node, "shape"))
        copies = not self.b.attribute(node, "allowzero")
        shape = [
            source[index] if size == 0 and copies and index < len(source) else size for index, size in enumerate(target)
        ]
        rest = product(size for size in shape if size != -1)
        return tuple(dims.floor_divide(product(source), rest) if size == -1 and rest else size for size in shape)

    def live_bodies(self, node: ir.Node) -> list[ir.Graph]:
        """The node's bodies, without a branch that is never taken, which may not fit its operands."""
        condition = self.b.elements(first(node)) if node.op_type == "If" else None
        if condition in ([0], [1]):
            return [self.b.attribute(node, "then_branch" if condition == [1] else "else_branch")]
        return walk.subgraphs(node)

    def enter_loop(self, node: ir.Node, body: ir.Graph) -> None:
        """Give the body's inputs their facts, since inferring them would read the body as it is now."""
        scanned = dict(zip(body.inputs[::-1], scan_axes(self.b, node)[::-1], strict=False))
        for position, formal, value in zip(count(), body.inputs, [*node.inputs, None, None]):
            before = self.old[formal]
            if value is None or (node.op_type == "Loop" and position < 2) or (shape := self.b.shape(value)) is None:
                self.facts.assume([formal], [Fact(before.dtype, before.shape and None, container=before.container)])
            elif formal in scanned:
                self.known_as(formal, value, tuple(np.delete(np.array(shape, object), scanned[formal])))
            else:
                self.known_as(formal, value, self._carried(formal, shape))

    def known_as(self, value: ir.Value, like: ir.Value, shape: Shape | None) -> None:
        self.facts.assume([value], [Fact(self.b.dtype(like), shape)])

    def _carried(self, formal: ir.Value, first_shape: Shape) -> Shape | None:
        """The shape of a carried value. A size that changed from one iteration to the next still does."""
        if self.old[formal].shape is None:
            return None
        return tuple(
            self.facts.size_of(formal, axis) if self.old.is_own_size(formal, axis) else size
            for axis, size in enumerate(first_shape)
        )


def scan_axes(b: Builder, node: ir.Node) -> list[int]:
    """The axis along which a Scan reads each of its scanned inputs, which come last. A Loop has none."""
    count = b.attribute(node, "num_scan_inputs", 0)
    axes: list[int] = b.attribute(node, "scan_input_axes", [0] * count)
    return axes


def built(value: _T | None) -> _T:
    """The value, which the builders return only if they know the sizes well enough."""
    if value is None:
        raise UnbuildableError("its sizes are not known well enough")
    return value


def padded(shape: Shape, axis: int) -> Shape:
    """The shape with leading axes of size 1, as far as a negative axis needs them."""
    return (1,) * (-axis - len(shape)) + shape


def with_size(shape: Sequence[Dim], axis: int, size: Dim) -> Shape:
    return tuple(size if index == axis % len(shape) else old for index, old in enumerate(shape))
