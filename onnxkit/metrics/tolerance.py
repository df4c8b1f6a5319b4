"""How far one output is from another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxkit.engines.session import Outputs
from onnxkit.graph.tensors import Array
from onnxkit.metrics.layout import Layouts

_MASK_VALUE = 1e30
"""Larger numbers stand for minus infinity in masks, and would drown the rest of a tensor if they set its scale."""
_DEFAULT_RTOL = {"float16": 1e-2, "bfloat16": 5e-2}
_CONVERSION_RTOL = {"float16": 2e-2, "bfloat16": 1.5e-1}
"""A conversion rounds every weight and tensor, where a rewrite of a half model changes a few roundings."""


@dataclass(frozen=True)
class Tolerance:
    """Floats may differ by `atol + rtol * scale`, where the scale is the output's largest magnitude."""

    rtol: float | None = None
    """None suits the type: 1e-4 for float32 and wider."""
    atol: float | None = None
    half: str | None = None
    """The type that the result was converted to, whatever type its outputs have."""
    relative_l2: float | None = None
    """An output whose relative L2 error is within this passes too."""

    computes_in: str | None = None
    """A half type that both models compute in, whatever type their outputs have."""
    skips_undefined: bool = False
    """Whether anything may stand where NaN or infinity is expected."""
    has_masked_scores: bool = False
    """Whether Attention returns its scores. The standard hides one as -inf, and onnxruntime as the lowest number."""

    @property
    def is_given(self) -> bool:
        return self.rtol is not None or self.atol is not None

    @property
    def allowed_l2(self) -> float:
        is_default = self.half is not None and not self.is_given
        return self.relative_l2 or (_CONVERSION_RTOL[self.half or ""] / 2 if is_default else 0.0)

    def allows(self, dtype: np.dtype[Any], scale: float) -> float:
        default = _CONVERSION_RTOL[self.half] if self.half else _DEFAULT_RTOL.get(self.computes_in or dtype.name, 1e-4)
        return (self.atol or 0.0) + (default if self.rtol is None else self.rtol) * scale


@dataclass(frozen=True)
class Difference:
    """The worst of each figure over all feeds."""

    passed: bool = True
    max_abs_error: float = 0.0
    relative_error: float = 0.0
    """The largest error, as a share of the output's scale."""
    relative_l2: float = 0.0
    cosine: float = 1.0
    mismatch: str | None = None
    """A difference that is not a matter of degree, such as another shape."""
    changed_share: float | None = None
    """Of the elements of an output that holds no floats."""

    def __str__(self) -> str:
        return self.mismatch or f"error {self.max_abs_error:.3g}, which is {self.relative_error:.3g} of its scale"


def worst(differences: Iterable[Difference]) -> Difference:
    all_of = [Difference(), *differences]
    return Difference(
        all(it.passed for it in all_of),
        max(it.max_abs_error for it in all_of),
        max(it.relative_error for it in all_of),
        max(it.relative_l2 for it in all_of),
        min(it.cosine for it in all_of),
        next((it.mismatch for it in all_of if it.mismatch), None),
        max((it.changed_share for it in all_of if it.changed_share is not None), default=None),
    )


def compare_runs(
    expected: Sequence[Outputs], actual: Sequence[Outputs], tolerance: Tolerance, layouts: Layouts
) -> dict[str, Difference]:
    """The difference of each expected output, by its name. `layouts` comes from the original and the feeds."""
    pairs = list(zip(expected, actual, strict=True))

    def of(name: str) -> Iterator[Difference]:
        # One feed's lone logit may happen to be near zero, which makes a coarse type's error no larger.
        scale = max(_scale(run[name]) for run in expected) if tolerance.half else 0.0
        for want, got in pairs:
            yield compare(want[name], got[name], tolerance, scale) if name in got else _unlike("it is missing")

    return {name: worst(of(name)) for name in expected[0]}


def compare_defined_rows(
    expected: Sequence[Outputs],
    also_right: Sequence[Outputs],
    actual: Sequence[Outputs],
    tolerance: Tolerance,
    layouts: Layouts,
) -> dict[str, Difference] | None:
    """Leave out the rows in which two right runs disagree. None if that is most of some output."""
    kept = [dict(run) for run in expected], [dict(run) for run in actual]
    for name in expected[0]:
        shares = []
        for want, other, got in zip(kept[0], also_right, kept[1], strict=True):
            array = want[name]
            if not isinstance(array, np.ndarray) or array.ndim < 2 or not array.size or not _is_inexact(array):
                continue
            if array.shape == np.shape(other[name]) == np.shape(got.get(name, 0)):
                allowed = tolerance.allows(array.dtype, _scale(array))
                rows = np.isclose(other[name], array.astype(np.float64), 0, allowed).all(-1)
                want[name], got[name] = array[rows], got[name][rows]
                shares.append(rows.mean())
        if shares and np.mean(shares) < 0.5:
            return None
    return compare_runs(*kept, tolerance, Layouts())


def _scale(output: Any) -> float:
    if not isinstance(output, np.ndarray) or output.dtype.kind != "f":
        return 0.0
    magnitudes = np.abs(output, dtype=np.float64)
    return float(magnitudes[magnitudes < _MASK_VALUE].max(initial=0))


def compare(expected: Any, actual: Any, tolerance: Tolerance, least_scale: float = 0.0) -> Difference:
    """Tensors, or sequences, maps and optionals of them."""
    if isinstance(expected, Mapping) and isinstance(actual, Mapping) and expected.keys() == actual.keys():
        return compare(np.array([*expected.values()]), np.array([actual[key] for key in expected]), tolerance)
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        return worst(compare(want, got, tolerance) for want, got in zip(expected, actual, strict=True))
    if any(item is None or isinstance(item, (list, Mapping)) for item in (expected, actual)):
        return Difference() if expected is actual else _unlike("it has other members")
    want, got = np.asarray(expected), np.asarray(actual)
    if want.shape != got.shape:
        return _unlike(f"its shape is {list(got.shape)}, not {list(want.shape)}")
    if _is_inexact(want) and _is_inexact(got):
        return _compare_floats(want, got, tolerance, least_scale)
    if want.dtype != got.dtype and not {want.dtype.kind, got.dtype.kind} <= set("OUS"):
        return _unlike(f"its type is {got.dtype}, not {want.dtype}")
    count = int(np.count_nonzero(want != got))
    found = _unlike(f"{count} of its {want.size} elements differ") if count else Difference()
    return replace(found, changed_share=count / max(1, want.size))


def _unlike(mismatch: str) -> Difference:
    return Difference(passed=False, mismatch=mismatch)


def _is_inexact(array: Array) -> bool:
    return array.dtype.kind == "c" or "float" in array.dtype.name


def _lowest_as_infinity(array: Array) -> Array:
    if array.dtype.kind != "f":
        return array
    return np.where(array <= np.finfo(array.dtype).min, array.dtype.type(-np.inf), array)


def _compare_floats(expected: Array, actual: Array, tolerance: Tolerance, least_scale: float) -> Difference:
    if tolerance.has_masked_scores:
        expected, actual = (_lowest_as_infinity(array) for array in (expected, actual))
    if expected.dtype == actual.dtype and np.array_equal(expected, actual):
        return Difference()
    narrower = min(expected.dtype, actual.dtype, key=lambda dtype: dtype.itemsize)
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    want, got = expected.astype(wide).ravel(), actual.astype(wide).ravel()
    with np.errstate(all="ignore"):
        if not (ordinary := (np.abs(want) < _MASK_VALUE) & np.isfinite(got)).all():
            close = np.isclose(got[~ordinary], want[~ordinary], tolerance.allows(narrower, 1), 0, equal_nan=True)
            if not (close := close | (~np.isfinite(want[~ordinary]) & tolerance.skips_undefined)).all():
                return _unlike(f"{np.count_nonzero(~close)} of its elements differ where one is NaN, infinite or huge")
            want, got = want[ordinary], got[ordinary]
        if not (error := float(np.abs(got - want).max(initial=0))):
            return Difference()
        scale, length = max(float(np.abs(want).max()), least_scale), float(np.linalg.norm(want))
        lengths = length * float(np.linalg.norm(got))
        relative_l2 = float(np.linalg.norm(got - want)) / length if length else math.inf
        return Difference(
            passed=error <= tolerance.allows(narrower, scale) or relative_l2 <= tolerance.allowed_l2,
            max_abs_error=error,
            relative_error=error / scale if scale else math.inf,
            relative_l2=relative_l2,
            cosine=float(np.vdot(want, got).real) / lengths if 0 < lengths < math.inf else 0.0,
        )
