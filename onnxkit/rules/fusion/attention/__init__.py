"""Attention, recognised by what it computes: `scores` finds a block, and `fusion` builds the op for it."""

from onnxkit.rules.fusion.attention.fusion import fuse_attention, measure_before_scores

__all__ = ["fuse_attention", "measure_before_scores"]
