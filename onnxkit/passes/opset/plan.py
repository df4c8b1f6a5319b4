"""Swaps each node of a graph that differs between two opsets for its conversion."""

from __future__ import annotations

from collections.abc import Iterable, Set
from dataclasses import replace
from functools import cache
from typing import TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from onnxkit.graph import edges, schemas, walk
from onnxkit.graph.erase import erase
from onnxkit.graph.names import Names
from onnxkit.passes.opset import loadable, registry
from onnxkit.passes.opset.adapter import InconvertibleError, NodeAdapter, loses_types, require, require_types
from onnxkit.passes.opset.expansions import standard_body
from onnxkit.rewrite import VERBATIM, Listener, Rewriter
from onnxkit.shapes import dims

_Swaps: TypeAlias = dict[ir.Value, ir.Value]

CONVERSION = "the opset conversion"
_DEPRECATED = {"Upsample": 9, "Scatter": 9, "GroupNormalization": 21}
"""For each deprecated op, an opset whose schema has the same arguments as the deprecated one."""


class OpsetPlan:
    """The conversion of one graph or function. Making it changes nothing, and shows that every node converts."""

    def __init__(self, rewriter: Rewriter, root: ir.Graph, optional: Set[ir.Value] = frozenset()) -> None:
        """`optional` holds the inputs of a function that may be left out. Raises InconvertibleError."""
        self._rewriter, self._root = rewriter, root
        self._opset = rewriter.settings.opset or 0
        self._nodes: list[tuple[ir.Node, schemas.Schema]] = []
        self.parameters_read: set[str | None] = set()
        """The function's attributes that become inputs, and so are read by a Constant node."""
        for node in walk.nodes(root):
            if node.domain:
                continue
            try:
                self._try(node, optional)
            except InconvertibleError as error:
                raise InconvertibleError(f"{walk.describe(node)}: {error}") from error
            finally:
                rewriter.discard()

    def _try(self, node: ir.Node, optional: Set[ir.Value]) -> None:
        """Build the node's conversion without committing it, and note whether it needs one."""
        source = self._root.opset_imports[""]
        schema = _schema_if_affected(node.op_type, source, self._opset)
        if schema is None:
            loadable.require_not_retired(node, source, self._opset)
            return
        require(optional.isdisjoint(node.inputs), "some calls of its function leave out its input")
        if self._swaps(node, schema, Names()):
            self._nodes.append((node, schema))
        for staged in self._rewriter.stage(self._root).nodes:
            if staged.op_type == "Constant":
                self.parameters_read.update(attribute.ref_attr_name for attribute in staged.attributes.values())

    def commit(self) -> None:
        """Convert the nodes. The facts that this needs were all inferred while planning, and so at the old opset."""
        for node, schema in self._nodes:
            if node.graph is not None:
                self._rewriter.replace(self._swaps(node, schema, self._rewriter.names(self._root)))
        self._root.opset_imports[""] = self._opset

    def _swaps(self, node: ir.Node, schema: schemas.Schema, names: Names) -> _Swaps:
        require(_is_well_formed(node, schema), "its inputs, outputs or attributes do not fit its schema")
        try:
            return dict(zip(node.outputs, _adapted(NodeAdapter(node, schema, self._rewriter, names)), strict=False))
        except InconvertibleError:
            self._rewriter.discard()
            adapter = NodeAdapter(node, schema, self._rewriter, names)
            if (body := standard_body(adapter)) is None:
                raise
            return _inlined(adapter, body)
        except (IndexError, ValueError, ZeroDivisionError) as error:  # such as an axis that its input lacks
            raise InconvertibleError(f"its arguments are not valid ({error})") from error


def converting(model: ir.Model, opset: int, listeners: Iterable[Listener] = ()) -> Rewriter:
    rewriter = Rewriter(model, replace(VERBATIM, opset=opset), listeners=listeners)
    rewriter.rule = CONVERSION
    return rewriter


@cache
def _schema_if_affected(op: str, source: int, opset: int) -> schemas.Schema | None:
    """The op's schema at the source opset, unless the op is unknown or has only gained types."""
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
    """Whether the node fits its schema. Unlike `Schema.fits`, it lets attributes be a function's parameters."""
    given = [value is not None or index in schema.optional_inputs for index, value in enumerate(node.inputs)]
    kinds = {name: attribute.type.value for name, attribute in edges.attributes(node).items()}
    has_inputs = schema.required_inputs <= len(given) <= schema.max_inputs and all(given)
    has_attributes = schema.required_attributes <= kinds.keys() and kinds.items() <= schema.attribute_types.items()
    return has_inputs and has_attributes and bool(node.outputs)


def _adapted(adapter: NodeAdapter) -> list[ir.Value]:
    """The values that replace the node's outputs; none if it can stay."""
    loadable.require_loadable(adapter)
    adapter.drop("consumed_inputs")  # a hint about memory, before opset 6
    for step in registry.between(adapter.op, adapter.facts.opset, adapter.opset):
        if (result := step(adapter)) is not None:
            return result if isinstance(result, list) else [result]
    if loses_types(adapter.node.op_type, adapter.facts.opset, adapter.opset):
        require_types(adapter)
    return [] if adapter.is_unchanged() else adapter.build()


def _spell_out_sizes(rewriter: Rewriter, body: ir.Graph) -> None:
    """A Reshape cannot work out a -1 from an empty tensor, which the op that it helps to define may take."""
    facts = rewriter.facts(body)
    for node in [node for node in body if node.op_type == "Reshape"]:
        target = dims.static(facts.sizes_argument(node, "shape"))
        shape = facts[node.outputs[0]].shape
        if target and shape and -1 in target and isinstance(size := shape[target.index(-1)], int):
            sizes = np.array([size if entry == -1 else entry for entry in target], np.int64)
            rewriter.rewire(node, 1, rewriter.at(node).constant(sizes))
    rewriter.remove_dead_nodes()


def _inlined(adapter: NodeAdapter, body: ir.Graph) -> _Swaps:
    try:
        with converting(ir.Model(body, ir_version=10), adapter.opset) as inner:
            inner.remove_dead_nodes()
            _spell_out_sizes(inner, body)
            OpsetPlan(inner, body).commit()
        for node in body:
            node.metadata_props.update(adapter.node.metadata_props)
        results = adapter.b.inline(body, *adapter.node.inputs, name=adapter.fresh)
    except InconvertibleError as error:
        raise InconvertibleError(f"its definition needs {error}") from None
    finally:
        for node in list(body):  # a subgraph in it may read the model's values
            erase(node)
    swaps: _Swaps = {}
    for output, result in zip((value for value in adapter.node.outputs if value.name), results, strict=True):
        is_its_own = result.graph is None and result.producer() is not None and result not in swaps.values()
        swaps[output] = result if is_its_own else adapter.emit("Identity", result)
    return swaps
