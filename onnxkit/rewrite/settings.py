"""What a rewriter, and the rules that use it, go by."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from onnxkit.targets.onnxruntime import ONNX
from onnxkit.targets.target import Target

if TYPE_CHECKING:
    from onnxkit.rewrite.rule import Rule


@dataclass(frozen=True)
class Settings:
    rules: Iterable[Rule] = ()
    target: Target = ONNX
    distinct_dims: bool = False
    explains: bool = False
    """Also record where each pattern failed to match."""
    is_verbatim: bool = False
    """Build just what is asked for: reuse no equal node, and hold none to its schema or the target."""
    opset: int | None = None
    """Build for this opset, while the facts remain those at the model's own."""
    skipped: frozenset[str] = frozenset()
    """The names of the built-in lowerings that must not run."""


VERBATIM = Settings(is_verbatim=True)
