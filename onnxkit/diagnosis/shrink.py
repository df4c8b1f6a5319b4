"""Makes the tensors of a failing part smaller, for as long as it still fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.diagnosis.specimen import Specimen
from onnxkit.graph import constants, edges, tensors, walk
from onnxkit.graph.tensors import Array, Tensor
from onnxkit.io.copy import copy
from onnxkit.shapes.annotate import describe, forget_shapes
from onnxkit.shapes.facts import Facts

SMALL_ENOUGH = 4
_SIZE_ATTRIBUTES = ("K", "N", "group", "hidden_size", "kv_num_heads", "num_groups", "num_heads", "q_num_heads", "split")
_LONGEST_SETTING = 16

Resizing = Mapping[int, int]
"""For some sizes a smaller one. Equal sizes change together, since ops mostly need them equal."""


def shrunk(specimen: Specimen, still_fails: Callable[[Specimen], bool]) -> Specimen:
    def attempt(resizing: Resizing) -> Specimen | None:
        smaller = _resized(specimen, resizing)
        is_valid = specimen.expected is None or _empty_outputs(smaller) == _empty_outputs(specimen)
        return smaller if is_valid and still_fails(smaller) else None

    if (sizes := _sizes_in(specimen)) and (smallest := attempt(dict.fromkeys(sizes, SMALL_ENOUGH))):
        return smallest
    settled: set[int] = set()
    while sizes := _sizes_in(specimen) - settled:
        smaller = next(filter(None, map(attempt, _resizings(max(sizes), _sizes_in(specimen)))), None)
        if smaller is None:
            settled.add(max(sizes))
        else:
            specimen = smaller
    return specimen


def _empty_outputs(specimen: Specimen) -> set[str] | None:
    """None if it does not run."""
    outputs = specimen.expected
    return None if outputs is None else {name for name, data in outputs.items() if getattr(data, "size", 1) == 0}


def _resizings(size: int, sizes: set[int]) -> Iterator[Resizing]:
    """The size alone, and then with its multiples, such as the width that a Reshape splits into heads."""
    smaller = SMALL_ENOUGH
    while smaller < size:
        yield {size: smaller}
        if size % smaller == 0 and len(multiples := [other for other in sizes if other % size == 0]) > 1:
            yield {other: other // size * smaller for other in multiples}
        smaller *= 2


def _sizes_in(specimen: Specimen) -> set[int]:
    shapes = [np.shape(data) for data in specimen.feed.values() if isinstance(data, np.ndarray)]
    for tensor in _stored(specimen.model).values():
        shapes.append(tuple(tensor.numpy().ravel().tolist()) if _lists_sizes(tensor) else tensors.shape_of(tensor))
    longest = max((max(np.shape(data), default=0) for data in specimen.feed.values()), default=0)
    return {size for shape in shapes for size in shape if SMALL_ENOUGH < size < max(longest + 1, 1 << 24)}


def _stored(model: ir.Model) -> dict[ir.Value, Tensor]:
    values = (value for graph in walk.graphs(model.graph) for value in graph.initializers.values())
    return {value: value.const_value for value in values if value.const_value is not None}


def _lists_sizes(tensor: Tensor) -> bool:
    """Whether the tensor may be a setting, such as the target of a Reshape."""
    return tensor.dtype == ir.DataType.INT64 and len(tensor.shape) < 2 and tensor.size <= _LONGEST_SETTING


def _resized(specimen: Specimen, resizing: Resizing) -> Specimen:
    model = copy(specimen.model)
    constants.lift_constant_nodes(model.graph)
    forget_shapes(model.graph)
    for value, tensor in _stored(model).items():
        if _lists_sizes(tensor):
            array = np.array([resizing.get(size, size) for size in tensor.numpy().ravel().tolist()], np.int64)
            array = array.reshape(tensors.shape_of(tensor))
        else:
            array = _cropped(tensor.numpy(), resizing)
        value.const_value, value.shape = tensors.from_array(array), ir.Shape(array.shape)
    for node in walk.nodes(model.graph):
        _resize_attributes(node, resizing)
    for graph in walk.graphs(model.graph):
        for port in graph.inputs:
            if port.shape is not None:
                port.shape = ir.Shape(
                    [resizing.get(size, size) if isinstance(size, int) else size for size in port.shape]
                )
        for port in (port for port in graph.outputs if port.producer() is not None):
            port.shape = None
    describe(Facts(model.graph), list(model.graph.outputs))
    feed = {name: _cropped(data, resizing) for name, data in specimen.feed.items()}
    return Specimen(model, feed, specimen.runtime, specimen.has_real_data)


def _resize_attributes(node: ir.Node, resizing: Resizing) -> None:
    for name, attribute in list(edges.attributes(node).items()):
        if name in _SIZE_ATTRIBUTES and attribute.type == ir.AttributeType.INT:
            node.attributes.add(ir.AttrInt64(name, resizing.get(attribute.value, attribute.value)))
        elif name in _SIZE_ATTRIBUTES and attribute.type == ir.AttributeType.INTS:
            node.attributes.add(ir.AttrInt64s(name, [resizing.get(size, size) for size in attribute.value]))


def _cropped(data: Any, resizing: Resizing) -> Any:
    """The window round the element of the largest magnitude, which is the likeliest to matter."""
    if not isinstance(data, np.ndarray) or not data.size:
        return data
    peak = np.unravel_index(_magnitudes(data).argmax(), data.shape)
    window = []
    for size, place in zip(data.shape, peak, strict=True):
        kept = resizing.get(size, size)
        start = min(int(place), size - kept)
        window.append(slice(start, start + kept))
    cropped = np.array(data[tuple(window)], order="C")
    if cropped.dtype in (np.int32, np.int64):  # indices must stay within an axis that has shrunk
        limit = min((size for size in resizing if size > data.max()), default=None)
        return cropped if limit is None else np.asarray(np.fmod(cropped, resizing[limit]))
    return cropped


def _magnitudes(data: Array) -> Array:
    return np.abs(data) if data.dtype.kind == "f" else np.zeros(1)
