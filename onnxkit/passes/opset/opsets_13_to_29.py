"""Changes of meaning from opset 13 on, which comparing schemas does not show."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.graph import traits
from onnxkit.passes.opset.adapter import NodeAdapter, require
from onnxkit.passes.opset.registry import at, only
from onnxkit.shapes import dims

at(19, "Pad", "down")(only("mode", "constant", "reflect", "edge"))
at(18, "ScatterElements ScatterND", "down")(only("reduction", "none", "add", "mul"))
at(29, "ScatterElements ScatterND", "down")(only("reduction", "none", "add", "mul", "max", "min"))
at(29, "HammingWindow", "down")(lambda adapter: require(False, "its coefficients differ there"))
at(29, "Gemm", "down")(lambda adapter: require(len(adapter.shape()) == 2, "its first input is not a matrix"))
# These matter only for types that the older versions refuse anyway.
at(19, "Cast CastLike QuantizeLinear", "down")(lambda adapter: adapter.drop("saturate"))
at(24, "Cast CastLike", "down")(lambda adapter: adapter.drop("round_mode"))
at(27, "Range", "down")(lambda adapter: adapter.drop("stash_type"))


@at(13, "Softmax LogSoftmax Hardmax")
def _softmax_axis(adapter: NodeAdapter) -> None:
    """Before opset 13 these ops work on all the axes from `axis` on, and since then on that one alone."""
    axis = adapter.known("axis")
    shape = adapter.facts[adapter.data].shape
    if axis == -1 or (axis is not None and shape is not None and all(size == 1 for size in shape[axis:][1:])):
        adapter.arguments["axis"] = axis
    elif adapter.is_up:
        rows = adapter.emit("Flatten", adapter.data, axis=adapter.arguments.get("axis"))
        adapter.arguments.update(input=rows, axis=-1)
        adapter.afterwards = lambda result: _shaped_like_data(adapter, result, axis)
    else:
        order = list(range(len(adapter.shape())))
        axis = adapter.constant("axis")
        order[axis], order[-1] = order[-1], order[axis]
        adapter.arguments.update(input=adapter.emit("Transpose", adapter.data, perm=order), axis=len(order) - 1)
        adapter.afterwards = lambda result: adapter.emit("Transpose", result, perm=order)


def _shaped_like_data(adapter: NodeAdapter, rows: ir.Value, axis: int | None) -> ir.Value:
    target = adapter.emit("Shape", adapter.data)
    shape = adapter.facts[adapter.data].shape
    if adapter.opset >= 14:
        return adapter.emit("Reshape", rows, target, allowzero=1)
    # A 0 copies the size of the rows, which is right for the first axis if they were cut there.
    first_at_risk = 1 if axis == 1 else 0
    is_safe = shape is not None and all(map(dims.is_nonzero, shape[first_at_risk:]))
    return adapter.emit("Reshape", rows if is_safe else _with_zeros_of(adapter, rows, target, len(shape or ())), target)


def _with_zeros_of(adapter: NodeAdapter, data: ir.Value, target: ir.Value, rank: int) -> ir.Value:
    """The data with a size of 0 wherever the target has one, so that a Reshape without `allowzero` copies that.

    `rank` is the length of the target, or 0 if that is unknown.
    """
    is_nonzero = adapter.emit("Cast", adapter.emit("Cast", target, to=ir.DataType.BOOL), to=ir.DataType.INT64)
    if rank:
        return adapter.emit("Expand", adapter.emit("Reshape", data, [-1, *[1] * (rank - 1)]), is_nonzero)
    ones = adapter.emit("Expand", [1], adapter.emit("Sub", adapter.emit("Shape", target), [1]))
    return adapter.emit("Expand", adapter.emit("Reshape", data, adapter.emit("Concat", [-1], ones, axis=0)), is_nonzero)


@at(13, "QuantizeLinear DequantizeLinear", "down")
def _per_tensor(adapter: NodeAdapter) -> None:
    require(adapter.shape(adapter.node.inputs[1]) in ((), (1,)), "it has one scale for the whole tensor there")
    adapter.drop("axis")


@at(21, "QuantizeLinear", "down")
def _quantized_type(adapter: NodeAdapter) -> None:
    if (dtype := adapter.constant("output_dtype")) and "y_zero_point" not in adapter.arguments:
        shape = dims.static(adapter.shape(adapter.node.inputs[1]))
        require(shape is not None, "the shape of its scale is unknown")
        adapter.arguments["y_zero_point"] = np.zeros(shape or (), ir.DataType(dtype).numpy())
    adapter.drop("output_dtype")


@at(23, "DequantizeLinear", "down")
def _dequantized_type(adapter: NodeAdapter) -> None:
    if adapter.constant("output_dtype") == adapter.facts[adapter.arguments["x_scale"]].dtype:
        adapter.drop("output_dtype")


@at(13, "ReduceSum Squeeze", "down")
@at(18, traits.REDUCE_OPS - {"ReduceSum"}, "down")
def _empty_axes(adapter: NodeAdapter) -> ir.Value | None:
    axes = adapter.arguments.get("axes")
    if axes is None or adapter.facts[axes].shape == (0,):
        adapter.drop("axes")
        if adapter.constant("noop_with_empty_axes"):  # each element is reduced on its own
            return adapter.emit(adapter.op, adapter.emit("Unsqueeze", adapter.data, axes=[0]), axes=[0], keepdims=0)
    adapter.drop("noop_with_empty_axes")
    return None


@at(14, "BatchNormalization")
def _batch_statistics(adapter: NodeAdapter) -> None:
    require(sum(bool(value.name) for value in adapter.node.outputs) == 1, "its training outputs differ there")
    adapter.rename("mean", "input_mean")
    adapter.rename("var", "input_var")


@at(14, "Reshape", "down")
def _literal_zeros(adapter: NodeAdapter) -> None:
    """Without `allowzero`, a 0 copies the input's size, so the input must have a 0 wherever the target does."""
    target, shape = adapter.arguments["shape"], adapter.facts[adapter.data].shape
    if adapter.constant("allowzero") and not (shape is not None and all(map(dims.is_nonzero, shape))):
        sizes = adapter.facts[target].elements
        if sizes is None:
            require(False, "the length of its shape is unknown")
        elif -1 not in sizes and not all(
            dims.is_nonzero(size) or (shape or ())[axis : axis + 1] == (size,) for axis, size in enumerate(sizes)
        ):
            adapter.arguments["data"] = _with_zeros_of(adapter, adapter.data, target, len(sizes))
    adapter.drop("allowzero")


@at(15, "Shape", "down")
def _shape_range(adapter: NodeAdapter) -> None:
    start, end = adapter.constant("start"), adapter.constant("end")
    adapter.drop("start", "end")
    if start or end is not None:
        ends = [dims.LARGEST_SIZE if end is None else end]
        adapter.afterwards = lambda shape: adapter.emit("Slice", shape, starts=[start], ends=ends)


@at(16, "RoiAlign")
def _pixel_offset(adapter: NodeAdapter) -> None:
    name = "coordinate_transformation_mode"
    if adapter.is_up:
        adapter.arguments[name] = "output_half_pixel"
    else:
        only(name, "output_half_pixel")(adapter)
        adapter.drop(name)


@at(18, "Split")
def _split_count(adapter: NodeAdapter) -> None:
    """Since opset 18 the last part may be shorter."""
    count = len(adapter.node.outputs)
    if "split" in adapter.arguments:
        return
    if adapter.is_up:
        adapter.arguments["num_outputs"] = count
        return
    axis = adapter.constant("axis")
    shape = adapter.facts[adapter.data].shape
    adapter.drop("num_outputs")
    if shape is not None and isinstance(size := shape[axis], int):
        most = -(-size // count)
        adapter.arguments["split"] = [*[most] * (count - 1), size - most * (count - 1)]
    else:
        require(adapter.opset >= 13, "the size that it splits is not a constant")
        total = adapter.size(axis)
        part = adapter.emit("Div", adapter.emit("Add", total, [count - 1]), [count])
        last = adapter.emit("Sub", total, adapter.emit("Mul", part, [count - 1]))
        adapter.arguments["split"] = adapter.emit("Concat", *[part] * (count - 1), last, axis=0)


@at(20, "DFT")
def _dft_axis(adapter: NodeAdapter) -> None:
    adapter.arguments.setdefault("axis", 1 if adapter.is_up else -2)


@at(20, "GridSample")
def _sampling_mode(adapter: NodeAdapter) -> None:
    require(adapter.is_up or len(adapter.shape()) == 4, "it samples only images there")
    mode = adapter.constant("mode").removeprefix("bi")
    adapter.arguments["mode"] = mode if adapter.is_up or mode == "nearest" else f"bi{mode}"


@at(21, "GroupNormalization", "up")
def _per_channel(adapter: NodeAdapter) -> None:
    """The scale and the bias had one element for each group."""
    channels = adapter.emit("Div", adapter.size(1), [adapter.constant("num_groups")])
    for name in ("scale", "bias"):
        repeated = adapter.emit("Expand", adapter.emit("Unsqueeze", adapter.arguments[name], axes=[1]), channels)
        adapter.arguments[name] = adapter.emit("Reshape", repeated, [-1])


@at(22, "AveragePool LpPool MaxPool", "down")
def _last_window(adapter: NodeAdapter) -> None:
    """Rounding up used to count a window that starts in the padding. Where it adds no other, round down."""
    if not adapter.constant("ceil_mode") or adapter.constant("auto_pad") != "NOTSET":
        return
    sizes = dims.static((adapter.facts[adapter.data].shape or ())[2:])
    windows = dims.static((adapter.facts[adapter.node.outputs[0]].shape or ())[2:])
    if sizes and windows:
        span = (np.array(adapter.constant("kernel_shape")) - 1) * (adapter.constant("dilations") or 1) + 1
        padded = np.reshape(adapter.constant("pads") or [0, 0], (2, -1)).sum(axis=0) + sizes
        rounded_down = (padded - span) // (adapter.constant("strides") or 1) + 1
        if rounded_down.tolist() == windows:
            adapter.drop("ceil_mode")


@at(28, "Mod", "down")
def _floored_remainder(adapter: NodeAdapter) -> None:
    require(adapter.constant("fmod") or adapter.dtype().is_integer(), "it has no floored remainder of floats there")


@at(29, "GatherND ScatterND", "down")
def _wide_indices(adapter: NodeAdapter) -> None:
    indices = adapter.arguments["indices"]
    if adapter.facts[indices].dtype == ir.DataType.INT32:
        adapter.arguments["indices"] = adapter.emit("Cast", indices, to=ir.DataType.INT64)
