"""Unique names for values and nodes, and what the names of a decoder's caches mean."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from onnxkit.graph import walk

_CACHE_PREFIX = re.compile(r"(past_key_values|present_key_values|past|presents?)[._]?", re.IGNORECASE)


class Names:
    """Hands out names that nothing else has."""

    def __init__(self, taken: Iterable[str | None] = ()) -> None:
        self._taken = set(taken)
        self._next_suffix: dict[str, int] = {}

    @classmethod
    def of(cls, root: ir.Graph) -> Names:
        """Avoids the names of all values and nodes."""
        values = (value.name for graph in walk.graphs(root) for value in walk.own_values(graph))
        return cls([*values, *(node.name for node in walk.nodes(root))])

    def claim(self, name: str, instead_of: str | None) -> bool:
        """Take exactly this name, if it is free, and give the other back."""
        if is_free := bool(name) and name not in self._taken:
            self._taken.discard(instead_of)
            self._taken.add(name)
        return is_free

    def fresh(self, wanted: str) -> str:
        self._taken.add(name := self.unused(wanted))
        return name

    def unused(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            suffix = self._next_suffix[wanted] = self._next_suffix.get(wanted, 0) + 1
            name = f"{wanted}_{suffix}"
        return name


def rename_at_once(names: Mapping[ir.Value, str]) -> None:
    for index, value in enumerate(names):  # or two initializers could have one name for a moment
        value.name = f"\0{index}"
    for value, name in names.items():
        value.name = name


def rename_shadows(root: ir.Graph) -> Names:
    """Give each value a name of its own across all subgraphs, so that moving a read cannot change its meaning."""
    graphs = list(walk.graphs(root))
    values = [value for graph in graphs for value in walk.own_values(graph)]
    distinct = {value.name for value in values}
    names = Names([*distinct, *(node.name for graph in graphs for node in graph)])
    seen: set[str | None] = set()
    if len(distinct) < len(values):
        for value in values:
            if value.name in seen:
                value.name = names.fresh(value.name or "")
            seen.add(value.name)
    return names


def cache_key(name: str | None) -> str | None:
    """What a cache's input and its output have in common."""
    prefix = _CACHE_PREFIX.match(name or "")
    return (name or "")[prefix.end() :] if prefix else None
