"""`diff`."""

from __future__ import annotations

from typing import Any

from onnxkit.graph import walk
from onnxkit.interop.source import load
from onnxkit.report.diff import Diff, MatchedModels


def diff(old: Any, new: Any) -> Diff:
    """What changed from one model to another. Nodes are matched by structure, and neither model is run."""
    with walk.collector_paused():
        return MatchedModels(load(old), load(new)).diff()
