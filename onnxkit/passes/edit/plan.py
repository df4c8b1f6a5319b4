"""Turns a list of edits into passes."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.passes import Context, Outcome, Pass
from onnxkit.passes.edit.protocol import ModelEdit
from onnxkit.passes.opset import ConvertOpset
from onnxkit.verify.claims import Exact, Remapped

_STAMP = "onnxkit.edits"


def joined(edits: Iterable[ModelEdit]) -> list[ModelEdit]:
    found: list[ModelEdit] = []
    for edit in edits:
        if not isinstance(edit, ModelEdit):
            raise OptionError(f"an edit is one of the classes in onnxkit.edits, not {edit!r}")
        both = found[-1].joined(edit) if found else None
        found[len(found) - (both is not None) :] = [both or edit]
    return found


def require_repeatable(edits: Iterable[ModelEdit], place: str) -> None:
    for edit in (edit for edit in joined(edits) if not edit.is_repeatable):
        raise OptionError(f"this {edit.name} would stack or toggle on a second run, so it cannot go {place}")


def passes_for(edits: Iterable[ModelEdit], is_stamped: bool = False) -> list[Pass]:
    """Rules may rewrite away the names that edits go by. So before rules, a stamp says which edits were made."""
    passes: list[Pass] = []
    keys = {edit: hashlib.sha256(repr(edit).encode()).hexdigest()[:8] for edit in joined(edits)}
    for edit, key in keys.items():
        steps = [*[ConvertOpset(None, [edit.least_opset])] * bool(edit.least_opset), *edit.passes()]
        is_once = is_stamped and edit.is_repeatable
        passes += (_Once(step, key, [*keys.values()]) if is_once and step.is_edit else step for step in steps)
    return passes + [_Stamp([*keys.values()])] * is_stamped


@dataclass(frozen=True)
class _Once(Pass):
    """Passes over a model whose last edits were all among this run's, and included this one."""

    step: Pass
    key: str
    keys: Sequence[str]
    is_edit = True

    def __str__(self) -> str:
        return str(self.step)

    def run(self, model: ir.Model, context: Context) -> Outcome:
        made = model.graph.metadata_props.get(_STAMP, "").split()
        if self.key in made and set(made) <= set(self.keys):
            return Outcome(False, Remapped())
        outcome = self.step.run(model, context)
        model.meta[_STAMP] = model.meta.get(_STAMP) or outcome.changed
        return outcome


@dataclass(frozen=True)
class _Stamp(Pass):
    keys: Sequence[str]
    name = "the stamp of the edits"

    def run(self, model: ir.Model, context: Context) -> Outcome:
        if model.meta.pop(_STAMP, False):
            model.graph.metadata_props[_STAMP] = " ".join(self.keys)
        return Outcome(False, Exact())


@dataclass(frozen=True)
class Unstamp(Pass):
    """After edits that leave no stamp, an older one is no longer true."""

    name = "the stamp of the edits"

    def run(self, model: ir.Model, context: Context) -> Outcome:
        model.graph.metadata_props.pop(_STAMP, None)
        return Outcome(False, Exact())
