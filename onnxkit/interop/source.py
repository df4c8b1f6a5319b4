"""The kinds of object that stand for a model."""

from __future__ import annotations

import os
from typing import Any

import onnx
import onnx_ir as ir

from onnxkit.errors import ModelError
from onnxkit.io.load import ModelSource


def as_source(model: Any) -> ModelSource:
    if isinstance(model, (str, os.PathLike, onnx.ModelProto, ir.Model)):
        return model
    raise ModelError(f"a model is a path, a ModelProto or an onnx_ir.Model, not {type(model).__name__}")
