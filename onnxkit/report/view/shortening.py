"""Leaves boxes out: those of repeated blocks, or those far from one tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

import numpy as np

from onnxkit.errors import unknown_name
from onnxkit.graph.select import matching
from onnxkit.report.view.boxes import Box, Group

_LONGEST_BLOCK, _LEAST_SAVING = 2000, 4
_MOST_NEIGHBOURS = 12


def fold_repeats(whole: Group) -> None:
    """Draw the first of each run of equal blocks, with the edges and ports of them all."""
    stand_ins: dict[Box, Box] = {}
    copies: dict[Box, int] = {}
    _fold(whole, stand_ins, copies)

    def drawn(box: Box) -> Box:
        return drawn(stand_ins[box]) if box in stand_ins else box

    ends: defaultdict[Box, dict[Box, None]] = defaultdict(dict)
    for box in (*whole.boxes(), *stand_ins):
        # From one copy to the next there is no edge left to draw.
        between = {
            it for it in box.sources if copies.get(drawn(it), 0) == copies.get(drawn(box), -1) and box in stand_ins
        }
        ends[drawn(box)].update(dict.fromkeys(drawn(it) for it in box.sources if it not in between))
    for box in whole.boxes():
        box.sources = list(ends[box])
    _join_ports(whole, copies)


def _fold(group: Group, stand_ins: dict[Box, Box], copies: dict[Box, int]) -> None:
    """`copies` numbers the folded blocks, for each box that is drawn in one."""
    nodes = [it for it in group.members if isinstance(it, Box) and it.likeness is not None]
    blocks: dict[Box | Group, Group | None] = {}
    for start, length, count in _repeats(nodes):
        block = nodes[start : start + length]
        stand_ins.update(zip(nodes[start + length : start + length * count], block * count, strict=False))
        blocks.update(dict.fromkeys(nodes[start : start + length * count]))
        blocks[block[0]] = Group(f"{count} times", [*block])
        copies.update(dict.fromkeys(block, len(stand_ins)))
    inner = [body for it in group.members for body in ([it] if isinstance(it, Group) else it.bodies)]
    group.members = [kept for member in group.members if (kept := blocks.get(member, member)) is not None]
    for body in inner:
        _fold(body, stand_ins, copies)


def _repeats(nodes: Sequence[Box]) -> list[tuple[int, int, int]]:
    """Runs that do not overlap, each as its start, the length of its block, and how many blocks it has."""
    numbers: dict[Hashable, int] = {}
    tokens, found = (
        np.array([numbers.setdefault(it.likeness, len(numbers)) for it in nodes]),
        list[tuple[int, int, int]](),
    )
    for length in range(1, min(len(nodes) // 2, _LONGEST_BLOCK) + 1):
        bounds = np.flatnonzero(np.diff(tokens[:-length] == tokens[length:], prepend=False, append=False)).reshape(
            -1, 2
        )
        counts = (bounds[:, 1] - bounds[:, 0]) // length + 1
        worthy = (counts - 1) * length >= _LEAST_SAVING
        found += ((int(at), length, int(count)) for at, count in zip(bounds[worthy, 0], counts[worthy], strict=True))
    chosen, is_taken = [], np.zeros(len(nodes), bool)
    for start, length, count in sorted(found, key=lambda it: -(it[2] - 1) * it[1]):
        while count > 1 and is_taken[start : start + length].any():
            start, count = start + length, count - 1
        fits = 1
        for at in range(start + length, start + count * length, length):
            if is_taken[at : at + length].any() or not _is_wired_alike(nodes, start, at, length):
                break
            fits += 1
        if (fits - 1) * length >= _LEAST_SAVING:
            chosen.append((start, length, fits))
            is_taken[start : start + fits * length] = True
    return chosen


def _is_wired_alike(nodes: Sequence[Box], one: int, other: int, length: int) -> bool:
    def wiring(start: int) -> list[list[int]]:
        places = {box: place for place, box in enumerate(nodes[start : start + length])}
        return [[places[it] for it in box.sources if it in places] for box in places]

    return wiring(one) == wiring(other)


def _join_ports(whole: Group, folded: Collection[Box]) -> None:
    """Those of a folded block, such as each layer's cache, become one."""
    readers = _readers(whole)
    alike: defaultdict[Hashable, list[Box]] = defaultdict(list)
    for port in (it for it in whole.members if isinstance(it, Box) and it.likeness is None):
        if within := frozenset(it for it in (*port.sources, *readers[port]) if it in folded):
            alike[port.kind, bool(port.sources), within].append(port)
    gone = {port: first for first, *others in alike.values() for port in others}
    for first, *others in (ports for ports in alike.values() if len(ports) > 1):
        first.lines.insert(1, f"and {len(others)} more")
        first.names += (name for port in others for name in port.names)
    whole.members = [member for member in whole.members if member not in gone]
    for box in whole.boxes():
        box.sources = list(dict.fromkeys(gone.get(it, it) for it in box.sources))


def _readers(whole: Group) -> defaultdict[Box, list[Box]]:
    found = defaultdict(list)
    for box in whole.boxes():
        for source in box.sources:
            found[source].append(box)
    return found


def keep_around(whole: Group, name: str, steps: int) -> None:
    """Those up to that many edges before and after the nodes or tensors that the name or glob stands for."""
    known = dict.fromkeys(it for box in whole.boxes() for it in box.names)
    if not (names := set(matching(name, known))):
        raise unknown_name("node or tensor", name, known)
    centre, readers = [box for box in whole.boxes() if names.intersection(box.names)], _readers(whole)
    kept = set(centre)
    for neighbours in (lambda box: box.sources, readers.__getitem__):
        edge = set(centre)
        for _ in range(steps):
            edge = {it for box in edge for it in neighbours(box)[:_MOST_NEIGHBOURS]}
            kept |= edge
    for box in centre:
        box.lines[0] = f"▶ {box.lines[0]}"
    _keep(whole, kept)


def _keep(group: Group, kept: set[Box]) -> None:
    members: list[Box | Group] = []
    for member in group.members:
        bodies = [member] if isinstance(member, Group) else member.bodies
        for body in bodies:
            _keep(body, kept)
        bodies[:] = [body for body in bodies if body.members]
        if isinstance(member, Box) and member in kept:
            member.sources = [it for it in member.sources if it in kept]
            members.append(member)
        else:
            members += bodies
    group.members = members
