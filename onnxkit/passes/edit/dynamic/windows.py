"""Mends the pools and the padding along a freed axis."""

from __future__ import annotations

from math import prod

import onnx_ir as ir

from onnxkit.analysis.operands import first
from onnxkit.graph import edges
from onnxkit.graph.tensors import shape_of
from onnxkit.passes.edit.dynamic.evidence import constant_behind
from onnxkit.passes.edit.dynamic.formulas import SizeFit, remainder_fits
from onnxkit.passes.edit.dynamic.reader import Number, SizeReader
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import Dim

POOLS = {"MaxPool": "ReduceMax", "AveragePool": "ReduceMean", "LpPool": None}
"""The pools, each with the op that reduces a window in the same way."""
_WIDEST_BORDER = 4
_WIDEST_PYRAMID = 13
"""Detectors pool with padded kernels of up to this size, however small the map is."""


def mend_pool(reader: SizeReader, node: ir.Node) -> None:
    """A kernel that follows the size belongs to a pool with a fixed number of windows."""
    evidence = reader.evidence
    sizes = reader.shape(first(node))[2:]
    kernels = evidence.arguments(node, "kernel_shape")
    if all(len(set(kernel)) == 1 for kernel in kernels) and mend_same_padding(reader, node):
        return
    strides = evidence.arguments(node, "strides", [1] * len(sizes))
    pads = evidence.arguments(node, "pads", [0] * 2 * len(sizes))
    counts: dict[int, int] = {}
    for index, size in enumerate(sizes):
        kernel = kernels[index]
        stride = strides[index]
        lengths = evidence.values(size)[: len(kernels[index])]
        is_padded = any(pads[index] + pads[index + len(sizes)]) or reader.b.attribute(node, "auto_pad", "").startswith(
            "SAME"
        )
        windows = {_tiles(*numbers) for numbers in zip(lengths, kernel, stride, strict=True)}
        count = windows.pop() if len(windows) == 1 and not is_padded else None
        if len(set(kernel)) > 1 or len(set(stride)) > 1:
            counts[index + 2] = count or reader.refuse_numbers(node, "kernel", kernel)
        elif evidence.is_free(size) and not evidence.varies([size], len(kernel)):
            is_wide = kernel[0] >= max(lengths[0], _WIDEST_PYRAMID + 1)
            if count == 1:
                counts[index + 2] = 1
                reader.doubts.add(node, f"has a kernel of {kernel[0]}, which is taken to be the whole axis")
            elif (is_padded and is_wide) or (
                not is_padded and _may_be_adaptive(reader, node, kernel[0], stride[0], count)
            ):
                reader.doubts.add(node, f"has a kernel of {kernel[0]}, which is kept, but may follow from the size")
    if counts:
        _pool_to_counts(reader, node, counts)


def _tiles(length: int, kernel: int, stride: int) -> int | None:
    """How many windows there are, if they cover the axis with no gap and no overlap."""
    if kernel == length:
        return 1
    return length // kernel if kernel == stride and length % kernel == 0 else None


def _may_be_adaptive(reader: SizeReader, node: ir.Node, kernel: int, stride: int, count: int | None) -> bool:
    """Whether an exporter may have worked this pool out from a number of windows. Halving is too common to doubt."""
    if kernel == 1:
        return stride == 1 and prod(reader.b.attribute(node, "kernel_shape")) == 1
    if reader.rewriter.model.producer_name == "pytorch" and "pads" not in node.attributes:
        return True  # torch writes them for every other pool
    return kernel > 3 or (kernel == 3 and count is not None)


def _pool_to_counts(reader: SizeReader, node: ir.Node, counts: dict[int, int]) -> None:
    """Pools are separable: these axes are reduced in so many windows each, and the others are pooled as before."""
    b = reader.b
    value = first(node)
    reduction = POOLS[node.op_type]
    if node.op_type == "LpPool":
        reduction = {1: "ReduceL1", 2: "ReduceL2"}.get(b.attribute(node, "p"))
    if reduction is None or any(result.name and edges.is_read(result) for result in node.outputs[1:]):
        raise UnbuildableError("its kernel follows the size, and no reduction gives its results")
    if node.op_type != "LpPool" and [*counts.values()] == [1] * (len(reader.shape(value)) - 2):
        reader.substitute(node, getattr(b, f"Global{node.op_type}")(value))
        return
    for axis, count in counts.items():
        shape = reader.shape(value)
        if count == 1:
            value = getattr(b, reduction)(value, axes=[axis], keepdims=1)
            continue
        split = (*shape[:axis], count, dims.floor_divide(shape[axis], count), *shape[axis + 1 :])
        value = getattr(b, reduction)(reader.reshaped(value, split), axes=[axis + 1], keepdims=0)
    rank = len(reader.shape(value))
    rest = {
        name: [
            1 if axis in counts else number for axis, number in enumerate(b.attribute(node, name, [1] * (rank - 2)), 2)
        ]
        for name in ("kernel_shape", "strides")
    }
    if any(number > 1 for numbers in rest.values() for number in numbers):
        value = b.like(node, value, **rest)
    reader.substitute(node, value)


def mend_same_padding(reader: SizeReader, node: ir.Node) -> bool:
    """A strided window with more padding behind than before is TensorFlow's SAME, worked out for one size.

    Returns whether the exports have shown that it is.
    """
    b = reader.b
    evidence = reader.evidence
    sizes = reader.shape(first(node))[2:]
    pads = evidence.arguments(node, "pads", [0] * 2 * len(sizes))
    if any(len(set(values)) > 1 for values in pads):
        reader.rewriter.set_attributes(node, ir.AttrString("auto_pad", "SAME_UPPER"), without=["pads"])
        return True
    strides = b.attribute(node, "strides", [1] * len(sizes))
    for index, (size, stride) in enumerate(zip(sizes, strides, strict=False)):
        before = pads[index][0]
        behind = pads[index + len(sizes)][0]
        remainders = {length % stride for length in evidence.values(size)[: len(pads[index])]}
        if evidence.is_free(size) and stride > 1 and behind == before + 1 and len(remainders) == 1:
            kept = f"which is kept, but may hold only where {stride} divides the size as it did"
            reader.doubts.add(node, f"pads by {before} and {behind}, {kept}", [0, _remainder(reader, size, stride)])
    return False


def _remainder(reader: SizeReader, size: Dim, step: int) -> Dim:
    """A formula that is 0 wherever the size leaves the same remainder as it did in the export."""
    return size - dims.floor_divide(size, step) * step - reader.evidence.was(size) % step


def mend_pad(reader: SizeReader, node: ir.Node) -> None:
    b = reader.b
    evidence = reader.evidence
    shape = reader.shape(first(node))
    axes = b.axes(node, len(shape), range(len(shape)))
    given = b.sizes(node, "pads")
    if axes is None or given is None or len(given) != 2 * len(axes):
        return
    entries = evidence.arguments(node, "pads")
    pads = list(given)
    result = list(shape)
    is_idle = not any(values[0] for values in entries)
    for index, axis in enumerate(axes):
        size = shape[axis]
        sides = (index, index + len(axes))
        before, behind = (entries[side][0] for side in sides)
        reach, stride = _window_after(reader, node, axis)
        is_for_window = before + behind == reach and (stride == 1 or before >= behind)
        is_sure = is_for_window or (not is_idle and _is_border(reader, node, before, behind))
        for side in sides:
            if isinstance(given[side], int):
                values = entries[side]
                is_open = values[0] != 0 or (is_idle and side != index) or (stride == 2 and side == index)
                is_doubtful = evidence.is_free(size) and not is_sure and is_open
                further = _padding_fits(reader, values, size, stride == 2 and side == index)
                pads[side] = reader.read(node, Number("padding", values, size, None, is_doubtful, further))
        result[axis] = size + pads[index] + pads[index + len(axes)]
    reader.set_sizes(node, "pads", dict(enumerate(pads)))
    if all(evidence.was(size) > 0 for size in result):
        reader.known(reader.results[0], result)


def _padding_fits(reader: SizeReader, values: list[int], size: Dim, is_before_halving: bool) -> list[SizeFit]:
    """Padding to a multiple, and the front of TensorFlow's SAME, which is one more for an odd size."""
    evidence = reader.evidence
    if not evidence.is_plain(size) or len(values) == 1:
        return []
    same = _remainder(reader, size, 2) + values[0]
    if is_before_halving and evidence.values(same) == values:
        return [SizeFit(same, 0)]
    return list(remainder_fits(values, size, evidence.values(size)))


def _is_border(reader: SizeReader, node: ir.Node, before: int, behind: int) -> bool:
    """Whether the padding is a frame or a shift, and so does not make up a size."""
    is_filled = reader.b.attribute(node, "mode") == "constant"
    if before == behind:
        return 0 <= before <= _WIDEST_BORDER or not is_filled
    return is_filled and behind == 0 and 0 < before <= 2


def _window_after(reader: SizeReader, pad: ir.Node, axis: int) -> tuple[int | None, int]:
    """How much a Conv or a pool that reads the result takes off this axis, and its stride."""
    b = reader.b
    if axis >= 2:
        for window in b.all_readers(pad.outputs[0]):
            kernel = b.attribute(window, "kernel_shape")
            if window.op_type == "Conv" and (weight := constant_behind(window.inputs[1])) is not None:
                kernel = shape_of(weight)[2:]
            if kernel:
                dilations, strides = (b.attribute(window, name, [1] * len(kernel)) for name in ("dilations", "strides"))
                return (kernel[axis - 2] - 1) * dilations[axis - 2], strides[axis - 2]
    return None, 1
