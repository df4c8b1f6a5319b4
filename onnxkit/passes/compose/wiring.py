"""Decides which output of one model feeds which input of another."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import onnx_ir as ir

from onnxkit.errors import OptionError, unknown_name
from onnxkit.graph import identity
from onnxkit.report.summary import Port

Parts: TypeAlias = Mapping[str, ir.Model]
"""Models by their labels, in the order in which they run."""


def sources_of(parts: Parts, connections: Iterable[tuple[str, str]]) -> dict[ir.Value, ir.Value]:
    """For each input that is no longer its own: the output that feeds it, or the earlier input that it shares.

    Besides what the user connects, an input takes the latest output of its name, or else an input that is alike.
    """
    found = _connected(parts, connections)
    outputs, inputs = dict[str | None, ir.Value](), dict[str | None, ir.Value]()
    for model in parts.values():
        for value in (value for value in model.graph.inputs if value not in found):
            twin = inputs.get(value.name)
            if value.name in outputs and outputs[value.name] is not twin and not value.is_initializer():
                found[value] = outputs[value.name]
            elif twin is not None and _fits(twin, value) and _default(twin) == _default(value):
                found[value] = twin
            else:
                inputs.setdefault(value.name, value)
        outputs.update((value.name, value) for value in model.graph.outputs)
    for taker, source in found.items():
        if not _fits(source, taker):
            sides = f"{source.name!r} is {Port.of(source)}, but {taker.name!r} takes {Port.of(taker)}"
            raise OptionError(f"they cannot be connected: {sides}")
    return found


def _connected(parts: Parts, connections: Iterable[tuple[str, str]]) -> dict[ir.Value, ir.Value]:
    """The output that the user connects to each input. Where names repeat, the nearest two models are meant."""
    found: dict[ir.Value, ir.Value] = {}
    known = {side: _by_name(parts, side) for side in ("input", "output")}
    for output, name in connections:
        for side, given in (("output", output), ("input", name)):
            if given not in known[side]:
                ports = (value for model in parts.values() for value in getattr(model.graph, f"{side}s"))
                raise unknown_name(side, given, dict.fromkeys(value.name for value in ports))
        distances = {
            (source, taker): (late - early, late)
            for early, source in known["output"][output]
            for late, taker in known["input"][name]
            if early < late
        }
        open_pairs = [(source, taker) for source, taker in distances if taker not in found]
        if not open_pairs:
            cause = "is connected already" if distances else f"belongs to no model after that of {output!r}"
            raise OptionError(f"input {name!r} {cause}")
        source, taker = min(open_pairs, key=distances.__getitem__)
        found[taker] = source
    return found


def _by_name(parts: Parts, side: str) -> dict[str, list[tuple[int, ir.Value]]]:
    """The inputs or the outputs, each with its model's place. A name may follow the model's label and a colon."""
    found: dict[str, list[tuple[int, ir.Value]]] = {}
    for index, (label, model) in enumerate(parts.items()):
        for value in getattr(model.graph, f"{side}s"):
            for name in (value.name, f"{label}:{value.name}"):
                found.setdefault(name, []).append((index, value))
    return found


def _default(value: ir.Value) -> object:
    return None if value.const_value is None else identity.tensor_key(value.const_value)


def _fits(one: ir.Value, other: ir.Value) -> bool:
    first, second = Port.of(one), Port.of(other)
    if first.type != second.type or first.shape is None or second.shape is None:
        return first.type == second.type
    numbers = ((a, b) for a, b in zip(first.shape, second.shape, strict=False) if type(a) is type(b) is int)
    return len(first.shape) == len(second.shape) and all(a == b or -1 in (a, b) for a, b in numbers)
