"""The plan: each layer's scheme, as JSON that can be edited and applied again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnxkit.compress.plans import FORMAT_VERSION, require_version
from onnxkit.compress.quantize.schemes import Scheme, scheme_named
from onnxkit.errors import OptionError

UNROUNDED, WIDE, NARROW, NARROW_PERCENTILE = "float", "uint16", "uint8-minmax", "uint8-percentile"
PRECISIONS = (UNROUNDED, WIDE, NARROW, NARROW_PERCENTILE)


@dataclass(frozen=True)
class QuantizationPlan:
    layers: Mapping[str, Scheme]
    is_calibrated: bool = True
    """Whether the plan was made with data. If it was not, no feeds are generated to apply it."""
    tensors: Mapping[str, str] | None = None
    """For the target `npu`, the precision of each tensor that starts a scale."""
    is_lowered: bool = False
    """Whether its names are those of the model after the lowering for a target."""

    def to_dict(self) -> dict[str, Any]:
        stored: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "layers": {name: str(scheme) for name, scheme in self.layers.items()},
        }
        if not self.is_calibrated:
            stored["calibrated"] = False
        if self.is_lowered:
            stored["lowered"] = True
        if self.tensors is not None:
            stored["tensors"] = dict(self.tensors)
        return stored

    @classmethod
    def of(cls, stored: Any) -> QuantizationPlan:
        if not isinstance(stored, Mapping) or not isinstance(stored.get("layers"), Mapping):
            raise OptionError('a plan is a JSON object whose "layers" maps each layer\'s name to its scheme')
        require_version(stored)
        schemes = {}
        for name, scheme in stored["layers"].items():
            try:
                schemes[name] = scheme_named(str(scheme))
            except OptionError as error:
                raise OptionError(f"the plan's layer {name!r}: {error}") from None
        tensors = stored.get("tensors")
        if tensors is not None and not _holds_precisions(tensors):
            raise OptionError(f'the plan\'s "tensors" must map each name to one of {", ".join(PRECISIONS)}')
        return cls(schemes, stored.get("calibrated") is not False, tensors, stored.get("lowered") is True)


def _holds_precisions(tensors: object) -> bool:
    return isinstance(tensors, Mapping) and all(precision in PRECISIONS for precision in tensors.values())
