"""Edits of what a model says about itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import onnx_ir as ir

from onnxkit.graph import marks, walk
from onnxkit.pairs import key_and_text
from onnxkit.passes.edit.protocol import ModelEdit
from onnxkit.shapes.annotate import strip_shapes
from onnxkit.verify.claims import Remapped

_EXPORTERS_KEYS = ("pkg.", "namespace", "stack_trace")


@dataclass(frozen=True, eq=False)
class Metadata(ModelEdit):
    """Sets entries of the model's metadata. An empty value removes its key."""

    entries: Mapping[str, str]
    name, form, is_cosmetic = "--metadata", "KEY=VALUE", True

    @classmethod
    def from_text(cls, text: str) -> Self:
        key, value = key_and_text(text)
        return cls({key: value})

    def joined(self, later: ModelEdit) -> ModelEdit | None:
        return Metadata({**self.entries, **later.entries}) if isinstance(later, Metadata) else None

    def apply(self, model: ir.Model) -> Remapped | None:
        notes = model.metadata_props
        before = dict(notes)
        for key, value in self.entries.items():
            if value == "":
                notes.pop(key, None)
            else:
                notes[key] = str(value)
        return None if notes == before else Remapped()


@dataclass(frozen=True, eq=False)
class Strip(ModelEdit):
    """Drops doc strings, the metadata of nodes, what exporters have left in other metadata, and inner shapes."""

    name, is_cosmetic = "--strip", True

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls()

    def apply(self, model: ir.Model) -> Remapped | None:
        is_changed = strip_shapes(model)
        for part in _parts(model):
            notes = getattr(part, "metadata_props", {})
            keys = [key for key in notes if _is_stripped(part, key)]
            for key in keys:
                del notes[key]
            is_changed |= bool(keys or part.doc_string)
            if isinstance(part, ir.TensorProtoTensor):
                part.raw.ClearField("doc_string")
            elif part.doc_string:
                part.doc_string = None
        return Remapped() if is_changed else None


def _is_stripped(part: object, key: str) -> bool:
    return key.startswith(_EXPORTERS_KEYS) or (isinstance(part, ir.Node) and not key.startswith(marks.INHERITED))


def _parts(model: ir.Model) -> Iterator[Any]:
    """Everything in the model that can have a doc string."""
    yield model
    for graph in walk.model_graphs(model):
        yield graph
        for value in walk.own_values(graph):
            yield value
            if value.const_value is not None:
                yield value.const_value
        for node in graph:
            yield node
            for attribute in node.attributes.values():
                yield attribute
                if attribute.type == ir.AttributeType.TENSOR and attribute.value:
                    yield attribute.value
