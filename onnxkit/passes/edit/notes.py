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
    """An empty value removes its key."""

    entries: Mapping[str, str]
    name, form, is_cosmetic = "--metadata", "KEY=VALUE", True

    @classmethod
    def from_text(cls, text: str) -> Self:
        key, value = key_and_text(text)
        return cls({key: value})

    def joined(self, later: ModelEdit) -> ModelEdit | None:
        return Metadata({**self.entries, **later.entries}) if isinstance(later, Metadata) else None

    def apply(self, model: ir.Model) -> Remapped | None:
        notes, before = model.metadata_props, dict(model.metadata_props)
        notes.update({key: str(value) for key, value in self.entries.items()})
        for key in (key for key, value in self.entries.items() if value == ""):
            del notes[key]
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
            is_node = isinstance(part, ir.Node)
            keys = [
                it for it in notes if it.startswith(_EXPORTERS_KEYS) or (is_node and not it.startswith(marks.INHERITED))
            ]
            for key in keys:
                del notes[key]
            is_changed |= bool(keys or part.doc_string)
            if isinstance(part, ir.TensorProtoTensor):
                part.raw.ClearField("doc_string")
            elif part.doc_string:
                part.doc_string = None
        return Remapped() if is_changed else None


def _parts(model: ir.Model) -> Iterator[Any]:
    yield model
    for graph in (graph for root in walk.roots(model) for graph in walk.graphs(root)):
        yield graph
        for value in walk.own_values(graph):
            yield value
            if value.const_value is not None:
                yield value.const_value
        for node in graph:
            yield from (node, *node.attributes.values())
            yield from (it.value for it in node.attributes.values() if it.type == ir.AttributeType.TENSOR and it.value)
