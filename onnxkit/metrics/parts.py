"""Takes an output apart along the Concat that made it, so that boxes in pixels do not drown their scores."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnxkit.graph import constants, edges, schemas, walk
from onnxkit.graph.tensors import Array
from onnxkit.shapes.concrete import ConcreteShapes

_KEEPING_PLACES = ("Identity", "Cast", "Clip", "Relu")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_SELECTIONS = ("Slice", "Gather", "GatherElements")
_MOST_PARTS = 16
"""More are the steps or rows of one quantity."""


def is_joined(value: ir.Value) -> bool:
    while (node := value.producer()) is not None and (source := _source(node)) is not None:
        value = source
    return node is not None and walk.op_name(node) == "Concat"


def _source(node: ir.Node) -> ir.Value | None:
    """The operand whose parts are also those of the result."""
    if (op := walk.op_name(node)) in _ARITHMETIC:
        varying = [it for it in node.inputs if it is not None and constants.tensor_of(it) is None]
        return varying[0] if len(varying) == 1 else None
    return node.inputs[0] if op in (*schemas.VIEW_OPS, *_KEEPING_PLACES, *_SELECTIONS) else None


def part_numbers(value: ir.Value, shape: tuple[int, ...], shapes: ConcreteShapes) -> Array:
    """For each element of the output, the part that it belongs to."""
    numbers = np.zeros(math.prod(shape), np.uint8)
    for number, positions in enumerate(_parts(value, np.arange(numbers.size).reshape(shape), shapes)):
        numbers[positions] = number
    return numbers.reshape(shape)


def _parts(value: ir.Value, positions: Array, shapes: ConcreteShapes) -> list[Array]:
    """`positions` says where in the output each element of the value ends up."""
    if (node := value.producer()) is None or not is_joined(value):
        return [positions.ravel()]
    operands, given = [it for it in node.inputs if it is not None], edges.attributes(node)
    if node.op_type == "Concat":
        return _joined(operands, given["axis"].as_int() if "axis" in given else 1, positions, shapes)
    source = _source(node)
    assert source is not None
    if node.op_type in _SELECTIONS:
        return _selected(node, source, positions, shapes)
    if node.op_type == "Transpose":
        positions = positions.transpose(np.argsort(given["perm"].as_ints())) if "perm" in given else positions.T
    elif node.op_type not in _KEEPING_PLACES:
        if (shape := _completed(shapes[source], positions.size)) is None:
            return [positions.ravel()]
        positions = positions.reshape(shape)
    return _parts(source, positions, shapes)


def _selected(node: ir.Node, source: ir.Value, positions: Array, shapes: ConcreteShapes) -> list[Array]:
    """Whichever rows are picked, as the best boxes are, each has all the parts."""
    given, attributes = shapes[source], edges.attributes(node)
    if not given or None in given or 0 in given:
        return [positions.ravel()]
    numbers = part_numbers(source, shape := tuple(it or 0 for it in given), shapes)
    if node.op_type == "Slice":
        axes = [axis for axis, size in enumerate(shape) if size != positions.shape[axis]]
    else:
        axes = [attributes["axis"].as_int() % len(shape) if "axis" in attributes else 0]
    row = numbers[tuple(slice(1 if axis in axes else None) for axis in range(len(shape)))]
    if (row != numbers).any():
        return [positions.ravel()]
    if (more := positions.ndim - row.ndim) != 0:
        row = row.reshape(*shape[: axes[0]], *[1] * (more + 1), *shape[axes[0] + 1 :])
    if any(size not in (1, wanted) for size, wanted in zip(row.shape, positions.shape, strict=True)):
        return [positions.ravel()]
    return [positions[np.broadcast_to(row == number, positions.shape)] for number in np.unique(row)]


def _joined(operands: list[ir.Value], axis: int, positions: Array, shapes: ConcreteShapes) -> list[Array]:
    sizes = [shape[axis] if (shape := shapes[it]) else None for it in operands]
    rest = positions.shape[axis] - sum(filter(None, sizes))
    if sizes.count(None) > 1 or rest < 0 or (rest and None not in sizes):
        return [positions.ravel()]
    pieces = np.split(positions, np.cumsum([rest if size is None else size for size in sizes])[:-1], axis)
    each = [_parts(operand, piece, shapes) for operand, piece in zip(operands, pieces, strict=True)]
    if len({len(parts) for parts in each}) == 1 and len(each[0]) > 1:  # the levels of a detector, each with its parts
        return [np.concatenate(alike) for alike in zip(*each, strict=True)]
    found = [part for parts in each for part in parts]
    return found if len(found) <= _MOST_PARTS else [positions.ravel()]


def _completed(shape: list[int | None] | None, count: int) -> list[int] | None:
    if shape is None or shape.count(None) > 1 or not (known := math.prod(it for it in shape if it is not None)):
        return None
    full = [count // known if size is None else size for size in shape]
    return full if math.prod(full) == count else None
