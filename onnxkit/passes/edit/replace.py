"""Makes one node of a region."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import constants, functions, identity, schemas, walk
from onnxkit.graph.select import NameList, select
from onnxkit.pairs import key_and_text
from onnxkit.passes.edit.attributes import attribute
from onnxkit.passes.edit.batch import BatchableEdit
from onnxkit.passes.edit.ports import all_named
from onnxkit.rewrite import Builder, Rewriter
from onnxkit.shapes.annotate import describe
from onnxkit.verify.claims import Remapped

_DEFINED_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")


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
        colons = [colon.start() for colon in re.finditer(r"(?<!:):(?!:)", found[1])]
        if len(colons) > 1:
            colons = [colon for colon in colons if not re.match(r":\d+($|[,:])", found[1][colon:])]
        (cut,) = colons
        settings = [part.strip() for part in re.split(r",(?=\s*(?:\w+=|bare\b))", found[3] or "") if part.strip()]
        given = dict(key_and_text(setting) for setting in settings if setting != "bare")
        return cls(found[1][:cut], found[1][cut + 1 :], found[2], given, function="bare" not in settings)

    @classmethod
    def apply_all(cls, edits: Sequence[Self], model: ir.Model, warnings: list[str]) -> Remapped | None:
        replacements = _Replacements(model)
        with cls.rewriting(model) as rewriter:
            for edit in edits:
                edit._apply(rewriter, replacements)
        return replacements.claim()

    @property
    def _key(self) -> tuple[str, str]:
        """The domain and the type of the op."""
        domain, _, op_type = self.op.rpartition(".")
        return "" if domain == "ai.onnx" else domain, op_type

    @property
    def _has_function(self) -> bool:
        return self.function and self._key[0] not in _DEFINED_DOMAINS

    def _apply(self, rewriter: Rewriter, replacements: _Replacements) -> None:
        outputs = self._outputs_among(replacements.tensors)
        if self._is_made_already(outputs[0]):
            return
        self._require_usable_op(rewriter.model, replacements)
        facts = rewriter.facts()
        inputs = self._inputs_among(replacements.tensors, facts.scopes(outputs[0].graph))
        region = _region(inputs, outputs, replacements.positions)
        describe(facts, [value for value in outputs if not value.is_graph_output()])
        schema = self._schema(rewriter.model)
        kinds = {name: ir.AttributeType(kind) for name, kind in schema.attribute_types.items()} if schema else {}
        settings = {name: attribute(name, value, kinds.get(name)) for name, value in self.attributes.items()}
        overload = ""
        if self._has_function:
            overload = replacements.next_overload(self._key)
            key = (*self._key, overload)
            functions.add(
                rewriter.model, functions.opaque_function(rewriter.model, key, region, inputs, outputs, settings)
            )
        else:
            replacements.kept.update({value: value.name or "" for value in inputs})
        old_names = {value: value.name or "" for node in region for value in (*walk.operands(node), *node.outputs)}
        new = self._node(rewriter.at(region[-1]), inputs, len(outputs), settings if schema else {})
        new.overload = overload
        new.attributes.update(settings)  # those of an op that has no schema
        replacements.positions.setdefault(new, replacements.positions[region[-1]])
        replacements.has_function[self._key].add(self._has_function)
        rewriter.replace(dict(zip(outputs, new.outputs, strict=True)))
        replacements.forget_dead(old_names)
        side = replacements.kept if self._has_function else replacements.given
        side.update({value: old_names[value] for value in outputs})

    def _outputs_among(self, known: Mapping[str, list[ir.Value]]) -> list[ir.Value]:
        outputs = [value for name in select("tensor", self.outputs, known) for value in known[name]]
        if len({value.graph for value in outputs}) > 1:
            raise OptionError(f"the outputs of {self.name} are in several graphs, or several have one of that name")
        if not outputs:
            raise OptionError(f"{self.name} names no output")
        return outputs

    def _inputs_among(self, known: Mapping[str, list[ir.Value]], scopes: Sequence[ir.Graph]) -> list[ir.Value]:
        """The named inputs. Of several tensors with one name, the one that the region can see is meant."""
        inputs = []
        for name in select("tensor", self.inputs, known):
            visible = [value for value in known[name] if value.graph in scopes]
            inputs.append((visible or known[name])[0])
        return inputs

    def _is_made_already(self, output: ir.Value) -> bool:
        node = output.producer()
        if node is None or not node.domain or (node.domain, node.op_type) != self._key:
            return False
        if not all(_has(node, name, value) for name, value in self.attributes.items()):
            raise OptionError(f"{walk.describe(node)} is there with other attributes; use --set-attribute")
        return True

    def _require_usable_op(self, model: ir.Model, replacements: _Replacements) -> None:
        domain, op_type = self._key
        if replacements.has_function[self._key] - {self._has_function}:
            raise OptionError(f"the nodes of {self.op} must all have a function, or all be bare")
        if not domain and schemas.schema(op_type, model.opset_imports.get("", 0)) is None:
            raise OptionError(f"opset {model.opset_imports.get('')} has no op {op_type!r}; give yours a domain")

    def _schema(self, model: ir.Model) -> schemas.Schema | None:
        domain, op_type = self._key
        return schemas.schema(op_type, model.opset_imports.get(domain, 1), domain)

    def _node(self, b: Builder, inputs: list[ir.Value], outputs: int, settings: Mapping[str, ir.Attr]) -> ir.Node:
        domain, op_type = self._key
        try:
            results = getattr(b.domain(domain), op_type)(*inputs, outputs=outputs, **settings)
        except TypeError as error:
            raise OptionError(f"{self.name}: {error}") from None
        node: ir.Node = results[0].producer()
        return node


class _Replacements:
    """What the replacements of one batch share: their claim, and an index that spares each a walk of the model."""

    def __init__(self, model: ir.Model) -> None:
        self.tensors = all_named(model)
        self.positions = {node: position for position, node in enumerate(walk.nodes(model.graph))}
        self.overloads = Counter(key[:2] for key in model.functions)
        self.has_function: defaultdict[tuple[str, str], set[bool]] = defaultdict(set)
        """For each op, whether its nodes have one."""
        for node in walk.model_nodes(model):
            self.has_function[node.domain, node.op_type].add(node.op_identifier() in model.functions)
        self.given: dict[ir.Value, str] = {}
        self.kept: dict[ir.Value, str] = {}
        """The two sides of the claim, with the names that the values had."""

    def claim(self) -> Remapped | None:
        if not self.given and not self.kept:
            return None
        given = {name: name for value, name in self.given.items() if value.graph is not None}
        kept = {name: name for value, name in self.kept.items() if value.graph is not None}
        return Remapped(given, kept, stand_ins="agree" if self.given else None)

    def next_overload(self, op: tuple[str, str]) -> str:
        """The first function of an op has no overload, and the others are numbered."""
        earlier = self.overloads[op]
        self.overloads[op] += 1
        return str(earlier) if earlier else ""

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
    """The nodes that compute the outputs from the inputs and from constants, in the graph's order."""
    graph = outputs[0].graph
    nodes: set[ir.Node] = set()
    pending = list(outputs)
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
