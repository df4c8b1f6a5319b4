"""Puts each integer op between Q/DQ pairs. All pairs around one op have one type, so a further pair converts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.analysis.weights import shift_bias, weights_of
from onnxkit.compress.quantize.npu import ops
from onnxkit.compress.quantize.npu.network import IntegerOp, Network, ScaleGroup
from onnxkit.compress.quantize.npu.parameters import Integers, format_for
from onnxkit.compress.quantize.npu.ranges import GroupRanges, Levels
from onnxkit.compress.quantize.plan import UNROUNDED, WIDE
from onnxkit.compress.quantize.rounding import Rounded, Rounder
from onnxkit.graph import walk
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import VERBATIM, Builder, Rewriter
from onnxkit.targets.target import Target


class PairWriter:
    """Writes one model: the one that the network is of, or a copy."""

    def __init__(
        self,
        network: Network,
        ranges: GroupRanges,
        rounder: Rounder,
        layers: Sequence[Layer],
        precisions: Mapping[ScaleGroup, str],
        target: Target,
    ) -> None:
        self.network, self.precisions = network, precisions
        self._ranges, self._rounder, self._target = ranges, rounder, target
        self._layers = {layer.result_name: layer for layer in layers}
        self._weights = {layer: weight for weight in weights_of(layers) for layer in weight.layers}
        self._rounded_to: dict[str, Levels] = {}
        """The grid that each result so far lies on."""

    def write(self, model: ir.Model) -> None:
        nodes = {value.name: node for node in walk.nodes(model.graph) for value in node.outputs}
        steps = {nodes[step.site]: step for step in self.network.steps if self.is_integer(step)}
        with Rewriter(model, VERBATIM) as rewriter:
            for node, step in steps.items():
                if step.site in self._layers and (shift := self._rounded_weight(step).shift) is not None:
                    shift_bias(rewriter, node, shift)
            for node, step in steps.items():
                self._round_operands(rewriter, node, step)
                self._round_results(rewriter, node, step)
            rewriter.remove_dead_nodes()

    def is_integer(self, step: IntegerOp) -> bool:
        return all(self.precisions[group] != UNROUNDED for group in self.network.groups_at(step))

    def _is_wide(self, step: IntegerOp) -> bool:
        return any(self.precisions[group] == WIDE for group in self.network.groups_at(step))

    def _levels(self, step: IntegerOp, name: str) -> Levels:
        """The grid of one of the op's tensors. An op that only moves data has one grid for all."""
        if step.only_moves:
            group = self.network.group_of[step.site]
            return self._ranges.levels(group, self.precisions[group])
        group = self.network.group_of[name]
        return self._ranges.levels(group, WIDE if self._is_wide(step) else self.precisions[group])

    def _rounded_weight(self, step: IntegerOp) -> Rounded:
        layer = self._layers[step.site]
        reads_bytes = 0 not in step.operands or self.precisions[self.network.group_of[step.operands[0]]] != WIDE
        return self._rounder.rounded(self._weights[layer], format_for(layer, reads_bytes, self._target))

    def _round_operands(self, rewriter: Rewriter, node: ir.Node, step: IntegerOp) -> None:
        for position, name in step.operands.items():
            value, levels = node.inputs[position], self._levels(step, name)
            if value is not None and self._rounded_to.get(name) != levels:
                rewriter.rewire(node, position, _paired(rewriter.at(node), value, levels))
        for position, integers in self._constants(rewriter.at(node), node, step).items():
            rewriter.rewire(node, position, integers.dequantized(rewriter.at(node)))

    def _round_results(self, rewriter: Rewriter, node: ir.Node, step: IntegerOp) -> None:
        self._rounded_to |= {name: self._levels(step, name) for name in step.results}
        if step.bounds is not None and step.only_moves:
            levels = self._levels(step, step.site)
            # Rounding has clipped the data already. But OpenVINO's CPU device drops 16-bit pairs, and their clipping.
            if levels.bits == 8 and levels.confines_to(step.bounds):
                rewriter.replace(node.outputs[0], node.inputs[0])
                return
        for value in [value for value in node.outputs if value.name in step.results]:
            rewriter.wrap(value, partial(_paired, levels=self._levels(step, value.name or "")))

    def _constants(self, b: Builder, node: ir.Node, step: IntegerOp) -> dict[int, Integers]:
        """The op's constant operands as integers, by their positions."""
        arrays = {}
        for position in ops.data_positions(b, node):
            if position not in step.operands and (tensor := b.tensor(node.inputs[position])) is not None:
                arrays[position] = tensor.numpy()
        if step.only_moves:
            return {position: Integers.on(self._levels(step, step.site), array) for position, array in arrays.items()}

        parameters = self._weight_and_bias(b, node, step, arrays)
        bits = 16 if self._is_wide(step) else 8
        may_mask = step.op in ("Add", "Where")
        floor = np.float32(self._ranges.lowest(step.site, is_operand=True)) if may_mask else -np.inf
        found = {
            position: parameters.get(position) or Integers.of(np.maximum(array, floor), bits)
            for position, array in arrays.items()
        }
        return found | parameters

    def _weight_and_bias(
        self, b: Builder, node: ir.Node, step: IntegerOp, arrays: Mapping[int, Array]
    ) -> dict[int, Integers]:
        if step.site in self._layers:
            weight = Integers.of_layer(self._layers[step.site], self._rounded_weight(step))
        elif step.op == "ConvTranspose" and 1 in arrays and b.attribute(node, "group") == 1:
            weight = Integers.by_channel(arrays[1], 1)
        elif step.op in (*ops.WITH_BIAS, "MatMul") and 1 in arrays:
            weight = Integers.of(arrays[1], 8)
        else:
            return {}
        if step.op not in ops.WITH_BIAS or 2 not in arrays or 0 not in step.operands:
            return {1: weight}
        weight, bias = weight.with_bias(arrays[2], self._levels(step, step.operands[0]).scale)
        return {1: weight, 2: bias}


def _paired(b: Builder, value: ir.Value, levels: Levels) -> ir.Value:
    operands = [b.constant(array) for array in levels.operands]
    return b.DequantizeLinear(b.QuantizeLinear(value, *operands), *operands)
