"""The edits that take slices out of a model. They go by names, so that they apply to any copy of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import first, permutation
from onnxkit.analysis.units.channel_ids import IdMap
from onnxkit.graph import edges, tensors
from onnxkit.graph.tensors import Array, Tensor
from onnxkit.rewrite import Rewriter


class Cutter:
    """Makes the new operands. The graph is not valid until all cuts are made, so no edit goes by `replace`."""

    def __init__(self, rewriter: Rewriter, weights: Mapping[str, Tensor]) -> None:
        """`weights` are cut in place of the constants with these names."""
        self.rewriter, self._weights = rewriter, weights
        self._origins: dict[ir.Value, ir.Value] = {}
        """For each new constant, the model's own that it stems from."""
        self._made: dict[Hashable, ir.Value] = {}

    def set_input(self, node: ir.Node, position: int, value: ir.Value) -> None:
        node.resize_inputs(max(len(node.inputs), position + 1))
        edges.set_input(node, position, self.placed(value))

    def set_list(self, node: ir.Node, name: str, numbers: Sequence[int]) -> None:
        """Set a list of integers, whether the opset has it as an attribute or as an input."""
        b = self.rewriter.at(node)
        if (schema := b.schema(node)) is not None and name in schema.inputs:
            self.set_input(node, schema.inputs.index(name), b.constant(numbers, ir.DataType.INT64))
        else:
            node.attributes[name] = ir.AttrInt64s(name, numbers)

    def restore_names(self) -> None:
        """Give each new constant the name of the one that it stems from, if that has left the model."""
        for new, old in self._origins.items():
            if new.graph is not None and old.graph is None and old.name not in new.graph.initializers:
                new.name = old.name

    def placed(self, value: ir.Value) -> ir.Value:
        if value.graph is None:
            self.rewriter.insert(value)
        return value

    def taken(self, value: ir.Value, axis: int, is_kept: Array, repeats: bool = False) -> ir.Value:
        """The kept slices of the value. What several nodes read stays shared."""
        key = value, axis, is_kept.tobytes()
        if key not in self._made:
            self._made[key] = self.placed(self._taken(value, axis, is_kept, repeats))
        return self._made[key]

    def scaled(self, sizes: ir.Value, length: int, entry: int, new: int, old: int) -> ir.Value:
        """A list of sizes, with one of them multiplied by `new / old`."""
        b, is_entry = self.rewriter.after(sizes), np.arange(length) == entry
        factors = np.where(is_entry, new, 1).astype(np.int64)
        divisors = np.where(is_entry, old, 1).astype(np.int64)
        if (known := b.array(sizes)) is not None:
            return self.placed(b.constant(known * factors // divisors))
        return self.placed(b.Div(b.Mul(sizes, factors), divisors))

    def _taken(self, value: ir.Value, axis: int, is_kept: Array, repeats: bool) -> ir.Value:
        b, indices = self.rewriter.after(value), np.flatnonzero(is_kept).astype(np.int64)
        if (tensor := b.tensor(value)) is not None:
            tensor = self._weights.get(value.name or "", tensor)
            shape = list(tensors.shape_of(tensor))
            shape[axis] = len(indices)
            take = partial(np.take, indices=indices, axis=axis)
            new = b.constant(tensors.derived(take, [tensor], tensor.dtype, shape))
            self._origins[new] = self._origins.get(value, value)
            return new
        if (step := b.producer(value, "Cast", "Transpose")) is not None and self._is_stored(value):
            order = permutation(b, step) if step.op_type == "Transpose" else None
            source = self.taken(first(step), axis if order is None else order[axis], is_kept)
            return self.rewriter.at(step).like(step, source)
        if not repeats:
            return b.Gather(value, indices, axis=axis)
        length = b.Gather(b.Shape(value), np.array(axis, np.int64))
        positions = b.Range(np.array(0, np.int64), length, np.array(1, np.int64))
        rows = b.Gather(b.Reshape(positions, [-1, len(is_kept)]), indices, axis=1)
        return b.Gather(value, b.Reshape(rows, [-1]), axis=axis)

    def _is_stored(self, value: ir.Value) -> bool:
        while (step := value.producer()) is not None and not step.domain and step.op_type in ("Cast", "Transpose"):
            value = first(step)
        return self.rewriter.after(value).tensor(value) is not None


@dataclass(frozen=True, eq=False)
class Cut(ABC):
    """An edit of one node, which is made if some of the slices along this axis of the ids go."""

    site: str
    """The first result of the node."""
    ids: IdMap
    axis: int

    @abstractmethod
    def make(self, cutter: Cutter, node: ir.Node, is_kept: Array) -> None: ...


@dataclass(frozen=True, eq=False)
class OperandCut(Cut):
    """Takes slices out of an operand that has no ids of its own, such as a weight or a mask."""

    position: int
    operand_axis: int
    repeats: bool = False
    """Whether that axis is a symbolic multiple of the ids' axis."""

    def make(self, cutter: Cutter, node: ir.Node, is_kept: Array) -> None:
        if (value := next(iter(node.inputs[self.position :]), None)) is not None:
            cutter.set_input(node, self.position, cutter.taken(value, self.operand_axis, is_kept, self.repeats))


@dataclass(frozen=True, eq=False)
class SizeCut(Cut):
    """Corrects one entry in the list of sizes that a Reshape or a Resize is given."""

    position: int
    length: int
    entry: int

    def make(self, cutter: Cutter, node: ir.Node, is_kept: Array) -> None:
        if (sizes := node.inputs[self.position]) is not None:
            new = cutter.scaled(sizes, self.length, self.entry, int(is_kept.sum()), len(is_kept))
            cutter.set_input(node, self.position, new)


@dataclass(frozen=True, eq=False)
class ExpandCut(SizeCut):
    """Sets that entry of an Expand to 1, which it may have been before, and which fits any width."""

    def make(self, cutter: Cutter, node: ir.Node, is_kept: Array) -> None:
        if (sizes := node.inputs[self.position]) is not None:
            b = cutter.rewriter.after(sizes)
            is_entry = (np.arange(self.length) == self.entry).astype(np.int64)
            cutter.set_input(node, self.position, b.Add(b.Mul(sizes, 1 - is_entry), is_entry))


@dataclass(frozen=True, eq=False)
class ShapeCut(Cut):
    """Gives the readers of a Shape the old size, so that all arithmetic on sizes means what it did."""

    length: int
    entry: int

    def make(self, cutter: Cutter, node: ir.Node, is_kept: Array) -> None:
        reads = list(node.outputs[0].uses())
        old = cutter.scaled(node.outputs[0], self.length, self.entry, len(is_kept), int(is_kept.sum()))
        for reader, position in reads:
            edges.set_input(reader, position, old)


@dataclass(frozen=True, eq=False)
class CountCut(Cut):
    """Corrects a count of heads or groups."""

    names: Sequence[str]

    def make(self, cutter: Cutter, node: ir.Node, is_kept: Array) -> None:
        for old in [node.attributes[name] for name in self.names if name in node.attributes]:
            new = (np.asarray(old.value) * is_kept.sum() // len(is_kept)).tolist()
            node.attributes[old.name] = ir.Attr(old.name, old.type, new)


@dataclass(frozen=True, eq=False)
class BoundsCut(Cut):
    """Moves the bounds of the parts that a Split, a Slice or a Gather takes."""

    bounds: Sequence[int]
    drops_axis: bool

    def make(self, cutter: Cutter, node: ir.Node, is_kept: Array) -> None:
        bounds = [int(is_kept[:bound].sum()) for bound in self.bounds]
        if node.op_type == "Split":
            node.attributes.pop("num_outputs", None)
            cutter.set_list(node, "split", np.diff(bounds).tolist())
        elif node.op_type == "Slice":
            node.resize_inputs(min(len(node.inputs), 4))
            for name, number in zip(("starts", "ends", "axes"), (*bounds, self.axis), strict=True):
                cutter.set_list(node, name, [number])
        else:
            indices = bounds[0] if self.drops_axis else range(*bounds)
            cutter.set_input(node, 1, cutter.rewriter.at(node).constant(indices, ir.DataType.INT64))
