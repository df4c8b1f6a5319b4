"""An algebra of layout ops: any chain of them is one rearrangement of its source's elements."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import onnx_ir as ir

from onnxkit.analysis import size_builder
from onnxkit.analysis.operands import first, permutation
from onnxkit.graph import traits
from onnxkit.rewrite import Builder
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.polynomial import Dim, exact_quotient, product

PORTABLE_RANK = 4
"""Every engine takes this many axes. NNAPI takes no more, and QNN and CoreML stop at five."""


class StridedRun(NamedTuple):
    """A loop of `length` steps over the source's elements, `stride` apart. A stride of 0 repeats them."""

    length: Dim
    stride: Dim


@dataclass(frozen=True)
class View:
    """Nested runs, outermost first, visit the source's elements in the order in which they fill `shape`."""

    runs: tuple[StridedRun, ...]
    shape: Shape
    most_axes: int = field(default=PORTABLE_RANK, compare=False)
    """The most axes that a Transpose may have in the view's spellings: no more than one had on the way here."""

    @classmethod
    def of(cls, shape: Shape) -> View:
        return cls(_joined([StridedRun(product(shape), 1)]), shape)

    @classmethod
    def from_runs(cls, runs: Sequence[StridedRun], shape: Shape) -> View:
        return cls(_joined(runs), shape)

    def reshaped(self, shape: Sequence[Dim]) -> View:
        return View(self.runs, tuple(shape), self.most_axes)

    def transposed(self, perm: Sequence[int]) -> View | None:
        if (axes := self.axes()) is None:
            return None
        runs = _joined([run for axis in perm for run in axes[axis]])
        return View(runs, tuple(self.shape[axis] for axis in perm), max(self.most_axes, len(perm)))

    def expanded(self, shape: Shape) -> View | None:
        padded = (1,) * (len(shape) - len(self.shape)) + self.shape
        if (axes := self.reshaped(padded).axes()) is None or any(
            old not in (1, new) for old, new in zip(padded, shape, strict=True)
        ):
            return None
        repeating = [run for runs, size in zip(axes, shape, strict=True) for run in runs or [StridedRun(size, 0)]]
        return replace(self, runs=_joined(repeating), shape=shape)

    def then(self, b: Builder, node: ir.Node) -> View | None:
        """The view after one more layout op."""
        if (shape := b.shape(node.outputs[0])) is None or 0 in shape:
            return None
        if node.op_type == "Transpose":
            return None if (perm := permutation(b, node)) is None else self.transposed(perm)
        if node.op_type == "Tile":
            return self._tiled(shape)
        return self.expanded(shape) if node.op_type == "Expand" else self.reshaped(shape)

    def _tiled(self, shape: Shape) -> View | None:
        counts = [exact_quotient(new, old) for old, new in zip(self.shape, shape, strict=True)]
        if (axes := self.axes()) is None or None in counts:
            return None
        repeating = [
            run for count, runs in zip(counts, axes, strict=True) for run in (StridedRun(count or 0, 0), *runs)
        ]
        return replace(self, runs=_joined(repeating), shape=shape)

    def axes(self) -> list[list[StridedRun]] | None:
        """The runs that make up each axis, or None if an axis would begin in the middle of a step."""
        pending = list(self.runs)
        axes = []
        for size in self.shape:
            axes.append(taken := list[StridedRun]())
            while size != 1:
                if not pending:
                    return None
                length, stride = pending.pop(0)
                if (rest := exact_quotient(size, length)) is not None:
                    taken.append(StridedRun(length, stride))
                    size = rest
                elif (inner := exact_quotient(length, size)) is not None:
                    taken.append(StridedRun(size, stride * inner))
                    pending.insert(0, StridedRun(inner, stride))
                    size = 1
                else:
                    return None
        return None if pending else axes

    def spellings(self, b: Builder, source: ir.Value) -> Iterator[ir.Value]:
        """Ways to build the view from at most a Reshape, a Transpose and a Reshape. None, if it repeats elements."""
        if any(run.stride == 0 for run in self.runs):
            return iter(())
        if len(self.runs) <= 1:
            options = iter([size_builder.reshape(b, source, self.shape)])
        else:
            options = (way(b, source) for way in (self._transpose_first, self._transpose_last, self._transpose_between))
        return (option for option in options if option is not None)

    def _transpose_first(self, b: Builder, source: ir.Value) -> ir.Value | None:
        shape = b.shape(source) or ()
        if len(shape) > self.most_axes:
            return None
        axis_at = {product(shape[axis + 1 :]): axis for axis, size in enumerate(shape) if size != 1}
        perm: list[int] = []
        for length, stride in self.runs:
            start = len(perm)
            covered = product([])
            while covered != length:
                if (axis := axis_at.pop(stride * covered, None)) is None:
                    return None
                perm.insert(start, axis)
                covered = covered * shape[axis]
        ones = [axis for axis, size in enumerate(shape) if size == 1]
        places = [place for place, size in enumerate(self.shape) if size == 1]
        for place, axis in zip(places if len(places) == len(ones) else ones, ones, strict=True):
            perm.insert(place, axis)
        return None if axis_at else size_builder.reshape(b, b.Transpose(source, perm=perm), self.shape)

    def _transpose_last(self, b: Builder, source: ir.Value) -> ir.Value | None:
        if (axes := self.axes()) is None or len(axes) > self.most_axes or any(len(runs) > 1 for runs in axes):
            return None
        moving = [axis for axis, runs in enumerate(axes) if runs]
        if (order := _source_order([axes[axis][0] for axis in moving])) is None:
            return None
        placed = list(range(len(axes)))
        for slot, index in zip(moving, order, strict=True):
            placed[slot] = moving[index]
        shaped = size_builder.reshape(b, source, [self.shape[axis] for axis in placed])
        return shaped and b.Transpose(shaped, perm=[placed.index(axis) for axis in range(len(axes))])

    def _transpose_between(self, b: Builder, source: ir.Value) -> ir.Value | None:
        moved = self.reshaped([run.length for run in self.runs])._transpose_last(b, source)
        return moved and size_builder.reshape(b, moved, self.shape)


def _joined(runs: Sequence[StridedRun]) -> tuple[StridedRun, ...]:
    """The same visit, in the fewest runs."""
    joined: list[StridedRun] = []
    for run in runs:
        if run.length == 1:
            continue
        if joined and joined[-1].stride == run.stride * run.length:
            run = StridedRun(joined.pop().length * run.length, run.stride)
        joined.append(run)
    return tuple(joined)


def _source_order(runs: Sequence[StridedRun]) -> list[int] | None:
    """The runs' indices, from the largest stride to the smallest."""
    index_at = {run.stride: index for index, run in enumerate(runs)}
    order: list[int] = []
    stride = product([])
    while (index := index_at.pop(stride, None)) is not None:
        order.insert(0, index)
        stride = stride * runs[index].length
    return order if len(order) == len(runs) else None


def chain_above(b: Builder, value: ir.Value, ops: Sequence[str] | frozenset[str], longest: int = 8) -> list[ir.Node]:
    """The layout ops that lead to a value, first to last."""
    chain: list[ir.Node] = []
    source: ir.Value | None = value
    while len(chain) < longest and (node := b.producer(source, *ops)) is not None:
        chain.insert(0, node)
        source = node.inputs[0]
    return chain


def view_of(b: Builder, source: ir.Value, chain: Sequence[ir.Node]) -> View | None:
    shape = b.shape(source)
    view = None if shape is None or 0 in shape else View.of(shape)
    for node in chain:
        view = view and view.then(b, node)
    return view


def rearranged(b: Builder, value: ir.Value, change: Callable[[View], View | None]) -> ir.Value | None:
    """The value in another layout, built from wherever above it that takes the fewest nodes."""
    chain = chain_above(b, value, traits.VIEW_OPS)
    sources = [*map(first, chain), value]
    views = ((source, view_of(b, source, chain[start:])) for start, source in enumerate(sources))
    return shortest(b, [(source, changed) for source, view in views if view and (changed := change(view))])


def shortest(b: Builder, views: Iterable[tuple[ir.Value, View]]) -> ir.Value | None:
    """Of several views that give the same tensor, the one with the shortest spelling. The first wins a tie."""
    options = [(_length(option, source), option) for source, view in views for option in view.spellings(b, source)]
    return min(options, key=lambda pair: pair[0])[1] if options else None


def _length(spelling: ir.Value, source: ir.Value) -> int:
    count = 0
    while spelling is not source and (node := spelling.producer()) is not None:
        count = count + 1
        spelling = first(node)
    return count
