"""The metric of exact and half-precision results: a tolerance for each element."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxkit.engines.session import Outputs
from onnxkit.graph.tensors import Array
from onnxkit.metrics.layout import Layouts, OutputLayout, OutputView
from onnxkit.metrics.metric import MASK_VALUE, Metric

_NEARLY_ZERO = 1e-2
"""A part's scale counts as at least this, times the whole output's if that is below 1. Less may be only rounding."""
_DEFAULT_RTOL = {"float16": 1e-2, "bfloat16": 5e-2}
_CONVERSION_RTOL = {"float16": 2e-2, "bfloat16": 1.5e-1}
"""A conversion rounds every weight and tensor, where a rewrite of a half model changes a few roundings."""


@dataclass(frozen=True)
class Tolerance:
    """Floats may differ by `atol + rtol * scale`, where the scale is the largest magnitude of their output or part."""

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
        if self.relative_l2:
            return self.relative_l2
        return 0.0 if self.half is None or self.is_given else _CONVERSION_RTOL[self.half] / 2

    def allows(self, dtype: np.dtype[Any], scale: float) -> float:
        default = _CONVERSION_RTOL[self.half] if self.half else _DEFAULT_RTOL.get(self.computes_in or dtype.name, 1e-4)
        return (self.atol or 0.0) + (default if self.rtol is None else self.rtol) * scale


@dataclass(frozen=True)
class Difference:
    """How far an output is from the right one: the worst of each figure over all feeds."""

    passed: bool = True
    max_abs_error: float = 0.0
    relative_error: float = 0.0
    """The largest error, as a share of the output's scale."""
    relative_l2: float = 0.0
    """The relative L2 error of the output, or of its worst part."""
    cosine: float = 1.0
    mismatch: str | None = None
    """A difference that is not a matter of degree, such as another shape."""
    changed_share: float | None = None
    """The share of changed elements, for an output that holds no floats."""
    parts: Mapping[str, Difference] = field(default_factory=dict)
    """For a joined or padded output, the difference of each part at its own scale, by what messages call it."""

    def __str__(self) -> str:
        if self.mismatch:
            return self.mismatch
        failed = [label for label, part in self.parts.items() if not part.passed]
        if not failed:
            return f"error {self.max_abs_error:.3g}, which is {self.relative_error:.3g} of its scale"
        label = max(failed, key=lambda label: self.parts[label].relative_error)
        part = self.parts[label]
        return f"error {part.max_abs_error:.3g}, which is {part.relative_error:.3g} of the scale of {label}"

    def is_within(self, noise: Difference, margin: float) -> bool:
        """Whether the error is at most `margin` times the noise. One part's noise is no excuse for another part."""
        if self.mismatch is not None:
            return noise.mismatch is not None
        failed = (label for label, part in self.parts.items() if not part.passed)
        if not all(self.parts[label].is_within(noise.parts.get(label, Difference()), margin) for label in failed):
            return False
        return self.max_abs_error <= margin * noise.max_abs_error


def worst(differences: Iterable[Difference]) -> Difference:
    every = [Difference(), *differences]
    labels = dict.fromkeys(label for difference in every for label in difference.parts)
    shares = (difference.changed_share for difference in every if difference.changed_share is not None)
    return Difference(
        passed=all(difference.passed for difference in every),
        max_abs_error=max(difference.max_abs_error for difference in every),
        relative_error=max(difference.relative_error for difference in every),
        relative_l2=max(difference.relative_l2 for difference in every),
        cosine=min(difference.cosine for difference in every),
        mismatch=next((difference.mismatch for difference in every if difference.mismatch), None),
        changed_share=max(shares, default=None),
        parts={label: worst(own.parts[label] for own in every if label in own.parts) for label in labels},
    )


class WithinTolerance(Metric[Difference]):
    """Holds one view of an output to the tolerance at its own scale."""

    def __init__(self, view: OutputView, tolerance: Tolerance) -> None:
        super().__init__(view)
        self._tolerance = tolerance
        # On one feed, a part of a few elements may happen to be near zero.
        scales = [*map(_scale, view.expected)]
        self._usual_scale = max(scales) if tolerance.half else float(np.median(scales))
        self._floor = _NEARLY_ZERO * min(1.0, max(map(_scale, view.outputs)))

    def measure(self, index: int, actual: Array) -> Difference:
        least_scale = max(self._usual_scale, self._floor)
        return _compare_floats(self.view.expected[index], actual, self._tolerance, least_scale, self._floor)


def compare_runs(
    expected: Sequence[Outputs], actual: Sequence[Outputs], tolerance: Tolerance, layouts: Layouts
) -> dict[str, Difference]:
    """The difference of each expected output, by its name. `layouts` comes from the original and the feeds."""
    found = {}
    for name in expected[0]:
        if not all(name in run for run in actual):
            found[name] = _unlike("it is missing")
            continue
        wanted, got = [run[name] for run in expected], [run[name] for run in actual]
        found[name] = whole = _compare_whole(wanted, got, tolerance)
        if whole.max_abs_error and not whole.mismatch and all(map(_is_float_tensor, wanted)):
            found[name] = _with_parts(whole, layouts.of(name, expected), got, tolerance)
    return found


def compare_defined_rows(
    expected: Sequence[Outputs],
    also_right: Sequence[Outputs],
    actual: Sequence[Outputs],
    tolerance: Tolerance,
    layouts: Layouts,
) -> dict[str, Difference] | None:
    """Like `compare_runs`, without the rows in which two right runs disagree. None if that is most of some output."""
    wanted, got = [dict(run) for run in expected], [dict(run) for run in actual]
    for name in expected[0]:
        shares = []
        for want, other, own in zip(wanted, also_right, got, strict=True):
            array = want[name]
            is_rows = _is_float_tensor(array) and array.ndim > 1 and array.size > 0
            if is_rows and array.shape == np.shape(other[name]) == np.shape(own.get(name, 0)):
                allowed = tolerance.allows(array.dtype, _scale(array))
                defined = np.isclose(other[name], array.astype(np.float64), 0, allowed).all(-1, keepdims=True)
                # Zeros in place of the other rows leave each part where the layout has it.
                want[name], own[name] = _zeroed(array, ~defined), _zeroed(own[name], ~defined)
                shares.append(defined.mean())
        if shares and np.mean(shares) < 0.5:
            return None
    return compare_runs(wanted, got, tolerance, layouts)


def compare(expected: Any, actual: Any, tolerance: Tolerance, least_scale: float = 0.0) -> Difference:
    """The difference of two tensors, or of sequences, maps and optionals of them, each taken as one part."""
    if isinstance(expected, Mapping) and isinstance(actual, Mapping) and expected.keys() == actual.keys():
        return compare(np.array([*expected.values()]), np.array([actual[key] for key in expected]), tolerance)
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        return worst(compare(want, got, tolerance) for want, got in zip(expected, actual, strict=True))
    if any(side is None or isinstance(side, (list, Mapping)) for side in (expected, actual)):
        return Difference() if expected is actual else _unlike("it has other members")
    want, got = np.asarray(expected), np.asarray(actual)
    if want.shape != got.shape:
        return _unlike(f"its shape is {list(got.shape)}, not {list(want.shape)}")
    if _is_float_tensor(want) and _is_float_tensor(got):
        return _compare_floats(want, got, tolerance, least_scale)
    if want.dtype != got.dtype and not {want.dtype.kind, got.dtype.kind} <= set("OUS"):
        return _unlike(f"its type is {got.dtype}, not {want.dtype}")
    count = int(np.count_nonzero(want != got))
    found = _unlike(f"{count} of its {want.size} elements differ") if count else Difference()
    return replace(found, changed_share=count / max(1, want.size))


def _compare_whole(expected: Sequence[Any], actual: Sequence[Any], tolerance: Tolerance) -> Difference:
    # One feed's lone logit may happen to be near zero, which makes a coarse type's error no larger.
    scale = max(map(_scale, expected)) if tolerance.half else 0.0
    return worst(compare(want, got, tolerance, scale) for want, got in zip(expected, actual, strict=True))


def _with_parts(whole: Difference, layout: OutputLayout, actual: Sequence[Array], tolerance: Tolerance) -> Difference:
    """Neither a larger part nor the padding may set the scale for the rest. The whole must still pass as well."""
    real, *joined = layout.element_views()
    views = {f"its part {number} of {len(joined)}": view for number, view in enumerate(joined, 1)}
    if not views and layout.has_padding:
        views["its real positions"] = real
    parts = {}
    for label, view in views.items():
        metric = WithinTolerance(view, tolerance)
        parts[label] = worst(metric.measure(index, view.take(index, output)) for index, output in enumerate(actual))
    every = worst([whole, *parts.values()])
    return replace(whole, passed=every.passed, relative_l2=every.relative_l2, parts=parts)


def _unlike(mismatch: str) -> Difference:
    return Difference(passed=False, mismatch=mismatch)


def _is_float_tensor(output: Any) -> bool:
    return isinstance(output, np.ndarray) and (output.dtype.kind == "c" or "float" in output.dtype.name)


def _scale(output: Any) -> float:
    if not isinstance(output, np.ndarray) or output.dtype.kind != "f":
        return 0.0
    magnitudes = np.abs(output, dtype=np.float64)
    return float(magnitudes[magnitudes < MASK_VALUE].max(initial=0))


def _zeroed(array: Array, where: Array) -> Array:
    return np.where(where, np.zeros((), array.dtype), array)


def _lowest_as_infinity(array: Array) -> Array:
    if array.dtype.kind != "f":
        return array
    return np.where(array <= np.finfo(array.dtype).min, array.dtype.type(-np.inf), array)


@np.errstate(all="ignore")
def _compare_floats(
    expected: Array, actual: Array, tolerance: Tolerance, least_scale: float, least_length: float = 0.0
) -> Difference:
    if tolerance.has_masked_scores:
        expected, actual = _lowest_as_infinity(expected), _lowest_as_infinity(actual)
    if expected.dtype == actual.dtype and np.array_equal(expected, actual):
        return Difference()
    narrower = min(expected.dtype, actual.dtype, key=lambda dtype: dtype.itemsize)
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    want, got = expected.astype(wide).ravel(), actual.astype(wide).ravel()

    ordinary = (np.abs(want) < MASK_VALUE) & np.isfinite(got)
    if not ordinary.all():
        close = np.isclose(got[~ordinary], want[~ordinary], tolerance.allows(narrower, 1), 0, equal_nan=True)
        if tolerance.skips_undefined:
            close |= ~np.isfinite(want[~ordinary])
        if not close.all():
            return _unlike(f"{np.count_nonzero(~close)} of its elements differ where one is NaN, infinite or huge")
        want, got = want[ordinary], got[ordinary]

    change = got - want
    error = float(np.abs(change).max(initial=0))
    if not error:
        return Difference()
    scale, length = max(float(np.abs(want).max()), least_scale), float(np.linalg.norm(want))
    lengths = length * float(np.linalg.norm(got))
    length = max(length, least_length)
    relative_l2 = float(np.linalg.norm(change)) / length if length else math.inf
    return Difference(
        passed=error <= tolerance.allows(narrower, scale) or relative_l2 <= tolerance.allowed_l2,
        max_abs_error=error,
        relative_error=error / scale if scale else math.inf,
        relative_l2=relative_l2,
        cosine=float(np.vdot(want, got).real) / lengths if 0 < lengths < math.inf else 0.0,
    )
