"""Chooses the axis for a step of `--append` that was given none."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnxkit.analysis.origins import ARITHMETIC, CHANNELS_FIRST, DROPS_AXES, Place, is_channel_axis, origins
from onnxkit.errors import OptionError
from onnxkit.graph import traits
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import lone_atom


class AxisChoice(NamedTuple):
    axis: int
    doubt: str | None = None
    """Why another axis may be meant."""


def class_axis(facts: Facts, value: ir.Value) -> AxisChoice:
    """The axis that holds the classes or the features."""
    shape = facts[value].shape
    if not shape:
        return AxisChoice(-1)
    channels = [axis for axis in range(len(shape)) if _layers(facts, value, axis)]
    may_be_batch = len(shape) > 1 and channels != [0]
    longer = [axis for axis in range(1 if may_be_batch else 0, len(shape)) if shape[axis] != 1]
    if not longer:
        raise OptionError(f"{value.name!r} has one number in each row; use sigmoid, or give the step an axis=")
    last = longer[-1]
    if last in channels:
        return AxisChoice(last)
    for axis in channels:
        if axis in longer and _is_as_computed(facts, value, axis):
            return AxisChoice(axis)
    if channels and len(shape) > 2:
        return AxisChoice(last, f"the last layer's channels are on axis {channels[0]}")
    if len(longer) > 1 and (channels or len(shape) > 3):
        return AxisChoice(last, "the graph does not show that the channels are there")
    return AxisChoice(last)


def position_axis(facts: Facts, value: ir.Value, mask: ir.Value | None) -> AxisChoice:
    """The axis that holds the tokens or the frames."""
    shape = facts[value].shape or ()
    mask_shape = () if mask is None else facts[mask].shape or ()
    if len(mask_shape) == 2:
        as_long = [axis for axis, size in enumerate(shape) if size == mask_shape[1]]
        is_time_major = shape[:2] == mask_shape[::-1]
        if len(as_long) == 1 and (as_long[0] > 0 or is_time_major):
            return AxisChoice(as_long[0])
    if len(shape) < 2:
        return AxisChoice(1)
    if _holds_recurrent_steps(facts, value, 0):
        return AxisChoice(0)
    if _layers(facts, value, 1) and (len(shape) == 2 or not _layers(facts, value, len(shape) - 1)):
        if len(shape) == 3 and _is_as_computed(facts, value, 1):
            return AxisChoice(2)
        return AxisChoice(1, "that axis holds the last layer's channels")
    may_be_time_major = _is_like_batch(facts, value, 1) and not _is_like_batch(facts, value, 0)
    if may_be_time_major and not _holds_recurrent_steps(facts, value, 1):
        return AxisChoice(1, "that axis is as long as the inputs' batch, and the first is not")
    return AxisChoice(1)


def _sources(facts: Facts, value: ir.Value, axis: int) -> set[Place]:
    return origins(facts, Place(value, axis), ARITHMETIC | DROPS_AXES)


def _layers(facts: Facts, value: ir.Value, axis: int) -> list[Place]:
    """The results of the layers whose channels end up on this axis."""
    return [place for place in _sources(facts, value, axis) if is_channel_axis(facts, place)]


def _is_as_computed(facts: Facts, value: ir.Value, axis: int) -> bool:
    """Whether the axis is that of a Softmax, or the channels of a feature map that has kept its layout."""
    rank = len(facts[value].shape or ())
    for place in _layers(facts, value, axis):
        lost_axes = len(facts[place.value].shape or ()) - rank
        keeps_layout = (axis, lost_axes) in ((1, 0), (0, 1))  # with its batch, or without
        if (place.op in CHANNELS_FIRST and keeps_layout) or place.op in traits.SOFTMAX_OPS:
            return True
    return False


def _holds_recurrent_steps(facts: Facts, value: ir.Value, axis: int) -> bool:
    """Whether the axis is the one along which a recurrent layer has stepped."""
    for place in _sources(facts, value, axis):
        node = place.value.producer()
        is_every_step = place.op in traits.RECURRENT_OPS and place.value.index() == 0
        if node is not None and is_every_step and place.axis == node.attributes.get_int("layout", 0):
            return True
    return False


def _is_like_batch(facts: Facts, value: ir.Value, axis: int) -> bool:
    """Whether the axis is called a batch, or is as long as the first axis of each input where none is."""
    size = (facts[value].shape or ())[axis]
    batches = [symbol for symbol, label in facts.labels.items() if "batch" in label.lower()]
    if batches:
        return lone_atom(size) in batches
    shapes = (facts[source].shape or () for source in facts.root.inputs)
    return {shape[0] for shape in shapes if len(shape) > 1} == {size}
