"""Follows the output channels of layers through a graph. An op that is not understood holds on to all that it reads."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.lanes import Lane
from onnxkit.analysis.layers import Layer
from onnxkit.analysis.operands import axis_of, first, inputs
from onnxkit.analysis.slices import part_of
from onnxkit.analysis.units.channel_ids import FIXED, IdMap, along, varying_axes
from onnxkit.analysis.units.cuts import BoundsCut, CountCut, ExpandCut, OperandCut, ShapeCut, SizeCut
from onnxkit.analysis.units.grouped_ops import GroupedOp, grouped_op
from onnxkit.analysis.units.removable_axes import removable_axes
from onnxkit.analysis.units.reshapes import reshaped
from onnxkit.analysis.units.trace import ChannelTrace, Computation
from onnxkit.analysis.weights import Weight
from onnxkit.graph import traits, walk
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Builder, Rewriter
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import Dim, TooComplexError, product

_FIRST_OPSET_WITH_RANGE = 11
_SIZE_OPERANDS = {"Expand": "shape", "Resize": "sizes"}
_MIXES = "takes the channels together"


def trace_channels(rewriter: Rewriter, weights: Iterable[Weight], spared: Collection[Weight] = ()) -> ChannelTrace:
    """The weights `spared` keep all their channels."""
    trace = ChannelTrace()
    layers = {layer.node: (layer, weight) for weight in filter(_is_cuttable, weights) for layer in weight.layers}
    excluded = {layer.node for weight in spared for layer in weight.layers}
    for node in walk.nodes(rewriter.model.graph):
        if not node.outputs:
            continue
        b = rewriter.at(node)
        tracer = _NodeTracer(trace, b, node)
        if node in excluded:
            tracer.stop("is excluded")
        elif node in layers:
            tracer.through_layer(*layers[node])
        else:
            tracer.through_op()
        for value in node.outputs:
            if value in trace.maps and b.is_returned(value):
                tracer.pin(trace.maps[value], f"{value.name!r} is an output")
    return trace


def _is_cuttable(weight: Weight) -> bool:
    """A weight with other readers is not, since those would need a whole copy of it."""
    lead = weight.lead
    is_dense = lead.kind in ("matmul", "conv", "deconv") and lead.groups == 1 and not weight.is_tied
    return is_dense and lead.tensor.dtype.is_floating_point() and not weight.has_other_readers


class _GroupedOperand(NamedTuple):
    lengths: Sequence[Dim]
    """The length of the grouped axis, or of each part that is packed into it."""
    axis: int
    rank: int


class _NodeTracer:
    """Follows the ids through one node. Each `_through` method returns whether it could."""

    def __init__(self, trace: ChannelTrace, b: Builder, node: ir.Node) -> None:
        self.trace, self.b, self.node = trace, b, node
        self.result = node.outputs[0]
        self.site = self.result.name or ""
        self.given = {
            position: trace.maps[value]
            for position, value in enumerate(node.inputs)
            if value in trace.maps and trace.maps[value].size > 1
        }
        """The ids of the operands that have some, by their positions."""

    def pin(self, ids: IdMap, reason: str) -> None:
        """Make these channels stay."""
        self.trace.ids.join(ids, FIXED)
        self.trace.stops.append((int(ids.max()), reason))

    def stop(self, reason: str) -> None:
        """Make all channels that the node reads stay."""
        for ids in self.given.values():
            self.pin(ids, f"{walk.describe(self.node)} {reason}")

    def through_op(self) -> None:
        if not self.given and walk.op_name(self.node) != "com.microsoft::Attention":  # which has weights of its own
            return
        try:
            is_known = self.b.shape(self.result) is not None and self.site
            if not (is_known and (self._through_movement() or self._through_computation())):
                self.stop("is not understood")
        except TooComplexError:
            self.stop("has sizes that are too complex")

    def through_layer(self, layer: Layer, weight: Weight) -> None:
        """Layers that share a weight lose the same channels."""
        trace = self.trace
        read = self._input_channels(layer)
        trace.read.setdefault(weight, []).append(read)
        trace.ids.join(read, trace.read[weight][0])
        if weight not in trace.written:
            trace.written[weight] = trace.ids.fresh(layer.shape[:1])
        written = trace.written[weight]

        has_outputs_last = layer.kind == "deconv" or (layer.kind == "matmul" and not layer.setting("transB", 0))
        input_axis, output_axis = (0, 1) if has_outputs_last else (1, 0)
        trace.cuts.append(OperandCut(self.site, read, 0, position=1, operand_axis=input_axis))
        trace.cuts.append(OperandCut(self.site, written, 0, position=1, operand_axis=output_axis))

        rank = self.b.rank(layer.result)
        bias_shape = () if layer.bias is None else self.b.shape(layer.bias)
        if not rank or bias_shape is None or dims.static(bias_shape[-1:]) is None:
            self.stop("has unknown shapes")
            self.pin(written, f"{walk.describe(self.node)} has unknown shapes")
            return
        if 2 in self.given:
            trace.ids.join(self._only_along(self.given[2], [len(bias_shape) - 1]), written)
        elif bias_shape[-1:] == layer.shape[:1] or layer.bias is None:  # refitting may add a bias before the cut
            trace.cuts.append(OperandCut(self.site, written, 0, position=2, operand_axis=max(len(bias_shape) - 1, 0)))
        trace.maps[layer.result] = along(written, layer.axis, rank)

    def _input_channels(self, layer: Layer) -> Array:
        """The ids of the channels that the layer reads."""
        ids = self.given.get(0)
        if ids is not None and layer.kind != "deconv":
            axis = 1 if layer.kind == "conv" else -1 - layer.setting("transA", 0)
            channels = self._only_along(ids, [axis % ids.ndim]).ravel()
            if len(channels) == layer.input_channels == ids.size:
                return channels
            if len(channels) == layer.input_channels:
                own = self.trace.ids.fresh(channels.shape)  # what is known of one slice need not hold for the others
                self.trace.ids.join(own, channels)
                return own
        self.stop("cannot do without a channel")
        return np.full(layer.input_channels, FIXED)

    def _only_along(self, ids: IdMap, axes: Collection[int]) -> IdMap:
        """The ids, joined along all other axes."""
        collapsed = self.trace.ids.collapse(ids, (axis for axis in range(ids.ndim) if axis not in axes))
        if collapsed.size == 1 < ids.size:
            self.pin(collapsed, f"{walk.describe(self.node)} {_MIXES}")
        return collapsed

    def _through_movement(self) -> bool:
        """Through an op that leaves each number with its id."""
        if self.b.schema(self.node) is None:
            return False
        match walk.op_name(self.node):
            case op if op in traits.RESHAPE_OPS:
                return self._through_reshape()
            case "Split" | "Slice" | "Gather":
                return self._through_parts()
            case "Concat":
                return self._through_concat()
            case "Shape":
                return self._through_shape()
        return False

    def _through_computation(self) -> bool:
        grouped = grouped_op(self.b, self.node)
        return (grouped is not None and self._through_groups(grouped)) or self._through_independent_axes()

    def _through_reshape(self) -> bool:
        b, node = self.b, self.node
        before, after = b.shape(first(node)) or (), b.shape(self.result) or ()
        ids = reshaped(self.given[0], before, after) if self.given.keys() == {0} else None
        if ids is None:
            return False
        if node.op_type == "Squeeze" and not b.sizes(node, "axes"):  # it would drop the axis of a last channel
            return False
        target = b.sizes(node, "shape") if node.op_type == "Reshape" else ()
        if target is None:
            return False
        for axis, size in enumerate(target):
            varies = ids.shape[axis] > 1
            copies_a_cut_size = size == 0 and (varies or self.given[0].shape[axis] > 1)
            if copies_a_cut_size and product(before[:axis]) != product(after[:axis]):
                return False
            if varies and size not in (0, -1):
                self.trace.cuts.append(SizeCut(self.site, ids, axis, position=1, length=len(target), entry=axis))
        self.trace.maps[self.result] = ids
        return True

    def _through_parts(self) -> bool:
        parts = [part for value in self.node.outputs if (part := part_of(self.b, value)) is not None]
        if self.given.keys() != {0} or len(parts) < len(self.node.outputs):
            return False
        ids, axis = self.given[0], parts[0].axis
        is_spelled_out = (self.b.shape(parts[0].whole) or ())[axis] == ids.shape[axis] > 1
        if not is_spelled_out or not all(part.step == 1 and part.length for part in parts):
            return False
        bounds = list(accumulate((part.length for part in parts), initial=parts[0].start))
        self.trace.cuts.append(BoundsCut(self.site, ids, axis, bounds, parts[0].drops_axis))
        for value, part in zip(self.node.outputs, parts, strict=True):
            indices = part.start if part.drops_axis else range(part.start, part.start + part.length)
            self.trace.maps[value] = np.asarray(ids.take(indices, axis))
        return True

    def _through_concat(self) -> bool:
        b, node = self.b, self.node
        axis = axis_of(b, node, b.rank(self.result))
        if axis is None or all(ids.shape[axis] == 1 for ids in self.given.values()):
            return False
        lengths = dims.static(shape[axis] for value in inputs(node) if (shape := b.shape(value)))
        common = _common_shape(ids.take([0], axis) for ids in self.given.values())
        if common is None or lengths is None or len(lengths) < len(node.inputs):
            return False
        pieces = [
            np.broadcast_to(self.given.get(position, FIXED), (*common[:axis], length, *common[axis + 1 :]))
            for position, length in enumerate(lengths)
        ]
        self.trace.maps[self.result] = np.concatenate(pieces, axis)
        return True

    def _through_shape(self) -> bool:
        b, node, ids = self.b, self.node, self.given[0]
        if b.is_returned(self.result):
            return False
        measured = range(ids.ndim)[b.attribute(node, "start", 0) : b.attribute(node, "end")]
        for axis in varying_axes(ids):
            if axis in measured:
                self.trace.cuts.append(ShapeCut(self.site, ids, axis, length=len(measured), entry=measured.index(axis)))
        return True

    def _through_groups(self, op: GroupedOp) -> bool:
        trace, shape = self.trace, self.b.shape(self.result) or ()
        group_ids = trace.ids.fresh([op.count])
        operands = self._grouped_operands(op)
        operand_lengths = [length for operand in operands.values() for length in operand.lengths]
        lengths = dims.static([shape[op.result_axis], *operand_lengths])
        if op.count < 2 or lengths is None or any(length % op.count for length in lengths):
            return False

        sources = {}
        for position, operand in operands.items():
            packed = dims.static(operand.lengths) or ()
            spread = np.concatenate([group_ids.repeat(length // op.count) for length in packed])
            ids = self.given.pop(position, None)
            if ids is None:
                trace.cuts.append(OperandCut(self.site, spread, 0, position, operand.axis))
                continue
            trace.ids.join(ids, along(spread, operand.axis, operand.rank))
            if position == op.source and ids.shape[operand.axis] > 1:
                sources[position] = np.moveaxis(ids, operand.axis, 0).reshape(op.count, 1, -1)
        self.stop(_MIXES)  # for the operands that are left, which have no groups

        result = trace.ids.fresh([op.count, lengths[0] // op.count])
        trace.ids.join(result, group_ids[:, None])
        trace.cuts.append(CountCut(self.site, group_ids, 0, op.counters))
        trace.computations.append(Computation(self.node, sources, result))
        trace.maps[self.result] = along(result, op.result_axis, len(shape))
        return True

    def _grouped_operands(self, op: GroupedOp) -> dict[int, _GroupedOperand]:
        """The operands that are given, and not broadcast over the groups."""
        found = {}
        for position, axis in op.operand_axes.items():
            value = next(iter(self.node.inputs[position:]), None)
            shape = None if value is None else self.b.shape(value)
            if shape and len(shape) >= -axis and shape[axis] != 1:
                found[position] = _GroupedOperand(
                    op.packed.get(position) or [shape[axis]], axis % len(shape), len(shape)
                )
        return found

    def _through_independent_axes(self) -> bool:
        b, node, trace = self.b, self.node, self.trace
        rank = b.rank(self.result) or 0
        independent = {axis.result_axis(0) % rank: axis for axis in removable_axes(b, node)} if rank else {}
        if not independent and node.op_type not in (*traits.REDUCE_OPS, "MatMul"):
            return False
        operands = {}
        for position, ids in self.given.items():
            arranged = self._on_result_axes(position, ids, independent)
            if arranged[..., 0].size > 1:
                operands[position] = arranged
            else:
                self.pin(arranged, f"{walk.describe(node)} {_MIXES}")
        if not operands:
            return True
        shape = _common_shape(ids[..., 0] for ids in operands.values())
        if shape is None:
            return False

        result = trace.ids.fresh(shape)
        for ids in operands.values():
            trace.ids.join(result[..., None], ids)
        for axis in varying_axes(result):
            can_cut = self._cut_other_operands(result, axis, independent[axis], operands.keys())
            if not (can_cut and self._cut_sizes(result, axis)):
                self._only_along(result, set(range(rank)) - {axis})
        trace.computations.append(Computation(node, operands, result))
        trace.maps |= {value: result for value in node.outputs if b.rank(value) == rank}
        return True

    def _on_result_axes(self, position: int, ids: IdMap, independent: Mapping[int, Lane]) -> IdMap:
        """An operand's ids on the axes of the result, and on a last one for all the axes that the op works along."""
        before = self.b.shape(self.node.inputs[position] or first(self.node)) or ()
        after = self.b.shape(self.result) or ()
        source_of = {}
        for result_axis in sorted(independent):
            source = independent[result_axis].axes.get(position)
            if source is not None and source >= -len(before) and before[source] == after[result_axis]:
                source_of[result_axis] = source % len(before)
        moved = np.moveaxis(ids, list(source_of.values()), range(len(source_of)))
        sizes = [ids.shape[source_of[axis]] if axis in source_of else 1 for axis in range(len(after))]
        return moved.reshape([*sizes, -1])

    def _cut_other_operands(self, result: IdMap, axis: int, independent: Lane, traced: Collection[int]) -> bool:
        """Note a cut of each operand that has this axis and no ids, and return whether all can be cut."""
        b = self.b
        size = (b.shape(self.result) or ())[axis]
        repeats = size != result.shape[axis]
        for position, value in enumerate(self.node.inputs):
            if value is None or position in traced or position not in independent.axes:
                continue
            shape, own_axis = b.shape(value), independent.axes[position]
            if shape is None:
                return False
            if own_axis < -len(shape) or shape[own_axis] == 1:  # it is broadcast
                continue
            if shape[own_axis] != size or (repeats and b.opset < _FIRST_OPSET_WITH_RANGE):
                return False
            self.trace.cuts.append(OperandCut(self.site, result, axis, position, own_axis % len(shape), repeats))
        return True

    def _cut_sizes(self, result: IdMap, axis: int) -> bool:
        """Note a cut of any list of sizes that names this axis, and return whether that can be made."""
        b, node = self.b, self.node
        name = _SIZE_OPERANDS.get(walk.op_name(node))
        operand = None if name is None else b.input(node, name)
        if name is None or operand is None or b.shape(operand) == (0,):
            return True
        sizes = b.sizes(node, name)
        if sizes is None:
            return False
        axes = b.axes(node, result.ndim, range(result.ndim - len(sizes), result.ndim)) or []
        if axis in axes and sizes[axes.index(axis)] != 1:
            kind = ExpandCut if node.op_type == "Expand" else SizeCut
            self.trace.cuts.append(
                kind(self.site, result, axis, node.inputs.index(operand), len(sizes), axes.index(axis))
            )
        return True


def _common_shape(maps: Iterable[IdMap]) -> tuple[int, ...] | None:
    try:
        return np.broadcast_shapes(*(ids.shape for ids in maps))
    except ValueError:  # they repeat at different periods
        return None
