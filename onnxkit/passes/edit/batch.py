"""Edits of one kind that are made and verified together, so that many flags cost no more than one glob."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Self

import onnx_ir as ir

from onnxkit.passes import Context, Outcome
from onnxkit.passes.edit.protocol import ModelEdit
from onnxkit.verify.claims import Remapped


class BatchableEdit(ModelEdit):
    """An edit that is made together with its neighbours of the same kind. If two name one thing, the last wins."""

    @classmethod
    def apply_all(cls, edits: Sequence[Self], model: ir.Model, warnings: list[str]) -> Remapped | None:
        """Make the edits and return their claim, or None if the model has them all already."""
        raise NotImplementedError

    def run(self, model: ir.Model, context: Context) -> Outcome:
        return Batch([self]).run(model, context)


@dataclass(frozen=True, eq=False)
class Batch(ModelEdit):
    """Several edits of one kind, as one pass."""

    edits: Sequence[BatchableEdit]

    def __str__(self) -> str:
        return str(self.edits[0])

    def run(self, model: ir.Model, context: Context) -> Outcome:
        warnings: list[str] = []
        claim = type(self.edits[0]).apply_all(self.edits, model, warnings)
        return Outcome(claim is not None, claim or Remapped(), warnings=warnings)


def batched(edits: Iterable[ModelEdit]) -> list[ModelEdit]:
    """The edits, with each run of batchable ones of one kind as a `Batch`."""
    found: list[ModelEdit] = []
    for _, group in groupby(edits, type):
        alike = list(group)
        batchable = [edit for edit in alike if isinstance(edit, BatchableEdit)]
        found += [Batch(batchable)] if len(batchable) > 1 else alike
    return found
