"""Makes one node of a region."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import constants, identity, marks, schemas, tensors, walk
from onnxkit.graph.clone import Cloner
from onnxkit.graph.names import Names
from onnxkit.graph.select import NameList, select
from onnxkit.passes.edit.attributes import attribute
from onnxkit.passes.edit.ports import all_named
from onnxkit.passes.edit.protocol import ModelEdit
from onnxkit.shapes.annotate import describe
from onnxkit.verify.claims import Remapped

_DEFINED_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
_FUNCTIONS_SINCE = 8


@dataclass(frozen=True, eq=False)
class Replace(ModelEdit):
    """The nodes from `inputs` to `outputs` become one `op`, written `DOMAIN.Op`."""

    inputs: NameList
    outputs: NameList
    op: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    function: bool = True
    """Whether the region is kept as the op's function. An op of ONNX or onnxruntime has a meaning already."""
    name, form = "--replace", "IN,..:OUT,..=DOMAIN.Op, which :NAME=VALUE,.. may follow"

    @classmethod
    def from_text(cls, text: str) -> Self:
        if (found := re.fullmatch(r"([^=]+)=([\w.-]+)(?:[:,(](.*?)\)?)?", text)) is None:
            raise ValueError
        # Exporters write names such as `onnx::Add_7` and `input:0`.
        colons = [it.start() for it in re.finditer(r"(?<!:):(?!:)", found[1])]
        cuts = [it for it in colons if not re.match(r":\d+($|[,:])", found[1][it:])] if len(colons) > 1 else colons
        (cut,) = cuts
        settings = [it.strip() for it in re.split(r",(?=\s*(?:\w+=|bare\b))", found[3] or "") if it.strip()]
        given = dict(it.split("=", 1) for it in settings if it != "bare")
        return cls(found[1][:cut], found[1][cut + 1 :], found[2], given, function="bare" not in settings)

    def apply(self, model: ir.Model) -> Remapped | None:
        known = all_named(model)
        outputs = [value for name in select("tensor", self.outputs, known) for value in known[name]]
        if len({value.graph for value in outputs}) > 1:
            raise OptionError(f"the outputs of {self.name} are in several graphs, or several have one of that name")
        if not outputs:
            raise OptionError(f"{self.name} names no output")
        graph, (domain, _, op_type) = outputs[0].graph, self.op.rpartition(".")
        domain = "" if domain == "ai.onnx" else domain
        if (node := outputs[0].producer()) and (node.domain, node.op_type) == (domain, op_type) and domain:
            if any(not _has(node, name, value) for name, value in self.attributes.items()):
                raise OptionError(f"{walk.describe(node)} is there with other attributes; use --set-attribute")
            return None
        has_function = self.function and domain not in _DEFINED_DOMAINS
        peers = (it for it in walk.model_nodes(model) if (it.domain, it.op_type) == (domain, op_type))
        if any((it.op_identifier() in model.functions) != has_function for it in peers):
            raise OptionError(f"the nodes of {self.op} must all have a function, or all be bare")
        if not domain and schemas.schema(op_type, model.opset_imports.get("", 0)) is None:
            raise OptionError(f"opset {model.opset_imports.get('')} has no op {op_type!r}; give yours a domain")
        names = select("tensor", self.inputs, known)
        with self.rewriting(model) as rewriter:
            scopes = rewriter.facts().scopes(graph)
            inputs = [next((it for it in known[name] if it.graph in scopes), known[name][0]) for name in names]
            region = _region(inputs, outputs)
            describe(rewriter.facts(), [it for it in outputs if not it.is_graph_output()])
            schema = schemas.schema(op_type, model.opset_imports.get(domain, 1), domain)
            kinds = {name: ir.AttributeType(it) for name, it in schema.attribute_types.items()} if schema else {}
            given = {name: attribute(name, value, kinds.get(name)) for name, value in self.attributes.items()}
            if has_function:
                overload = _define(model, domain, op_type, region, inputs, outputs, given)
            kept = {value.name or "": value.name or "" for value in inputs}
            try:
                make = getattr(rewriter.at(region[-1]).domain(domain), op_type)
                results = make(*inputs, outputs=len(outputs), **(given if schema else {}))
            except TypeError as error:
                raise OptionError(f"{self.name}: {error}") from None
            results[0].producer().overload = overload if has_function else ""
            results[0].producer().attributes.update(given)
            rewriter.replace(dict(zip(outputs, results, strict=True)))
        if has_function:
            return Remapped(kept={value.name or "": value.name or "" for value in outputs if value.graph})
        return Remapped({it.name or "": it.name or "" for it in outputs if it.graph}, kept, stand_ins="agree")


def _has(node: ir.Node, name: str, value: Any) -> bool:
    old = node.attributes.get(name)
    return old is not None and identity.attribute_key(old) == identity.attribute_key(attribute(name, value, old.type))


def _region(inputs: list[ir.Value], outputs: list[ir.Value]) -> list[ir.Node]:
    """In the graph's order. It may read constants besides its inputs."""
    graph, nodes, pending = outputs[0].graph, set[ir.Node](), list(outputs)
    for value in pending:
        if (value in inputs or constants.tensor_of(value) is not None) and value not in outputs:
            continue
        if (node := value.producer()) is None or node.graph is not graph or value in inputs:
            raise OptionError(f"the region also needs {value.name!r}, or does not compute it; name all its inputs")
        if node not in nodes:
            nodes.add(node)
            pending += walk.operands(node)
    later = set(outputs)
    for node in graph or ():
        if node not in nodes and not later.isdisjoint(walk.operands(node)):
            later.update(node.outputs)
    for value in (value for value in inputs if value in later):
        raise OptionError(f"the region's input {value.name!r} is computed from one of its outputs")
    return [node for node in graph or () if node in nodes]


def _define(
    model: ir.Model,
    domain: str,
    op_type: str,
    region: list[ir.Node],
    inputs: list[ir.Value],
    outputs: list[ir.Value],
    given: Mapping[str, ir.Attr],
) -> str:
    """Add the region as a function, and return its overload. Each further region of one op gets its own."""
    names, nodes = Names(), list[ir.Node]()
    cloner = Cloner({it: ir.Value(name=names.fresh(it.name or "")) for it in inputs}, names.fresh)
    for value in dict.fromkeys(it for node in region for it in walk.operands(node) if it not in inputs):
        if (tensor := constants.tensor_of(value)) is not None and value.producer() not in region:
            cloner.values[value] = held = ir.Value(name=names.fresh(value.name or ""))
            nodes.append(constants.constant_node(held, tensors.alias(tensor)))
    nodes += map(cloner.node, region)
    ports = ([cloner.values[it] or it for it in side] for side in (inputs, outputs))
    domains = {"", *(inner.domain for node in nodes for inner in walk.with_bodies(node))}
    body = ir.Graph(
        *ports, nodes=nodes, opset_imports={it: v for it, v in model.opset_imports.items() if it in domains}
    )
    count = sum(key[:2] == (domain, op_type) for key in model.functions)
    parameters = [ir.Attr(name, item.type, None) for name, item in given.items()]
    function = ir.Function(domain, op_type, str(count or ""), graph=body, attributes=parameters)
    function.metadata_props[marks.OPAQUE] = "1"
    model.functions[function.identifier()] = function
    model.ir_version = max(model.ir_version, 10 if count else _FUNCTIONS_SINCE)
    return function.overload
