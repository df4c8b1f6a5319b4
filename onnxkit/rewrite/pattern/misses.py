"""Says why a pattern did not match."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxkit.graph import walk

_MOST_ALTERNATIVES = 3


class NearMiss(str):
    """A reason that knows how far its match got, so that the nearest can be shown first."""

    progress = 0.0


def progress_of(reason: str) -> float:
    """A rule's own reason comes after a whole match."""
    return reason.progress if isinstance(reason, NearMiss) else math.inf


class Misses:
    """Keeps the failures of the attempts that got furthest."""

    def __init__(self) -> None:
        self._furthest = -1.0
        self._failures: list[str] = []

    def note(self, progress: float, template: str, *parts: object) -> None:
        if progress > self._furthest:
            self._furthest, self._failures = progress, []
        if progress == self._furthest:
            self._failures.append(template.format(*map(_spelled, parts)))

    def reason(self) -> NearMiss:
        reason = NearMiss("; or ".join([*dict.fromkeys(self._failures)][:_MOST_ALTERNATIVES]))
        reason.progress = self._furthest
        return reason


def _spelled(part: object) -> str:
    if isinstance(part, ir.Value):
        return repr(part.name)
    if isinstance(part, list):
        return f"[{', '.join(map(_spelled, part[:8]))}{', ...' * (len(part) > 8)}]"
    if isinstance(part, float):
        return f"{part:.9g}"
    return walk.describe(part) if isinstance(part, ir.Node) else str(part)
