"""The targets that stand for one engine each. Their limits are in `tables/`, which `tools/engine_tables` writes."""

from __future__ import annotations

from dataclasses import replace

from onnxkit.targets.limits import StoredTable
from onnxkit.targets.onnxruntime import ONNX
from onnxkit.targets.target import FIXED_SIZES, HALF_ARITHMETIC, PLAIN_SHAPES, SIZES_ON_HOST, TIED_NAMES, Target


def _engine(name: str, features: set[str] | None = None, avoided: set[str] | None = None) -> Target:
    """Its kernels stay those of onnxruntime, which verifies the result."""
    limits = (StoredTable(name),)
    return replace(ONNX, name=name, limits=limits, features=frozenset(features or ()), avoided=frozenset(avoided or ()))


WEBGPU = _engine("webgpu", {SIZES_ON_HOST})
WEB = replace(WEBGPU, name="web", follows_installed=False)
"""What both of onnxruntime-web's builds take. The wasm one has the CPU provider's kernels."""

QNN = replace(
    _engine(
        "qnn",
        {FIXED_SIZES, HALF_ARITHMETIC, "full_integer"},
        {"Attention", "RMSNormalization", "RotaryEmbedding", "Swish"},
    ),
    preferred_opsets=(21,),  # the first with 16-bit pairs; Gelu and LayerNormalization come with it
)
NPU = replace(QNN, name="npu")

# The parser lets TensorRT decompose Attention only under an attribute that the checker and onnxruntime refuse,
# so a block with no fused kernel would not build. Spelled out, it always builds, and is fused where it can be.
TENSORRT = _engine("tensorrt", {"symmetric_pairs", TIED_NAMES}, {"Attention"})
OPENVINO = _engine("openvino")
OPENCV = _engine("opencv")
TRACT = _engine("tract", {PLAIN_SHAPES})
