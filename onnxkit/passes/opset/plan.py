"""Swaps each node of a graph that differs between two opsets for its conversion."""

from __future__ import annotations

from collections.abc import Set
from functools import cache
from typing import TypeAlias

import onnx
import onnx_ir as ir

from onnxkit.graph import constants, edges, schemas, walk
from onnxkit.graph.clone import Cloner
from onnxkit.graph.erase import erase, sweep
from onnxkit.graph.names import Names
from onnxkit.passes.opset import loadable, registry
from onnxkit.passes.opset.adapter import InconvertibleError, NodeAdapter, loses_types, require, require_types
from onnxkit.passes.opset.expansions import standard_body
from onnxkit.shapes.facts import Facts

_Swaps: TypeAlias = dict[ir.Value, ir.Value]

_DEPRECATED = {"Upsample": 9, "Scatter": 9, "GroupNormalization": 21}
"""For each, an opset whose schema has the same arguments as the deprecated one."""


class OpsetPlan:
    """The edits to one graph. None is made until all are planned, because facts are inferred at the old opset."""

    def __init__(
        self,
        root: ir.Graph,
        opset: int,
        is_function: bool = False,
        names: Names | None = None,
        optional: Set[ir.Value] = frozenset(),
    ) -> None:
        """Raises InconvertibleError, and leaves the graph as it was, if a node has no conversion.

        `optional` holds the inputs of a function that may be left out.
        """
        self._facts, self._opset, self._is_function = Facts(root, is_function=is_function), opset, is_function
        self._names = names or Names.of(root)
        self._swaps: dict[NodeAdapter, _Swaps] = {}
        for node in walk.nodes(root):
            try:
                if not node.domain and (schema := _schema_if_affected(node.op_type, self._facts.opset, opset)):
                    require(optional.isdisjoint(node.inputs), "some calls of its function leave out its input")
                    self._plan(node, schema)
                elif not node.domain:
                    loadable.require_not_retired(node, self._facts.opset, opset)
            except InconvertibleError as error:
                self.discard()
                raise InconvertibleError(f"{walk.describe(node)}: {error}") from error

    @property
    def new_nodes(self) -> list[ir.Node]:
        return [node for call in self._swaps for node in call.nodes]

    def discard(self) -> None:
        for call in self._swaps:
            call.discard()

    def commit(self) -> None:
        for call, swaps in self._swaps.items():
            _replace(call, swaps)
        self._facts.root.opset_imports[""] = self._opset
        if self._is_function:
            constants.lower_initializers(self._facts.root)

    def _plan(self, node: ir.Node, schema: schemas.Schema) -> None:
        require(_is_well_formed(node, schema), "its inputs, outputs or attributes do not fit its schema")
        call = NodeAdapter(node, schema, self._facts, self._opset, self._names)
        try:
            swaps = dict(zip(node.outputs, _adapted(call), strict=False))
        except InconvertibleError:
            call.discard()
            call = NodeAdapter(node, schema, self._facts, self._opset, self._names)
            if (body := standard_body(call)) is None:
                raise
            swaps = _inlined(call, body)
        except (IndexError, ValueError, ZeroDivisionError) as error:  # such as an axis that its input lacks
            call.discard()
            raise InconvertibleError(f"its arguments are not valid ({error})") from error
        if swaps:
            self._swaps[call] = swaps


@cache
def _schema_if_affected(op: str, source: int, opset: int) -> schemas.Schema | None:
    """None for an op that is unknown, or that only gained types."""
    before, after = schemas.schema(op, source), schemas.schema(op, opset)
    if before is None and op in _DEPRECATED and onnx.defs.has(op, source):
        return schemas.schema(op, _DEPRECATED[op])
    if before is None or after is None or loadable.has_gap(op, opset):
        return before
    is_alike = (before.inputs, before.attribute_types) == (after.inputs, after.attribute_types)
    return (
        None if is_alike and not loses_types(op, source, opset) and not registry.between(op, source, opset) else before
    )


def _is_well_formed(node: ir.Node, schema: schemas.Schema) -> bool:
    """Looser than `Schema.fits`: attributes may be a function's parameters."""
    given = [value is not None or index in schema.optional_inputs for index, value in enumerate(node.inputs)]
    kinds = {name: attribute.type.value for name, attribute in edges.attributes(node).items()}
    has_inputs = schema.required_inputs <= len(given) <= schema.max_inputs and all(given)
    has_attributes = schema.required_attributes <= kinds.keys() and kinds.items() <= schema.attribute_types.items()
    return has_inputs and has_attributes and bool(node.outputs)


def _adapted(call: NodeAdapter) -> list[ir.Value]:
    """The values that replace the node's outputs; none if it can stay."""
    loadable.require_loadable(call)
    call.drop("consumed_inputs")  # a hint about memory, before opset 6
    for adapter in registry.between(call.op, call.facts.opset, call.opset):
        if (result := adapter(call)) is not None:
            return result if isinstance(result, list) else [result]
    if loses_types(call.node.op_type, call.facts.opset, call.opset):
        require_types(call)
    return [] if call.is_unchanged() else call.build()


def _inlined(call: NodeAdapter, body: ir.Graph) -> _Swaps:
    stem = call.node.outputs[0].name
    given = dict(zip(body.inputs, call.node.inputs, strict=True))
    cloner = Cloner(given, lambda name: call.names.fresh(f"{stem}/{name}"))
    sweep(body, set())
    try:
        OpsetPlan(body, call.opset, names=call.names).commit()
        call.nodes, call.weights = cloner.body(body)
    except InconvertibleError as error:
        raise InconvertibleError(f"its definition needs {error}") from None
    finally:
        for node in list(body):  # a subgraph in it may read the model's values
            erase(node)
    swaps: _Swaps = {}
    for output, value in zip((it for it in call.node.outputs if it.name), body.outputs, strict=True):
        result = cloner.values[value] or value
        is_its_own = result.producer() in call.nodes and result not in swaps.values()
        swaps[output] = result if is_its_own else call.emit("Identity", result)
    return swaps


def _replace(call: NodeAdapter, swaps: _Swaps) -> None:
    node, graph = call.node, call.node.graph
    assert graph is not None
    for weight in call.weights:
        graph.initializers.add(weight)
    for output, result in swaps.items():
        edges.redirect(result, output)
        edges.swap_producers(output, result)
    graph.insert_before(node, call.nodes)
    for heir in call.nodes:
        heir.metadata_props.update(node.metadata_props)
    erase(node)
