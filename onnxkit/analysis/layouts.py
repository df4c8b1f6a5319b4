"""Finds where an input or an output has its channels."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.analysis.origins import (
    ARITHMETIC,
    CHANNELS_FIRST,
    CHANNELS_LAST,
    COPIES,
    Place,
    is_channel_axis,
    origins,
    reshaped_axis,
)
from onnxkit.graph import constants, walk
from onnxkit.shapes.facts import Facts

IMAGE_NOTE = "onnxkit.image"
"""In the metadata of an input that `--image-input` made: the settings of that edit."""
_NOTE = "onnxkit.layout"
_KEEPS_AXES = ARITHMETIC | COPIES | {"Concat", "Slice", "Split", "Gather"}
_PICTURE_CHANNELS = (1, 3, 4)


def note_layout(port: ir.Value, layout: str) -> None:
    port.metadata_props[_NOTE] = layout


def noted_as_channels_last(port: ir.Value) -> bool | None:
    """What an earlier edit has made of the port, if one has."""
    noted = port.metadata_props.get(_NOTE)
    return None if noted is None else noted.endswith("c")


def takes_bgr(port: ir.Value) -> bool:
    """Whether `--image-input` with `bgr` made this input, in this run or an earlier one."""
    return "bgr=True" in port.metadata_props.get(IMAGE_NOTE, "")


def has_channels_last(port: ir.Value, facts: Facts | None = None) -> bool | None:
    """Whether an earlier edit or the nearest layers put the port's channels last. None if nothing says."""
    if (noted := noted_as_channels_last(port)) is not None:
        return noted
    assert port.graph is not None
    facts = facts or Facts(port.graph)
    last = len(port.shape or ()) - 1
    holds_channels = _is_read_as_channels if port.is_graph_input() else _is_made_as_channels
    is_first, is_last = holds_channels(facts, port, 1), holds_channels(facts, port, last)
    return None if is_first == is_last else is_last


def looks_channels_last(shape: ir.Shape) -> bool | None:
    """Whether a dimension's name, or a size that suits a picture, puts the channels last. None if neither says."""
    first = shape[1]
    last = shape[len(shape) - 1]
    for is_channels in (_is_named_channels, _PICTURE_CHANNELS.__contains__):
        if is_channels(first) != is_channels(last):
            return is_channels(last)
    return None


def _is_named_channels(size: int | ir.SymbolicDim) -> bool:
    label = str(size).lower()
    return label == "c" or "channel" in label


def _is_made_as_channels(facts: Facts, output: ir.Value, axis: int) -> bool:
    return any(is_channel_axis(facts, place) for place in origins(facts, Place(output, axis), ARITHMETIC))


def _is_read_as_channels(facts: Facts, port: ir.Value, port_axis: int) -> bool:
    pending = [(port, port_axis)]
    seen = set(pending)
    for value, axis in pending:
        for node, index in value.uses():
            if index == 0 and _takes_channels_on(facts, node, axis):
                return True
            later = {(result, _axis_after(facts, node, value, result, axis)) for result in node.outputs}
            fresh = [
                (result, position)
                for result, position in later
                if position is not None and (result, position) not in seen
            ]
            pending += fresh
            seen.update(fresh)
    return False


def _takes_channels_on(facts: Facts, node: ir.Node, axis: int) -> bool:
    op = walk.op_name(node)
    data = node.inputs[0]
    if op in CHANNELS_FIRST:
        return axis == 1
    has_weight = any(value is not None and constants.tensor_of(value) is not None for value in node.inputs[1:])
    return op in CHANNELS_LAST and has_weight and data is not None and axis + 1 == len(facts[data].shape or ())


def _axis_after(facts: Facts, node: ir.Node, operand: ir.Value, result: ir.Value, axis: int) -> int | None:
    op = walk.op_name(node)
    before = facts[operand].shape
    after = facts[result].shape
    if before is None or after is None:
        return None
    if op == "Transpose":
        perm = node.attributes.get_ints("perm") or range(len(before))[::-1]
        return list(perm).index(axis)
    if op in ("Reshape", "Squeeze", "Unsqueeze"):
        return reshaped_axis(before, axis, after)
    return axis if op in _KEEPS_AXES and len(before) == len(after) else None
