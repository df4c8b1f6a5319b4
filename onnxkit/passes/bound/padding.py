"""The few things that are done to a padded tensor: fill its padding, and move its elements along an axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import reduce

import onnx_ir as ir

from onnxkit.passes.bound.layouts import (
    AxisLayout,
    Factor,
    Junk,
    Padded,
    Slots,
    UnpaddableError,
    plain,
    true_size,
    with_item,
)
from onnxkit.passes.bound.sizes import INDEX, Frame, SizeValues
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import Dim, product

LOWEST = -math.inf
"""As a filling, the lowest number of the tensor's type. A model's own mask may hold the lowest finite one."""
HIGHEST = math.inf

IndexFormula = Callable[[Frame, ir.Value], ir.Value]
"""From the positions along an axis of the result, those that they take their elements from."""


class Paddings:
    def __init__(self, sizes: SizeValues) -> None:
        self.sizes, self.emit, self.limits = sizes, sizes.emit, sizes.limits
        self._moves: dict[tuple[ir.Value, int], tuple[ir.Value, ir.Value]] = {}
        self.is_looked_at = False
        """Whether any op has cared what the padding holds."""

    def is_padded(self, layout: AxisLayout) -> bool:
        return any(self.limits.is_bounded(factor.size) for factor in layout)

    def padded_axes(self, tensor: Padded, among: Collection[int] | None = None) -> list[int]:
        axes = (axis for axis, layout in enumerate(tensor.axes or ()) if self.is_padded(layout))
        return [axis for axis in axes if among is None or axis in among]

    def is_prefix(self, layout: AxisLayout) -> bool:
        """Whether all the valid elements come first."""
        return not self.is_padded(layout[1:]) and not any(factor.slots for factor in layout)

    def is_same(self, one: AxisLayout, other: AxisLayout) -> bool:
        return self._joined(one) == self._joined(other)

    def shape(self, axes: Sequence[AxisLayout]) -> list[Dim]:
        return [self.sizes.length(layout) for layout in axes]

    def frame(self, tensor: Padded) -> Frame:
        return Frame(self.sizes, tensor.layouts)

    def filled(self, tensor: Padded, axes: Collection[int], number: float = 0) -> Padded:
        """The tensor with this number in the padding of these axes."""
        self.is_looked_at |= bool(self.padded_axes(tensor, axes))
        axes = [axis for axis in self.padded_axes(tensor, axes) if number or axis not in tensor.zeros]
        if not axes:
            return tensor
        key = tensor.value, tensor.axes, tuple(axes), number
        value = self.sizes.once(key, lambda: self._filled(tensor, axes, number))
        if number:
            return Padded(value, tensor.axes, Junk.ANYTHING if math.isinf(number) else max(tensor.junk, Junk.FINITE))
        zeros = tensor.zeros.union(axes)
        is_all_zero = zeros.issuperset(self.padded_axes(tensor))
        return Padded(value, tensor.axes, Junk.FINITE if is_all_zero else max(tensor.junk, Junk.FINITE), zeros)

    def finite(self, tensor: Padded, axes: Collection[int]) -> Padded:
        return self.filled(tensor, axes) if tensor.junk is Junk.ANYTHING else tensor

    def taken(self, tensor: Padded, axis: int, layout: AxisLayout, source: IndexFormula) -> Padded:
        """A tensor whose axis has this layout, and takes its elements from where the formula says."""
        emit, axes = self.emit, with_item(tensor.layouts, axis, layout)
        frame, length = Frame(self.sizes, axes), self.sizes.length(layout)
        last = self.sizes.value(self.sizes.length(tensor.layouts[axis]) - 1)
        index = emit.Min(emit.Max(source(frame, frame.positions(axis, length)), 0), last)
        if frame.is_by_row:
            value = emit.GatherElements(tensor.value, emit.Expand(index, self.sizes.shape(self.shape(axes))), axis=axis)
        else:
            value = self._gathered(tensor.value, emit.Reshape(index, [-1]), axis)
        return replace(tensor.with_axis(value, axis, layout), junk=max(tensor.junk, Junk.FINITE))

    def with_last_repeated(self, tensor: Padded, axis: int) -> Padded:
        tensor = self.compact(tensor, axis)
        layout = tensor.layouts[axis]

        def source(frame: Frame, position: ir.Value) -> ir.Value:
            return self.emit.Min(position, frame.size(true_size(layout) - 1))

        return self.taken(tensor, axis, layout, source)

    def stretched(self, tensor: Padded, axis: int, reach: int | None) -> Padded:
        """The tensor with its element repeated, if the true size is 1. No more than `reach` copies are needed."""
        tensor = self.compact(tensor, axis)
        length, size = self.sizes.length(tensor.layouts[axis]), true_size(tensor.layouts[axis])
        if reach is None or not isinstance(length, int) or reach >= length or self.sizes.rows_of(size) is not None:
            return self.with_last_repeated(tensor, axis)
        index = self.emit.Min(self.sizes.count_up(reach), self.sizes.value(dims.maximum(size - 1, 0)))
        rest = self.emit.Slice(tensor.value, [reach], [length], axes=[axis])
        value = self.emit.Concat(self.emit.Gather(tensor.value, index, axis=axis), rest, axis=axis)
        return replace(tensor.with_axis(value, axis, tensor.layouts[axis]), junk=max(tensor.junk, Junk.FINITE))

    def compact(self, tensor: Padded, axis: int) -> Padded:
        """The tensor with all the valid elements of this axis at its start."""
        layout = tensor.layouts[axis]
        if self.is_prefix(layout):
            return tensor
        self._require_one_row(layout)

        def source(frame: Frame, position: ir.Value) -> ir.Value:
            places = []
            for index, factor in enumerate(layout):
                place = self.emit.Div(position, frame.size(dims.maximum(true_size(layout[index + 1 :]), 1)))
                if index:
                    place = self.sizes.remainder(place, frame.size(dims.maximum(factor.size, 1)))
                place = self._slot_of(factor, place)
                places.append(self.emit.Mul(place, self.sizes.value(self.sizes.length(layout[index + 1 :]))))
            return reduce(self.emit.Add, places)

        return self.taken(tensor, axis, plain(true_size(layout)), source)

    def laid_out(self, tensor: Padded, axis: int, layout: AxisLayout) -> Padded:
        """The tensor with this axis in another layout, of the same true size."""
        if self.is_same(tensor.layouts[axis], layout):
            return tensor
        tensor = self.compact(tensor, axis)
        if self.is_prefix(layout):
            return self.fitted(tensor, axis, layout)
        self._require_one_row(layout)

        def source(frame: Frame, position: ir.Value) -> ir.Value:
            places = []
            for index, factor in enumerate(layout):
                place = self.sizes.coordinate(layout, index)
                if factor.slots is not None:
                    place = self.emit.Sub(self.emit.Gather(self.sizes.ranks(factor.slots), place), 1)
                places.append(self.emit.Mul(frame.along(axis, place), frame.size(true_size(layout[index + 1 :]))))
            return reduce(self.emit.Add, places)

        return self.taken(tensor, axis, layout, source)

    def joined_slots(self, layouts: Sequence[AxisLayout]) -> Slots:
        """The slots of axes that are joined as they lie. Nothing moves: their masks are joined too."""
        keys = [layout[0].slots.parts if len(layout) == 1 and layout[0].slots else (layout,) for layout in layouts]
        key, count = sum(keys, start=()), sum(map(self.sizes.length, layouts), start=0)
        if not isinstance(count, int):
            raise UnpaddableError("it joins a cache to a tensor whose size has no bound")

        def mask_of(layout: AxisLayout) -> ir.Value:
            if self.is_padded(layout):
                return Frame(self.sizes, [layout]).is_valid([0])
            return self.emit.Expand(True, self.sizes.shape([true_size(layout)]))

        return Slots(key, count, self.sizes.once(key, lambda: self.emit.Concat(*map(mask_of, layouts), axis=0)))

    def fitted(self, tensor: Padded, axis: int, layout: AxisLayout, length: Dim | None = None) -> Padded:
        """The tensor with only its padding cut or extended. `length` is the axis', if its layout does not say."""
        has, wanted = self.sizes.length(tensor.layouts[axis]) if length is None else length, self.sizes.length(layout)
        value = tensor.value
        if has != wanted:
            last = self.sizes.value(has - 1)
            value = self.emit.Gather(value, self.emit.Min(self.sizes.count_up(wanted), last), axis=axis)
        return replace(
            tensor,
            value=value,
            axes=with_item(tensor.layouts, axis, layout),
            zeros=tensor.zeros if has == wanted else tensor.zeros - {axis},
        )

    def _gathered(self, data: ir.Value, index: ir.Value, axis: int) -> ir.Value:
        """Two moves along one axis are one, of indices that are composed."""
        if (data, axis) in self._moves:
            data, earlier = self._moves[data, axis]
            index = self.emit.Gather(earlier, index)
        result = self.emit.Gather(data, index, axis=axis)
        self._moves[result, axis] = data, index
        return result

    def _filled(self, tensor: Padded, axes: Sequence[int], number: float) -> ir.Value:
        """Arithmetic is several times as quick as a Where, but would not get rid of NaN."""
        emit, dtype = self.emit, self.emit.dtype(tensor.value)
        if dtype is None or dtype == ir.DataType.STRING:
            raise UnpaddableError("its input does not hold numbers of a known type")
        is_valid = self.frame(tensor).is_valid(axes)
        if dtype == ir.DataType.BOOL:
            return emit.Or(tensor.value, emit.Not(is_valid)) if number > 0 else emit.And(tensor.value, is_valid)
        is_finite = tensor.junk is not Junk.ANYTHING or not dtype.is_floating_point()
        if is_finite and number == 0:
            return emit.Mul(tensor.value, self.sizes.once((is_valid, dtype), lambda: emit.Cast(is_valid, to=dtype)))
        if not dtype.is_floating_point():
            return emit.Where(is_valid, tensor.value, emit.constant(max(dtype.min, min(number, dtype.max)), dtype))
        extreme = emit.constant(number, dtype)
        if is_finite and math.isinf(number):
            offsets = self.sizes.once(
                (is_valid, extreme), lambda: emit.Where(is_valid, emit.constant(0, dtype), extreme)
            )
            return emit.Add(tensor.value, offsets)
        return emit.Where(is_valid, tensor.value, extreme)

    def _slot_of(self, factor: Factor, place: ir.Value) -> ir.Value:
        """The nth valid slot comes after all those up to which there are no more than n."""
        if factor.slots is None:
            return place
        is_before = self.emit.LessOrEqual(self.sizes.ranks(factor.slots), self.emit.Unsqueeze(place, axes=[-1]))
        return self.emit.ReduceSum(self.emit.Cast(is_before, to=INDEX), axes=[-1], keepdims=0)

    def _require_one_row(self, layout: AxisLayout) -> None:
        if any(Factor(rows) in layout for rows in self.sizes.by_row.values()):
            raise UnpaddableError("it joins the rows of the batch, which have different sizes")

    def _joined(self, layout: AxisLayout) -> AxisLayout:
        """The layout with each factor that has no padding taken into the one before it."""
        joined: list[Factor] = []
        for factor in layout:
            if joined and joined[-1].slots is None and not self.limits.is_bounded(factor.size):
                joined[-1] = Factor(product([joined[-1].size, factor.size]))
            else:
                joined.append(factor)
        return tuple(joined)
