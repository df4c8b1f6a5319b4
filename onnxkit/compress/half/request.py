"""What the user asks of a conversion, and the stamp that tells a later run that it was done."""

from __future__ import annotations

import json
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.compress.half.formats import HalfType
from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.graph.select import NameList
from onnxkit.metrics.choice import checked_budget

_STAMP = "onnxkit.half"
"""The metadata key that says how a model was converted. What stayed float32 then would not all be found again."""
_STAMP_VERSION = 1


@dataclass(frozen=True)
class Request:
    half: HalfType
    keep_fp32: tuple[str, ...] = ()
    keep_io_types: bool = False
    max_error: float | None = None

    def __post_init__(self) -> None:
        checked_budget(self.max_error)

    @classmethod
    def of(cls, dtype: str, keep_fp32: NameList, keep_io_types: bool, max_error: float | None) -> Request:
        names = [keep_fp32] if isinstance(keep_fp32, str) else keep_fp32
        return cls(HalfType.named(dtype), tuple(sorted(names)), keep_io_types, max_error)

    @classmethod
    def stamped_on(cls, model: ir.Model) -> Request | None:
        """How the model was converted, if it was."""
        try:
            stamp = json.loads(model.metadata_props.get(_STAMP, ""))
            return cls.of(stamp["dtype"], stamp["keep_fp32"], stamp["keep_io_types"], stamp["max_error"])
        except (ValueError, KeyError, TypeError, OptionError):  # it has none, or someone else's
            return None

    def is_met_by(self, model: ir.Model) -> bool:
        return model.metadata_props.get(_STAMP) == self._stamp(model)

    def unstamp(self, model: ir.Model) -> None:
        """Remove this request's stamp from a model that was edited after its conversion."""
        if self.stamped_on(model) == self:
            del model.metadata_props[_STAMP]

    def stamp(self, model: ir.Model) -> None:
        model.metadata_props[_STAMP] = self._stamp(model)

    def _stamp(self, model: ir.Model) -> str:
        options = {
            "keep_fp32": sorted(self.keep_fp32),
            "keep_io_types": self.keep_io_types,
            "max_error": self.max_error,
        }
        size = walk.op_counts(model).total()
        return json.dumps({"version": _STAMP_VERSION, "dtype": self.half.name, **options, "nodes": size})
