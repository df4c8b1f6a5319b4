"""What following the channels has found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxkit.analysis.units.channel_ids import ChannelIds, IdMap
from onnxkit.analysis.units.cuts import Cut
from onnxkit.analysis.weights import Weight


@dataclass(frozen=True, eq=False)
class Computation:
    """A node that computes new numbers, which have ids of their own."""

    node: ir.Node
    operands: Mapping[int, IdMap]
    """The ids by position. They broadcast against the result's, with a last axis for all that an element depends on."""
    result: IdMap
    """The result's ids. In a grouped op, they have a row for each group."""


@dataclass
class ChannelTrace:
    ids: ChannelIds = field(default_factory=ChannelIds)
    maps: dict[ir.Value, IdMap] = field(default_factory=dict)
    written: dict[Weight, IdMap] = field(default_factory=dict)
    """The ids of each weight's output channels."""
    read: dict[Weight, list[IdMap]] = field(default_factory=dict)
    """The ids of each weight's input channels, in each of its layers."""
    computations: list[Computation] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    stops: list[tuple[int, str]] = field(default_factory=list)
    """An id of each tensor whose channels must all stay, with the reason."""
