"""Chooses the axis for a step of `--append` that was given none."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnxkit.analysis.origins import ARITHMETIC, CHANNELS_FIRST, Place, is_channel_axis, origins
from onnxkit.errors import OptionError
from onnxkit.shapes.facts import Facts


class Choice(NamedTuple):
    axis: int
    doubt: str | None = None
    """Why another axis may be meant."""


def class_axis(facts: Facts, value: ir.Value) -> Choice:
    """The axis that holds the classes or the features."""
    if not (shape := facts[value].shape):
        return Choice(-1)
    last = len(shape) - 1
    longer = [axis for axis in range(1 if last else 0, last + 1) if shape[axis] != 1]
    if not longer:
        raise OptionError(f"{value.name!r} has one number in each row; use sigmoid, or give the step an axis=")
    if len(longer) == 1:
        return Choice(longer[0])
    channels = [axis for axis in range(1, last + 1) if _layers(facts, value, axis)]
    if longer[-1] in channels:
        return Choice(longer[-1])
    for axis in channels:
        if axis in longer and _is_as_computed(facts, value, axis):
            return Choice(axis)
    if channels:
        return Choice(longer[-1], f"the last layer's channels are on axis {channels[0]}")
    if last > 2:
        return Choice(longer[-1], "the graph does not show where the channels are")
    return Choice(longer[-1])


def position_axis(facts: Facts, value: ir.Value, mask: ir.Value | None) -> Choice:
    """The axis that holds the tokens or the frames."""
    shape = facts[value].shape or ()
    mask_shape = () if mask is None else facts[mask].shape or ()
    if len(mask_shape) == 2:
        as_long = [axis for axis, size in enumerate(shape) if size == mask_shape[1]]
        is_time_major = shape[:2] == mask_shape[::-1]
        if len(as_long) == 1 and (as_long[0] > 0 or is_time_major):
            return Choice(as_long[0])
    if len(shape) < 3 or not _is_as_computed(facts, value, 1) or _layers(facts, value, len(shape) - 1):
        return Choice(1)
    return Choice(2) if len(shape) == 3 else Choice(1, "that axis holds the last layer's channels")


def _layers(facts: Facts, value: ir.Value, axis: int) -> list[Place]:
    """The results of the layers whose channels end up on this axis."""
    return [place for place in origins(facts, Place(value, axis), ARITHMETIC) if is_channel_axis(facts, place)]


def _is_as_computed(facts: Facts, value: ir.Value, axis: int) -> bool:
    """Whether the axis is that of a Softmax, or the channels of a feature map that has kept its layout."""
    rank = len(facts[value].shape or ())
    for place in _layers(facts, value, axis):
        is_feature_map = place.op in CHANNELS_FIRST and axis == 1 and len(facts[place.value].shape or ()) == rank
        if is_feature_map or place.op in ("Softmax", "LogSoftmax"):
            return True
    return False
