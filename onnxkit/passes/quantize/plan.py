"""The plan: each layer's scheme, as JSON that can be edited and applied again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxkit.errors import OptionError
from onnxkit.passes.calibration.plans import FORMAT_VERSION, require_version
from onnxkit.passes.quantize.schemes import Scheme, scheme_named


@dataclass(frozen=True)
class Plan:
    layers: Mapping[str, Scheme]
    is_calibrated: bool = True
    """Otherwise no feeds are generated for it."""
    wide: Sequence[str] | None = None
    """For the target `npu`, the tensors that have 16 bits."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "layers": {name: str(scheme) for name, scheme in self.layers.items()},
            **({} if self.is_calibrated else {"calibrated": False}),
            **({} if self.wide is None else {"wide": [*self.wide]}),
        }

    @classmethod
    def of(cls, stored: Any) -> Plan:
        if not isinstance(stored, Mapping) or not isinstance(stored.get("layers"), Mapping):
            raise OptionError('a plan is a JSON object whose "layers" maps each layer\'s name to its scheme')
        require_version(stored)
        schemes, wide = {}, stored.get("wide")
        for name, scheme in stored["layers"].items():
            try:
                schemes[name] = scheme_named(str(scheme))
            except OptionError as error:
                raise OptionError(f"the plan's layer {name!r}: {error}") from None
        if wide is not None and not (isinstance(wide, list) and all(isinstance(it, str) for it in wide)):
            raise OptionError('the plan\'s "wide" must be a list of the names of tensors')
        return cls(schemes, stored.get("calibrated") is not False, wide)
