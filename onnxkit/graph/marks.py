"""Keys under which onnxkit keeps, in onnx-ir's `meta` stores, what that IR has no field for."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnxkit.graph import walk

EXTRA_FIELDS = "onnxkit.extra_fields"
"""On a model, graph or node: serialised protobuf fields that the IR drops, such as `training_info`."""

PINNED = "onnxkit.pinned"
"""On a root graph: the values that those extra fields name. They keep their names, and are never constants."""

FUNCTIONS = "onnxkit.functions"
"""On the main graph: the identifiers of the model's functions."""

SOURCE = "onnxkit.source"
"""On a model: the DataFile that it was loaded from."""

PATH = "onnxkit.path"
"""On a model: that file as it was named, which may be a link."""

EXTERNAL_DATA = "onnxkit.external_data"
"""On a model: the data files that it was loaded with, by `location`."""

OPAQUE = "onnxkit.opaque"
"""In a function's `metadata_props`: it stands for a kernel, so it is not inlined."""

KEPT = "onnxkit.kept"
"""On a function that a rule has kept in this run: a key of the body that it had then."""

INHERITED = "onnxkit.inherited."
"""The prefix of keys in a node's `metadata_props` that pass to whatever replaces it. They go at the end of a run."""


def pinned(root: ir.Graph) -> set[ir.Value]:
    values: set[ir.Value] = root.meta.get(PINNED, set())
    return values


def inherit(heirs: Iterable[ir.Node], ancestors: Iterable[ir.Node]) -> None:
    """Pass each inherited mark of the nodes that an edit removed to the nodes that took their place."""
    found = {key: mark for node in ancestors for key, mark in node.metadata_props.items() if key.startswith(INHERITED)}
    if found:
        for heir in heirs:
            heir.metadata_props.update(found)


def clear(model: ir.Model) -> None:
    for node in walk.model_nodes(model):
        for key in [key for key in node.metadata_props if key.startswith(INHERITED)]:
            del node.metadata_props[key]
