"""What pre-processing leaves before the first layer goes into it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.affine import as_affine
from onnxkit.analysis.operands import axis_of, first, inputs
from onnxkit.analysis.rounding import regroups
from onnxkit.analysis.slices import slice_windows
from onnxkit.graph import tensors, traits
from onnxkit.rewrite import Builder, Replacement, op, rule
from onnxkit.shapes.polynomial import Dim

_KEEPS_RANGE = (*traits.VIEW_OPS, "Slice", "Gather", "Resize")
_LARGEST_PIXEL_SHIFT = 256
_LONGEST_PATH = 8


@rule(lambda data, indices, rest, cast: op.Gather(data, op.shared(op.Cast(indices, attributes=cast)), attributes=rest))
def gather_by_int32(b: Builder, data: ir.Value, indices: ir.Value) -> Replacement:
    """Gather takes int32 indices as they are, without their Cast to int64."""
    return b.like(b.node, data, indices) if b.dtype(indices) == ir.DataType.INT32 else None


@rule("Conv", late=True)
@regroups
def fold_channel_order(b: Builder, node: ir.Node) -> Replacement:
    """A Gather that only reorders the channels, as from BGR to RGB, goes into the weights of a plain Conv."""
    gather = b.sole_producer(node.inputs[0], "Gather")
    tensor = b.tensor(node.inputs[1])
    if gather is None or tensor is None or b.attribute(node, "group") != 1:
        return None
    order = b.array(gather.inputs[1])
    shape = tensors.shape_of(tensor)
    source = b.shape(first(gather))
    if order is None or source is None or axis_of(b, gather, len(source)) != 1 or source[1] != shape[1]:
        return None
    if order.ndim != 1 or sorted(order) != list(range(shape[1])) or not b.affords(tensor.nbytes, [node.inputs[1]]):
        return None
    weight = tensors.derived(lambda array: array[:, np.argsort(order)], [tensor], tensor.dtype, shape)
    return b.like(node, first(gather), b.constant(weight), *node.inputs[2:])


@rule("Conv", late=True)
@regroups
def fold_focus(b: Builder, node: ir.Node) -> Replacement:
    """YOLO's four Slices of every second pixel, joined along the channels, go into a Conv of twice the size and stride.

    Only for a target without SpaceToDepth, which onnxruntime makes of those Slices as it loads the model.
    """
    join, tensor = b.sole_producer(node.inputs[0], "Concat"), b.tensor(node.inputs[1])
    if join is None or tensor is None or b.runs("SpaceToDepth", tensor.dtype) or axis_of(b, join, 4) != 1:
        return None
    phases = [_phase(b, value) for value in inputs(join)]
    if phases[0] is None:
        return None
    image = phases[0][0]
    corners = [(image, row, column) for row in (0, 1) for column in (0, 1)]
    is_plain = b.attribute(node, "group") == 1 and set(b.attribute(node, "dilations", [1])) == {1}
    if len(phases) != 4 or set(phases) != set(corners) or not is_plain or b.attribute(node, "auto_pad") != "NOTSET":
        return None
    filters, channels, height, width = tensors.shape_of(tensor)
    order, shape = [phases.index(corner) for corner in corners], (filters, channels // 4, 2 * height, 2 * width)

    def interleaved(array: tensors.Array) -> tensors.Array:
        by_corner = array.reshape(filters, 4, -1)[:, order].reshape(filters, 2, 2, -1, height, width)
        return by_corner.transpose(0, 3, 4, 1, 5, 2)

    return b.like(
        node,
        image,
        b.constant(tensors.derived(interleaved, [tensor], tensor.dtype, shape)),
        *node.inputs[2:],
        kernel_shape=list(shape[2:]),
        strides=[2 * stride for stride in b.attribute(node, "strides", [1, 1])],
        pads=[2 * pad for pad in b.attribute(node, "pads", [0] * 4)],
    )


def _phase(b: Builder, value: ir.Value) -> tuple[ir.Value, Dim, Dim] | None:
    """The image of which Slices take every second row and column, with the first row and column that they take."""
    starts: dict[int, Dim] = {}
    while len(starts) < 2 and (cut := b.producer(value, "Slice")) is not None:
        value, windows = first(cut), slice_windows(b, cut)
        if windows is None or (shape := b.shape(value)) is None or len(shape) != 4:
            return None
        for axis, taken in windows.items():
            if axis in starts or taken.step != 2 or taken.length * 2 != shape[axis]:
                return None
            starts[axis] = taken.first
    return (value, starts[2], starts[3]) if starts.keys() == {2, 3} else None


@rule("Conv", late=True)
@regroups
def fold_pixel_shift(b: Builder, node: ir.Node) -> Replacement:
    """A mean that is taken off 8-bit pixels goes into the bias of a plain Conv, if that does not pad.

    Padding would stand for the mean after the fold, and for zero before it.
    """
    affine = as_affine(b, b.sole_producer(node.inputs[0], "Add", "Sub"))
    weight = b.tensor(node.inputs[1])
    if affine is None or affine.shift is None or affine.scale is not None or weight is None:
        return None
    is_padded = any(b.attribute(node, "pads", ())) or b.attribute(node, "auto_pad") not in ("NOTSET", "VALID")
    if is_padded or b.attribute(node, "group") != 1 or np.abs(affine.shift).max() > _LARGEST_PIXEL_SHIFT:
        return None
    shape = tensors.shape_of(weight)
    given = b.input(node, "B")
    vectors = affine.along(1, len(shape), shape[1])
    bias = np.zeros(()) if given is None else b.array(given)
    if vectors is None or vectors[1] is None or bias is None or not _are_pixels(b, affine.value):
        return None
    shift = weight.numpy().reshape(*shape[:2], -1).sum(2, np.float64) @ vectors[1]
    return b.like(node, affine.value, node.inputs[1], b.constant(bias + shift, weight.dtype))


def _are_pixels(b: Builder, value: ir.Value) -> bool:
    for _ in range(_LONGEST_PATH):
        if (node := b.producer(value, "Cast", *_KEEPS_RANGE)) is None:
            return False
        if b.dtype(value := first(node)) == ir.DataType.UINT8:
            return True
    return False
