"""Upsample and Resize, which changed at nearly every version."""

from __future__ import annotations

import numpy as np

from onnxkit.passes.opset.adapter import NodeAdapter, require
from onnxkit.passes.opset.registry import at, only

_COORDINATES = "coordinate_transformation_mode"
_EMPTY = np.zeros(0, np.float32)

at(19, "Resize", "down")(
    lambda adapter: require(adapter.known(_COORDINATES) != "half_pixel_symmetric", "it lacks that mode")
)


@at(10, "Upsample Resize")
def _upsample(adapter: NodeAdapter) -> None:
    require(adapter.is_up or min(adapter.constant("scales")) >= 1, "Upsample cannot shrink")
    adapter.op = "Resize" if adapter.is_up else "Upsample"


@at(11, "Upsample Resize", "up")
def _explicit_rounding(adapter: NodeAdapter) -> None:
    """Coordinates were asymmetric, and `nearest` rounded down on an axis that grows, and up on one that shrinks."""
    adapter.op, scales = "Resize", adapter.known("scales")
    adapter.arguments.update({_COORDINATES: "asymmetric", "roi": _EMPTY})
    if adapter.constant("mode") != "nearest":
        adapter.arguments["mode"] = "linear"
    elif adapter.node.op_type == "Upsample" or (scales is not None and min(scales) >= 1):
        adapter.arguments["nearest_mode"] = "floor"
    elif scales is not None and max(scales) <= 1:
        adapter.arguments["nearest_mode"] = "ceil"
    else:
        _shrink_then_grow(adapter)


def _shrink_then_grow(adapter: NodeAdapter) -> None:
    """onnxruntime only copies when a Resize keeps the shape, as one by 1.1 may. A spare axis makes both change it."""
    emit, scales = adapter.emit, adapter.arguments["scales"]
    shrinking = emit("Min", scales, 1.0)
    growing = emit("Max", scales, 1.0)
    spare = emit("Sub", 2.0, emit("Floor", emit("ReduceMin", shrinking)))  # 1 if nothing shrinks
    lifted = emit("Unsqueeze", adapter.data, axes=[0])
    factors = emit("Concat", spare, shrinking, axis=0)
    shrunk = emit("Resize", lifted, _EMPTY, factors, **{_COORDINATES: "asymmetric", "nearest_mode": "ceil"})
    factors = emit("Concat", emit("Reciprocal", spare), growing, axis=0)
    adapter.arguments.update(X=shrunk, scales=factors, nearest_mode="floor")
    adapter.afterwards = lambda result: emit("Squeeze", result, axes=[0])


@at(11, "Resize", "down")
def _implicit_rounding(adapter: NodeAdapter) -> None:
    only(_COORDINATES, "asymmetric")(adapter)
    only("mode", "nearest", "linear")(adapter)
    require("sizes" not in adapter.arguments, "it takes only scales there")
    if adapter.constant("mode") == "nearest":
        scales, rounding = adapter.constant("scales"), adapter.constant("nearest_mode")
        is_same = min(scales) >= 1 if rounding == "floor" else rounding == "ceil" and max(scales) <= 1
        require(is_same, f"nearest_mode {rounding!r} does not exist there for these scales")
    adapter.drop(_COORDINATES, "roi", "nearest_mode", "cubic_coeff_a", "extrapolation_value")


@at(13, "Upsample Resize")
def _optional_inputs(adapter: NodeAdapter) -> None:
    """Empty tensors stood for the inputs that may now be left out."""
    for name in ("roi", "scales"):
        if not adapter.is_up:
            adapter.arguments.setdefault(name, _EMPTY)
        elif adapter.known(name) == []:
            adapter.drop(name)
    if adapter.is_up and adapter.known(_COORDINATES) == "tf_half_pixel_for_nn":
        is_floor = (adapter.known("mode"), adapter.known("nearest_mode")) == ("nearest", "floor")
        require(is_floor, "tf_half_pixel_for_nn does not exist there")
        adapter.arguments.update({_COORDINATES: "half_pixel", "nearest_mode": "round_prefer_ceil"})


@at(18, "Resize", "down")
def _all_axes(adapter: NodeAdapter) -> None:
    if (axes := adapter.constant("axes")) is None:
        return
    require(adapter.known(_COORDINATES) != "tf_crop_and_resize", "its axes do not exist there")
    adapter.drop("axes", "roi")
    rank = len(adapter.shape())
    if "sizes" in adapter.arguments:
        name = "sizes"
        whole = adapter.emit("Shape", adapter.data)
    else:
        name, whole = "scales", np.ones(rank, np.float32)  # type: ignore[assignment]
    adapter.arguments[name] = adapter.emit(
        "ScatterElements", whole, [axis % rank for axis in axes], adapter.arguments[name]
    )
