"""Finds the nodes of a model that a target does not run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.shapes.facts import Facts
from onnxkit.targets.target import Target, data_input

_MOST_GROUPS = 12
_MOST_EXAMPLES = 3


@dataclass(frozen=True, kw_only=True)
class RestrictedTarget(Target):
    """A target that runs some of its ops only with certain arguments."""

    restrictions: Callable[[Facts, ir.Node], Iterable[str]]
    """The ones that a node breaks, each as a phrase such as `with dilations`."""


def rejections(facts: Facts, target: Target) -> list[str]:
    """What the target would not take: a line for each op and cause, the most frequent first."""
    if target.runs_other_standard_ops:
        return []
    groups: defaultdict[tuple[str, str], list[ir.Node]] = defaultdict(list)
    for node in walk.nodes(facts.root):
        for cause in _causes(facts, target, node):
            groups[walk.op_name(node), cause].append(node)
    ordered = sorted(groups.items(), key=lambda group: -len(group[1]))
    lines = [_line(op, cause, nodes) for (op, cause), nodes in ordered[:_MOST_GROUPS]]
    if rest := ordered[_MOST_GROUPS:]:
        lines.append(f"further nodes of {', '.join(dict.fromkeys(op for (op, _), _ in rest))}")
    if facts.opset and facts.opset not in (opsets := target.opsets):
        lines.insert(0, f"opset {facts.opset}: it takes {opsets[0]} to {opsets[-1]}, and --opset converts")
    return lines


def _causes(facts: Facts, target: Target, node: ir.Node) -> Iterator[str]:
    if (op := walk.op_name(node)) not in target.kernels:
        yield "unless a plugin provides it" if node.domain else ""
        return
    dtype = None if (data := data_input(node)) is None else facts[data].dtype
    if dtype is not None and not target.runs(op, dtype, facts.opset):
        yield f"on {dtype.name.lower()}"
    if isinstance(target, RestrictedTarget):
        yield from target.restrictions(facts, node)


def _line(op: str, cause: str, nodes: list[ir.Node]) -> str:
    names = [repr(node.name or next((value.name for value in node.outputs), "")) for node in nodes[:_MOST_EXAMPLES]]
    count = f"{len(nodes)} {op} node{'s' * (len(nodes) > 1)} {cause}".rstrip()
    return f"{count}: {', '.join(names)}{', ...' * (len(nodes) > _MOST_EXAMPLES)}"
