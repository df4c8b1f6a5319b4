"""Follows the output channels of layers through a graph. An op that is not understood holds on to all that it reads."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.lanes import Lane
from onnxkit.analysis.layers import Layer
from onnxkit.analysis.operands import axis_of, first, inputs
from onnxkit.analysis.slices import part_of
from onnxkit.analysis.units.atoms import FIXED, Labels, along, labelled_axes
from onnxkit.analysis.units.channel_lanes import channel_lanes
from onnxkit.analysis.units.cuts import Broadcast, KeepSize, Rebound, Recount, Resize, Take
from onnxkit.analysis.units.groups import Groups, groups_of
from onnxkit.analysis.units.reshapes import reshaped
from onnxkit.analysis.units.trace import Step, Trace
from onnxkit.analysis.weights import Weight
from onnxkit.graph import traits, walk
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Builder, Rewriter
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import Dim, TooComplexError, product

_FIRST_OPSET_WITH_RANGE = 11
_PARTING = ("Split", "Slice", "Gather")


def traced(rewriter: Rewriter, weights: Iterable[Weight], spared: Collection[Weight] = ()) -> Trace:
    """The weights `spared` keep all their channels."""
    trace = Trace()
    layers = {it.node: (it, weight) for weight in weights for it in weight.layers if _is_cuttable(weight)}
    excluded = {layer.node for weight in spared for layer in weight.layers}
    for node in (node for node in walk.nodes(rewriter.model.graph) if node.outputs):
        visit = _Visit(trace, rewriter.at(node), node)
        if node in excluded:
            visit.stop("is excluded")
        elif node in layers:
            visit.layer(*layers[node])
        else:
            visit.follow()
        for value in filter(visit.b.is_returned, node.outputs):
            if value in trace.labels:
                visit.pin(trace.labels[value], f"{value.name!r} is an output")
    return trace


def _is_cuttable(weight: Weight) -> bool:
    """Other readers would need a whole copy of it."""
    lead = weight.lead
    is_dense = lead.kind in ("matmul", "conv", "deconv") and lead.groups == 1 and not weight.is_tied
    return is_dense and lead.tensor.dtype.is_floating_point() and not weight.has_other_readers


class _Visit:
    """Of one node. Each way of following returns whether it applies."""

    def __init__(self, trace: Trace, b: Builder, node: ir.Node) -> None:
        self.trace, self.b, self.node, self.site = trace, b, node, node.outputs[0].name or ""
        known = ((at, trace.labels.get(it)) for at, it in enumerate(node.inputs) if it is not None)
        self.given = {at: labels for at, labels in known if labels is not None and labels.size > 1}

    def pin(self, labels: Labels, reason: str) -> None:
        self.trace.atoms.join(labels, FIXED)
        self.trace.stops.append((int(labels.max()), reason))

    def stop(self, reason: str) -> None:
        for labels in self.given.values():
            self.pin(labels, f"{walk.describe(self.node)} {reason}")

    def follow(self) -> None:
        b, node = self.b, self.node
        if not self.given and walk.op_name(node) != "com.microsoft::Attention":
            return
        try:
            if b.shape(node.outputs[0]) is None or not self.site or not (self._moved() or self._computed()):
                self.stop("is not understood")
        except TooComplexError:
            self.stop("has sizes that are too complex")

    def _moved(self) -> bool:
        """Through the ops that leave each number with its atom."""
        ways = dict.fromkeys(traits.RESHAPE_OPS, self._reshape) | dict.fromkeys(_PARTING, self._parts)
        way = (ways | {"Concat": self._concat, "Shape": self._shape}).get(walk.op_name(self.node))
        return way is not None and self.b.schema(self.node) is not None and way()

    def _computed(self) -> bool:
        return ((groups := groups_of(self.b, self.node)) is not None and self._grouped(groups)) or self._by_lanes()

    def layer(self, layer: Layer, weight: Weight) -> None:
        """Layers that share a weight lose the same channels."""
        trace, rank = self.trace, self.b.rank(layer.result)
        out_axis = int(layer.kind == "deconv" or (layer.kind == "matmul" and not layer.setting("transB", 0)))
        read = self._channels(layer)
        trace.read.setdefault(weight, []).append(read)
        trace.atoms.join(read, trace.read[weight][0])
        if weight not in trace.written:
            trace.written[weight] = trace.atoms.fresh(layer.shape[:1])
        written = trace.written[weight]
        trace.cuts += [Take(self.site, read, 0, 1, 1 - out_axis), Take(self.site, written, 0, 1, out_axis)]
        bias = () if layer.bias is None else self.b.shape(layer.bias)
        if not rank or bias is None or dims.static(bias[-1:]) is None:
            self.stop("has unknown shapes")
            self.pin(written, f"{walk.describe(self.node)} has unknown shapes")
            return
        if 2 in self.given:
            trace.atoms.join(self._only(self.given[2], [len(bias) - 1]), written)
        elif bias[-1:] == layer.shape[:1] or layer.bias is None:  # it may be given one before the cut
            trace.cuts.append(Take(self.site, written, 0, 2, max(len(bias) - 1, 0)))
        trace.labels[layer.result] = along(written, layer.axis, rank)

    def _channels(self, layer: Layer) -> Array:
        """The atoms of those that the layer reads."""
        if (labels := self.given.get(0)) is not None and layer.kind != "deconv":
            axis = (1 if layer.kind == "conv" else -1 - layer.setting("transA", 0)) % labels.ndim
            if len(atoms := self._only(labels, [axis]).ravel()) == layer.input_channels:
                if labels.size > len(atoms):  # what is known of one slice need not hold for the others
                    self.trace.atoms.join(own := self.trace.atoms.fresh(atoms.shape), atoms)
                    return own
                return atoms
        self.stop("cannot do without a channel")
        return np.full(layer.input_channels, FIXED)

    def _only(self, labels: Labels, axes: Collection[int]) -> Labels:
        """Collapsed along the other axes."""
        found = self.trace.atoms.collapsed(labels, (it for it in range(labels.ndim) if it not in axes))
        if found.size == 1 < labels.size:
            self.pin(found, f"{walk.describe(self.node)} takes the channels together")
        return found

    def _reshape(self) -> bool:
        b, node = self.b, self.node
        before, after = b.shape(first(node)) or (), b.shape(node.outputs[0]) or ()
        if self.given.keys() != {0} or (labels := reshaped(self.given[0], before, after)) is None:
            return False
        if node.op_type == "Squeeze" and not b.sizes(node, "axes"):  # it would drop the axis of a last unit
            return False
        if node.op_type == "Reshape":
            if (target := b.sizes(node, "shape")) is None:
                return False
            for axis, size in enumerate(target):
                is_labelled = labels.shape[axis] > 1
                copies = size == 0 and (is_labelled or self.given[0].shape[axis] > 1)
                if copies and product(before[:axis]) != product(after[:axis]):
                    return False
                if is_labelled and size not in (0, -1):
                    self.trace.cuts.append(Resize(self.site, labels, axis, 1, len(target), axis))
        self.trace.labels[node.outputs[0]] = labels
        return True

    def _parts(self) -> bool:
        parts = [*filter(None, (part_of(self.b, value) for value in self.node.outputs))]
        if self.given.keys() != {0} or len(parts) < len(self.node.outputs):
            return False
        labels, axis = self.given[0], parts[0].axis
        is_spelled_out = (self.b.shape(parts[0].whole) or ())[axis] == labels.shape[axis] > 1
        if not is_spelled_out or not all(it.step == 1 and it.length for it in parts):
            return False
        bounds = [*accumulate((it.length for it in parts), initial=parts[0].start)]
        self.trace.cuts.append(Rebound(self.site, labels, axis, bounds, parts[0].drops_axis))
        for value, it in zip(self.node.outputs, parts, strict=True):
            indices = it.start if it.drops_axis else range(it.start, it.start + it.length)
            self.trace.labels[value] = np.asarray(labels.take(indices, axis))
        return True

    def _concat(self) -> bool:
        b, node, rank = self.b, self.node, self.b.rank(self.node.outputs[0])
        if (axis := axis_of(b, node, rank)) is None or all(it.shape[axis] == 1 for it in self.given.values()):
            return False
        lengths = dims.static(shape[axis] for it in inputs(node) if (shape := b.shape(it)))
        shape = _common_shape(it.take([0], axis) for it in self.given.values())
        if shape is None or lengths is None or len(lengths) < len(node.inputs):
            return False
        pieces = [
            np.broadcast_to(self.given.get(at, FIXED), (*shape[:axis], length, *shape[axis + 1 :]))
            for at, length in enumerate(lengths)
        ]
        self.trace.labels[node.outputs[0]] = np.concatenate(pieces, axis)
        return True

    def _shape(self) -> bool:
        b, node, labels = self.b, self.node, self.given[0]
        if b.is_returned(node.outputs[0]):
            return False
        axes = range(labels.ndim)[b.attribute(node, "start", 0) : b.attribute(node, "end")]
        for axis in (axis for axis in labelled_axes(labels) if axis in axes):
            self.trace.cuts.append(KeepSize(self.site, labels, axis, len(axes), axes.index(axis)))
        return True

    def _grouped(self, groups: Groups) -> bool:
        b, trace, shape = self.b, self.trace, self.b.shape(self.node.outputs[0]) or ()
        own, sizes = trace.atoms.fresh([groups.count]), dict[int, tuple[Sequence[Dim], int, int]]()
        for position, axis in groups.operands.items():
            value = next(iter(self.node.inputs[position:]), None)
            if (held := value and b.shape(value)) and len(held) >= -axis and held[axis] != 1:
                sizes[position] = groups.packed.get(position) or [held[axis]], axis % len(held), len(held)
        lengths = dims.static([shape[groups.axis], *(size for each, _, _ in sizes.values() for size in each)])
        if groups.count < 2 or lengths is None or any(length % groups.count for length in lengths):
            return False
        sources = {}
        for position, (each, axis, rank) in sizes.items():
            spread = np.concatenate([own.repeat(size // groups.count) for size in dims.static(each) or ()])
            if position in self.given:
                trace.atoms.join(labels := self.given.pop(position), along(spread, axis, rank))
                if position == groups.source and labels.shape[axis] > 1:
                    sources[position] = np.moveaxis(labels, axis, 0).reshape(groups.count, 1, -1)
            else:
                trace.cuts.append(Take(self.site, spread, 0, position, axis))
        self.stop("takes the channels together")
        trace.atoms.join(result := trace.atoms.fresh([groups.count, lengths[0] // groups.count]), own[:, None])
        trace.cuts.append(Recount(self.site, own, 0, groups.counters))
        trace.steps.append(Step(self.node, sources, result))
        trace.labels[self.node.outputs[0]] = along(result, groups.axis, len(shape))
        return True

    def _by_lanes(self) -> bool:
        b, node, trace, rank = self.b, self.node, self.trace, self.b.rank(self.node.outputs[0]) or 0
        lanes = {it.result_axis(0) % rank: it for it in channel_lanes(b, node)} if rank else {}
        if not lanes and node.op_type not in (*traits.REDUCE_OPS, "MatMul"):
            return False
        placed = {at: self._placed(at, labels, lanes) for at, labels in self.given.items()}
        for labels in (labels for labels in placed.values() if labels[..., 0].size == 1):
            self.pin(labels, f"{walk.describe(node)} takes the channels together")
        if not (placed := {at: labels for at, labels in placed.items() if labels[..., 0].size > 1}):
            return True
        if (shape := _common_shape(labels[..., 0] for labels in placed.values())) is None:
            return False
        result = trace.atoms.fresh(shape)
        for labels in placed.values():
            trace.atoms.join(result[..., None], labels)
        for axis in labelled_axes(result):
            if not self._cut_the_others(result, axis, lanes[axis], placed.keys()):
                self._only(result, {*range(rank)} - {axis})
        trace.steps.append(Step(node, placed, result))
        trace.labels |= {value: result for value in node.outputs if b.rank(value) == rank}
        return True

    def _placed(self, position: int, labels: Labels, lanes: Mapping[int, Lane]) -> Labels:
        """An operand's labels on the axes of the result, and on a last one for those that the op works along."""
        before, after = (
            self.b.shape(self.node.inputs[position] or first(self.node)) or (),
            self.b.shape(self.node.outputs[0]) or (),
        )
        sources = {to: it.axes[position] for to, it in sorted(lanes.items()) if position in it.axes}
        sources = {to: it % len(before) for to, it in sources.items() if it >= -len(before) and before[it] == after[to]}
        moved = np.moveaxis(labels, [*sources.values()], range(len(sources)))
        return moved.reshape([labels.shape[sources[to]] if to in sources else 1 for to in range(len(after))] + [-1])

    def _cut_the_others(self, result: Labels, axis: int, lane: Lane, labelled: Collection[int]) -> bool:
        """The operands that have this axis and no labels, and a list of sizes that names it."""
        b, node, size = self.b, self.node, (self.b.shape(self.node.outputs[0]) or ())[axis]
        repeats = size != result.shape[axis]
        for position, value in enumerate(node.inputs):
            if value is None or position in labelled or position not in lane.axes:
                continue
            if (shape := b.shape(value)) is None:
                return False
            if (own := lane.axes[position]) >= -len(shape) and shape[own] != 1:
                if shape[own] != size or (repeats and b.opset < _FIRST_OPSET_WITH_RANGE):
                    return False
                self.trace.cuts.append(Take(self.site, result, axis, position, own % len(shape), repeats))
        name = {"Expand": "shape", "Resize": "sizes"}.get(walk.op_name(node))
        if name is not None and (given := b.input(node, name)) is not None and b.shape(given) != (0,):
            if (sizes := b.sizes(node, name)) is None:
                return False
            axes = b.axes(node, result.ndim, range(result.ndim - len(sizes), result.ndim)) or []
            if axis in axes and sizes[axes.index(axis)] != 1:
                position, cut = node.inputs.index(given), Broadcast if node.op_type == "Expand" else Resize
                self.trace.cuts.append(cut(self.site, result, axis, position, len(sizes), axes.index(axis)))
        return True


def _common_shape(labels: Iterable[Labels]) -> tuple[int, ...] | None:
    try:
        return np.broadcast_shapes(*(it.shape for it in labels))
    except ValueError:  # they repeat at different periods
        return None
