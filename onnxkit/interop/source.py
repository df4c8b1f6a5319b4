"""The kinds of object that stand for a model."""

from __future__ import annotations

import os
import sys
from typing import Any

import onnx
import onnx_ir as ir

from onnxkit.errors import ModelError
from onnxkit.interop.graphsurgeon import export_graph
from onnxkit.io import load as loading
from onnxkit.io.load import ModelSource


def as_source(model: Any) -> ModelSource:
    if isinstance(model, (str, os.PathLike, onnx.ModelProto, ir.Model)):
        return model
    if (gs := sys.modules.get("onnx_graphsurgeon")) is not None and isinstance(model, gs.Graph):
        return export_graph(model)
    kinds = "a path, a ModelProto, an onnx_ir.Model or a graphsurgeon Graph"
    raise ModelError(f"a model is {kinds}, not {type(model).__name__}")


def load(source: Any) -> ir.Model:
    """A model to edit, from a path, a ModelProto, an onnx_ir.Model or a graphsurgeon Graph, which is never changed.

    Weights in files stay there until something reads them, so those files must outlive the model.
    """
    return loading.load(as_source(source))
