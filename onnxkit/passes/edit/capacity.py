"""Decides whether a type can hold what an input or an output carries."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Literal, NamedTuple

import ml_dtypes
import onnx_ir as ir

from onnxkit.analysis.angles import angle_inputs
from onnxkit.analysis.extents import Extent, given_extents, largest_indices
from onnxkit.io.copy import copy
from onnxkit.report.weights import type_name
from onnxkit.rewrite.inlining import inline_all
from onnxkit.shapes.facts import Facts

_ENOUGH = 1 << 24
"""A type that counts this far is taken to hold any id, position or size."""


class Misfit(NamedTuple):
    cause: str
    kind: Literal["certain", "likely", "open"]
    """`open` if the graph says nothing either way."""


class Capacity:
    """What a model's ports must be able to hold. Each analysis is made when a port first needs it."""

    def __init__(self, model: ir.Model) -> None:
        if model.functions:
            model = copy(model)
            inline_all(model)
        self._facts = Facts(model.graph)
        self._ports = {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}

    def misfit(self, name: str, dtype: ir.DataType) -> Misfit | None:
        """Why the port's numbers do not fit the type, or may not."""
        port = self._ports[name]
        if port.dtype is None or _holds_all(dtype, port.dtype):
            return None
        return self._input_misfit(port, dtype) if port.is_graph_input() else self._output_misfit(port, dtype)

    def _input_misfit(self, port: ir.Value, dtype: ir.DataType) -> Misfit | None:
        limit = _whole_numbers(dtype).high
        counts = f"{type_name(dtype)} counts exactly only to {limit}"
        if (last := self._indices.get(port)) is not None:
            return Misfit(f"it holds indices up to {last}, and {counts}", "certain") if last > limit else None
        if port.dtype is not None and port.dtype.is_floating_point() and not dtype.is_floating_point():
            return Misfit("the graph does not show that it holds only whole numbers", "open")
        if limit >= _ENOUGH:
            return None
        if port in self._angles:
            return Misfit(f"it becomes an angle, and {counts}", "likely")
        if port.dtype is not None and port.dtype.is_integer():
            return Misfit(f"the graph does not show how large its integers are, and {counts}", "open")
        return None

    def _output_misfit(self, port: ir.Value, dtype: ir.DataType) -> Misfit | None:
        extent = self._extents.get(port, Extent())
        label = type_name(dtype)
        needs_every_digit = extent.is_whole and not (port.dtype is not None and port.dtype.is_floating_point())
        is_fraction = not extent.is_whole and extent.low >= -1 and extent.high <= 1
        if dtype.is_floating_point() and not needs_every_digit:
            largest = float(ml_dtypes.finfo(dtype.numpy()).max)  # type: ignore[no-untyped-call]
            bounds = [bound for bound in (extent.low, extent.high) if math.isfinite(bound)]
            room = _whole_numbers(dtype) if extent.is_whole and len(bounds) == 2 else Extent(-largest, largest)
            return _excess(bounds, room, label)
        if is_fraction:
            return Misfit(f"it holds fractions from {extent.low:g} to {extent.high:g}, which {label} drops", "certain")
        room = _whole_numbers(dtype)
        if room.low <= extent.low and extent.high <= room.high:
            return None
        if math.isfinite(extent.low) and math.isfinite(extent.high):
            return _excess([extent.low, extent.high], room, label)
        if extent.is_whole and room.high >= _ENOUGH and (room.low < 0 or extent.low >= 0):
            return None
        return Misfit(
            f"the graph does not show that it holds only whole numbers from {room.low} to {room.high}", "open"
        )

    @cached_property
    def _indices(self) -> dict[ir.Value, int]:
        return largest_indices(self._facts)

    @cached_property
    def _extents(self) -> dict[ir.Value, Extent]:
        return given_extents(self._facts)

    @cached_property
    def _angles(self) -> set[ir.Value]:
        return angle_inputs(self._facts)


def _excess(bounds: list[float], room: Extent, label: str) -> Misfit | None:
    for bound in bounds:
        if not room.low <= bound <= room.high:
            return Misfit(
                f"its numbers reach {bound:g}, and {label} holds them from {room.low:g} to {room.high:g}", "certain"
            )
    return None


def _whole_numbers(dtype: ir.DataType) -> Extent:
    """The span in which the type has every whole number."""
    if not dtype.is_floating_point():
        return Extent.of_type(dtype)
    limit = 2 << ml_dtypes.finfo(dtype.numpy()).nmant  # type: ignore[no-untyped-call]
    return Extent(-limit, limit, True)


def _holds_all(dtype: ir.DataType, other: ir.DataType) -> bool:
    if other.is_floating_point():
        return dtype.is_floating_point() and dtype.bitwidth > other.bitwidth
    room = _whole_numbers(dtype)
    needed = Extent.of_type(other)
    return room.low <= needed.low and needed.high <= room.high
