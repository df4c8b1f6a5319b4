"""Changes of meaning from opset 13 on, which comparing schemas does not show."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.graph import schemas
from onnxkit.passes.opset.adapter import NodeAdapter, require
from onnxkit.passes.opset.registry import at, only
from onnxkit.shapes import dims

at(19, "Pad", "down")(only("mode", "constant", "reflect", "edge"))
at(18, "ScatterElements ScatterND", "down")(only("reduction", "none", "add", "mul"))
at(29, "ScatterElements ScatterND", "down")(only("reduction", "none", "add", "mul", "max", "min"))
at(29, "HammingWindow", "down")(lambda call: require(False, "its coefficients differ there"))
at(29, "Gemm", "down")(lambda call: require(len(call.shape()) == 2, "its first input is not a matrix"))
# These matter only for types that the older versions refuse anyway.
at(19, "Cast CastLike QuantizeLinear", "down")(lambda call: call.drop("saturate"))
at(24, "Cast CastLike", "down")(lambda call: call.drop("round_mode"))
at(27, "Range", "down")(lambda call: call.drop("stash_type"))


@at(13, "Softmax LogSoftmax Hardmax")
def _softmax_axis(call: NodeAdapter) -> None:
    """Before opset 13 it works on all the axes from `axis` on, and since then on that one alone."""
    axis, shape = call.known("axis"), call.facts[call.data].shape
    if axis == -1 or (axis is not None and shape is not None and all(size == 1 for size in shape[axis:][1:])):
        call.arguments["axis"] = axis
    elif call.is_up:
        rows = call.emit("Flatten", call.data, axis=call.arguments.get("axis"))
        call.arguments.update(input=rows, axis=-1)
        call.afterwards = lambda result: _shaped_like_data(call, result, axis)
    else:
        order, axis = list(range(len(call.shape()))), call.constant("axis")
        order[axis], order[-1] = order[-1], order[axis]
        call.arguments.update(input=call.emit("Transpose", call.data, perm=order), axis=len(order) - 1)
        call.afterwards = lambda result: call.emit("Transpose", result, perm=order)


def _shaped_like_data(call: NodeAdapter, rows: ir.Value, axis: int | None) -> ir.Value:
    target, shape = call.emit("Shape", call.data), call.facts[call.data].shape
    if call.opset >= 14:
        return call.emit("Reshape", rows, target, allowzero=1)
    # A 0 copies the size of the rows, which is right for the first axis if they were cut there.
    is_safe = shape is not None and all(map(dims.is_nonzero, shape[axis == 1 :]))
    return call.emit("Reshape", rows if is_safe else _with_zeros_of(call, rows, target, len(shape or ())), target)


def _with_zeros_of(call: NodeAdapter, data: ir.Value, target: ir.Value, rank: int) -> ir.Value:
    """The data with a size of 0 wherever the target has one, so that a Reshape without `allowzero` copies that.

    `rank` is the length of the target, or 0 if that is unknown.
    """
    is_nonzero = call.emit("Cast", call.emit("Cast", target, to=ir.DataType.BOOL), to=ir.DataType.INT64)
    if rank:
        return call.emit("Expand", call.emit("Reshape", data, [-1, *[1] * (rank - 1)]), is_nonzero)
    ones = call.emit("Expand", [1], call.emit("Sub", call.emit("Shape", target), [1]))
    return call.emit("Expand", call.emit("Reshape", data, call.emit("Concat", [-1], ones, axis=0)), is_nonzero)


@at(13, "QuantizeLinear DequantizeLinear", "down")
def _per_tensor(call: NodeAdapter) -> None:
    require(call.shape(call.node.inputs[1]) in ((), (1,)), "it has one scale for the whole tensor there")
    call.drop("axis")


@at(21, "QuantizeLinear", "down")
def _quantized_type(call: NodeAdapter) -> None:
    if (dtype := call.constant("output_dtype")) and "y_zero_point" not in call.arguments:
        shape = dims.static(call.shape(call.node.inputs[1]))
        require(shape is not None, "the shape of its scale is unknown")
        call.arguments["y_zero_point"] = np.zeros(shape or (), ir.DataType(dtype).numpy())
    call.drop("output_dtype")


@at(23, "DequantizeLinear", "down")
def _dequantized_type(call: NodeAdapter) -> None:
    if call.constant("output_dtype") == call.facts[call.arguments["x_scale"]].dtype:
        call.drop("output_dtype")


@at(13, "ReduceSum Squeeze", "down")
@at(18, schemas.REDUCE_OPS - {"ReduceSum"}, "down")
def _empty_axes(call: NodeAdapter) -> ir.Value | None:
    axes = call.arguments.get("axes")
    if axes is None or call.facts[axes].shape == (0,):
        call.drop("axes")
        if call.constant("noop_with_empty_axes"):  # each element is reduced on its own
            return call.emit(call.op, call.emit("Unsqueeze", call.data, axes=[0]), axes=[0], keepdims=0)
    call.drop("noop_with_empty_axes")
    return None


@at(14, "BatchNormalization")
def _batch_statistics(call: NodeAdapter) -> None:
    require(sum(bool(value.name) for value in call.node.outputs) == 1, "its training outputs differ there")
    call.rename("mean", "input_mean")
    call.rename("var", "input_var")


@at(14, "Reshape", "down")
def _literal_zeros(call: NodeAdapter) -> None:
    """Without `allowzero`, a 0 copies the input's size, so the input must have a 0 wherever the target does."""
    target, shape = call.arguments["shape"], call.facts[call.data].shape
    if call.constant("allowzero") and not (shape is not None and all(map(dims.is_nonzero, shape))):
        sizes = call.facts[target].elements
        if sizes is None:
            require(False, "the length of its shape is unknown")
        elif -1 not in sizes and not all(
            dims.is_nonzero(size) or (shape or ())[axis : axis + 1] == (size,) for axis, size in enumerate(sizes)
        ):
            call.arguments["data"] = _with_zeros_of(call, call.data, target, len(sizes))
    call.drop("allowzero")


@at(15, "Shape", "down")
def _shape_range(call: NodeAdapter) -> None:
    start, end = call.constant("start"), call.constant("end")
    call.drop("start", "end")
    if start or end is not None:
        ends = [dims.LARGEST_SIZE if end is None else end]
        call.afterwards = lambda shape: call.emit("Slice", shape, starts=[start], ends=ends)


@at(16, "RoiAlign")
def _pixel_offset(call: NodeAdapter) -> None:
    name = "coordinate_transformation_mode"
    if call.is_up:
        call.arguments[name] = "output_half_pixel"
    else:
        only(name, "output_half_pixel")(call)
        call.drop(name)


@at(18, "Split")
def _split_count(call: NodeAdapter) -> None:
    """Since opset 18 the last part may be shorter."""
    count = len(call.node.outputs)
    if "split" in call.arguments:
        return
    if call.is_up:
        call.arguments["num_outputs"] = count
        return
    axis, shape = call.constant("axis"), call.facts[call.data].shape
    call.drop("num_outputs")
    if shape is not None and isinstance(size := shape[axis], int):
        most = -(-size // count)
        call.arguments["split"] = [*[most] * (count - 1), size - most * (count - 1)]
    else:
        require(call.opset >= 13, "the size that it splits is not a constant")
        total = call.size(axis)
        part = call.emit("Div", call.emit("Add", total, [count - 1]), [count])
        last = call.emit("Sub", total, call.emit("Mul", part, [count - 1]))
        call.arguments["split"] = call.emit("Concat", *[part] * (count - 1), last, axis=0)


@at(20, "DFT")
def _dft_axis(call: NodeAdapter) -> None:
    call.arguments.setdefault("axis", 1 if call.is_up else -2)


@at(20, "GridSample")
def _sampling_mode(call: NodeAdapter) -> None:
    require(call.is_up or len(call.shape()) == 4, "it samples only images there")
    mode = call.constant("mode").removeprefix("bi")
    call.arguments["mode"] = mode if call.is_up or mode == "nearest" else f"bi{mode}"


@at(21, "GroupNormalization", "up")
def _per_channel(call: NodeAdapter) -> None:
    """The scale and the bias had one element for each group."""
    channels = call.emit("Div", call.size(1), [call.constant("num_groups")])
    for name in ("scale", "bias"):
        repeated = call.emit("Expand", call.emit("Unsqueeze", call.arguments[name], axes=[1]), channels)
        call.arguments[name] = call.emit("Reshape", repeated, [-1])


@at(22, "AveragePool LpPool MaxPool", "down")
def _last_window(call: NodeAdapter) -> None:
    """Rounding up used to count a window that starts in the padding. Where it adds no other, round down."""
    if not call.constant("ceil_mode") or call.constant("auto_pad") != "NOTSET":
        return
    sizes, results = (dims.static((call.facts[it].shape or ())[2:]) for it in (call.data, call.node.outputs[0]))
    if sizes and results:
        span = (np.array(call.constant("kernel_shape")) - 1) * (call.constant("dilations") or 1) + 1
        padded = np.reshape(call.constant("pads") or [0, 0], (2, -1)).sum(axis=0) + sizes
        if ((padded - span) // (call.constant("strides") or 1) + 1).tolist() == results:
            call.drop("ceil_mode")


@at(28, "Mod", "down")
def _floored_remainder(call: NodeAdapter) -> None:
    require(call.constant("fmod") or call.dtype().is_integer(), "it has no floored remainder of floats there")


@at(29, "GatherND ScatterND", "down")
def _wide_indices(call: NodeAdapter) -> None:
    if call.facts[indices := call.arguments["indices"]].dtype == ir.DataType.INT32:
        call.arguments["indices"] = call.emit("Cast", indices, to=ir.DataType.INT64)
