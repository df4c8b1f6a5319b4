"""What is drawn of a model: a box for each node, input and output."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxkit.analysis.matching import signature, sources
from onnxkit.graph import constants, identity, walk
from onnxkit.report.diff import MatchedModels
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
    """The names of the node and its results, or of the port."""
    likeness: Hashable = None
    """Equal for nodes that may stand in the same place of a repeated block. A port has none."""
    sources: list[Box] = field(default_factory=list)
    bodies: list[Cluster] = field(default_factory=list)


@dataclass(eq=False)
class Cluster:
    """A graph, or a block that stands for several."""

    label: str
    members: list[Box | Cluster]

    def boxes(self) -> Iterator[Box]:
        for member in self.members:
            for group in clusters_in(member):
                yield from group.boxes()
            if isinstance(member, Box):
                yield member


def clusters_in(member: Box | Cluster) -> list[Cluster]:
    """The bodies of a box, or a cluster itself."""
    return [member] if isinstance(member, Cluster) else member.bodies


def boxes_of(model: ir.Model, comparison: MatchedModels | None = None) -> Cluster:
    """The boxes of a model. With a comparison whose later model it is, what has gone from the earlier is drawn too."""
    annotate(Facts(model.graph))
    if comparison is not None:
        annotate(Facts(comparison.old.graph))
    drawing = _Drawing(comparison)
    whole = drawing.group("", model.graph)
    for function in model.functions.values():
        whole.members.append(drawing.group(f"function {function.name}", function.graph))
    if comparison is not None:
        drawing.add_removed(whole, comparison)
    drawing.connect()
    return whole


def _node_kinds(comparison: MatchedModels) -> dict[ir.Node, str]:
    kinds = dict.fromkeys((*comparison.altered, *comparison.reweighted), "altered")
    kinds |= dict.fromkeys(comparison.added, "added")
    return kinds | dict.fromkeys(comparison.removed, "removed")


def _port_kinds(comparison: MatchedModels) -> dict[str | None, str]:
    old, new = _ports(comparison.old), _ports(comparison.new)
    return {name: "altered" if name in old else "added" for name, port in new.items() if old.get(name) != port}


def _ports(model: ir.Model) -> dict[str | None, Port]:
    return {value.name: Port.of(value) for value in (*model.graph.inputs, *model.graph.outputs)}


def _weight_lines(node: ir.Node) -> list[str]:
    lines = []
    for value in filter(None, node.inputs):
        if tensor := value.const_value or constants.tensor_of(value):
            is_short = tensor.dtype.is_integer() and tensor.size <= _LONGEST_SPELLED
            lines.append(str(tensor.numpy().tolist()) if is_short else spell_type(tensor))
    return lines


class _Drawing:
    def __init__(self, comparison: MatchedModels | None) -> None:
        self._of: dict[ir.Value | None, Box] = {}
        """The box that each value comes out of."""
        self._reads: dict[Box, list[ir.Value | None]] = {}
        self._groups: dict[ir.Graph | None, Cluster] = {}
        self._kinds = {} if comparison is None else _node_kinds(comparison)
        self._ports = {} if comparison is None else _port_kinds(comparison)

    def group(self, label: str, graph: ir.Graph) -> Cluster:
        """The boxes of one graph. The results of a body get none: they are drawn as edges to its node."""
        is_main = not label
        inputs = {value: self._port(value, is_main) for value in graph.inputs if not value.is_initializer()}
        self._of.update(inputs.items())
        nodes = [self._node(node) for node in graph if not node.outputs or constants.tensor_of(node.outputs[0]) is None]
        outputs = {}
        if is_main or label.startswith("function "):
            outputs = {self._port(value, is_main): value for value in graph.outputs}
        self._reads.update((box, [value]) for box, value in outputs.items())
        self._groups[graph] = Cluster(label, [*inputs.values(), *nodes, *outputs])
        return self._groups[graph]

    def _port(self, value: ir.Value, is_main: bool) -> Box:
        kind = self._ports.get(value.name, "port") if is_main else "port"
        return Box(kind, [value.name or "", str(Port.of(value))], [value.name or ""])

    def _node(self, node: ir.Node, has_bodies: bool = True) -> Box:
        kind = self._kinds.get(node, "op")
        names = [name for name in (node.name, *(value.name for value in node.outputs)) if name]
        results = [f"→ {Port.of(value)}" for value in node.outputs if value.type is not None]
        lines = [walk.op_name(node), *names[:1], *_weight_lines(node)[:_MOST_LINES], *results[:_MOST_LINES]]
        box = Box(kind, lines, names, (kind, signature(node), node if walk.subgraphs(node) else None))
        if has_bodies:
            given = node.attributes.values()
            labels = sorted(
                body.name for body in given if body.type == ir.AttributeType.GRAPH and body.value is not None
            )
            box.bodies = [*map(self.group, labels, identity.bodies_by_name(node))]
        self._of.update(dict.fromkeys(node.outputs, box))
        self._reads[box] = sources(node)
        return box

    def add_removed(self, whole: Cluster, comparison: MatchedModels) -> None:
        """Put each removed node after the last node before it that stayed, so that repeated blocks stay alike."""
        matching = comparison.matching
        removed = set(comparison.removed)
        self._of.update({old: self._of[new] for old, new in matching.values.items() if new in self._of})
        after: defaultdict[Box | Cluster | None, list[Box]] = defaultdict(list)
        last = None
        for node in walk.model_nodes(comparison.old):
            if node in removed:
                after[last].append(self._node(node, has_bodies=False))
            elif node in matching.nodes:
                last = self._of[matching.nodes[node].outputs[0]]
                self._reads[last] += (value for value in filter(None, sources(node)) if value.producer() in removed)
        for group in self._groups.values():
            group.members = [drawn for member in group.members for drawn in (member, *after[member])]
        whole.members[:0] = after[None]

    def connect(self) -> None:
        for box, values in self._reads.items():
            box.sources = list(dict.fromkeys(self._of[value] for value in values if value in self._of))
