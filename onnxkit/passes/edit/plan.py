"""Turns a list of edits into passes."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from copy import copy as shallow_copy
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import identity, tensors, walk
from onnxkit.passes import Context, Outcome, Pass
from onnxkit.passes.edit.batch import Batch, batched
from onnxkit.passes.edit.dynamic import Dynamic
from onnxkit.passes.edit.dynamic.exports import Like
from onnxkit.passes.edit.interface import Interface
from onnxkit.passes.edit.protocol import ModelEdit
from onnxkit.passes.opset import ConvertOpset
from onnxkit.report.summary import Port
from onnxkit.report.weights import stored_tensors
from onnxkit.verify.claims import Exact, Remapped

_STAMP = "onnxkit.edits"
"""In the graph's metadata: a fingerprint, and the keys of the edits made. In `model.meta`: the keys to pass over."""
_CHANGED = ""
"""Joins those keys when an edit changes the model, so that a new stamp is written."""


def joined(edits: Iterable[ModelEdit]) -> list[ModelEdit]:
    """The edits, with the neighbours that are meant to happen at once as one."""
    found: list[ModelEdit] = []
    for edit in edits:
        if not isinstance(edit, ModelEdit):
            raise OptionError(f"an edit is one of the classes in onnxkit.edits, not {edit!r}")
        place = len(found) - bool(found and edit.extends_outputs and found[-1].follows_new_outputs)
        both = found[place - 1].joined(edit) if place else None
        if both is None:
            found.insert(place, edit)
        else:
            found[place - 1] = both
    return found


def with_exports(edits: Iterable[ModelEdit], like: Like) -> list[ModelEdit]:
    """Hand the further exports to each edit that may free a size, with the edits that they must get before it."""
    found = joined(edits)
    freeing = {
        index: edit
        for index, edit in enumerate(found)
        if isinstance(edit, Dynamic) or (isinstance(edit, Interface) and edit.input_shapes)
    }
    if like.sources and not freeing:
        raise OptionError("--like needs --dynamic or --input-shape")
    bound = list(found)
    for index, edit in freeing.items():
        sources = edit.like.adding(like.sources).sources
        if sources:
            is_last = index == max(freeing) or bool(edit.like.sources)
            bound[index] = shallow_copy(edit)
            object.__setattr__(bound[index], "like", Like(sources, passes_for(found[:index]), is_last))
    return bound


def require_repeatable(edits: Iterable[ModelEdit], place: str) -> None:
    for edit in joined(edits):
        if not edit.is_repeatable:
            raise OptionError(f"this {edit.name} would stack or toggle on a second run, so it cannot go {place}")


def passes_for(edits: Iterable[ModelEdit]) -> list[Pass]:
    return [step for edit in batched(joined(edits)) for step in _steps(edit)]


def stamped_passes_for(edits: Iterable[ModelEdit]) -> tuple[list[Pass], list[Pass]]:
    """The passes for the start and the end of a run whose rules may rewrite away the names that the edits go by.

    A stamp says which edits the result has, so that a second run passes over them.
    """
    keys = {edit: f"{edit.name.split()[0]}:{_digest(edit)}" for edit in joined(edits)}
    passes: list[Pass] = [_ReadStamp([*keys.values()])]
    for edit in batched(keys):
        if isinstance(edit, Batch):
            passes.append(_OnceEach(edit, [keys[part] for part in edit.edits]))
            continue
        for step in _steps(edit):
            passes.append(_Once(step, keys[edit]) if edit.is_repeatable and step.is_edit else step)
    return passes, [_WriteStamp([*keys.values()])]


def _steps(edit: ModelEdit) -> list[Pass]:
    if edit.least_opset:
        return [ConvertOpset(None, [edit.least_opset]), *edit.passes()]
    return list(edit.passes())


def _kind(key: str) -> str:
    """The flag of the edit that a stamp's key stands for."""
    return key.partition(":")[0]


@dataclass(frozen=True)
class _ReadStamp(Pass):
    keys: Sequence[str]
    name = "the stamp of the edits"

    def run(self, model: ir.Model, context: Context) -> Outcome:
        """An edit is in doubt beside one of its kind that is no longer wanted, which may have undone it."""
        fingerprint, *made = model.graph.metadata_props.get(_STAMP, "").split() or [""]
        if made and fingerprint != _fingerprint(model):
            made = []
        doubtful = {_kind(key) for key in made if key not in self.keys}
        model.meta[_STAMP] = {key for key in made if _kind(key) not in doubtful}
        return Outcome(False, Exact())


@dataclass(frozen=True)
class _Once(Pass):
    """An edit that runs unless the stamp says that the model has it."""

    step: Pass
    key: str
    is_edit = True

    def __str__(self) -> str:
        return str(self.step)

    def run(self, model: ir.Model, context: Context) -> Outcome:
        if self.key in model.meta[_STAMP]:
            return Outcome(False, Remapped())
        if (outcome := self.step.run(model, context)).changed:
            model.meta[_STAMP].add(_CHANGED)
        return outcome


@dataclass(frozen=True)
class _OnceEach(Pass):
    """A batch without the edits that the stamp says the model has."""

    batch: Batch
    keys: Sequence[str]
    is_edit = True

    def __str__(self) -> str:
        return str(self.batch)

    def run(self, model: ir.Model, context: Context) -> Outcome:
        stamp = model.meta[_STAMP]
        if not (left := [edit for edit, key in zip(self.batch.edits, self.keys, strict=True) if key not in stamp]):
            return Outcome(False, Remapped())
        if (outcome := Batch(left).run(model, context)).changed:
            stamp.add(_CHANGED)
        return outcome


@dataclass(frozen=True)
class _WriteStamp(Pass):
    keys: Sequence[str]
    name = "the stamp of the edits"

    def run(self, model: ir.Model, context: Context) -> Outcome:
        if model.meta.pop(_STAMP, None):  # or the model showed by itself that it has them all
            model.graph.metadata_props[_STAMP] = " ".join([_fingerprint(model), *self.keys])
        return Outcome(False, Exact())


def _fingerprint(model: ir.Model) -> str:
    """A hash that changes with almost any edit that another tool makes. It reads only a few elements of each weight."""
    ports = [Port.of(value) for value in (*model.graph.inputs, *model.graph.outputs)]
    nodes = [(identity.op_key(node), [value.name for value in node.outputs]) for node in walk.model_nodes(model)]
    plain = ((name, tensor) for name, tensor in stored_tensors(model) if _is_plain(tensor))
    weights = sorted((name, tensors.head(tensor), tensors.sample(tensor)) for name, tensor in plain)
    return _digest((ports, nodes, weights, sorted(model.metadata_props.items())))


def _is_plain(tensor: tensors.Tensor) -> bool:
    return tensor.dtype != ir.DataType.STRING and not tensors.is_packed(tensor.dtype) and tensor.size > 0


def _digest(thing: object) -> str:
    return hashlib.sha256(repr(thing).encode()).hexdigest()[:12]
