"""Mends the nodes that are told the size of their result."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxkit.analysis.operands import first
from onnxkit.passes.edit.dynamic.evidence import constant_behind
from onnxkit.passes.edit.dynamic.reader import Number, SizeReader
from onnxkit.passes.edit.dynamic.walker import built
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import Dim, symbols

TARGETS = {"Expand": "shape", "Tile": "repeats", "ConstantOfShape": "input", "AffineGrid": "size"}
TARGETS |= {"Col2Im": "image_shape", "CenterCropPad": "shape", "MaxUnpool": "output_shape"}
"""By op, the input that lists sizes."""


def mend_target(reader: SizeReader, node: ir.Node) -> None:
    """One export's number stays for now: if the result meets a free axis, it is rebuilt from there."""
    b, evidence, name = reader.b, reader.evidence, TARGETS[node.op_type]
    given = b.sizes(node, name) or ()
    source = (b.shape(first(node)) or ()) if node.op_type == "Expand" else ()
    entries: dict[int, Dim] = {}
    for index, values in enumerate(evidence.arguments(node, name)):
        if not isinstance(given[index], int):
            continue
        had = source[index - len(given)] if len(given) - index <= len(source) else 1
        if evidence.is_free(had) and values == evidence.values(had)[: len(values)]:
            entries[index] = 1
        elif len(set(values)) > 1:
            entries[index] = reader.read(node, Number("size", values))
        elif had == 1 and not makes_sizes(reader, node):
            _doubt_if_kept(reader, node, "size", values)
    if entries:
        reader.set_sizes(node, name, entries)


def makes_sizes(reader: SizeReader, node: ir.Node) -> bool:
    """Whether the result is a short list of integers, as exporters build the targets of other nodes."""
    fill = reader.b.attribute(node, "value") if node.op_type == "ConstantOfShape" else None
    shape = dims.static(reader.old[node.outputs[0]].shape) or ()
    return fill is not None and fill.dtype == ir.DataType.INT64 and len(shape) == 1 and shape[0] <= 8


def mend_trip_count(reader: SizeReader, loop: ir.Node) -> None:
    if constant_behind(loop.inputs[0]) is not None and not reader.mend_numbers(loop, 0):
        for values in reader.evidence.elements(loop, 0):
            _doubt_if_kept(reader, loop, "trip count", values)


def mend_depth(reader: SizeReader, one_hot: ir.Node) -> None:
    if constant_behind(one_hot.inputs[1]) is not None:
        for values in reader.evidence.elements(one_hot, 1):
            _doubt_if_kept(reader, one_hot, "depth", values)


def mend_range(reader: SizeReader, node: ir.Node) -> None:
    for position, operand in enumerate(node.inputs):
        elements = operand and reader.b.elements(operand)
        if operand is None or not elements or not isinstance(elements[0], int):
            continue
        (values,) = reader.evidence.elements(node, position)
        if len(set(values)) > 1:
            reader.set_entries(node, position, operand, {0: reader.read(node, Number("bound", values))})
    bounds = [reader.evidence.elements(node, position) for position in range(2)]
    lengths = dims.static(reader.as_inferred(node))
    if lengths and all(bounds):
        for values in ([lengths[0]] * len(bounds[1][0]), bounds[1][0]):
            _doubt_if_kept(reader, node, "length", values)


def _doubt_if_kept(reader: SizeReader, node: ir.Node, what: str, values: list[int]) -> None:
    evidence = reader.evidence
    alike = [size for size in evidence.seen_as(values[0]) if len(set(evidence.values(size)[: len(values)])) == 1]
    if values[0] > 1 and alike:
        text = f"has the {what} {values[0]}, which is kept, but may be {reader.doubts.spelled(alike[0])}"
        reader.doubts.add(node, text, lapses=True)


def mend_resize(reader: SizeReader, node: ir.Node) -> None:
    """Have a Resize follow the size of another tensor that had its target, as in a skip connection."""
    b = reader.b
    evidence = reader.evidence
    shape = reader.shape(first(node))
    axes = b.axes(node, len(shape), range(len(shape))) or []
    given = b.sizes(node, "sizes")
    if not given:
        _doubt_scales(reader, node, axes)
        return
    entries: dict[int, Dim] = {}
    for index, (axis, values) in enumerate(zip(axes, evidence.arguments(node, "sizes"), strict=False)):
        size, target = shape[axis], values[0]
        if not isinstance(given[index], int) or (size == target and len(set(values)) == 1):
            continue
        alike = evidence.seen_as(target, size, axis - len(shape))
        if evidence.is_free(size):
            alike = [other for other in alike if symbols(other) == symbols(size)]
        is_kept = evidence.is_free(size) and evidence.was(size) == target
        if is_kept and not _resizes_nothing(reader, node, axes) and len(values) == 1:
            entries[index] = size
            continue
        # A small map is likelier to be enlarged by a factor, and an input to be brought to a fixed size.
        is_multiple = evidence.is_free(size) and target % evidence.was(size) == 0 and size not in evidence.input_sizes()
        likeliest = alike[0] if alike else size * (target // evidence.was(size)) if is_multiple else None
        is_doubtful = evidence.is_free(size) or bool(alike)
        entries[index] = reader.read(node, Number("size", values, size, likeliest, is_doubtful, result_axis=axis))
    reader.set_sizes(node, "sizes", entries)
    result = list(shape)
    for axis, size in zip(axes, built(b.sizes(node, "sizes")), strict=False):
        result[axis] = size
    if b.attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch" and entries:
        reader.known(reader.results[0], result)


def _resizes_nothing(reader: SizeReader, node: ir.Node, axes: list[int]) -> bool:
    shape = reader.shape(first(node))
    targets = reader.evidence.arguments(node, "sizes")
    return all(reader.evidence.was(shape[axis]) == values[0] for axis, values in zip(axes, targets, strict=False))


def _doubt_scales(reader: SizeReader, node: ir.Node, axes: list[int]) -> None:
    """Converters from other frameworks turn a size into a scale. A round one is taken at its word."""
    b = reader.b
    shape = reader.shape(first(node))
    if (operand := b.input(node, "scales")) is not None and reader.mend_numbers(node, node.inputs.index(operand)):
        return
    scales = b.attribute(node, "scales") or ()
    for axis, scale in zip(axes, scales, strict=False):
        is_round = scale > 0 and (scale in (1.5, 3) or math.log2(scale).is_integer())
        if reader.evidence.is_free(shape[axis]) and not is_round and not reader.is_shown(node, [shape[axis]]):
            reader.doubts.add(node, f"has the scale {scale:.6g}, which is kept, but may follow from the size")
