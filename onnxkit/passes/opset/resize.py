"""Upsample and Resize, which changed at nearly every version."""

from __future__ import annotations

import numpy as np

from onnxkit.passes.opset.adapter import NodeAdapter, require
from onnxkit.passes.opset.registry import at, only

_COORDINATES = "coordinate_transformation_mode"
_EMPTY = np.zeros(0, np.float32)

at(19, "Resize", "down")(lambda call: require(call.known(_COORDINATES) != "half_pixel_symmetric", "it lacks that mode"))


@at(10, "Upsample Resize")
def _upsample(call: NodeAdapter) -> None:
    require(call.is_up or min(call.constant("scales")) >= 1, "Upsample cannot shrink")
    call.op = "Resize" if call.is_up else "Upsample"


@at(11, "Upsample Resize", "up")
def _explicit_rounding(call: NodeAdapter) -> None:
    """Coordinates were asymmetric, and `nearest` rounded down on an axis that grows, and up on one that shrinks."""
    call.op, scales = "Resize", call.known("scales")
    call.arguments.update({_COORDINATES: "asymmetric", "roi": _EMPTY})
    if call.constant("mode") != "nearest":
        call.arguments["mode"] = "linear"
    elif call.node.op_type == "Upsample" or (scales is not None and min(scales) >= 1):
        call.arguments["nearest_mode"] = "floor"
    elif scales is not None and max(scales) <= 1:
        call.arguments["nearest_mode"] = "ceil"
    else:
        _shrink_then_grow(call)


def _shrink_then_grow(call: NodeAdapter) -> None:
    """onnxruntime only copies when a Resize keeps the shape, as one by 1.1 may. A spare axis makes both change it."""
    scales = call.arguments["scales"]
    shrinking, growing = (call.emit(op, scales, 1.0) for op in ("Min", "Max"))
    spare = call.emit("Sub", 2.0, call.emit("Floor", call.emit("ReduceMin", shrinking)))  # 1 if nothing shrinks
    lifted, factors = call.emit("Unsqueeze", call.data, axes=[0]), call.emit("Concat", spare, shrinking, axis=0)
    shrunk = call.emit("Resize", lifted, _EMPTY, factors, **{_COORDINATES: "asymmetric", "nearest_mode": "ceil"})
    factors = call.emit("Concat", call.emit("Reciprocal", spare), growing, axis=0)
    call.arguments.update(X=shrunk, scales=factors, nearest_mode="floor")
    call.afterwards = lambda result: call.emit("Squeeze", result, axes=[0])


@at(11, "Resize", "down")
def _implicit_rounding(call: NodeAdapter) -> None:
    only(_COORDINATES, "asymmetric")(call)
    only("mode", "nearest", "linear")(call)
    require("sizes" not in call.arguments, "it takes only scales there")
    if call.constant("mode") == "nearest":
        scales, rounding = call.constant("scales"), call.constant("nearest_mode")
        is_same = min(scales) >= 1 if rounding == "floor" else rounding == "ceil" and max(scales) <= 1
        require(is_same, f"nearest_mode {rounding!r} does not exist there for these scales")
    call.drop(_COORDINATES, "roi", "nearest_mode", "cubic_coeff_a", "extrapolation_value")


@at(13, "Upsample Resize")
def _optional_inputs(call: NodeAdapter) -> None:
    """Empty tensors stood for the inputs that may now be left out."""
    for name in ("roi", "scales"):
        if not call.is_up:
            call.arguments.setdefault(name, _EMPTY)
        elif call.known(name) == []:
            call.drop(name)
    if call.is_up and call.known(_COORDINATES) == "tf_half_pixel_for_nn":
        is_floor = (call.known("mode"), call.known("nearest_mode")) == ("nearest", "floor")
        require(is_floor, "tf_half_pixel_for_nn does not exist there")
        call.arguments.update({_COORDINATES: "half_pixel", "nearest_mode": "round_prefer_ceil"})


@at(18, "Resize", "down")
def _all_axes(call: NodeAdapter) -> None:
    if (axes := call.constant("axes")) is None:
        return
    require(call.known(_COORDINATES) != "tf_crop_and_resize", "its axes do not exist there")
    call.drop("axes", "roi")
    rank = len(call.shape())
    if "sizes" in call.arguments:
        name, whole = "sizes", call.emit("Shape", call.data)
    else:
        name, whole = "scales", np.ones(rank, np.float32)  # type: ignore[assignment]
    call.arguments[name] = call.emit("ScatterElements", whole, [axis % rank for axis in axes], call.arguments[name])
