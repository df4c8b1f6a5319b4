"""Integer accelerators, as onnxruntime's QNN provider and OpenVINO reach them.

They take standard ONNX. `quantize` puts every op between Q/DQ pairs, from which they build their integer kernels.
"""

from __future__ import annotations

from dataclasses import replace

from onnxkit.targets.onnxruntime import ONNX

NPU = replace(
    ONNX,
    name="npu",
    preferred_opsets=(21,),  # the first with 16-bit pairs; Gelu and LayerNormalization come with it
    features=frozenset({"full_integer"}),
    avoided=frozenset({"Attention", "RMSNormalization", "RotaryEmbedding", "Swish"}),
)
