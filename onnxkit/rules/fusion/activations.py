"""Activations that exporters spell out, at opsets that have an op for them."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxkit.analysis.rounding import regroups
from onnxkit.rewrite import Builder, Replacement, op, rule
from onnxkit.rewrite.pattern.language import Pattern
from onnxkit.targets.onnxruntime import ONLY_ONNXRUNTIME


def _halved_product(x: Pattern, wave: Pattern) -> Pattern:
    """0.5 * x * (1 + wave), in any order."""
    gate = wave + 1

    def half(pattern: Pattern) -> Pattern:
        return pattern * 0.5 | pattern / 2

    return half(x * gate) | x * half(gate) | half(x) * gate | x * (half(wave) + 0.5)


def _tanh_argument(x: Pattern) -> Pattern:
    root, weight = op.near(math.sqrt(2 / math.pi)), op.near(0.044715)
    square = x * x | x**2
    bracket = 1 + (weight * square | weight * x * x)
    cubic = x + (weight * (x**3 | square * x) | weight * x * x * x)
    return root * cubic | root * x * bracket | root * (x * bracket)


def lacks(b: Builder, fused: str, x: ir.Value, opset: int, what: str) -> Replacement:
    """Decline, and have the report say what a later opset would gain."""
    if b.opset < opset and b.runs(fused, b.dtype(x), opset=opset):
        return b.decline(f"it needs opset {opset}", f"{what} would fuse with --opset {opset}")
    return b.decline(f"the target does without {fused} here")


def _gelu(b: Builder, x: ir.Value, approximate: str | None = None) -> Replacement:
    is_at_hand = b.runs("Gelu", b.dtype(x))
    return b.Gelu(x, approximate=approximate) if is_at_hand else lacks(b, "Gelu", x, 20, "Gelu activation(s)")


@rule(lambda x: _halved_product(x, op.Erf(x / op.near(math.sqrt(2)) | x * op.near(math.sqrt(0.5)))))
@regroups
def fuse_gelu(b: Builder, x: ir.Value) -> Replacement:
    """0.5 * x * (1 + erf(x / sqrt(2))) is Gelu, from opset 20."""
    return _gelu(b, x)


@rule(lambda x: _halved_product(x, op.Tanh(_tanh_argument(x))))
@regroups
def fuse_tanh_gelu(b: Builder, x: ir.Value) -> Replacement:
    """0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))) is the approximate Gelu, from opset 20."""
    return _gelu(b, x, "tanh")


@rule(lambda x, alpha: x * op.Sigmoid(x | x * op.scalar(alpha)))
@regroups
def fuse_sigmoid_gate(b: Builder, x: ir.Value, alpha: float | None) -> Replacement:
    """x * sigmoid(alpha * x) is Swish, at the opsets from 24 at which the target runs it.

    tract ignores alpha, so any but 1 is only for onnxruntime's targets.
    """
    if alpha not in (None, 1) and not b.wants(ONLY_ONNXRUNTIME):
        return None
    return b.Swish(x, alpha=alpha) if b.runs("Swish", b.dtype(x)) else None


def _relu6(x: Pattern) -> Pattern:
    return op.Clip(x + 3, min=0, max=6)


def _sixth(pattern: Pattern) -> Pattern:
    return pattern / 6 | pattern * op.near(1 / 6)


def _has_hard_sigmoid(b: Builder) -> bool:
    return b.opset < 22 or b.wants(ONLY_ONNXRUNTIME)


@rule(lambda x: _sixth(_relu6(x)))
@regroups
def fuse_hard_sigmoid(b: Builder, x: ir.Value) -> Replacement:
    """clip(x + 3, 0, 6) / 6 is HardSigmoid. From opset 22, where WebGPU lacks that, only for onnxruntime's targets."""
    return b.HardSigmoid(x, alpha=1 / 6) if _has_hard_sigmoid(b) else None


@rule(
    lambda x: (
        x * (op.HardSigmoid(x, alpha=1 / 6) | op.HardSigmoid(x, alpha=0.1666667))
        | _sixth(x * _relu6(x))
        | _sixth(x) * _relu6(x)
    )
)
@regroups
def fuse_hard_swish(b: Builder, x: ir.Value) -> Replacement:
    """x * clip(x + 3, 0, 6) / 6 is HardSwish from opset 14, and x * HardSigmoid(x) before that.

    It has the same limit as `fuse_hard_sigmoid`.
    """
    if not _has_hard_sigmoid(b):
        return None
    fused = b.HardSwish(x) if b.opset >= 14 else b.Mul(x, b.HardSigmoid(x, alpha=1 / 6))
    return fused if b.saves(fused) > 0 else None
