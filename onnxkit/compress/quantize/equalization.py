"""Evens out the channels of each layer's input: `x @ W` is `(x / s) @ (s * W)`.

One grid then suits all channels. The division goes into whatever computes `x` where that is possible, and is left
for the quantised layer to do where it is not.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.analysis.weights import weights_of
from onnxkit.compress.quantize.smoothing import Smoothing, SmoothingErrors
from onnxkit.compress.statistics.moments import Observed
from onnxkit.compress.statistics.observation import Port, input_port
from onnxkit.graph import constants, edges, walk
from onnxkit.graph.tensors import Array, scaled
from onnxkit.rewrite import VERBATIM, Rewriter
from onnxkit.terminal import progress

_WORTH_FOLDING, _WORTH_A_NODE, _WORTH_OUTLIERS = 0.95, 0.6, 0.4
"""The most that each remedy may leave of the predicted squared error."""
_HOMOGENEOUS = ("Relu", "LeakyRelu")
_HOMOGENEOUS_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
_NORM_PARAMETERS = {
    "LayerNormalization": (1, 2),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1,),
    "com.microsoft::SkipLayerNormalization": (2, 3),
    "com.microsoft::SkipSimplifiedLayerNormalization": (2,),
}
"""The positions of each norm's scale and bias."""


@dataclass
class Equalized:
    folded: int = 0
    """How many inputs the model now computes evened out."""
    smoothings: dict[Port, Smoothing] = field(default_factory=dict)
    """The smoothing of each input that a quantised layer has to even out itself."""


def equalize(model: ir.Model, layers: Sequence[Layer], observed: dict[Port, Observed]) -> Equalized:
    """Edit the model, which computes the same afterwards, and bring `observed` up to date."""
    # A weight with several readers would need a copy for each.
    eligible = [weight.lead for weight in weights_of(layers) if len(weight.layers) == 1 and _is_plain(weight.lead)]
    blocked_ports = {input_port(layer) for layer in layers if layer not in eligible}
    editable = {layer.node: layer for layer in eligible if _owns_its_weight(layer)}
    readers = defaultdict[Port, list[Layer]](list)
    for layer in eligible:
        readers[input_port(layer)].append(layer)

    result = Equalized()
    with Rewriter(model, VERBATIM) as rewriter, progress("equalising", len(readers), "input") as bar:
        for port, group in readers.items():
            bar.update()
            if port in blocked_ports or not observed[port].is_usable:
                continue
            errors, is_matmul = SmoothingErrors(group, observed[port]), group[0].kind == "matmul"
            best = errors.best(with_outliers=False)
            if is_matmul and (split := errors.best(with_outliers=True)).remaining < _WORTH_OUTLIERS * best.remaining:
                result.smoothings[port] = split
            elif best.remaining < _WORTH_FOLDING and (divided := _fold(rewriter, group, editable, best)):
                for changed in observed.keys() & {(value.name, port[1]) for value in divided}:
                    observed[changed] = observed[changed].times(best.for_input)
                result.folded += 1
            elif is_matmul and best.remaining < _WORTH_A_NODE:
                result.smoothings[port] = best
        rewriter.remove_dead_nodes()
    return result


def _is_plain(layer: Layer) -> bool:
    is_float32 = layer.dtype == layer.tensor.dtype == ir.DataType.FLOAT
    return is_float32 and layer.kind in ("matmul", "conv") and not layer.setting("transA", 0)


def _owns_its_weight(layer: Layer) -> bool:
    return layer.node.inputs[1] is layer.weight and edges.use_count(layer.weight) == 1


def _fold(
    rewriter: Rewriter, readers: Sequence[Layer], editable: Mapping[ir.Node, Layer], smoothing: Smoothing
) -> list[ir.Value]:
    """Return the values that are now divided by the factors: none, if the division has nowhere to go."""
    value = readers[0].input
    nodes = [node for node in edges.readers(value) if editable.get(node) in readers]
    if not edges.use_count(value) == len(set(nodes)) == len(readers):
        return []
    finder = _ScaleFinder(editable, axis=1 - len(readers[0].shape), channels=len(smoothing.factors))
    sources = finder.sources(value)
    if sources is None:
        return []
    for operand in sources:
        operand.multiply(rewriter, smoothing.for_input)
    for node in nodes:
        _ScaledOperand(node, 1, editable[node].along_inputs).multiply(rewriter, smoothing.for_weights)
    return finder.passed


@dataclass(frozen=True)
class _ScaledOperand:
    """A constant input of a node."""

    node: ir.Node
    position: int
    spread: Callable[[Array], Array]
    """Arranges a factor for each channel to broadcast against the constant."""

    def multiply(self, rewriter: Rewriter, factors: Array) -> None:
        b, old = rewriter.at(self.node), self.node.inputs[self.position]
        tensor = b.tensor(old)
        assert old is not None and tensor is not None
        new = b.constant(scaled(tensor, self.spread(factors)))
        new.name = rewriter.names().fresh(f"{old.name}/equalized")
        rewriter.rewire(self.node, self.position, new)


@dataclass
class _ScaleFinder:
    """Finds the constants whose scaling scales a value's channels, and nothing else."""

    editable: Mapping[ir.Node, Layer]
    axis: int
    """The axis of the channels, counted from the end."""
    channels: int
    passed: list[ir.Value] = field(default_factory=list)
    """The values between those constants and the value, which are scaled with it."""

    def sources(self, value: ir.Value) -> list[_ScaledOperand] | None:
        node = value.producer()
        if node is None or value.is_graph_output() or value is not node.outputs[0]:
            return None
        found = self._in_layer(self.editable[node]) if node in self.editable else self._in_op(node)
        if found is not None:
            self.passed.append(value)
        return found

    def _in_layer(self, layer: Layer) -> list[_ScaledOperand] | None:
        if layer.shape[0] != self.channels or self.axis != 1 - len(layer.shape):
            return None
        bias = _constants_at(layer.node, [2], axis=-1)
        return None if bias is None else [_ScaledOperand(layer.node, 1, layer.along_outputs), *bias]

    def _in_op(self, node: ir.Node) -> list[_ScaledOperand] | None:
        op = walk.op_name(node)
        constant = next((position for position, value in enumerate(node.inputs) if _constant_size(value)), None)
        if op in _NORM_PARAMETERS and self.axis == -1:
            return _constants_at(node, _NORM_PARAMETERS[op], axis=-1)
        if op in _HOMOGENEOUS or (op in _HOMOGENEOUS_POOLS and self.axis < -1):
            return self._before(node, 0)
        if constant is None:
            return (self._before(node, 0) or self._before(node, 1)) if op == "Mul" else None
        # A lone factor is likely part of an activation, which the runtime would then no longer recognise.
        if op == "Mul" and _constant_size(node.inputs[constant]) > 1:
            return _constants_at(node, [constant], self.axis)
        if op == "Add" and (earlier := self._before(node, 1 - constant)) is not None:
            return [_ScaledOperand(node, constant, _along(self.axis)), *earlier]
        return None

    def _before(self, node: ir.Node, position: int) -> list[_ScaledOperand] | None:
        operand = node.inputs[position]
        return self.sources(operand) if operand is not None and edges.use_count(operand) == 1 else None


def _constants_at(node: ir.Node, positions: Sequence[int], axis: int) -> list[_ScaledOperand] | None:
    """The node's operands at those of the positions where it has one. None if one is not constant."""
    given = [position for position, value in enumerate(node.inputs) if position in positions and value is not None]
    if not all(_constant_size(node.inputs[position]) for position in given):
        return None
    return [_ScaledOperand(node, position, _along(axis)) for position in given]


def _constant_size(value: ir.Value | None) -> int:
    """The count of a constant's elements, or 0 for any other value."""
    tensor = None if value is None else constants.tensor_of(value)
    return 0 if tensor is None else tensor.size


def _along(axis: int) -> Callable[[Array], Array]:
    """Arranges factors along an axis that counts from the end."""
    return lambda factors: factors.reshape(-1, *[1] * (-axis - 1))
