"""Where the batch lies in each tensor, and how to put it elsewhere."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.views import View, rearranged
from onnxkit.passes.edit.dynamic.baked import Unbaker
from onnxkit.passes.edit.dynamic.walker import Walker, built, padded, with_size
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.polynomial import Dim, exact_quotient, product


@dataclass(frozen=True)
class BatchPlace:
    """Where a tensor has its batch. The axis runs over `outer` blocks, in each over the rows, and then within a row."""

    axis: int
    outer: Dim = 1
    is_certain: bool = field(default=False, compare=False)
    """Whether the original had its batch here too. A batch of 1 leaves no trace in a Reshape's target."""
    is_absorbed: bool = field(default=False, compare=False)
    """Whether the original's own -1 takes the rows in here, one after another."""


class Rows:
    """The batch's place in each tensor. One that has a place holds, for each row, what the original computes on it."""

    def __init__(self, walker: Walker, batch: Dim, old_size: int) -> None:
        self._walker, self.batch, self.old_size = walker, batch, old_size
        self.places: dict[ir.Value | None, BatchPlace] = {}

    def row_shape(self, value: ir.Value) -> Shape:
        shape = self._walker.shape(value)
        place = self.places.get(value)
        return shape if place is None else with_size(shape, place.axis, _quotient(shape[place.axis], self.batch))

    def old_shape(self, value: ir.Value) -> Shape:
        shape = self.row_shape(value)
        place = self.places.get(value)
        return shape if place is None else with_size(shape, place.axis, shape[place.axis] * self.old_size)

    def batched(self, row: Shape, axis: int) -> Shape:
        return with_size(row, axis, row[axis] * self.batch)

    def elements_before(self, value: ir.Value) -> Dim:
        """How many blocks the whole tensor has outside the batch. No reshape changes that."""
        place = self.places[value]
        return product(self.row_shape(value)[: place.axis]) * place.outer

    def places_in(self, old_shape: Shape, blocks: Dim) -> Iterator[BatchPlace]:
        """Where the batch may be said to lie after a reshape, with no element moved. The likeliest first."""
        found = [
            BatchPlace(axis, outer)
            for axis, size in enumerate(old_shape)
            if (outer := exact_quotient(blocks, product(old_shape[:axis]))) is not None
            if exact_quotient(size, outer * self.old_size) is not None
        ]
        return iter(sorted(found, key=lambda place: (old_shape[place.axis] != self.old_size, place.outer != 1)))

    def moved(self, value: ir.Value, place: BatchPlace, row: Shape | None = None, is_own: bool = False) -> ir.Value:
        """The same rows with the batch in that place, and each row in this shape.

        A batch that was larger than 1 has its order fixed by the nodes that follow, unless those are the caller's own.
        """
        b = self._walker.b
        if row is None:
            row = self.row_shape(value)
        place = BatchPlace(place.axis % len(row), place.outer, place.is_certain)
        shape = self.batched(row, place.axis)
        blocks_now = self.elements_before(value)
        blocks_wanted = product(row[: place.axis]) * place.outer
        if blocks_now != blocks_wanted and self.old_size > 1 and not is_own:
            raise UnbuildableError("the rows of the batch are interleaved in it")
        if blocks_now not in (1, blocks_wanted):  # first bring the batch to the front
            split = blocks_now, self.batch, _quotient(product(row), blocks_now)
            value = built(rearranged(b, value, lambda view: _swapped(view.reshaped(split), (self.batch, *row))))
        if blocks_wanted not in (1, blocks_now):
            split = self.batch, blocks_wanted, _quotient(product(row), blocks_wanted)
            value = built(rearranged(b, value, lambda view: _swapped(view.reshaped(split), shape)))
        elif self._walker.shape(value) != shape:
            value = rearranged(b, value, lambda view: view.reshaped(shape)) or self._walker.reshaped(value, shape)
        self.places.setdefault(self._walker.known(value, shape), place)
        return value

    def fitted(self, value: ir.Value, place: BatchPlace, length: Dim, broadcasts: bool = False) -> ir.Value:
        """The value as an operand whose axis has the batch in that place, and this length in each row."""
        row = padded(self.row_shape(value), place.axis)
        axis = place.axis
        if value in self.places:
            value = self.moved(value, place if row[axis] == length else BatchPlace(axis), row)
            return value if row[axis] == length else self._repeated(value, place, length, (1, self.batch, 1))
        if self.old_size > 1 and row[axis] != 1:
            value = self._one_row(value, place, length)
            row = padded(self._walker.shape(value), axis)
        if row[axis] == 1:
            return value if broadcasts else self._walker.expanded(value, axis, length * self.batch)
        return self._repeated(value, place, length, (place.outer, 1, _quotient(length, place.outer)))

    def _one_row(self, value: ir.Value, place: BatchPlace, length: Dim) -> ir.Value:
        """One row of a value that does not depend on the inputs, if all its rows are equal."""
        b = self._walker.b
        if (single := Unbaker(self._walker)(value, place.axis)) is not None:
            return single
        if (array := b.array(value)) is not None and isinstance(place.outer, int) and length != 1:
            moved = np.moveaxis(array, place.axis, 0)
            rows = moved.reshape(place.outer, self.old_size, -1, *moved.shape[1:])
            if (rows == rows[:, :1]).all():
                return b.constant(np.moveaxis(rows[:, 0].reshape(-1, *moved.shape[1:]), 0, place.axis))
        raise UnbuildableError(f"{value.name!r} differs from row to row, so it depends on the size of the batch")

    def _repeated(self, value: ir.Value, place: BatchPlace, length: Dim, parts: Shape) -> ir.Value:
        """The value stretched over the batch. Its axis consists of these parts now, of which those of size 1 grow."""
        walker = self._walker
        shape = self._walker.shape(value)
        axis = place.axis % len(shape)
        full = place.outer, self.batch, _quotient(length, place.outer)
        value = walker.reshaped(value, (*shape[:axis], *parts, *shape[axis + 1 :]))
        for part_axis, size in enumerate(full, axis):
            value = walker.expanded(value, part_axis, size)
        return walker.reshaped(value, with_size(shape, axis, length * self.batch))


def _swapped(view: View, shape: Shape) -> View | None:
    return (turned := view.transposed([1, 0, 2])) and turned.reshaped(shape)


def _quotient(size: Dim, divisor: Dim) -> Dim:
    return built(exact_quotient(size, divisor))
