"""What a pass says of its result, and so what that is held to."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import TypeAlias

import onnx_ir as ir


@dataclass(frozen=True)
class Exact:
    """The same outputs: integers exactly, and floats up to rounding."""


@dataclass(frozen=True)
class Approximate:
    """Outputs near those of the float original."""

    max_error: float | None = None
    half: ir.DataType | None = None
    """The type that it computes in, if that is narrower than the original's."""
    quantized_by: str | None = None
    """What chose its integer layers, such as `the plan`. Such a model is run as it will be deployed."""
    advice: str | None = None
    """For a result that is too far off."""
    is_on_made_up_data: bool = False
    """Whether the pass gave the reference feeds that it had made up itself."""

    def then(self, later: Approximate) -> Approximate:
        return Approximate(**{it.name: getattr(self, it.name) or getattr(later, it.name) for it in fields(self)})


@dataclass(frozen=True)
class Remapped:
    """Other inputs or outputs, as the user asked. What follows is held against the model as it is now."""


Claim: TypeAlias = Exact | Approximate | Remapped
