"""Computes sizes in the new graph: the true ones from the new inputs, and the padded ones from what stays dynamic."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from onnxkit.passes.bound.emitter import Emitter
from onnxkit.passes.bound.layouts import AxisLayout, Factor, Slots, UnpaddableError
from onnxkit.passes.bound.limits import SizeLimits
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import Atom, Dim, bounds, product, symbols, terms_of

INDEX = ir.DataType.INT32
"""Accelerators compute in it, and few do in int64."""


class SizeValues:
    """Each size is a vector of one number. One that follows from a size by row has a number for each row."""

    def __init__(self, emit: Emitter, limits: SizeLimits, free_symbol: Callable[[Atom], ir.Value]) -> None:
        self.emit, self.limits, self._free_symbol = emit, limits, free_symbol
        self.given: dict[Atom, ir.Value] = {}
        """The true size of each bounded symbol."""
        self.by_row: dict[Atom, Dim] = {}
        """For a symbol that has a size for each row, the count of the rows."""
        self.remembered: dict[Hashable, ir.Value] = {}

    def once(self, key: Hashable, build: Callable[[], ir.Value]) -> ir.Value:
        if key not in self.remembered:
            self.remembered[key] = build()
        return self.remembered[key]

    def rows_of(self, size: Dim) -> Dim | None:
        """The count of rows, if the size differs from row to row."""
        return next((self.by_row[symbol] for symbol in symbols(size) if symbol in self.by_row), None)

    def value(self, size: Dim) -> ir.Value:
        if isinstance(size, int):
            return self.emit.constant([size], INDEX)
        terms = sorted(terms_of(size).items(), key=lambda term: not term[0])
        return self.once(size, lambda: reduce(self.emit.Add, (self._term(atoms, factor) for atoms, factor in terms)))

    def shape(self, sizes: Sequence[Dim]) -> ir.Value:
        """These sizes as an operand, such as a Reshape's target."""
        if (numbers := dims.static(sizes)) is not None:
            return self.emit.constant(numbers, ir.DataType.INT64)
        return self.emit.Cast(self.emit.Concat(*map(self.value, sizes), axis=0), to=ir.DataType.INT64)

    def length(self, layout: AxisLayout) -> Dim:
        """The padded size of an axis."""
        return product(
            self.limits.padded(factor.size) if factor.slots is None else factor.slots.count for factor in layout
        )

    def count_up(self, length: Dim) -> ir.Value:
        def build() -> ir.Value:
            return self.emit.Range(np.int32(0), self.emit.Squeeze(self.value(length), axes=[0]), np.int32(1))

        return self.once(("range", length), build)

    def coordinate(self, layout: AxisLayout, index: int) -> ir.Value:
        """For each position of a padded axis, its place along one of the factors."""
        place = self.count_up(self.length(layout))
        if (inner := self.length(layout[index + 1 :])) != 1:
            place = self.emit.Div(place, self.value(inner))
        return self.remainder(place, self.value(self.length(layout[index : index + 1]))) if index else place

    def remainder(self, natural: ir.Value, divisor: ir.Value) -> ir.Value:
        return self.emit.Sub(natural, self.emit.Mul(self.emit.Div(natural, divisor), divisor))

    def ranks(self, slots: Slots) -> ir.Value:
        """For each slot, how many valid ones there are up to and with it."""
        return self.once(("ranks", slots), lambda: self.emit.CumSum(self.emit.Cast(slots.mask, to=INDEX), np.int32(0)))

    def _term(self, atoms: Sequence[Atom], factor: int) -> ir.Value:
        values = [self.once(atom, partial(self._atom, atom)) for atom in atoms]
        return reduce(self.emit.Mul, values if values and factor == 1 else [*values, self.value(factor)])

    def _atom(self, atom: Atom) -> ir.Value:
        emit, arguments = self.emit, atom.arguments
        match atom.function:
            case "":
                return self.given.get(atom) or self._free_symbol(atom)
            case "floordiv":
                return self._floor_divide(*arguments)
            case "is_zero" | "is_negative":
                compare = emit.Equal if atom.function == "is_zero" else emit.Less
                return emit.Cast(compare(self.value(arguments[0]), 0), to=INDEX)
        return reduce(emit.Min if atom.function == "min" else emit.Max, map(self.value, arguments))

    def _floor_divide(self, dividend: Dim, divisor: Dim) -> ir.Value:
        """Div rounds towards zero, so a dividend that may be negative is lifted first."""
        low = bounds(dividend)[0]
        if low >= 0:
            return self.emit.Div(self.value(dividend), self.value(dims.maximum(divisor, 1)))
        if not dims.at_least(divisor, 1) or low < -dims.LARGEST_SIZE // 2:
            raise UnpaddableError("one of its sizes is a quotient whose sign is not known")
        lift = -(int(low) // int(bounds(divisor)[0]))
        return self.emit.Sub(self.emit.Div(self.value(dividend + lift * divisor), self.value(divisor)), lift)


class Frame:
    """Builds values that broadcast against a tensor with these axes."""

    def __init__(self, sizes: SizeValues, axes: Sequence[AxisLayout]) -> None:
        self._sizes, self._emit, self._axes = sizes, sizes.emit, tuple(axes)
        self.is_by_row = False
        """Whether anything that it has built differs from row to row."""

    def along(self, axis: int, vector: ir.Value) -> ir.Value:
        trailing = range(1, len(self._axes) - axis)
        if not trailing:
            return vector
        return self._sizes.once((vector, len(trailing)), lambda: self._emit.Unsqueeze(vector, axes=trailing))

    def positions(self, axis: int, length: Dim) -> ir.Value:
        return self.along(axis, self._sizes.count_up(length))

    def size(self, size: Dim) -> ir.Value:
        rows = self._sizes.rows_of(size)
        return self._sizes.value(size) if rows is None else self.by_row(self._sizes.value(size), rows)

    def by_row(self, vector: ir.Value, rows: Dim) -> ir.Value:
        """A number for each row, at the place where the tensor has its rows."""
        places = [(axis, layout) for axis, layout in enumerate(self._axes) if Factor(rows) in layout]
        if len(places) != 1:
            raise UnpaddableError("it needs the size of each row, and its tensor does not have one axis of rows")
        ((axis, layout),) = places
        self.is_by_row = True
        if len(layout) > 1:
            vector = self._emit.Gather(vector, self._sizes.coordinate(layout, layout.index(Factor(rows))))
        return self.along(axis, vector)

    def is_valid(self, axes: Sequence[int]) -> ir.Value:
        """Which positions are no padding along these axes."""
        factors = [
            (axis, index)
            for axis in axes
            for index, factor in enumerate(self._axes[axis])
            if self._sizes.limits.is_bounded(factor.size)
        ]
        key = "valid", len(self._axes), *(self._key(axis, index) for axis, index in factors)
        return self._sizes.once(key, lambda: reduce(self._emit.And, (self._is_inside(*place) for place in factors)))

    def _key(self, axis: int, index: int) -> Hashable:
        """All that a factor's mask depends on."""
        rows = self._sizes.rows_of(self._axes[axis][index].size)
        row_axes: Mapping[int, AxisLayout] = {
            other: layout for other, layout in enumerate(self._axes) if rows is not None and Factor(rows) in layout
        }
        return axis, index, self._axes[axis], *row_axes.items()

    def _is_inside(self, axis: int, index: int) -> ir.Value:
        layout = self._axes[axis]
        factor, place = layout[index], self._sizes.coordinate(layout, index)
        if factor.slots is None:
            return self._emit.Less(self.along(axis, place), self.size(factor.size))
        return self.along(axis, factor.slots.mask if len(layout) == 1 else self._emit.Gather(factor.slots.mask, place))
