"""Finds the values whose last digit matters, because a rounding or a comparison reads it.

`41 / 41 * 2` is 2, and `41 * (2 / 41)` is just below it. That is harmless until a Floor makes it 1.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import wraps
from typing import Concatenate, ParamSpec

import numpy as np
import onnx_ir as ir

from onnxkit.graph import constants, edges, tensors, traits, walk
from onnxkit.rewrite import Builder, Edit, Listener, Replacement

_Captures = ParamSpec("_Captures")

_ALL = slice(None)
_STEP_INPUTS = {
    **dict.fromkeys(traits.COMPARISON_OPS | {"Floor", "Ceil", "Round", "Sign", "Mod", "Range", "BitCast"}, _ALL),
    **dict.fromkeys(("ThresholdedRelu", "Shrink", "NonZero", "Unique", "QuantizeLinear", "CastLike"), slice(1)),
    **dict.fromkeys(("Resize", "Upsample", "RoiAlign", "MaxRoiPool"), slice(1, None)),
    "OneHot": slice(2),
    **dict.fromkeys(("com.microsoft::QuantizeLinear", "trt::TRT_FP8QuantizeLinear"), slice(1)),
    **{f"ai.onnx.ml::{op}": _ALL for op in ("Binarizer", "Imputer", "LabelEncoder", "OneHotEncoder")},
    **{f"ai.onnx.ml::TreeEnsemble{kind}": _ALL for kind in ("", "Classifier", "Regressor")},
}
"""By op, the inputs in which its result jumps."""
_BLURS = (
    traits.SOFTMAX_OPS
    | traits.RECURRENT_OPS
    | traits.NORM_OPS - {"BatchNormalization"}
    | traits.SIZE_OPS
    | {"Attention", "DynamicQuantizeLinear", "ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression"}
)
"""No input of these sets the last digit of a result by design. A tie after them is an accident."""
_FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_SAMPLED, _FEWEST_DISTINCT = 1024, 32


def regroups(
    function: Callable[Concatenate[Builder, _Captures], Replacement],
) -> Callable[Concatenate[Builder, _Captures], Replacement]:
    """Decorate a rule whose result is equal only up to rounding, so that it declines where the last digit matters."""

    @wraps(function)
    def guarded(b: Builder, /, *arguments: _Captures.args, **captures: _Captures.kwargs) -> Replacement:
        if (built := function(b, *arguments, **captures)) is None:
            return None
        if any(is_rounded_later(b, value) for value in (built if isinstance(built, Mapping) else b.node.outputs)):
            return b.decline("it would change last digits that are later rounded or compared")
        return built

    return guarded


def is_rounded_later(b: Builder, value: ir.Value) -> bool:
    return value in b.analysis(RoundedValues)


def is_trained(weight: tensors.Tensor) -> bool:
    """Whether the weight is made of arbitrary fractions, unlike a box filter or a matrix of counts."""
    if weight.size < _FEWEST_DISTINCT or not weight.dtype.is_floating_point():
        return False
    _, rows = next(tensors.row_blocks(weight))
    sample = np.asarray(rows.flat[:: max(1, rows.size // _SAMPLED) | 1], np.float64)
    return len(np.unique(sample[sample * 256 != np.rint(sample * 256)])) >= _FEWEST_DISTINCT


class RoundedValues(Listener):
    """A walk upwards from every rounding, through subgraphs and functions, as far as trained layers."""

    def __init__(self, model: ir.Model) -> None:
        self._functions = model.functions
        self._found: set[ir.Value] = set()
        self._entrances: defaultdict[ir.Value, list[ir.Value]] = defaultdict(list)
        """For each input of a body or a function, the values that it may be given."""
        self.committed(Edit("", added=[node for root in walk.roots(model) for node in root]))

    def __contains__(self, value: ir.Value) -> bool:
        return value in self._found

    def committed(self, edit: Edit) -> None:
        nodes = [inner for node in edit.added for inner in walk.with_bodies(node)]
        swaps = edit.swaps
        for node in nodes:
            self._note_entrances(node)
        for old in [old for old in swaps if old in self._found]:
            self._found.remove(old)  # it may live on as the result of a new node
            self._add([old, swaps[old]])
        self._add(value for node in nodes for value in _rounded_operands(node))

    def _note_entrances(self, node: ir.Node) -> None:
        if (function := self._functions.get(node.op_identifier())) is not None:
            for parameter, argument in zip(function.inputs, node.inputs, strict=False):
                self._entrances[parameter] += filter(None, [argument])
                self._add([argument] if parameter in self._found else [])
        for body in walk.subgraphs(node):
            for value in body.inputs:
                self._entrances[value] = [*filter(None, node.inputs), *body.outputs]

    def _add(self, values: Iterable[ir.Value | None]) -> None:
        pending = list(values)
        while pending:
            if (value := pending.pop()) is not None and value not in self._found:
                self._found.add(value)
                pending += self._sources(value)

    def _sources(self, value: ir.Value) -> Iterator[ir.Value | None]:
        if (node := value.producer()) is None:
            yield from self._entrances.get(value, ())
        elif (function := self._functions.get(node.op_identifier())) is not None:
            yield from function.outputs[value.index() :][:1]
        elif node.domain or not _blurs(node, value):
            yield from node.inputs
            yield from (result for body in walk.subgraphs(node) for result in body.outputs)


def _blurs(node: ir.Node, result: ir.Value) -> bool:
    if node.op_type in traits.WEIGHTED_OPS:
        weights = (constants.tensor_of(value) for value in node.inputs[:2] if value is not None)
        return any(weight is not None and is_trained(weight) for weight in weights)
    return node.op_type in _BLURS or (node.op_type in ("TopK", "MaxPool") and result.index() == 1)


def _rounded_operands(node: ir.Node) -> Sequence[ir.Value | None]:
    op = walk.op_name(node)
    if op == "Cast":
        given = edges.attributes(node).get("to")
        return () if given is not None and given.value in _FLOAT_TYPES else node.inputs
    if op == "GridSample" and (mode := edges.attributes(node).get("mode")) and mode.value in ("nearest", None):
        return node.inputs[1:]
    is_nan_test = op == "Equal" and len(set(node.inputs)) == 1
    return node.inputs[_STEP_INPUTS[op]] if op in _STEP_INPUTS and not is_nan_test else ()
