"""The plan: the units that go from each pool, as JSON that can be edited and applied again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxkit.analysis.units.structure import Pool
from onnxkit.compress.plans import FORMAT_VERSION, require_version
from onnxkit.errors import OptionError, unknown_name
from onnxkit.graph.tensors import Array

KEY = "removed"


@dataclass(frozen=True)
class Plan:
    removed: Mapping[str, Sequence[int]]

    @classmethod
    def of(cls, stored: Any) -> Plan:
        removed = stored.get(KEY) if isinstance(stored, Mapping) else None
        if not isinstance(removed, Mapping) or not all(
            isinstance(each, (list, tuple)) and all(type(it) is int for it in each) for each in removed.values()
        ):
            raise OptionError(f'a plan for pruning is a JSON object whose "{KEY}" maps layers to lists of numbers')
        require_version(stored)
        return cls(removed)

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, KEY: {name: sorted(it) for name, it in self.removed.items()}}

    def places_in(self, pools: Sequence[Pool]) -> dict[Pool, Array]:
        known = {pool.name: pool for pool in pools}
        for name, places in self.removed.items():
            if name not in known:
                raise unknown_name("prunable layer", name, known)
            if not {*places} < {*range(size := len(known[name].units))}:
                kind = known[name].kind
                raise OptionError(
                    f"the plan's layer {name!r} has the {kind} 0 to {size - 1}, and one of them must stay"
                )
        return {known[name]: np.unique(places) for name, places in self.removed.items() if places}
