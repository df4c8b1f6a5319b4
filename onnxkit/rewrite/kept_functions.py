"""Keeps the nodes that a rule replaces as the local function of the op that it builds."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count

import onnx_ir as ir

from onnxkit.errors import RuleError
from onnxkit.graph import constants, functions, identity, marks, walk
from onnxkit.rewrite.arguments import UnbuildableError


@contextmanager
def kept_as_function(model: ir.Model, swaps: Mapping[ir.Value, ir.Value], rule: str) -> Iterator[None]:
    """Define the new node by the old ones, for the edit in this block. If that declines, the definition goes."""
    call = next(iter(swaps.values())).producer()
    if (
        call is None
        or call.graph is not None
        or not call.domain
        or any(new.producer() is not call for new in swaps.values())
    ):
        raise RuleError(f"rule {rule} has keep_function, so it must return outputs of one new node of another domain")
    olds = {new: old for old, new in swaps.items()}
    if not all(output in olds for output in call.outputs):
        raise UnbuildableError("an output of its new node replaces nothing, so no function computes it")
    outputs = [olds[output] for output in call.outputs]
    function = functions.opaque_function(
        model, call.op_identifier(), _region(call, outputs, rule), call.inputs, outputs, call.attributes
    )
    key = _key(function)
    if (equal := _equal_function(model, call, key)) is None:
        function.overload = _free_overload(model, call)
    defined = equal or function
    defined.meta[marks.KEPT], call.overload = key, defined.overload
    version = model.ir_version
    functions.add(model, defined)
    try:
        yield
    except UnbuildableError:
        if equal is None:
            del model.functions[function.identifier()]
            model.ir_version = version
        raise


def _region(call: ir.Node, outputs: list[ir.Value], rule: str) -> list[ir.Node]:
    """The nodes between the call's inputs and these values, in an order that depends on their structure alone."""
    region: dict[ir.Node, None] = {}
    pending = [(value, False) for value in reversed(outputs)]
    while pending:
        value, is_ready = pending.pop()
        if value in call.inputs or constants.tensor_of(value) is not None or (node := value.producer()) in region:
            continue
        if node is None:
            raise RuleError(
                f"rule {rule} cannot keep a function: it needs {value.name!r}, which its new node does not read"
            )
        if any(attribute.is_ref() for attribute in node.attributes.values()):
            raise UnbuildableError("the nodes that it would keep use parameters of the function around them")
        if is_ready:
            region[node] = None
        else:
            pending += [(value, True), *((operand, False) for operand in reversed(walk.operands(node)))]
    return list(region)


def _key(function: ir.Function) -> Hashable:
    """Equal for functions that differ only in names. That of a kept one dates from before rules edited its body."""
    kept: Hashable = function.meta.get(marks.KEPT)
    return kept or (identity.attribute_key(ir.AttrGraph("body", function.graph)), frozenset(function.attributes))


def _equal_function(model: ir.Model, call: ir.Node, key: Hashable) -> ir.Function | None:
    namesakes = (function for name, function in model.functions.items() if name[:2] == call.op_identifier()[:2])
    return next((function for function in namesakes if _key(function) == key), None)


def _free_overload(model: ir.Model, call: ir.Node) -> str:
    """One that no function has, nor any node that was meant for a kernel."""
    names = {*model.functions, *(node.op_identifier() for node in walk.model_nodes(model))}
    overloads = (str(number or "") for number in count())
    return next(overload for overload in overloads if (call.domain, call.op_type, overload) not in names)
