"""What a Resize does along an axis of fixed size: which elements each result reads, and with which weights."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from onnxkit.graph.tensors import Array

TIE = 1e-6
"""How near to a half a coordinate counts as a tie, as in onnxruntime."""


@dataclass(frozen=True)
class Method:
    """Resize's attributes, by their names."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0


@dataclass(frozen=True)
class Stretch:
    """An axis of `size` elements becomes one of `length`. With `scales` given, `scale` need not be their ratio."""

    size: int
    length: int
    scale: float
    roi: tuple[float, float] = (0.0, 1.0)

    @property
    def is_idle(self) -> bool:
        return self.scale == 1 and self.roi == (0.0, 1.0)


def coordinates(method: Method, stretch: Stretch) -> Array:
    """Where each result lies in the input. It is in float32, as in runtimes, so that ties fall as they do there."""
    mode, places = method.coordinate_transformation_mode, np.arange(stretch.length, dtype=np.float32)
    size, length, scale, start, end = map(np.float32, (stretch.size, stretch.length, stretch.scale, *stretch.roi))
    if mode == "tf_crop_and_resize":
        if length == 1:
            return np.full(1, (start + end) * (size - 1) / 2)
        return np.asarray(start * (size - 1) + places * (end - start) * (size - 1) / (length - 1))
    if length == 1 and mode in ("align_corners", "pytorch_half_pixel"):
        return places
    if mode == "align_corners":
        return places * (size - 1) / (length - 1)
    if mode == "asymmetric":
        return places / scale
    if mode == "half_pixel_symmetric":
        offset = size / 2 * (1 - length / (scale * size))
        return np.asarray(offset + (places.astype(np.float64) + 0.5) / scale - 0.5, np.float32)
    centres = (places + np.float32(0.5)) / scale
    return centres if mode == "tf_half_pixel_for_nn" else centres - np.float32(0.5)


def nearest_places(method: Method, stretch: Stretch) -> Array:
    exact = coordinates(method, stretch).astype(np.float64)
    rounded = {
        "floor": np.floor(exact),
        "ceil": np.ceil(exact),
        "round_prefer_floor": np.ceil(exact - 0.5 - TIE),
        "round_prefer_ceil": np.floor(exact + 0.5 + TIE),
    }[method.nearest_mode]
    return np.asarray(np.clip(rounded, 0, stretch.size - 1).astype(np.int64))


def weighted_places(method: Method, stretch: Stretch) -> tuple[Array, Array]:
    """The places that are read and their weights, each with a row for each neighbour and a column for each result."""
    if method.mode == "nearest":
        return nearest_places(method, stretch)[None], np.ones((1, stretch.length))
    exact = coordinates(method, stretch).astype(np.float64)
    narrowing = min(stretch.scale, 1.0) if method.antialias else 1.0
    reach = math.ceil((1 if method.mode == "linear" else 2) / narrowing)
    places = np.floor(exact) + np.arange(1 - reach, reach + 1)[:, None]
    distances = np.abs(places - exact) * narrowing
    weights = np.maximum(1 - distances, 0) if method.mode == "linear" else _keys(distances, method.cubic_coeff_a)
    if method.exclude_outside:
        weights = np.where((places < 0) | (places >= stretch.size), 0, weights)
    totals = weights.sum(axis=0)
    weights = weights / np.where(totals == 0, 1, totals)
    is_read = weights.any(axis=1)
    return np.clip(places[is_read], 0, stretch.size - 1).astype(np.int64), weights[is_read]


def _keys(distances: Array, a: float) -> Array:
    near = ((a + 2) * distances - (a + 3)) * distances**2 + 1
    far = a * (distances - 1) * (distances - 2) ** 2
    return np.where(distances <= 1, near, np.where(distances < 2, far, 0))


def matrix(method: Method, stretch: Stretch) -> Array:
    """The resizing as a matrix, with a row for each input."""
    places, weights = weighted_places(method, stretch)
    result = np.zeros((stretch.size, stretch.length))
    np.add.at(result, (places, np.arange(stretch.length)), weights)
    return result


def outside(method: Method, stretch: Stretch) -> Array:
    """Which results are the extrapolation value."""
    exact = coordinates(method, stretch)
    is_cropping = method.coordinate_transformation_mode == "tf_crop_and_resize"
    return np.asarray(is_cropping & ((exact < 0) | (exact > stretch.size - 1)))
