"""A model as lines of text, which are the same for the same model however it is stored."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from onnxkit.graph import identity, tensors, walk
from onnxkit.graph.tensors import Tensor
from onnxkit.report.summary import Port
from onnxkit.report.weights import spell_type
from onnxkit.terminal import printable

_LONGEST_SPELLED = 8
_PLAIN_NAME = re.compile(r"[\w./:-]+")
_Kind = ir.AttributeType


def listing(model: ir.Model) -> Iterator[str]:
    lines = [f"ir_version {model.ir_version}"]
    lines += (f"opset {domain or 'ai.onnx'} {version}" for domain, version in sorted(model.opset_imports.items()))
    lines += (f"metadata {_name(key)} = {json.dumps(text)}" for key, text in sorted(model.metadata_props.items()))
    yield from map(printable, [*lines, *_graph(model.graph)])
    for key, function in sorted(model.functions.items()):
        defaults = _attributes(function.attributes.values())
        yield printable(f"function {'::'.join(filter(None, key))}{defaults}")
        yield from (f"  {printable(line)}" for line in _graph(function.graph))


def _graph(graph: ir.Graph) -> Iterator[str]:
    yield from (f"input {_name(value.name)}: {Port.of(value)}" for value in graph.inputs)
    yield from (f"output {_name(value.name)}: {Port.of(value)}" for value in graph.outputs)
    for name in sorted(graph.initializers):
        if (tensor := graph.initializers[name].const_value) is not None:
            yield f"weight {_name(name)}: {spell_tensor(tensor)}"
    for node in graph:
        yield from _node(node)


def _node(node: ir.Node) -> Iterator[str]:
    op = f"{walk.op_name(node)}::{node.overload}" if node.overload else walk.op_name(node)
    given = node.attributes
    body_names = sorted(name for name in given if given[name].type == _Kind.GRAPH and not given[name].is_ref())
    attributes = _attributes(given[name] for name in given if name not in body_names)
    yield f"{_names(node.outputs)} = {op}{attributes}({_names(node.inputs)})"
    for name, body in zip(body_names, identity.bodies_by_name(node), strict=True):
        yield f"  {name}:"
        yield from (f"    {line}" for line in _graph(body))


def _names(values: Iterable[ir.Value | None]) -> str:
    return ", ".join(_name(None if value is None else value.name) for value in values)


def _attributes(items: Iterable[ir.Attr]) -> str:
    spelled = ", ".join(sorted(f"{item.name}={spell_attribute(item)}" for item in items))
    return f"<{spelled}>" if spelled else ""


def _name(name: str | None) -> str:
    return name if name and _PLAIN_NAME.fullmatch(name) else json.dumps(name or "", ensure_ascii=False)


def spell_attribute(item: ir.Attr) -> str:
    if item.ref_attr_name or item.value is None:
        return f"@{item.ref_attr_name or item.name}"
    if item.type in (_Kind.TENSOR, _Kind.TENSORS):
        return ", ".join(map(spell_tensor, [item.value] if item.type == _Kind.TENSOR else item.value))
    if item.type == _Kind.FLOAT:
        return str(np.float32(item.value))
    return " ".join(repr(list(item.value) if isinstance(item.value, tuple) else item.value).split())


def spell_tensor(tensor: Tensor) -> str:
    """A tensor's type and hash, and its values if they are few."""
    values = f" = {', '.join(map(str, tensor.numpy().ravel()))}" if 0 < tensor.size <= _LONGEST_SPELLED else ""
    return f"{spell_type(tensor)} sha256:{tensors.digest(tensor).hex()[:16]}{values}"
