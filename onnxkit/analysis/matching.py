"""Finds which nodes of two models are the same ones, by their weights and their neighbours. Names come last."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache

import onnx_ir as ir

from onnxkit.graph import constants, edges, identity, tensors, walk

_SMALLEST_WEIGHT = 8
_MOST_READERS = 256
Key = Callable[[ir.Node], Hashable]


def operations(model: ir.Model) -> list[ir.Node]:
    """Constant nodes are data."""
    return [node for node in walk.model_nodes(model) if node.outputs and constants.tensor_of(node.outputs[0]) is None]


def sources(node: ir.Node) -> list[ir.Value | None]:
    return [*node.inputs, *(value for body in identity.bodies_by_name(node) for value in body.outputs)]


def signature(node: ir.Node) -> Hashable:
    """The op, its attributes, and the types and shapes of its constants."""
    held = (None if value is None else constants.tensor_of(value) for value in node.inputs)
    return identity.op_key(node), *(
        None if tensor is None else (tensor.dtype, tensors.shape_of(tensor)) for tensor in held
    )


class Matching:
    def __init__(self, old: ir.Model, new: ir.Model) -> None:
        self.nodes: dict[ir.Node, ir.Node] = {}
        self.values: dict[ir.Value, ir.Value] = {}
        """The inputs of graphs, and the results of matched nodes."""
        self._taken: set[ir.Node] = set()
        self._edges: list[tuple[ir.Value, ir.Value]] = []
        """Pairs of values in the same position, from which matches spread."""
        self._sides = operations(old), operations(new)
        self._scopes = {graph: scope for model in (old, new) for graph, scope in _scopes(model)}
        exact: Key = cache(signature)
        self._match_groups(*self._sides, lambda node: _by_weights(node) and (exact(node), _by_weights(node)))
        self._match_ports(old.graph, new.graph)
        for name in old.functions:
            if name in new.functions:
                self._match_bodies(old.functions[name].graph, new.functions[name].graph)
        self._match_forwards(exact)
        for key in (exact, walk.op_name):
            self._spread(key)
            self._match_groups(*self._sides, key)
            self._spread(key)
        self._match_groups(*self._sides, lambda node: (walk.op_name(node), node.outputs[0].name))
        self._spread(exact)
        self._match_groups(*self._sides, exact, in_order=True)

    def _match_ports(self, old: ir.Graph, new: ir.Graph) -> None:
        for ours, theirs in ((old.inputs, new.inputs), (old.outputs, new.outputs)):
            by_name = {value.name: value for value in theirs}
            names = {value.name for value in ours}
            pairs = [(value, by_name[value.name]) for value in ours if value.name in by_name]
            renamed = (
                [node for node in ours if node.name not in by_name],
                [node for node in theirs if node.name not in names],
            )
            pairs += zip(*renamed, strict=False)
            self._edges += pairs
            self.values.update(pairs if ours is old.inputs else ())

    def _match_bodies(self, old: ir.Graph, new: ir.Graph) -> None:
        self.values.update(zip(old.inputs, new.inputs, strict=False))
        self._edges += (*zip(old.inputs, new.inputs, strict=False), *zip(old.outputs, new.outputs, strict=False))

    def _match(self, old: ir.Node, new: ir.Node) -> None:
        self.nodes[old] = new
        self._taken.update((old, new))
        self.values.update(zip(old.outputs, new.outputs, strict=False))
        pairs = (*zip(old.inputs, new.inputs, strict=False), *zip(old.outputs, new.outputs, strict=False))
        self._edges += ((ours, theirs) for ours, theirs in pairs if ours is not None and theirs is not None)
        for bodies in zip(identity.bodies_by_name(old), identity.bodies_by_name(new), strict=False):
            self._match_bodies(*bodies)

    def _match_groups(self, old: Iterable[ir.Node], new: Iterable[ir.Node], key: Key, in_order: bool = False) -> None:
        """Match the nodes that are alone with their key on each side, or with `in_order` as many on both."""
        groups: defaultdict[Hashable, tuple[list[ir.Node], list[ir.Node]]] = defaultdict(lambda: ([], []))
        for side, nodes in enumerate((old, new)):
            for node in nodes:
                if node not in self._taken:
                    groups[(found := key(node)) and (found, self._scopes.get(node.graph))][side].append(node)
        for ours, theirs in (group for label, group in groups.items() if label):
            if len(ours) == len(theirs) and (in_order or len(ours) == 1):
                for pair in zip(ours, theirs, strict=True):
                    self._match(*pair)

    def _match_forwards(self, key: Key) -> None:
        """Nodes that do the same to operands that are all matched."""

        def operands(node: ir.Node) -> list[ir.Value]:
            return [value for value in node.inputs if value is not None and constants.tensor_of(value) is None]

        theirs: defaultdict[Hashable, list[ir.Node]] = defaultdict(list)
        for node in self._sides[1]:
            theirs[key(node), *operands(node)].append(node)
        ours = Counter((key(node), *operands(node)) for node in self._sides[0])
        for node in self._sides[0]:
            if ours[key(node), *operands(node)] == 1:
                self._match_groups([node], theirs[key(node), *map(self.values.get, operands(node))], key)

    def _spread(self, key: Key) -> None:
        """Upwards first, since a value has one producer and may have many readers."""
        done = 0
        waiting = deque[tuple[ir.Value, ir.Value]]()
        while done < len(self._edges) or waiting:
            if done < len(self._edges):
                waiting.append(pair := self._edges[done])
                done += 1
                self._match_groups(_producer(pair[0]), _producer(pair[1]), key)
            else:
                ours, theirs = (_readers(value) for value in waiting.popleft())
                positions = ours | theirs
                self._match_groups(ours, theirs, lambda node: (key(node), positions[node]))  # noqa: B023


def _scopes(model: ir.Model) -> Iterator[tuple[ir.Graph | None, Hashable]]:
    """A node does not move between the main graph, the bodies and a function."""
    for name, root in zip((None, *model.functions), walk.roots(model), strict=True):
        yield from ((graph, (name, graph is root)) for graph in walk.graphs(root))


def _producer(value: ir.Value) -> Iterator[ir.Node]:
    if (node := value.producer()) is not None and constants.tensor_of(value) is None:
        yield node


def _readers(value: ir.Value) -> dict[ir.Node, int]:
    """The nodes that read the value, each with the position at which it does."""
    is_telling = edges.use_count(value) <= _MOST_READERS and constants.tensor_of(value) is None
    return dict(value.uses()) if is_telling else {}


def _by_weights(node: ir.Node) -> Hashable:
    held = (constants.tensor_of(value) for value in node.inputs if value is not None)
    return tuple(tensors.sample(tensor) for tensor in held if tensor is not None and tensor.size >= _SMALLEST_WEIGHT)
