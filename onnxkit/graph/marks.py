"""Keys under which onnxkit keeps, in onnx-ir's `meta` stores, what that IR has no field for."""

from __future__ import annotations

import onnx_ir as ir

EXTRA_FIELDS = "onnxkit.extra_fields"
"""On a model, graph or node: serialised protobuf fields that the IR drops, such as `training_info`."""

PINNED = "onnxkit.pinned"
"""On a root graph: the values that those extra fields name. They keep their names, and are never constants."""

EXTERNAL_DATA = "onnxkit.external_data"
"""On a model: the `location` of each data file that it was loaded with."""


def pinned(root: ir.Graph) -> set[ir.Value]:
    values: set[ir.Value] = root.meta.get(PINNED, set())
    return values
