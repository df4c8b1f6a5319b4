"""Restates the settings of an op that only names axes, for an operand whose axes are in another order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import axis_of, first, inputs
from onnxkit.graph import traits
from onnxkit.rewrite import Builder
from onnxkit.shapes import dims

Settings: TypeAlias = dict[str, object]
"""Attributes and inputs by name, as the builder takes them."""

_FIRST_SPATIAL_AXIS = 2


def transposed_settings(b: Builder, node: ir.Node, perm: Sequence[int]) -> Settings | None:
    """What must change for the node to give its transposed result from transposed data. None if that is not known."""
    restate = _RESTATEMENTS.get(node.op_type)
    if restate is None or not b.rank(first(node)) == b.rank(node.outputs[0]) == len(perm):
        return None
    return restate(b, node, list(perm))


def _axis(b: Builder, node: ir.Node, perm: list[int]) -> Settings | None:
    axis = axis_of(b, node, len(perm))
    return None if axis is None else {"axis": perm.index(axis)}


def _softmax(b: Builder, node: ir.Node, perm: list[int]) -> Settings | None:
    return _axis(b, node, perm) if b.opset >= 13 else None  # before that it flattened its input


def _gather(b: Builder, node: ir.Node, perm: list[int]) -> Settings | None:
    return _axis(b, node, perm) if b.rank(inputs(node)[1]) == 1 else None


def _reduction(b: Builder, node: ir.Node, perm: list[int]) -> Settings | None:
    axes = b.axes(node, len(perm))
    return {"axes": sorted(map(perm.index, axes))} if axes else None


def _slice(b: Builder, node: ir.Node, perm: list[int]) -> Settings | None:
    starts = b.sizes(node, "starts")
    axes = None if starts is None else b.axes(node, len(perm), range(len(starts)))
    if not axes:
        return None
    # All four lists have one type.
    given = b.input(node, "starts")
    dtype = None if given is None else b.dtype(given)
    return {"axes": np.array([*map(perm.index, axes)], (dtype or ir.DataType.INT64).numpy())}


def _tile(b: Builder, node: ir.Node, perm: list[int]) -> Settings | None:
    repeats = dims.static(b.sizes(node, "repeats"))
    return None if repeats is None or len(repeats) != len(perm) else {"repeats": [repeats[axis] for axis in perm]}


def _pad(b: Builder, node: ir.Node, perm: list[int]) -> Settings | None:
    """OpenCV 4 reflects and repeats only along spatial axes."""
    pads = dims.static(b.sizes(node, "pads"))
    axes = b.axes(node, len(perm), range(len(perm)))
    if pads is None or axes is None or len(pads) != 2 * len(axes):
        return None
    before, after = (dict(zip(axes, side, strict=True)) for side in (pads[: len(axes)], pads[len(axes) :]))
    is_spatial = not any(side.get(axis) for side in (before, after) for axis in perm[:_FIRST_SPATIAL_AXIS])
    if not is_spatial and b.attribute(node, "mode") != "constant":
        return None
    if b.input(node, "axes") is not None:
        return {"axes": [*map(perm.index, axes)]}
    return {"pads": [side[axis] for side in (before, after) for axis in perm]}


def _resize(b: Builder, node: ir.Node, perm: list[int]) -> Settings | None:
    """Engines resize only the spatial axes of channels-first data, so no other may change afterwards."""
    mode = b.attribute(node, "coordinate_transformation_mode")
    if b.attribute(node, "axes") is not None or mode == "tf_crop_and_resize":
        return None
    before = b.shape(first(node)) or ()
    for name, idle in (("scales", [1] * len(perm)), ("sizes", before)):
        numbers = b.array(b.input(node, name))
        if numbers is not None and numbers.shape == (len(perm),):
            is_spatial = all(numbers[axis].item() == idle[axis] for axis in perm[:_FIRST_SPATIAL_AXIS])
            return {name: numbers[perm]} if is_spatial else None
    return None


_RESTATEMENTS: dict[str, Callable[[Builder, ir.Node, list[int]], Settings | None]] = {
    **dict.fromkeys(("Concat", "ArgMax", "ArgMin", "CumSum", "LpNormalization"), _axis),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _softmax),
    **dict.fromkeys(traits.REDUCE_OPS, _reduction),
    "Gather": _gather,
    "Slice": _slice,
    "Tile": _tile,
    "Pad": _pad,
    "Resize": _resize,
}
