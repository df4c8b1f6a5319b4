"""Renames tensors and dimensions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Self

import onnx_ir as ir

from onnxkit.errors import OptionError, unknown_name
from onnxkit.graph import marks, walk
from onnxkit.graph.names import rename_at_once
from onnxkit.pairs import pairs
from onnxkit.passes.edit.protocol import ModelEdit
from onnxkit.shapes.annotate import relabel
from onnxkit.shapes.facts import PLACEHOLDERS
from onnxkit.verify.claims import Remapped


@dataclass(frozen=True, eq=False)
class _Renaming(ModelEdit):
    names: Mapping[str, str]
    """The new name for each old one. They all change at once, so two may be swapped."""
    form = "OLD=NEW"

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(dict(pairs(text)))

    @property
    def is_repeatable(self) -> bool:
        return not any(new in self.names and new != old for old, new in self.names.items())

    def joined(self, later: ModelEdit) -> ModelEdit | None:
        if not isinstance(later, type(self)):
            return None
        for old, new in later.names.items():
            if self.names.get(old, new) != new:
                raise OptionError(f"{self.name} gives {old!r} two new names")
        return replace(self, names={**self.names, **later.names})

    def _pending(self, kind: str, known: Collection[str]) -> dict[str, str]:
        """The renamings that an earlier run has not made already."""
        for old, new in self.names.items():
            if old not in known and (new not in known or not self.is_repeatable):
                raise unknown_name(kind, old, known)
            if not isinstance(new, str) or new in PLACEHOLDERS:
                raise OptionError(f"{new!r} is no name for the {kind} {old!r}")
        pending = {old: new for old, new in self.names.items() if old in known and old != new}
        counts = Counter(pending.get(name, name) for name in known)
        for old, new in pending.items():
            if counts[new] > 1:
                raise OptionError(f"cannot rename {old!r} to {new!r}: another {kind} has that name")
        return pending


class Rename(_Renaming):
    """Renames tensors, in the main graph or in a subgraph."""

    name = "--rename"

    def apply(self, model: ir.Model) -> Remapped | None:
        values = list(walk.all_values(model.graph))
        if not (pending := self._pending("tensor", dict.fromkeys(value.name or "" for value in values))):
            return None
        for value in marks.pinned(model.graph):
            if value.name in pending:
                raise OptionError(f"cannot rename {value.name!r}: a field that onnxkit only carries refers to it")
        fed = {name: pending[name] for value in model.graph.inputs if (name := value.name or "") in pending}
        changing = {value: pending[name] for value in values if (name := value.name or "") in pending}
        returned = [pending.get(name := value.name or "", name) for value in model.graph.outputs]
        rename_at_once(changing)
        return Remapped(fed, {new: old for old, new in pending.items()}, outputs=returned)


class RenameDims(_Renaming):
    """Renames dimensions, wherever they are declared."""

    name = "--rename-dim"

    def apply(self, model: ir.Model) -> Remapped | None:
        values = walk.all_values(model.graph)
        sizes = (size for value in values for size in value.shape or ())
        labels = dict.fromkeys(size.value for size in sizes if not isinstance(size, int) and size.value)
        pending = self._pending("dimension", [label for label in labels if label not in PLACEHOLDERS])
        if not pending:
            return None
        relabel(model, pending)
        return Remapped(dims=pending)
