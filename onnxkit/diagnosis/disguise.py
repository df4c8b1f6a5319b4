"""Takes out of a failing part what would give its model away, wherever the fault survives that."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkit.diagnosis.shrink import shrunk
from onnxkit.diagnosis.specimen import Specimen
from onnxkit.graph import constants, walk
from onnxkit.graph.names import rename_at_once
from onnxkit.graph.tensors import Array
from onnxkit.io.copy import copy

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


def reproducer(part: Specimen, still_fails: Callable[[Specimen], bool]) -> Reproducer:
    """Numbers are made up before the tensors shrink, or a short piece of a weight would pass for a setting."""
    model = copy(part.model)
    constants.lift_constant_nodes(model.graph)
    specimen = Specimen(model, part.feed, part.runtime, part.has_real_data)
    stored = _stored(model)
    settings = [name for name, value in stored.items() if _is_setting(value)]
    real = [*(name for name in stored if name not in settings), *specimen.feed]

    for names in [real, *([name] for name in real if len(real) > 1)]:
        made_up = _with_made_up(specimen, names)
        is_valid = specimen.expected is None or made_up.expected is not None
        if real and is_valid and still_fails(made_up):
            specimen, real = made_up, [name for name in real if name not in names]
        if not real:
            break
    specimen = shrunk(specimen, still_fails)

    renamed, new_names = _with_plain_names(specimen)
    has_real_names = not still_fails(renamed)
    if has_real_names:
        renamed, new_names = specimen, {}

    def named(names: Collection[str]) -> list[str]:
        return [new_names.get(name, name) for name in names]

    weights, inputs = [name for name in real if name in stored], [name for name in real if name not in stored]
    return Reproducer(renamed, named(weights), named(inputs), named(settings), has_real_names)


def _stored(model: ir.Model) -> dict[str, ir.Value]:
    return {name: value for graph in walk.graphs(model.graph) for name, value in graph.initializers.items()}


def _is_setting(value: ir.Value) -> bool:
    return value.const_value is None or value.const_value.size <= _MOST_IN_A_SETTING


def _with_made_up(specimen: Specimen, names: Collection[str]) -> Specimen:
    model, rng = copy(specimen.model), np.random.default_rng(0)
    for name, value in _stored(model).items():
        if name in names and (tensor := value.const_value) is not None:
            value.const_value = ir.Tensor(_like(tensor.numpy(), rng), tensor.dtype, name=name)
    feed = {name: _made_up(data, rng) if name in names else data for name, data in specimen.feed.items()}
    return Specimen(model, feed, specimen.runtime, specimen.has_real_data)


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
    if not ir.DataType.from_numpy(array.dtype).is_floating_point():
        return np.asarray(np.rint(rng.uniform(low, high, array.shape))).astype(array.dtype)
    low, high = np.clip([float(f"{bound:.1e}") for bound in (low, high)], low, high) if low < high else (low, high)
    drawn = low / 2 + high / 2 + (high / 2 - low / 2) * rng.uniform(-1, 1, array.shape)
    return np.where(is_finite, drawn, numbers).astype(array.dtype)


def _with_plain_names(specimen: Specimen) -> tuple[Specimen, dict[str, str]]:
    """A copy without the original's names and notes, and the new name of each tensor."""
    model, labels = copy(specimen.model), dict[str, str]()
    values = [value for graph in walk.model_graphs(model) for value in walk.own_values(graph) if value.name]
    new_names = {value: f"{_role(value)}{number}" for number, value in enumerate(values)}
    by_old_name = {value.name or "": name for value, name in new_names.items()}
    rename_at_once(new_names)
    for value in values:
        if value.shape is not None:
            sizes = (size if isinstance(size, int) else size.value for size in value.shape)
            value.shape = ir.Shape(
                [labels.setdefault(size, f"n{len(labels)}") if isinstance(size, str) else size for size in sizes]
            )
        if value.const_value is not None:
            value.const_value = ir.Tensor(value.const_value.numpy(), value.const_value.dtype, name=value.name)
    nodes, graphs = list(walk.model_nodes(model)), list(walk.model_graphs(model))
    for number, node in enumerate(nodes):
        node.name = f"{node.op_type}{number}"
    for graph in graphs:
        graph.name = "graph"
    holders: list[ir.Value | ir.Node | ir.Graph] = [*values, *nodes, *graphs]
    for holder in holders:
        holder.doc_string = None
        holder.metadata_props.clear()
    feed = {by_old_name[name]: data for name, data in specimen.feed.items()}
    return Specimen(model, feed, specimen.runtime, specimen.has_real_data), by_old_name


def _role(value: ir.Value) -> str:
    return "w" if value.const_value is not None else "x" if value.is_graph_input() else "t"
