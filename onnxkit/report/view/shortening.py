"""Leaves boxes out: those of repeated blocks, or those far from one tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np

from onnxkit.errors import unknown_name
from onnxkit.graph.select import matching
from onnxkit.report.view.boxes import Box, Cluster, clusters_in

_LONGEST_BLOCK, _LEAST_SAVING = 2000, 4
_MOST_NEIGHBOURS = 12


class _Repeat(NamedTuple):
    """A run of equal blocks in a list of nodes."""

    start: int
    length: int
    """How many nodes one block has."""
    times: int

    @property
    def end(self) -> int:
        return self.start + self.length * self.times

    @property
    def saving(self) -> int:
        """How many boxes need not be drawn."""
        return (self.times - 1) * self.length


def fold_repeats(whole: Cluster) -> None:
    """Draw the first of each run of equal blocks, with the edges and ports of them all."""
    stand_ins: dict[Box, Box] = {}
    copies: dict[Box, int] = {}
    _fold(whole, stand_ins, copies)

    def drawn(box: Box) -> Box:
        return drawn(stand_ins[box]) if box in stand_ins else box

    ends: defaultdict[Box, dict[Box, None]] = defaultdict(dict)
    for box in (*whole.boxes(), *stand_ins):
        for source in box.sources:
            # From one copy to the next there is no edge left to draw.
            is_between_copies = box in stand_ins and copies.get(drawn(source), 0) == copies.get(drawn(box), -1)
            if not is_between_copies:
                ends[drawn(box)][drawn(source)] = None
    for box in whole.boxes():
        box.sources = list(ends[box])
    _join_ports(whole, copies)


def _fold(group: Cluster, stand_ins: dict[Box, Box], copies: dict[Box, int]) -> None:
    """Fold the repeats of one graph and its bodies. `copies` gets the number of the block that each box is drawn in."""
    nodes = [member for member in group.members if isinstance(member, Box) and member.likeness is not None]
    blocks: dict[Box | Cluster, Cluster | None] = {}
    for repeat in _repeats(nodes):
        run = nodes[repeat.start : repeat.end]
        block = run[: repeat.length]
        stand_ins.update(zip(run[repeat.length :], cycle(block), strict=False))
        blocks.update(dict.fromkeys(run))
        blocks[block[0]] = Cluster(f"{repeat.times} times", [*block])
        copies.update(dict.fromkeys(block, len(stand_ins)))
    inner = [body for member in group.members for body in clusters_in(member)]
    group.members = [kept for member in group.members if (kept := blocks.get(member, member)) is not None]
    for body in inner:
        _fold(body, stand_ins, copies)


def _repeats(nodes: Sequence[Box]) -> list[_Repeat]:
    """The runs to fold. They do not overlap, and those that save the most choose first."""
    chosen = []
    is_taken = np.zeros(len(nodes), bool)
    for start, length, times in sorted(_runs_of_alike_nodes(nodes), key=lambda repeat: -repeat.saving):
        while times > 1 and is_taken[start : start + length].any():
            start += length
            times -= 1
        fitting = 1
        for later in range(start + length, start + times * length, length):
            if is_taken[later : later + length].any() or not _is_wired_alike(nodes, start, later, length):
                break
            fitting += 1
        repeat = _Repeat(start, length, fitting)
        if repeat.saving >= _LEAST_SAVING:
            chosen.append(repeat)
            is_taken[start : repeat.end] = True
    return chosen


def _runs_of_alike_nodes(nodes: Sequence[Box]) -> Iterator[_Repeat]:
    """For each length of a block, the stretches in which every node is like the one a block later."""
    numbers: dict[Hashable, int] = {}
    tokens = np.array([numbers.setdefault(node.likeness, len(numbers)) for node in nodes])
    for length in range(1, min(len(nodes) // 2, _LONGEST_BLOCK) + 1):
        is_repeated = tokens[:-length] == tokens[length:]
        starts, ends = np.flatnonzero(np.diff(is_repeated, prepend=False, append=False)).reshape(-1, 2).T
        counts = (ends - starts) // length + 1
        is_worthy = (counts - 1) * length >= _LEAST_SAVING
        for start, times in zip(starts[is_worthy], counts[is_worthy], strict=True):
            yield _Repeat(int(start), length, int(times))


def _is_wired_alike(nodes: Sequence[Box], one: int, other: int, length: int) -> bool:
    def wiring(start: int) -> list[list[int]]:
        places = {box: place for place, box in enumerate(nodes[start : start + length])}
        return [[places[source] for source in box.sources if source in places] for box in places]

    return wiring(one) == wiring(other)


def _join_ports(whole: Cluster, folded: Collection[Box]) -> None:
    """Make one box of the ports that the copies of a block each have, such as each layer's cache."""
    readers = _readers(whole)
    ports = [member for member in whole.members if isinstance(member, Box) and member.likeness is None]
    alike: defaultdict[Hashable, list[Box]] = defaultdict(list)
    for port in ports:
        if within := frozenset(box for box in (*port.sources, *readers[port]) if box in folded):
            alike[port.kind, bool(port.sources), within].append(port)
    gone: dict[Box, Box] = {}
    for first, *others in alike.values():
        if others:
            first.lines.insert(1, f"and {len(others)} more")
            first.names += (name for port in others for name in port.names)
            gone |= dict.fromkeys(others, first)
    whole.members = [member for member in whole.members if member not in gone]
    for box in whole.boxes():
        box.sources = list(dict.fromkeys(gone.get(source, source) for source in box.sources))


def _readers(whole: Cluster) -> defaultdict[Box, list[Box]]:
    found = defaultdict(list)
    for box in whole.boxes():
        for source in box.sources:
            found[source].append(box)
    return found


def keep_around(whole: Cluster, name: str, steps: int) -> None:
    """Keep the boxes up to so many edges before and after the nodes or tensors that the name or glob stands for."""
    known = dict.fromkeys(own for box in whole.boxes() for own in box.names)
    if not (names := set(matching(name, known))):
        raise unknown_name("node or tensor", name, known)
    centre = [box for box in whole.boxes() if names.intersection(box.names)]
    readers = _readers(whole)
    kept = set(centre)
    for neighbours in (lambda box: box.sources, readers.__getitem__):
        edge = set(centre)
        for _ in range(steps):
            edge = {neighbour for box in edge for neighbour in neighbours(box)[:_MOST_NEIGHBOURS]}
            kept |= edge
    for box in centre:
        box.lines[0] = f"▶ {box.lines[0]}"
    _keep(whole, kept)


def _keep(group: Cluster, kept: set[Box]) -> None:
    members: list[Box | Cluster] = []
    for member in group.members:
        bodies = clusters_in(member)
        for body in bodies:
            _keep(body, kept)
        bodies[:] = [body for body in bodies if body.members]
        if isinstance(member, Box) and member in kept:
            member.sources = [source for source in member.sources if source in kept]
            members.append(member)
        else:
            members += bodies
    group.members = members
