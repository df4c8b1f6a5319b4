"""What following the channels has found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxkit.analysis.units.atoms import Atoms, Labels
from onnxkit.analysis.units.cuts import Cut
from onnxkit.analysis.weights import Weight


@dataclass(frozen=True, eq=False)
class Step:
    """A node that computes new numbers, which have atoms of their own."""

    node: ir.Node
    operands: Mapping[int, Labels]
    """By position, arranged to broadcast against the result, with a last axis for all that one element depends on."""
    result: Labels
    """In a grouped op, it has a row for each group."""


@dataclass
class Trace:
    atoms: Atoms = field(default_factory=Atoms)
    labels: dict[ir.Value, Labels] = field(default_factory=dict)
    written: dict[Weight, Labels] = field(default_factory=dict)
    """The atoms of each weight's output channels."""
    read: dict[Weight, list[Labels]] = field(default_factory=dict)
    """Those of its input channels, in each of its layers."""
    steps: list[Step] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    stops: list[tuple[int, str]] = field(default_factory=list)
    """An atom of each tensor whose channels were all tied together, and why they were."""
