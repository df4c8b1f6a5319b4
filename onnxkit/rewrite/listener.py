"""How others follow a rewriter's work."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

from onnxkit.shapes.facts import Facts


@dataclass
class Edit:
    """One change to a model."""

    rule: str
    swaps: Mapping[ir.Value, ir.Value] = field(default_factory=dict)
    """Each old value, with the one that takes its place."""
    added: Sequence[ir.Node] = ()
    count: int = 1
    """How many changes it stands for, where a pass made them in one go."""
    removes_dead_nodes: bool = False
    """Whether that is all that it does."""
    graph: ir.Graph | None = field(default=None, repr=False)
    facts: Facts | None = field(default=None, repr=False)
    """About the graph as it is before the edit. None where a pass changed the model directly."""
    opset: int = 0
    """That of the added nodes."""
    functions: Mapping[ir.OperatorIdentifier, ir.Function] = field(default_factory=dict, repr=False)
    """The model's."""
    _find_removed: Callable[[], Sequence[ir.Node]] = field(default=tuple, repr=False)

    @cached_property
    def removed(self) -> Sequence[ir.Node]:
        """The nodes that lose their last reader, in the graph's order. Ask first while the edit is only proposed."""
        return self._find_removed()


class Listener:
    def proposed(self, edit: Edit) -> None:
        """The old and the new nodes both exist, and the graph is as it was. Raising here leaves it so."""

    def touched(self, nodes: Sequence[ir.Node]) -> None:
        """These nodes are new, or their neighbours are changing."""

    def committed(self, edit: Edit) -> None:
        """The graph has changed."""
