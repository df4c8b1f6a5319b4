"""Puts each step between Q/DQ pairs. All pairs around one op have one type, so a further pair converts between them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.analysis.weights import Weight, shift_bias
from onnxkit.compress.quantize.npu import ops
from onnxkit.compress.quantize.npu.network import Group, Network, Step
from onnxkit.compress.quantize.npu.parameters import Integers, format_for
from onnxkit.compress.quantize.npu.ranges import Levels, Ranges
from onnxkit.compress.quantize.plan import UNROUNDED, WIDE
from onnxkit.compress.quantize.rounding import Rounded, Rounder
from onnxkit.graph import walk
from onnxkit.rewrite import VERBATIM, Builder, Rewriter


@dataclass
class Writer:
    """For one model: the one that the network is of, or a copy."""

    network: Network
    ranges: Ranges
    rounder: Rounder
    layers: Mapping[str, tuple[Layer, Weight]]
    """By their results."""
    precisions: Mapping[Group, str]
    _rounded_to: dict[str, Levels] = field(default_factory=dict)

    def write(self, model: ir.Model) -> None:
        nodes = {value.name: node for node in walk.nodes(model.graph) for value in node.outputs}
        steps = {nodes[step.site]: step for step in self.network.steps if self.is_integer(step)}
        with Rewriter(model, VERBATIM) as rewriter:
            for node, step in steps.items():
                if step.site in self.layers and (shift := self._rounded(step).shift) is not None:
                    shift_bias(rewriter, node, shift)
            for node, step in steps.items():
                self._write(rewriter, node, step)
            rewriter.remove_dead_nodes()

    def is_integer(self, step: Step) -> bool:
        return all(self.precisions[group] != UNROUNDED for group in self.network.groups_at(step))

    def _is_wide(self, step: Step) -> bool:
        return any(self.precisions[group] == WIDE for group in self.network.groups_at(step))

    def _rounded(self, step: Step) -> Rounded:
        layer, weight = self.layers[step.site]
        reads_bytes = 0 not in step.operands or self.precisions[self.network.group_of[step.operands[0]]] != WIDE
        return self.rounder.rounded(weight, format_for(layer, reads_bytes))

    def _write(self, rewriter: Rewriter, node: ir.Node, step: Step) -> None:
        is_wide = self._is_wide(step)

        def levels_of(name: str) -> Levels:
            group = self.network.group_of[step.site if step.only_moves else name]
            return self.ranges.levels(group, WIDE if is_wide and not step.only_moves else self.precisions[group])

        for position, name in step.operands.items():
            if self._rounded_to.get(name) != levels_of(name) and (value := node.inputs[position]) is not None:
                rewriter.rewire(node, position, _paired(rewriter.at(node), value, levels_of(name)))
        shared = levels_of(step.site) if step.only_moves else None
        first = levels_of(step.operands[0]) if 0 in step.operands else None
        for position, integers in self._constants(rewriter.at(node), node, step, shared, first).items():
            rewriter.rewire(node, position, integers.dequantized(rewriter.at(node)))
        self._rounded_to |= {name: levels_of(name) for name in step.results}
        # OpenVINO's CPU device drops 16-bit pairs, and their clipping with them.
        if step.bounds is not None and shared is not None and shared.bits == 8 and shared.confines_to(step.bounds):
            rewriter.replace(node.outputs[0], node.inputs[0])  # rounding has clipped it already
        else:
            for value in [it for it in node.outputs if it.name in step.results]:
                rewriter.wrap(value, partial(_paired, levels=levels_of(value.name or "")))

    def _constants(
        self, b: Builder, node: ir.Node, step: Step, shared: Levels | None, first: Levels | None
    ) -> dict[int, Integers]:
        """`shared` is the one grid of an op that only moves data, and `first` is that of any op's first operand."""
        positions = [at for at in ops.data_positions(b, node) if at not in step.operands]
        arrays = {at: tensor.numpy() for at in positions if (tensor := b.tensor(node.inputs[at])) is not None}
        if shared is not None:
            return {at: Integers.on(shared, array) for at, array in arrays.items()}
        found = {}
        if step.site in self.layers:
            found[1] = Integers.of_layer(self.layers[step.site][0], self._rounded(step))
        elif step.op == "ConvTranspose" and 1 in arrays and b.attribute(node, "group") == 1:
            found[1] = Integers.by_channel(arrays[1], 1)
        elif step.op in (*ops.WITH_BIAS, "MatMul") and 1 in arrays:
            found[1] = Integers.of(arrays[1], 8)
        if step.op in ops.WITH_BIAS and 1 in found and 2 in arrays and first is not None:
            found[1], found[2] = found[1].with_bias(arrays[2], first.scale)
        lowest, bits = np.float32(self.ranges.lowest(step.site, is_operand=True)), 16 if self._is_wide(step) else 8
        floor = lowest if step.op in ("Add", "Where") else -np.inf
        return {at: found.get(at) or Integers.of(np.maximum(it, floor), bits) for at, it in arrays.items()} | found


def _paired(b: Builder, value: ir.Value, levels: Levels) -> ir.Value:
    operands = [*map(b.constant, levels.operands)]
    return b.DequantizeLinear(b.QuantizeLinear(value, *operands), *operands)
