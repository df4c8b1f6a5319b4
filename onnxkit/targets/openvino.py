"""OpenVINO's CPU device, as its own ONNX reader sees a model."""

from __future__ import annotations

from dataclasses import replace

from onnxkit.targets.onnxruntime import ONNX

OPENVINO = replace(ONNX, name="openvino", features=frozenset())
