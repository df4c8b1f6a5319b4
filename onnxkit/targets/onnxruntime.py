"""Standard ONNX as onnxruntime's CPU provider runs it, with and without that runtime's own ops.

The types are those of its kernels at version 1.32. It runs float16 wherever it runs float, by casting.
"""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from onnxkit.targets.releases import Flaw, Release
from onnxkit.targets.target import BLOCKED_PRODUCTS, Kernel, Target, kernels

_SINGLE = "float float16"
_REAL = f"{_SINGLE} double"
_SIGNED = f"{_REAL} int32 int64"
_NUMBERS = f"{_SIGNED} int8 int16 uint8 uint16 uint32 uint64"

_STANDARD = {
    **kernels("Conv ConvTranspose AveragePool MaxPool Gelu HardSigmoid HardSwish RotaryEmbedding", _SINGLE),
    **kernels("Gemm Reciprocal Sqrt Softmax Relu Clip LayerNormalization RMSNormalization", _REAL),
    **kernels("Neg MatMul Pow Min Max Range ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd", _SIGNED),
    **kernels("Add Sub Mul Div Abs Less Greater LessOrEqual GreaterOrEqual", _NUMBERS),
    **kernels("Equal", f"{_NUMBERS} bool string"),
    **kernels("Where", f"{_SIGNED} int8 uint8 uint32 string"),
    **kernels("Pad", f"{_SIGNED} int8 uint8 uint32 uint64 bool"),
    **kernels("Expand Tile", f"{_NUMBERS} bool string"),
    **kernels("Swish", _SINGLE, opsets=range(24, 25)),
    # At later opsets the runtime expands Attention into its parts, which is slower than not fusing.
    **kernels("Attention", _SINGLE, opsets=range(23, 25)),
}

ONNX = Target("onnx", _STANDARD)

# Only what measured no slower than the standard ops is listed; docs/reference/fusions.md has the figures.
_OWN = {
    **kernels("com.microsoft::MultiHeadAttention com.microsoft::SkipSimplifiedLayerNormalization", _SINGLE),
    **kernels("com.microsoft::FusedMatMul", _SINGLE),
}

ONLY_ONNXRUNTIME = "only_onnxruntime"
"""The feature of a target whose results no other engine has to run. Under the others, rules build no op, attribute or
rank that is less widely supported than what it replaces."""
ATTENTION_UNASKED = "attention_unasked"
"""The feature of the default target when no opset or spelling asks for Attention, which several engines lack."""
_FOR_THE_CPU = frozenset({"unfused_residuals"})
"""WebGPU, CoreML, NNAPI and WebNN have no Sum, and CUDA would lose its skip-norms to it."""

ONNXRUNTIME = Target(
    "onnxruntime",
    {**_STANDARD, **_OWN},
    preferred_opsets=(23, 21),
    features=frozenset({ONLY_ONNXRUNTIME, "packed_projections", BLOCKED_PRODUCTS}) | _FOR_THE_CPU,
)

GENAI = replace(
    ONNXRUNTIME,
    name="onnxruntime-genai",
    kernels={**ONNXRUNTIME.kernels, **kernels("com.microsoft::GroupQueryAttention", _SINGLE)},
    features=ONNXRUNTIME.features - _FOR_THE_CPU | {"shared_cache"},
)


def on_accelerator(target: Target) -> Target:
    """The target without the rewrites that pay on the CPU provider alone."""
    return replace(target, features=target.features - _FOR_THE_CPU)


def on_release(target: Target, release: Release) -> Target:
    """Without what that release lacks or gets wrong."""
    table = dict(target.kernels)
    if release.has(Flaw.FEW_WHERE_TYPES) and (types := table.get("Where", Kernel()).dtypes):
        table["Where"] = replace(table["Where"], dtypes=types - {ir.DataType.INT8, ir.DataType.UINT32})
    avoided, features = set(target.avoided), set(target.features)
    if release.has(Flaw.ONE_PASS_VARIANCE):
        avoided.add("LayerNormalization")
    if release.has(Flaw.IGNORED_AXES):
        features.add("forward_axes")
    return replace(
        target,
        release=release,
        kernels=table,
        preferred_opsets=tuple(opset for opset in target.preferred_opsets if opset <= release.newest_opset),
        avoided=frozenset(avoided),
        features=frozenset(features),
    )
