"""Resize and Upsample as a plainer Resize, or as weighted Gathers along one axis at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict, fields, replace
from functools import reduce

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import first
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rules.lowering.cutting import (
    LARGEST_TABLE,
    along,
    as_scalar,
    constant_like,
    moved,
    positions,
    sizes_argument,
    sum_of,
)
from onnxkit.rules.lowering.interpolation import clamped, neighbours
from onnxkit.rules.lowering.resize_axes import TIE, Method, Stretch, matrix, outside, weighted_places
from onnxkit.rules.lowering.sizes import Size, fixed_size, known_shape, known_type, product_of, size_of
from onnxkit.shapes import dims

_FLOAT = ir.DataType.FLOAT
_MOST_GATHERS = 4
_ROUNDINGS = ("floor", "round_prefer_floor", "round_prefer_ceil")
_PLAIN_COORDINATES = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")


def _method(b: Builder, node: ir.Node) -> Method:
    if b.opset < 11:
        return Method(b.attribute(node, "mode").replace("bilinear", "linear"), "asymmetric", "floor")
    return Method(**{field.name: b.attribute(node, field.name, field.default) for field in fields(Method)})


def _axes(b: Builder, node: ir.Node) -> list[int]:
    rank = len(known_shape(b, first(node)))
    if (axes := b.axes(node, rank, range(rank))) is None:
        raise UnbuildableError("its axes are out of range")
    return axes


def _scales(b: Builder, node: ir.Node) -> dict[int, float] | None:
    """By axis, or None where the node is given sizes."""
    if (sizes := b.input(node, "sizes")) is not None and b.shape(sizes) != (0,):
        return None
    if not (scales := b.attribute(node, "scales")):
        raise UnbuildableError("its scales are not constant")
    if b.opset < 11 and min(scales) < 1 and b.attribute(node, "mode") == "nearest":
        raise UnbuildableError(f"opset {b.opset} does not say how it rounds when it shrinks")
    return dict(zip(_axes(b, node), scales, strict=True))


def _fixed_lengths(b: Builder, node: ir.Node) -> Iterator[tuple[int, int, float]]:
    """Each axis that may change, with its new length and its scale."""
    x = first(node)
    if (scales := _scales(b, node)) is not None:
        for axis, scale in scales.items():
            if scale != 1:
                yield axis, int(np.float32(scale) * np.float32(fixed_size(b, x, axis))), scale
        return
    if (wanted := b.sizes(node, "sizes")) is None:
        raise UnbuildableError("its sizes are not constant")
    policy, lengths = b.attribute(node, "keep_aspect_ratio_policy", "stretch"), {}
    for axis, length in zip(_axes(b, node), wanted, strict=True):
        if policy == "stretch" and length == known_shape(b, x)[axis]:
            continue
        if not isinstance(length, int) or not fixed_size(b, x, axis):
            raise UnbuildableError("its lowering needs fixed sizes")
        lengths[axis] = length
    ratios = {axis: np.float32(length) / np.float32(fixed_size(b, x, axis)) for axis, length in lengths.items()}
    for axis, length in lengths.items():
        if policy == "stretch":
            yield axis, length, float(ratios[axis])
        else:
            common = (min if policy == "not_larger" else max)(ratios.values())
            yield axis, int(common * np.float32(fixed_size(b, x, axis)) + 0.5), float(common)


def _stretches(b: Builder, node: ir.Node) -> dict[int, Stretch]:
    """What happens to each axis that changes. Those must have fixed sizes."""
    x = first(node)
    found = {axis: Stretch(fixed_size(b, x, axis), length, scale) for axis, length, scale in _fixed_lengths(b, node)}
    if b.attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        axes, roi = _axes(b, node), b.attribute(node, "roi")
        if roi is None or len(roi) != 2 * len(axes):
            raise UnbuildableError("its roi is not constant")
        for axis, start, end in zip(axes, roi, roi[len(axes) :], strict=False):
            if (start, end) != (0, 1):
                size = fixed_size(b, x, axis)
                found[axis] = replace(found.get(axis, Stretch(size, size, 1.0)), roi=(start, end))
    found = {axis: stretch for axis, stretch in found.items() if not stretch.is_idle}
    if not all(stretch.length for stretch in found.values()):
        raise UnbuildableError("its result is empty")
    if found and all(stretch.size == stretch.length for stretch in found.values()):
        raise UnbuildableError("runtimes disagree on a Resize that keeps every size")
    return found


def _plainer_methods(method: Method) -> Iterator[Method]:
    yield replace(method, antialias=0, exclude_outside=0)
    for coordinates in _PLAIN_COORDINATES:
        if method.mode == "nearest":
            yield from (Method("nearest", coordinates, rounding) for rounding in _ROUNDINGS)
        else:
            yield Method(method.mode, coordinates, cubic_coeff_a=method.cubic_coeff_a)


def _is_alike(method: Method, stretch: Stretch, other: Method) -> bool:
    """Whether the other method reads the same elements with the same weights, when it is given only the length."""
    plain = Stretch(stretch.size, stretch.length, stretch.length / stretch.size)
    if outside(method, stretch).any() or stretch.size * stretch.length > LARGEST_TABLE:
        return False
    return np.allclose(matrix(method, stretch), matrix(other, plain), rtol=0, atol=1e-6)


@lowering("Resize")
def lower_resize_to_plain(b: Builder, node: ir.Node) -> Replacement:
    """A Resize of fixed sizes is one in a commoner mode, and without `axes` or a policy, that has the same weights.

    One along a line resizes an image of one row.
    """
    x, method, stretches = first(node), _method(b, node), _stretches(b, node)
    shape = known_shape(b, x)
    if b.opset < 11 or not stretches or min(stretches) < 2 or len(shape) > 4 or b.is_miscomputed(node):
        return None
    images = [x, b.Unsqueeze(x, axes=[2])] if len(shape) == 3 else [x]
    for other in dict.fromkeys(_plainer_methods(method)):
        if other.coordinate_transformation_mode == "tf_crop_and_resize":
            continue
        if all(_is_alike(method, stretch, other) for stretch in stretches.values()):
            for image in images:
                by_axis = {axis + (image is not x): stretch for axis, stretch in stretches.items()}
                if (result := _legal_resize(b, image, other, by_axis)) is not None:
                    return result if image is x else b.Squeeze(result, axes=[2])
    return None


def _legal_resize(b: Builder, x: ir.Value, method: Method, stretches: dict[int, Stretch]) -> ir.Value | None:
    """By scales where those give the lengths exactly, and otherwise by sizes."""
    shape, defaults = known_shape(b, x), asdict(Method())
    attributes = {name: value for name, value in asdict(method).items() if value != defaults[name]}
    attributes["mode"] = method.mode  # OpenCV has no default for it
    nothing = np.zeros(0, np.float32) if b.opset < 13 else None
    scales, lengths = np.ones(len(shape), np.float32), list(shape)
    for axis, stretch in stretches.items():
        scales[axis], lengths[axis] = stretch.length / stretch.size, stretch.length
    spellings: list[Callable[[], ir.Value]] = []
    if all(float(scales[axis]) * stretch.size == stretch.length for axis, stretch in stretches.items()):
        spellings.append(lambda: b.Resize(x, nothing, scales, **attributes))
    if (sizes := dims.static(lengths)) is not None:
        spellings.append(lambda: b.Resize(x, nothing, nothing, sizes, **attributes))
    return next(filter(None, map(b.if_legal, spellings)), None)


def _require_floats(b: Builder, x: ir.Value, method: Method) -> None:
    if method.mode != "nearest" and not known_type(b, x).is_floating_point():
        raise UnbuildableError("runtimes round interpolated integers differently")


def _by_gathers(b: Builder, x: ir.Value, axis: int, method: Method, stretch: Stretch) -> ir.Value:
    places, weights = weighted_places(method, stretch)
    if len(places) > _MOST_GATHERS:
        return _by_product(b, x, axis, method, stretch)
    parts = [b.Gather(x, row, axis=axis) for row in places]
    if len(parts) == 1:
        return parts[0]
    factors = [constant_like(b, along(row, axis, len(known_shape(b, x))), x) for row in weights]
    return reduce(b.Add, map(b.Mul, parts, factors))


def _by_product(b: Builder, x: ir.Value, axis: int, method: Method, stretch: Stretch) -> ir.Value:
    if stretch.size * stretch.length > LARGEST_TABLE:
        raise UnbuildableError("the matrix of its weights would be too large")
    weights = matrix(method, stretch)
    if axis == len(known_shape(b, x)) - 2:
        return b.MatMul(constant_like(b, weights.T, x), x)
    return moved(b, b.MatMul(moved(b, x, axis, -1), constant_like(b, weights, x)), -1, axis)


@lowering("Resize", "Upsample")
def lower_resize_to_gathers(b: Builder, node: ir.Node) -> Replacement:
    """Along an axis of fixed size, a Resize is a weighted sum of up to four Gathers, or else a MatMul."""
    result, method, stretches = first(node), _method(b, node), _stretches(b, node)
    _require_floats(b, result, method)
    for axis in sorted(stretches, key=lambda axis: stretches[axis].scale):
        result = _by_gathers(b, result, axis, method, stretches[axis])
    for axis, stretch in stretches.items():
        if (is_outside := outside(method, stretch)).any():
            fill = constant_like(b, b.attribute(node, "extrapolation_value"), result)
            result = b.Where(along(is_outside, axis, len(known_shape(b, result))), fill, result)
    return result


def _measured_lengths(b: Builder, node: ir.Node) -> Iterator[tuple[int, Size, ir.Value]]:
    """Each axis that may change, with its new length and its scale."""
    x = first(node)
    if (scales := _scales(b, node)) is not None:
        for axis, number in scales.items():
            size, scale = size_of(b, x, axis), b.constant(number, _FLOAT)
            if not number.is_integer():
                length = b.Mul(b.Unsqueeze(as_scalar(b, size, _FLOAT), axes=[0]), scale)
                yield axis, b.Cast(length, to=ir.DataType.INT64), scale
            elif number != 1:
                yield axis, product_of(b, size, int(number)), scale
        return
    known = b.sizes(node, "sizes")
    for place, (axis, wanted) in enumerate(zip(_axes(b, node), sizes_argument(b, node, "sizes"), strict=True)):
        if known is None or known[place] != known_shape(b, x)[axis]:
            yield axis, wanted, b.Div(as_scalar(b, wanted, _FLOAT), as_scalar(b, size_of(b, x, axis), _FLOAT))


def _measured_coordinates(
    b: Builder, mode: str, places: ir.Value, size: Size, length: Size, scale: ir.Value
) -> ir.Value:
    old, new = as_scalar(b, size, _FLOAT), as_scalar(b, length, _FLOAT)
    if mode == "asymmetric":
        return b.Div(places, scale)
    if mode == "align_corners":
        return b.Div(b.Mul(places, b.Sub(old, 1.0)), b.Max(b.Sub(new, 1.0), 1.0))
    centres = b.Div(b.Add(places, 0.5), scale)
    if mode == "half_pixel_symmetric":
        centres = b.Add(b.Mul(b.Mul(old, 0.5), b.Sub(1.0, b.Div(new, b.Mul(scale, old)))), centres)
    exact = centres if mode == "tf_half_pixel_for_nn" else b.Sub(centres, 0.5)
    return b.Mul(exact, b.Min(b.Sub(new, 1.0), 1.0)) if mode == "pytorch_half_pixel" else exact


def _rounded(b: Builder, exact: ir.Value, rounding: str) -> ir.Value:
    if rounding == "round_prefer_floor":
        return b.Ceil(b.Sub(exact, 0.5 + TIE))
    if rounding == "round_prefer_ceil":
        return b.Floor(b.Add(exact, 0.5 + TIE))
    return b.Floor(exact) if rounding == "floor" else b.Ceil(exact)


@lowering("Resize", "Upsample")
def lower_dynamic_resize(b: Builder, node: ir.Node) -> Replacement:
    """A Resize of dynamic sizes computes its places and weights at run time. It must not antialias, crop or exclude."""
    result, method = first(node), _method(b, node)
    mode, rank = method.coordinate_transformation_mode, len(known_shape(b, result))
    _require_floats(b, result, method)
    keeps_ratio = b.attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch"
    has_fragile_ties = method.mode == "nearest" and mode == "half_pixel_symmetric"
    if method.antialias or method.exclude_outside or keeps_ratio or has_fragile_ties or "crop" in mode:
        return b.decline("its lowering needs fixed sizes")
    if dims.static(known_shape(b, result)) and dims.static(b.shape(node.outputs[0])):
        return None
    for axis, length, scale in list(_measured_lengths(b, node)):
        size = size_of(b, first(node), axis)
        exact = _measured_coordinates(b, mode, positions(b, length, _FLOAT), size, length, scale)
        last = sum_of(b, size, -1)
        if method.mode == "nearest":
            result = _gathered(b, result, axis, _rounded(b, exact, method.nearest_mode), last)
            continue
        terms = []
        for place, weight in neighbours(b, exact, method.cubic_coeff_a if method.mode == "cubic" else None):
            factor = b.Unsqueeze(weight, axes=range(1, rank - axis)) if axis < rank - 1 else weight
            terms.append(b.Mul(_gathered(b, result, axis, place, last), b.Cast(factor, to=known_type(b, result))))
        result = reduce(b.Add, terms)
    return result


def _gathered(b: Builder, x: ir.Value, axis: int, places: ir.Value, last: Size) -> ir.Value:
    return b.Gather(x, b.Cast(clamped(b, places, 0, last), to=ir.DataType.INT32), axis=axis)
