"""What is drawn of a model: a box for each node, input and output."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxkit.analysis.matching import signature, sources
from onnxkit.graph import constants, identity, walk
from onnxkit.report.diff import Comparison
from onnxkit.report.summary import Port
from onnxkit.report.weights import spell_type
from onnxkit.shapes.annotate import annotate
from onnxkit.shapes.facts import Facts

_LONGEST_SPELLED, _MOST_LINES = 4, 3


@dataclass(eq=False)
class Box:
    kind: str
    """`op` or `port`, or in a diff `added`, `removed` or `altered`."""
    lines: list[str]
    names: list[str]
    """Of the node and its results, or of the port."""
    likeness: Hashable = None
    """Equal for nodes that may stand in the same place of a repeated block. A port has none."""
    sources: list[Box] = field(default_factory=list)
    bodies: list[Group] = field(default_factory=list)


@dataclass(eq=False)
class Group:
    """A graph, or a block that stands for several."""

    label: str
    members: list[Box | Group]

    def boxes(self) -> Iterator[Box]:
        for member in self.members:
            for group in [member] if isinstance(member, Group) else member.bodies:
                yield from group.boxes()
            if isinstance(member, Box):
                yield member


def boxes_of(model: ir.Model, comparison: Comparison | None = None) -> Group:
    """With a comparison, the model is its later one, and what has gone from the earlier is drawn too."""
    for each in (model, *([comparison.old] if comparison else [])):
        annotate(Facts(each.graph))
    drawing = _Drawing(comparison)
    whole = drawing.group("", model.graph)
    whole.members += (drawing.group(f"function {key[1]}", it.graph) for key, it in model.functions.items())
    if comparison is not None:
        drawing.add_removed(whole, comparison)
    drawing.connect()
    return whole


class _Drawing:
    def __init__(self, comparison: Comparison | None) -> None:
        self._of: dict[ir.Value | None, Box] = {}
        self._reads: dict[Box, list[ir.Value | None]] = {}
        self._groups: dict[ir.Graph | None, Group] = {}
        self._kinds: Mapping[ir.Node, str] = {}
        self._ports: dict[str | None, str] = {}
        if comparison is not None:
            altered = dict.fromkeys((*comparison.altered, *comparison.reweighted), "altered")
            self._kinds = (
                altered | dict.fromkeys(comparison.added, "added") | dict.fromkeys(comparison.removed, "removed")
            )
            ports = [
                {it.name: Port.of(it) for it in (*side.graph.inputs, *side.graph.outputs)}
                for side in (comparison.old, comparison.new)
            ]
            self._ports = {
                name: "altered" if name in ports[0] else "added"
                for name, it in ports[1].items()
                if ports[0].get(name) != it
            }

    def group(self, label: str, graph: ir.Graph) -> Group:
        """The results of a body are drawn as edges to its node."""
        inputs = {value: self._port(value, not label) for value in graph.inputs if not value.is_initializer()}
        self._of.update(inputs.items())
        nodes = [self._node(node) for node in graph if not node.outputs or constants.tensor_of(node.outputs[0]) is None]
        outputs = {self._port(it, not label): it for it in graph.outputs if not label or label.startswith("function ")}
        self._reads.update((box, [value]) for box, value in outputs.items())
        self._groups[graph] = Group(label, [*inputs.values(), *nodes, *outputs])
        return self._groups[graph]

    def _port(self, value: ir.Value, is_main: bool) -> Box:
        kind = self._ports.get(value.name, "port") if is_main else "port"
        return Box(kind, [value.name or "", str(Port.of(value))], [value.name or ""])

    def _node(self, node: ir.Node, has_bodies: bool = True) -> Box:
        held = [
            it for value in node.inputs if value is not None and (it := value.const_value or constants.tensor_of(value))
        ]
        weights = [
            str(it.numpy().tolist()) if it.dtype.is_integer() and it.size <= _LONGEST_SPELLED else spell_type(it)
            for it in held
        ]
        results = [f"→ {Port.of(value)}" for value in node.outputs if value.type is not None]
        names, kind = (
            [it for it in (node.name, *(value.name for value in node.outputs)) if it],
            self._kinds.get(node, "op"),
        )
        lines = [walk.op_name(node), *names[:1], *weights[:_MOST_LINES], *results[:_MOST_LINES]]
        box = Box(kind, lines, names, (kind, signature(node), node if walk.subgraphs(node) else None))
        labels = sorted(
            name for name, it in node.attributes.items() if it.type == ir.AttributeType.GRAPH and it.value is not None
        )
        box.bodies = [*map(self.group, labels, identity.bodies_by_name(node))] if has_bodies else []
        self._of.update(dict.fromkeys(node.outputs, box))
        self._reads[box] = sources(node)
        return box

    def add_removed(self, whole: Group, comparison: Comparison) -> None:
        """Each after the box of the last node before it that stayed, so that repeated blocks stay alike."""
        matching, removed = comparison.matching, set(comparison.removed)
        self._of.update({old: self._of[new] for old, new in matching.values.items() if new in self._of})
        after: defaultdict[Box | Group | None, list[Box]] = defaultdict(list)
        last = None
        for node in walk.model_nodes(comparison.old):
            if node in removed:
                after[last].append(self._node(node, has_bodies=False))
            elif node in matching.nodes:
                last = self._of[matching.nodes[node].outputs[0]]
                self._reads[last] += (it for it in sources(node) if it is not None and it.producer() in removed)
        for group in self._groups.values():
            group.members = [it for member in group.members for it in (member, *after[member])]
        whole.members[:0] = after[None]

    def connect(self) -> None:
        for box, values in self._reads.items():
            box.sources = list(dict.fromkeys(self._of[value] for value in values if value in self._of))
