"""What each release of onnxruntime loads, and what it gets wrong. Each row was found by running that release."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum
from functools import cache

from onnxkit.engines.providers import onnxruntime_version
from onnxkit.errors import OptionError

_LIMITS = {(1, 22): (22, 10), (1, 23): (23, 11), (1, 24): (25, 13), (1, 25): (26, 13), (1, 32): (28, 14)}
"""From each release on, the newest opset and IR version."""


class Flaw(Enum):
    """What it is, and the first release without it."""

    NO_8_BIT_BLOCKS = "MatMulNBits takes only 4 bits with float inputs", (1, 23)
    NO_4_BIT_CAST = "Cast takes no 4-bit integers", (1, 23)
    NO_SIGNED_CONV = "ConvInteger takes no signed weights", (1, 24)
    NO_LP_NORM = "LpNormalization does not load from opset 22", (1, 25)
    ONE_PASS_VARIANCE = "LayerNormalization loses the variance of data with a large mean", (1, 27)
    POOL_OVERHANG = "AveragePool counts what ceil_mode adds as padding before opset 19", (1, 29)
    FEW_WHERE_TYPES = "Where takes no int8 or uint32", (1, 31)
    IGNORED_AXES = "a reduction of an empty tensor ignores negative axes", (1, 32)


@dataclass(frozen=True, order=True)
class Release:
    version: tuple[int, int]

    @classmethod
    def named(cls, text: str) -> Release:
        """From `1.22` or `1.22.1`."""
        if not isinstance(text, str) or (found := re.match(r"(\d+)\.(\d+)(\.|$)", text)) is None:
            raise OptionError(f'a version of onnxruntime is a string such as "1.22", not {text!r}')
        if (release := cls((int(found[1]), int(found[2])))) < OLDEST:
            raise OptionError(f"onnxruntime {release} is older than {OLDEST}, the oldest that onnxkit supports")
        return release

    def __str__(self) -> str:
        return ".".join(map(str, self.version))

    @property
    def newest_opset(self) -> int:
        return self._limits[0]

    @property
    def newest_ir_version(self) -> int:
        return self._limits[1]

    @property
    def _limits(self) -> tuple[int, int]:
        return _LIMITS[max(since for since in _LIMITS if since <= self.version)]

    def has(self, flaw: Flaw) -> bool:
        return bool(self.version < flaw.value[1])


OLDEST, NEWEST = Release(min(_LIMITS)), Release(max(_LIMITS))


@cache
def installed() -> Release:
    """Without onnxruntime, the newest."""
    return NEWEST if (version := onnxruntime_version()) is None else Release.named(version)
