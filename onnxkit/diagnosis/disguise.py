"""Takes out of a failing part what would give its model away, wherever the fault survives that."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import compress

import numpy as np
import onnx_ir as ir

from onnxkit.diagnosis.shrink import shrunk
from onnxkit.diagnosis.specimen import Specimen
from onnxkit.engines.session import Feed
from onnxkit.graph import constants, edges, walk
from onnxkit.graph.names import rename_at_once
from onnxkit.graph.sparse import dense
from onnxkit.graph.tensors import Array, Tensor, from_array
from onnxkit.io.copy import copy
from onnxkit.rewrite.inlining import inline_all

_MOST_IN_A_SETTING = 8
"""A constant of no more numbers is taken for a setting, such as an epsilon or the scales of a Resize."""


@dataclass(frozen=True)
class Reproducer:
    """A small model that still shows a fault, and what is left in it of the original."""

    specimen: Specimen
    real_weights: list[str]
    real_inputs: list[str]
    settings: list[str]
    has_real_names: bool


@dataclass(frozen=True)
class _StoredTensor:
    """A tensor that the model stores, as an initializer or as an attribute of a node."""

    tensor: Tensor
    value: ir.Value
    """The initializer, or the node's result."""
    attribute: str | None = None

    def put(self, tensor: Tensor) -> None:
        if (node := self.value.producer()) is None or self.attribute is None:
            self.value.const_value = tensor
            return
        del node.attributes[self.attribute]
        node.attributes.add(ir.AttrTensor(self.attribute.removeprefix("sparse_"), tensor))


def reproducer(part: Specimen, still_fails: Callable[[Specimen], bool]) -> Reproducer:
    """Numbers are made up before the tensors shrink, or a short piece of a weight would pass for a setting."""
    specimen = _with_model(part, copy(part.model))
    if inline_all(inlined := copy(part.model)) and still_fails(_with_model(part, inlined)):
        specimen = _with_model(part, inlined)
    constants.lift_constant_nodes(specimen.model.graph)
    # Names may repeat between bodies and will change, so a weight goes by its place.
    sizes = [weight.tensor.size for weight in _weights(specimen.model)]
    settings = [place for place, size in enumerate(sizes) if size <= _MOST_IN_A_SETTING]
    real: list[int | str] = [*(place for place in range(len(sizes)) if place not in settings), *specimen.feed]

    for chosen in [real, *([each] for each in real if len(real) > 1)]:
        if not real:
            break
        made_up = _with_made_up(specimen, chosen)
        if (specimen.expected is None or made_up.expected is not None) and still_fails(made_up):
            specimen, real = made_up, [each for each in real if each not in chosen]
    has_sparse_weight = any(weight.attribute == "sparse_value" for weight in _weights(specimen.model))
    specimen = specimen if has_sparse_weight else shrunk(specimen, still_fails)

    is_real_input = [name in real for name in specimen.feed]
    has_real_names = not still_fails(renamed := _with_plain_names(specimen))
    specimen = specimen if has_real_names else renamed
    names = [weight.value.name or "" for weight in _weights(specimen.model)]
    return Reproducer(
        specimen,
        [name for place, name in enumerate(names) if place in real],
        list(compress(specimen.feed, is_real_input)),
        [names[place] for place in settings],
        has_real_names,
    )


def _with_model(specimen: Specimen, model: ir.Model, feed: Feed | None = None) -> Specimen:
    return Specimen(model, specimen.feed if feed is None else feed, specimen.runtime, specimen.has_real_data)


def _weights(model: ir.Model) -> list[_StoredTensor]:
    """In an order that does not depend on names. Those of bodies and functions count too."""
    read = (value for node in walk.model_nodes(model) for value in node.inputs if value is not None)
    owned = (value for graph in walk.model_graphs(model) for value in graph.initializers.values())
    stored = dict.fromkeys(value for value in (*read, *owned) if value.producer() is None)
    found = [_StoredTensor(value.const_value, value) for value in stored if value.const_value is not None]
    for node in walk.model_nodes(model):
        for name, attribute in edges.attributes(node).items():
            if attribute.type == ir.AttributeType.TENSOR and attribute.value is not None:
                found.append(_StoredTensor(attribute.value, node.outputs[0], name))
            elif attribute.type == ir.AttributeType.SPARSE_TENSOR and attribute.value is not None:
                found.append(_StoredTensor(dense(attribute.value), node.outputs[0], name))
    return found


def _with_made_up(specimen: Specimen, chosen: Collection[int | str]) -> Specimen:
    """`chosen` holds places of weights, and names of inputs."""
    model, rng = copy(specimen.model), np.random.default_rng(0)
    for place, weight in enumerate(_weights(model)):
        if place in chosen:
            weight.put(from_array(_like(weight.tensor.numpy(), rng)))
    feed = {name: _made_up(data, rng) if name in chosen else data for name, data in specimen.feed.items()}
    return _with_model(specimen, model, feed)


def _made_up(data: object, rng: np.random.Generator) -> object:
    if isinstance(data, list):
        return [_made_up(member, rng) for member in data]
    return _like(data, rng) if isinstance(data, np.ndarray) else data


def _like(array: Array, rng: np.random.Generator) -> Array:
    """Random numbers in about the same range. NaN and infinity stay where they are, as a mask has them."""
    if array.dtype.kind in "OUS":
        return np.full(array.shape, "text", array.dtype)
    if not array.size:
        return array
    numbers = array.astype(np.float64)
    is_finite = np.isfinite(numbers)
    low, high = numbers.min(initial=np.inf, where=is_finite), numbers.max(initial=-np.inf, where=is_finite)
    if not is_finite.any():
        return array
    if low == high and abs(low) not in (0, 1):  # one number would be its own range
        low, high = sorted([low / 2, low])
    if not ir.DataType.from_numpy(array.dtype).is_floating_point():
        return np.asarray(np.rint(rng.uniform(low, high, array.shape))).astype(array.dtype)
    low, high = np.clip([float(f"{bound:.1e}") for bound in (low, high)], low, high) if low < high else (low, high)
    drawn = low / 2 + high / 2 + (high / 2 - low / 2) * rng.uniform(-1, 1, array.shape)
    return np.where(is_finite, drawn, numbers).astype(array.dtype)


def _with_plain_names(specimen: Specimen) -> Specimen:
    """A copy without the original's names, notes and unused imports."""
    model, labels = copy(specimen.model), dict[str, str]()
    ports = {port.name: port for port in model.graph.inputs}
    values = [value for graph in walk.model_graphs(model) for value in walk.own_values(graph) if value.name]
    rename_at_once({value: f"{_role(value)}{number}" for number, value in enumerate(values)})
    for value in values:
        if value.shape is not None:
            sizes = (size if isinstance(size, int) else size.value for size in value.shape)
            value.shape = ir.Shape(
                [labels.setdefault(size, f"n{len(labels)}") if isinstance(size, str) else size for size in sizes]
            )
    for weight in _weights(model):
        weight.put(from_array(weight.tensor.numpy()))  # which has no name or notes of its own

    nodes, graphs = list(walk.model_nodes(model)), list(walk.model_graphs(model))
    for number, node in enumerate(nodes):
        node.name = f"{node.op_type}{number}"
    for graph in graphs:
        graph.name = "graph"
    for root in walk.roots(model):
        for domain in root.opset_imports.keys() - {"", *(node.domain for node in nodes)}:
            del root.opset_imports[domain]
    holders: list[ir.Value | ir.Node | ir.Graph] = [*values, *nodes, *graphs]
    for holder in holders:
        holder.doc_string = None
        holder.metadata_props.clear()
    return _with_model(specimen, model, {ports[name].name or "": data for name, data in specimen.feed.items()})


def _role(value: ir.Value) -> str:
    return "w" if value.const_value is not None else "x" if value.is_graph_input() else "t"
