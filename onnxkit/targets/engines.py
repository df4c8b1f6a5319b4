"""The targets that stand for one engine each. Their limits are in `tables/`, which `tools/engine_tables` writes."""

from __future__ import annotations

from dataclasses import replace

from onnxkit.targets.limits import StoredTable
from onnxkit.targets.onnxruntime import ONNX
from onnxkit.targets.target import (
    ANY_VENDOR,
    BLOCKED_PRODUCTS,
    FIXED_SIZES,
    FULL_INTEGER,
    HALF_ARITHMETIC,
    NO_4_BIT_CAST,
    PLAIN_SHAPES,
    SIZES_ON_HOST,
    SYMMETRIC_PAIRS,
    TIED_NAMES,
    Target,
)


def _engine(name: str, features: set[str] | None = None, avoided: set[str] | None = None) -> Target:
    """Its kernels stay those of onnxruntime, which verifies the result."""
    limits = (StoredTable(name),)
    return replace(ONNX, name=name, limits=limits, features=frozenset(features or ()), avoided=frozenset(avoided or ()))


WEBGPU = _engine("webgpu", {SIZES_ON_HOST, BLOCKED_PRODUCTS, NO_4_BIT_CAST})
WEB = replace(WEBGPU, name="web", follows_installed=False)
"""What both of onnxruntime-web's builds take."""
WASM = replace(ONNX, name="wasm", features=frozenset({BLOCKED_PRODUCTS}), follows_installed=False)
"""onnxruntime-web's build for the CPU, which has the CPU provider's kernels."""

QNN = replace(
    _engine(
        "qnn",
        {FIXED_SIZES, FULL_INTEGER, HALF_ARITHMETIC},
        {"Attention", "RotaryEmbedding", "Swish"},
    ),
    preferred_opsets=(21,),  # the first with 16-bit pairs; Gelu and LayerNormalization come with it
)
NPU = replace(QNN, name="npu", features=QNN.features | {ANY_VENDOR}, avoided=QNN.avoided | {"RMSNormalization"})

# The parser lets TensorRT decompose Attention only under an attribute that the checker and onnxruntime refuse,
# so a block with no fused kernel would not build. Spelled out, it always builds, and is fused where it can be.
TENSORRT = _engine("tensorrt", {SYMMETRIC_PAIRS, TIED_NAMES}, {"Attention"})
OPENVINO = _engine("openvino")
OPENCV = _engine("opencv")
TRACT = _engine("tract", {PLAIN_SHAPES})
COREML = _engine("coreml")
NNAPI = _engine("nnapi", {FIXED_SIZES})
