"""Evens out the channels of each layer's input: `x @ W` is `(x / s) @ (s * W)`.

One grid then suits all channels. The division goes into whatever computes `x` where that is possible, and is left
for the quantised layer to do where it is not.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.analysis.weights import weights_of
from onnxkit.compress.quantize.smoothing import InputModel, Smoothing
from onnxkit.compress.statistics.moments import Observed
from onnxkit.compress.statistics.observation import Port, input_port
from onnxkit.graph import constants, edges, walk
from onnxkit.graph.tensors import Array, scaled
from onnxkit.rewrite import VERBATIM, Rewriter
from onnxkit.terminal import progress

_WORTH_FOLDING, _WORTH_A_NODE, _WORTH_OUTLIERS = 0.95, 0.6, 0.4
"""The most that each remedy may leave of the predicted squared error."""
_HOMOGENEOUS = ("Relu", "LeakyRelu")
_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
_NORM_OPERANDS = {
    "LayerNormalization": (1, 2),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1,),
    "com.microsoft::SkipLayerNormalization": (2, 3),
    "com.microsoft::SkipSimplifiedLayerNormalization": (2,),
}


@dataclass
class Equalized:
    folded: int = 0
    """How many inputs the model now computes evened out."""
    smoothings: dict[Port, Smoothing] = field(default_factory=dict)
    """For the inputs that a quantised layer has to even out itself."""


@dataclass(frozen=True)
class _Operand:
    """A constant input of a node."""

    node: ir.Node
    index: int
    spread: Callable[[Array], Array]
    """Arranges a factor for each channel to broadcast against it."""


def _along(axis: int) -> Callable[[Array], Array]:
    """For an axis that counts from the end."""
    return lambda factors: factors.reshape(-1, *[1] * (-axis - 1))


def equalize(model: ir.Model, layers: Sequence[Layer], observed: dict[Port, Observed]) -> Equalized:
    """Edits the model, which computes the same afterwards, and brings `observed` up to date."""
    result = Equalized()
    readers: dict[Port, list[Layer]] = {}
    # A weight with several readers would need a copy for each.
    own = [it.lead for it in weights_of(layers) if len(it.layers) == 1 and _is_plain(it.lead)]
    for layer in own:
        readers.setdefault(input_port(layer), []).append(layer)
    shared = {input_port(layer) for layer in layers if layer not in own}
    editable = {
        node: layer for layer in own if (node := layer.result.producer()) is not None and _holds_alone(node, layer)
    }
    with Rewriter(model, VERBATIM) as rewriter, progress("equalising", len(readers), "input") as bar:
        for port, group in readers.items():
            bar.update()
            if port in shared or not observed[port].is_usable:
                continue
            guide, is_matmul = InputModel(group, observed[port]), group[0].kind == "matmul"
            best = guide.best(with_outliers=False)
            if is_matmul and (split := guide.best(with_outliers=True)).remaining < _WORTH_OUTLIERS * best.remaining:
                result.smoothings[port] = split
            elif best.remaining < _WORTH_FOLDING and (passed := _fold(rewriter, group[0].input, group, editable, best)):
                for key in observed.keys() & {(value.name, port[1]) for value in passed}:
                    observed[key] = observed[key].times(best.for_input)
                result.folded += 1
            elif is_matmul and best.remaining < _WORTH_A_NODE:
                result.smoothings[port] = best
        rewriter.remove_dead_nodes()
    return result


def _fold(
    rewriter: Rewriter, value: ir.Value, readers: Sequence[Layer], layers: dict[ir.Node, Layer], smoothing: Smoothing
) -> list[ir.Value]:
    """Returns the values that are now divided by the factors: none, where the division has nowhere to go."""
    nodes, passed = [node for node in edges.readers(value) if layers.get(node) in readers], list[ir.Value]()
    if not edges.use_count(value) == len(set(nodes)) == len(readers):
        return []
    if (sources := _sources(value, 1 - len(readers[0].shape), len(smoothing.factors), layers, passed)) is None:
        return []
    for operand in sources:
        _multiply(rewriter, operand, smoothing.for_input)
    for node in nodes:
        _multiply(rewriter, _Operand(node, 1, layers[node].along_inputs), smoothing.for_weights)
    return passed


def _is_plain(layer: Layer) -> bool:
    is_single = layer.dtype == layer.tensor.dtype == ir.DataType.FLOAT
    return is_single and layer.kind in ("matmul", "conv") and not layer.setting("transA", 0)


def _holds_alone(node: ir.Node, layer: Layer) -> bool:
    return node.inputs[1] is layer.weight and edges.use_count(layer.weight) == 1


def _sources(
    value: ir.Value, axis: int, channels: int, layers: dict[ir.Node, Layer], passed: list[ir.Value]
) -> list[_Operand] | None:
    """The constants whose scaling scales the value's channels and nothing else. Notes the values on the way."""
    node = value.producer()
    if node is None or value.is_graph_output() or value is not node.outputs[0]:
        return None
    op, fixed = walk.op_name(node), [it is not None and constants.tensor_of(it) is not None for it in node.inputs]

    def upstream(index: int) -> list[_Operand] | None:
        source = node.inputs[index]
        is_private = source is not None and edges.use_count(source) == 1
        return _sources(source, axis, channels, layers, passed) if source is not None and is_private else None

    def own(*indices: int, axis: int) -> list[_Operand] | None:
        given = [index for index in indices if index < len(node.inputs) and node.inputs[index] is not None]
        return (
            [_Operand(node, index, _along(axis)) for index in given] if all(fixed[index] for index in given) else None
        )

    found = None
    if node in layers:
        layer = layers[node]
        if layer.shape[0] == channels and axis == 1 - len(layer.shape):
            bias = own(2, axis=-1)
            found = None if bias is None else [_Operand(node, 1, layer.along_outputs), *bias]
    elif op in _NORM_OPERANDS and axis == -1:
        found = own(*_NORM_OPERANDS[op], axis=-1)
    elif op in _HOMOGENEOUS or (op in _POOLS and axis < -1):
        found = upstream(0)
    elif op == "Mul" and not any(fixed):
        found = upstream(0) or upstream(1)
    elif op == "Mul" and _is_per_channel(node.inputs[fixed.index(True)]):
        found = own(fixed.index(True), axis=axis)
    elif op == "Add" and any(fixed) and (rest := upstream(1 - fixed.index(True))) is not None:
        found = [_Operand(node, fixed.index(True), _along(axis)), *rest]
    if found is not None:
        passed.append(value)
    return found


def _is_per_channel(value: ir.Value | None) -> bool:
    """A lone number is likely part of an activation, which the runtime would then no longer recognise."""
    return value is not None and (tensor := constants.tensor_of(value)) is not None and tensor.size > 1


def _multiply(rewriter: Rewriter, operand: _Operand, factors: Array) -> None:
    b, old = rewriter.at(operand.node), operand.node.inputs[operand.index]
    tensor = b.tensor(old)
    assert old is not None and tensor is not None
    new = b.constant(scaled(tensor, operand.spread(factors)))
    new.name = rewriter.names().fresh(f"{old.name}/equalized")
    rewriter.rewire(operand.node, operand.index, new)
