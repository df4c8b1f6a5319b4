"""Changes of meaning up to opset 12, which comparing schemas does not show."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.graph import constants, schemas
from onnxkit.passes.opset.adapter import NodeAdapter, require
from onnxkit.passes.opset.registry import at, only

at(9, "BatchNormalization", "up")(only("spatial", 1))
at(9, "Scan")(lambda call: require(False, "its batch axis exists at opset 8 alone"))


@at(7, schemas.BROADCAST_OPS | {"Gemm", "PRelu"}, "up")
def _broadcast_attributes(call: NodeAdapter) -> None:
    """The second operand lined up with `axis`, and PRelu's slope with the channels."""
    axis, name = 1 if call.op == "PRelu" else call.constant("axis"), call.schema.inputs[-1]
    if axis is not None and (rank := len(call.shape(second := call.arguments[name]))):
        missing = len(call.shape()) - axis % len(call.shape()) - rank
        if missing > 0:
            call.arguments[name] = call.emit("Unsqueeze", second, axes=range(rank, rank + missing))
    call.drop("axis", "broadcast")


@at(7, "BatchNormalization Dropout GRU LSTM RNN", "up")
def _mode_attributes(call: NodeAdapter) -> None:
    call.drop("is_test", "output_sequence")


@at(6, "Cast", "up")
def _type_by_name(call: NodeAdapter) -> None:
    require((name := str(call.constant("to")).upper()) in ir.DataType.__members__, f"{name} is not a type")
    call.arguments["to"] = ir.DataType[name].value


@at(4, "Concat", "up")
def _concat_axis(call: NodeAdapter) -> None:
    call.arguments.setdefault("axis", 1)


@at(8, "Max Min Sum Mean", "down")
def _no_broadcasting(call: NodeAdapter) -> None:
    require(len({call.shape(value) for value in call.node.inputs}) == 1, "it does not broadcast there")


@at(10, "Dropout")
@at(12, "Dropout", "down")
def _dropout_mask(call: NodeAdapter) -> None:
    require(not call.uses_output(1), "its mask differs there")


@at(12, "Dropout", "up")
def _cleared_mask(call: NodeAdapter) -> list[ir.Value] | None:
    """Outside training, onnxruntime's mask was false throughout, and is now true."""
    if not call.uses_output(1):
        return None
    cleared = call.emit("ConstantOfShape", call.emit("Shape", call.data), value=np.zeros(1, bool))
    return [call.emit("Identity", call.data), cleared]


@at(12, "Dropout", "down")
def _dropout_mode(call: NodeAdapter) -> None:
    require(not call.constant("training_mode"), "it has no training mode there")
    call.drop("training_mode", "ratio", "seed")


@at(10, "TopK")
def _top_k(call: NodeAdapter) -> None:
    call.rename("k", "K")
    if call.is_up:
        call.arguments["K"] = [call.constant("K")]


@at(10, "Slice", "down")
def _unit_steps(call: NodeAdapter) -> None:
    require(set(call.constant("steps") or ()) <= {1}, "it has no steps there")
    call.drop("steps")


@at(10, "MaxPool", "down")
@at(18, "LpPool", "down")
@at(19, "AveragePool", "down")
def _unit_dilations(call: NodeAdapter) -> None:
    if set(call.constant("dilations") or ()) <= {1}:
        call.drop("dilations")


_AXIS_OPS = "ArgMax ArgMin Compress Concat Flatten Hardmax LogSoftmax OneHot Slice Softmax Split Squeeze Unsqueeze"


@at(11, {*_AXIS_OPS.split(), *schemas.REDUCE_OPS}, "down")
def _negative_axes(call: NodeAdapter) -> None:
    for name in ("axis", "axes"):
        if name in call.arguments and (axes := np.array(call.constant(name))).min(initial=0) < 0:
            added = axes.size if call.op in ("Unsqueeze", "OneHot") else 0
            call.arguments[name] = np.where(axes < 0, axes + len(call.shape()) + added, axes).tolist()


@at(11, "Scatter ScatterElements")
def _scatter(call: NodeAdapter) -> None:
    call.op = "ScatterElements" if call.is_up else "Scatter"


@at(11, "Gemm", "down")
def _required_bias(call: NodeAdapter) -> None:
    if "C" not in call.arguments:
        call.arguments["C"] = call.like_data([0])


@at(11, "Clip")
def _clip_bounds(call: NodeAdapter) -> ir.Value | None:
    bounds = {name: call.arguments[name] for name in ("min", "max") if name in call.arguments}
    numbers = [call.known(name) for name in bounds]
    if call.is_up:
        call.arguments.update({name: call.like_data(bound) for name, bound in bounds.items()})
    elif None in numbers or np.any(np.diff(np.hstack([-np.inf, *numbers])) < 0) or call.dtype() == ir.DataType.DOUBLE:
        require(call.opset >= 8, "its bounds would need Max and Min, which do not broadcast there")
        result = call.data
        for name, bound in bounds.items():
            result = call.emit("Max" if name == "min" else "Min", result, bound)
        return result if bounds else call.emit("Identity", result)
    return None


@at(11, "Pad")
def _pad_value(call: NodeAdapter) -> None:
    call.rename("value", "constant_value")
    if call.is_up and "constant_value" in call.arguments:
        call.arguments["constant_value"] = call.like_data(call.arguments["constant_value"])


@at(18, "Pad", "down")
def _pad_axes(call: NodeAdapter) -> None:
    if (axes := call.constant("axes")) is not None:
        pads = np.zeros((2, len(call.shape())), np.int64)
        pads[:, axes] = np.reshape(call.constant("pads"), (2, -1))
        call.arguments["pads"] = pads.ravel()
        call.drop("axes")


@at(12, "Constant", "down")
def _constant(call: NodeAdapter) -> ir.Value | None:
    if (tensor := constants.tensor_of(call.node.outputs[0])) is None:
        return None
    call.weights.append(constants.new_constant(tensor, call.names.fresh(call.node.outputs[0].name or "")))
    return call.emit("Identity", call.weights[-1])


@at(12, "Pow", "down")
def _exponent_type(call: NodeAdapter) -> None:
    dtype, exponent = call.facts[call.data].dtype, call.arguments["Y"]
    if dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE) and call.dtype(exponent).is_integer():
        call.arguments["Y"] = call.emit("Cast", exponent, to=dtype.value)


@at(12, "Max Min", "down")
def _integer_extremes(call: NodeAdapter) -> ir.Value | None:
    if call.facts[result := call.data].dtype not in (ir.DataType.INT32, ir.DataType.INT64):
        return None
    for other in call.node.inputs[1:]:
        result = call.emit("Where", call.emit("Greater" if call.op == "Max" else "Less", result, other), result, other)
    return result if call.nodes else call.emit("Identity", result)
