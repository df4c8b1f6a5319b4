"""The plan: the members that go from each prunable group, as JSON that can be edited and applied again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxkit.analysis.units.structure import PrunableGroup
from onnxkit.compress.plans import FORMAT_VERSION, require_version
from onnxkit.errors import OptionError, unknown_name
from onnxkit.graph.tensors import Array

KEY = "removed"


@dataclass(frozen=True)
class PruningPlan:
    removed: Mapping[str, Sequence[int]]

    @classmethod
    def of(cls, stored: Any) -> PruningPlan:
        removed = stored.get(KEY) if isinstance(stored, Mapping) else None
        if not isinstance(removed, Mapping) or not all(map(_is_index_list, removed.values())):
            raise OptionError(f'a plan for pruning is a JSON object whose "{KEY}" maps layers to lists of numbers')
        require_version(stored)
        return cls(removed)

    def to_dict(self) -> dict[str, Any]:
        removed = {name: sorted(indices) for name, indices in self.removed.items()}
        return {"format_version": FORMAT_VERSION, KEY: removed}

    def removal_from(self, groups: Sequence[PrunableGroup]) -> dict[PrunableGroup, Array]:
        """The indices by group. Raises OptionError for a name or an index that the model lacks."""
        known = {group.name: group for group in groups}
        for name, indices in self.removed.items():
            if name not in known:
                raise unknown_name("prunable layer", name, known)
            group = known[name]
            if not set(indices) < set(range(group.size)):
                members = f"the {group.kind} 0 to {group.size - 1}"
                raise OptionError(f"the plan's layer {name!r} has {members}, and one of them must stay")
        return {known[name]: np.unique(indices) for name, indices in self.removed.items() if indices}


def _is_index_list(stored: object) -> bool:
    return isinstance(stored, (list, tuple)) and all(type(index) is int for index in stored)
