"""What has been measured of one float model, for further runs that compress it in other ways."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from onnxkit.compress.statistics.moments import Observed


@dataclass
class Measurements:
    """They go by names, which mean the same tensor however a target has the model spelled."""

    observed: dict[Hashable, Observed] = field(default_factory=dict)
    gains: dict[Hashable, float] = field(default_factory=dict)
    """How much of a layer's squared error arrives at the outputs."""
