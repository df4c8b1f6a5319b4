"""Makes one node of a region."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import constants, identity, marks, schemas, tensors, walk
from onnxkit.graph.clone import Cloner
from onnxkit.graph.names import Names
from onnxkit.graph.select import NameList, select
from onnxkit.pairs import key_and_text
from onnxkit.passes.edit.attributes import attribute
from onnxkit.passes.edit.batch import BatchableEdit
from onnxkit.passes.edit.ports import all_named
from onnxkit.rewrite import Rewriter
from onnxkit.shapes.annotate import describe
from onnxkit.verify.claims import Remapped

_DEFINED_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
_FUNCTIONS_SINCE = 8


@dataclass(frozen=True, eq=False)
class Replace(BatchableEdit):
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
        given = dict(key_and_text(setting) for setting in settings if setting != "bare")
        return cls(found[1][:cut], found[1][cut + 1 :], found[2], given, function="bare" not in settings)

    @classmethod
    def apply_all(cls, edits: Sequence[Self], model: ir.Model, warnings: list[str]) -> Remapped | None:
        index, given, kept = _Index(model), dict[ir.Value, str](), dict[ir.Value, str]()
        with cls.rewriting(model) as rewriter:
            for edit in edits:
                edit._apply(rewriter, index, given, kept)
        if not given and not kept:
            return None
        alive = [{name: name for value, name in side.items() if value.graph is not None} for side in (given, kept)]
        return Remapped(alive[0], alive[1], stand_ins="agree" if given else None)

    def _apply(self, rewriter: Rewriter, index: _Index, given: dict[ir.Value, str], kept: dict[ir.Value, str]) -> None:
        """Adds to the two sides of the claim."""
        model, known = rewriter.model, index.tensors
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
            return
        has_function = self.function and domain not in _DEFINED_DOMAINS
        if index.has_function[domain, op_type] - {has_function}:
            raise OptionError(f"the nodes of {self.op} must all have a function, or all be bare")
        if not domain and schemas.schema(op_type, model.opset_imports.get("", 0)) is None:
            raise OptionError(f"opset {model.opset_imports.get('')} has no op {op_type!r}; give yours a domain")
        facts = rewriter.facts()
        scopes, names = facts.scopes(graph), select("tensor", self.inputs, known)
        inputs = [next((it for it in known[name] if it.graph in scopes), known[name][0]) for name in names]
        region = _region(inputs, outputs, index.positions)
        describe(facts, [it for it in outputs if not it.is_graph_output()])
        schema = schemas.schema(op_type, model.opset_imports.get(domain, 1), domain)
        kinds = {name: ir.AttributeType(it) for name, it in schema.attribute_types.items()} if schema else {}
        settings = {name: attribute(name, value, kinds.get(name)) for name, value in self.attributes.items()}
        overload = ""
        if has_function:
            overload = str(index.overloads[domain, op_type] or "")
            _define(model, (domain, op_type, overload), region, inputs, outputs, settings)
            index.overloads[domain, op_type] += 1
        else:
            kept.update({value: value.name or "" for value in inputs})
        touched = {value: value.name or "" for node in region for value in (*walk.operands(node), *node.outputs)}
        try:
            make = getattr(rewriter.at(region[-1]).domain(domain), op_type)
            results = make(*inputs, outputs=len(outputs), **(settings if schema else {}))
        except TypeError as error:
            raise OptionError(f"{self.name}: {error}") from None
        new = results[0].producer()
        new.overload = overload
        new.attributes.update(settings)
        index.positions.setdefault(new, index.positions[region[-1]])
        index.has_function[domain, op_type].add(has_function)
        rewriter.replace(dict(zip(outputs, results, strict=True)))
        index.forget_dead(touched)
        (kept if has_function else given).update({value: touched[value] for value in outputs})


class _Index:
    """What each replacement would otherwise walk the whole model for."""

    def __init__(self, model: ir.Model) -> None:
        self.tensors = all_named(model)
        self.positions = {node: position for position, node in enumerate(walk.nodes(model.graph))}
        self.overloads = Counter(key[:2] for key in model.functions)
        self.has_function: defaultdict[tuple[str, str], set[bool]] = defaultdict(set)
        """For each op, whether its nodes have one."""
        for node in walk.model_nodes(model):
            self.has_function[node.domain, node.op_type].add(node.op_identifier() in model.functions)

    def forget_dead(self, names: Mapping[ir.Value, str]) -> None:
        for value, name in names.items():
            if value.graph is None and value in self.tensors.get(name, ()):
                self.tensors[name].remove(value)
                if not self.tensors[name]:
                    del self.tensors[name]


def _has(node: ir.Node, name: str, value: Any) -> bool:
    old = node.attributes.get(name)
    return old is not None and identity.attribute_key(old) == identity.attribute_key(attribute(name, value, old.type))


def _region(inputs: list[ir.Value], outputs: list[ir.Value], positions: Mapping[ir.Node, int]) -> list[ir.Node]:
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
    first = min(positions.get(node, 0) for node in nodes)
    for value in inputs:
        if _depends_on(value, outputs, lambda node: node not in nodes and positions.get(node, first) >= first):
            raise OptionError(f"the region's input {value.name!r} is computed from one of its outputs")
    return sorted(nodes, key=lambda node: positions.get(node, 0))


def _depends_on(value: ir.Value, sources: list[ir.Value], may_lie_between: Callable[[ir.Node], bool]) -> bool:
    def reads(node: ir.Node) -> list[ir.Value]:
        return walk.operands(node) if may_lie_between(node) else []

    between = walk.ancestors([value], reads)
    return value in sources or any(read in sources for node in between for read in reads(node))


def _define(
    model: ir.Model,
    key: ir.OperatorIdentifier,
    region: list[ir.Node],
    inputs: list[ir.Value],
    outputs: list[ir.Value],
    given: Mapping[str, ir.Attr],
) -> None:
    """Add the region as a function. Each further region of one op has an overload of its own."""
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
    parameters = [ir.Attr(name, item.type, None) for name, item in given.items()]
    function = ir.Function(*key, graph=body, attributes=parameters)
    function.metadata_props[marks.OPAQUE] = "1"
    model.functions[function.identifier()] = function
    model.ir_version = max(model.ir_version, 10 if function.overload else _FUNCTIONS_SINCE)
