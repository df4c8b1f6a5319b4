"""Changes of meaning up to opset 12, which comparing schemas does not show."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.graph import constants, traits
from onnxkit.passes.opset.adapter import NodeAdapter, require
from onnxkit.passes.opset.registry import at, only

at(9, "BatchNormalization", "up")(only("spatial", 1))
at(9, "Scan")(lambda adapter: require(False, "its batch axis exists at opset 8 alone"))


@at(7, traits.BROADCAST_OPS | {"Gemm", "PRelu"}, "up")
def _broadcast_attributes(adapter: NodeAdapter) -> None:
    """The second operand lined up with `axis`, and PRelu's slope with the channels."""
    axis = 1 if adapter.op == "PRelu" else adapter.constant("axis")
    name = adapter.schema.inputs[-1]
    if axis is not None and (rank := len(adapter.shape(adapter.arguments[name]))):
        data_rank = len(adapter.shape())
        missing = data_rank - axis % data_rank - rank
        if missing > 0:
            adapter.arguments[name] = adapter.emit(
                "Unsqueeze", adapter.arguments[name], axes=range(rank, rank + missing)
            )
    adapter.drop("axis", "broadcast")


@at(7, "BatchNormalization Dropout GRU LSTM RNN", "up")
def _mode_attributes(adapter: NodeAdapter) -> None:
    adapter.drop("is_test", "output_sequence")


@at(6, "Cast", "up")
def _type_by_name(adapter: NodeAdapter) -> None:
    name = str(adapter.constant("to")).upper()
    require(name in ir.DataType.__members__, f"{name} is not a type")
    adapter.arguments["to"] = ir.DataType[name].value


@at(4, "Concat", "up")
def _concat_axis(adapter: NodeAdapter) -> None:
    adapter.arguments.setdefault("axis", 1)


@at(8, "Max Min Sum Mean", "down")
def _no_broadcasting(adapter: NodeAdapter) -> ir.Value | None:
    if adapter.op == "Sum" and len(adapter.node.inputs) == 2:
        return adapter.emit("Add", *adapter.node.inputs)
    require(len({adapter.shape(value) for value in adapter.node.inputs}) == 1, "it does not broadcast there")
    return None


@at(10, "Dropout")
@at(12, "Dropout", "down")
def _dropout_mask(adapter: NodeAdapter) -> None:
    require(not adapter.uses_output(1), "its mask differs there")


@at(12, "Dropout", "up")
def _cleared_mask(adapter: NodeAdapter) -> list[ir.Value] | None:
    """Outside training, onnxruntime's mask was false throughout, and is now true."""
    if not adapter.uses_output(1):
        return None
    cleared = adapter.emit("ConstantOfShape", adapter.emit("Shape", adapter.data), value=np.zeros(1, bool))
    return [adapter.emit("Identity", adapter.data), cleared]


@at(12, "Dropout", "down")
def _dropout_mode(adapter: NodeAdapter) -> None:
    require(not adapter.constant("training_mode"), "it has no training mode there")
    adapter.drop("training_mode", "ratio", "seed")


@at(10, "TopK")
def _top_k(adapter: NodeAdapter) -> None:
    adapter.rename("k", "K")
    if adapter.is_up:
        adapter.arguments["K"] = [adapter.constant("K")]


@at(10, "Slice", "down")
def _unit_steps(adapter: NodeAdapter) -> None:
    require(set(adapter.constant("steps") or ()) <= {1}, "it has no steps there")
    adapter.drop("steps")


@at(10, "MaxPool", "down")
@at(18, "LpPool", "down")
@at(19, "AveragePool", "down")
def _unit_dilations(adapter: NodeAdapter) -> None:
    if set(adapter.constant("dilations") or ()) <= {1}:
        adapter.drop("dilations")


_AXIS_OPS = "ArgMax ArgMin Compress Concat Flatten Hardmax LogSoftmax OneHot Slice Softmax Split Squeeze Unsqueeze"


@at(11, {*_AXIS_OPS.split(), *traits.REDUCE_OPS}, "down")
def _negative_axes(adapter: NodeAdapter) -> None:
    for name in ("axis", "axes"):
        if name in adapter.arguments and (axes := np.array(adapter.constant(name))).min(initial=0) < 0:
            added = axes.size if adapter.op in ("Unsqueeze", "OneHot") else 0
            adapter.arguments[name] = np.where(axes < 0, axes + len(adapter.shape()) + added, axes).tolist()


@at(11, "Scatter ScatterElements")
def _scatter(adapter: NodeAdapter) -> None:
    adapter.op = "ScatterElements" if adapter.is_up else "Scatter"


@at(11, "Gemm", "down")
def _required_bias(adapter: NodeAdapter) -> None:
    if "C" not in adapter.arguments:
        adapter.arguments["C"] = adapter.like_data([0])


@at(11, "Clip")
def _clip_bounds(adapter: NodeAdapter) -> ir.Value | None:
    """Before opset 11 the bounds are float attributes. Those that cannot be become a Max and a Min."""
    bounds = {name: adapter.arguments[name] for name in ("min", "max") if name in adapter.arguments}
    if adapter.is_up:
        adapter.arguments.update({name: adapter.like_data(bound) for name, bound in bounds.items()})
        return None
    numbers = [adapter.known(name) for name in bounds]
    are_ordered = None not in numbers and not np.any(np.diff(np.hstack([-np.inf, *numbers])) < 0)
    if are_ordered and adapter.dtype() != ir.DataType.DOUBLE:
        return None
    require(adapter.opset >= 8, "its bounds would need Max and Min, which do not broadcast there")
    result = adapter.data
    for name, bound in bounds.items():
        result = adapter.emit("Max" if name == "min" else "Min", result, bound)
    return result if bounds else adapter.emit("Identity", result)


@at(11, "Pad")
def _pad_value(adapter: NodeAdapter) -> None:
    adapter.rename("value", "constant_value")
    if adapter.is_up and "constant_value" in adapter.arguments:
        adapter.arguments["constant_value"] = adapter.like_data(adapter.arguments["constant_value"])


@at(18, "Pad", "down")
def _pad_axes(adapter: NodeAdapter) -> None:
    if (axes := adapter.constant("axes")) is not None:
        pads = np.zeros((2, len(adapter.shape())), np.int64)
        pads[:, axes] = np.reshape(adapter.constant("pads"), (2, -1))
        adapter.arguments["pads"] = pads.ravel()
        adapter.drop("axes")


@at(12, "Constant", "down")
def _constant(adapter: NodeAdapter) -> ir.Value | None:
    if (tensor := constants.tensor_of(adapter.node.outputs[0])) is None:
        return None
    return adapter.emit("Identity", adapter.store(tensor, adapter.names.fresh(adapter.node.outputs[0].name or "")))


@at(12, "Pow", "down")
def _exponent_type(adapter: NodeAdapter) -> None:
    dtype, exponent = adapter.facts[adapter.data].dtype, adapter.arguments["Y"]
    if dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE) and adapter.dtype(exponent).is_integer():
        adapter.arguments["Y"] = adapter.emit("Cast", exponent, to=dtype.value)


@at(12, "Max Min", "down")
def _integer_extremes(adapter: NodeAdapter) -> ir.Value | None:
    result = adapter.data
    if adapter.facts[result].dtype not in (ir.DataType.INT32, ir.DataType.INT64):
        return None
    for other in adapter.node.inputs[1:]:
        wins = adapter.emit("Greater" if adapter.op == "Max" else "Less", result, other)
        result = adapter.emit("Where", wins, result, other)
    return result if result is not adapter.data else adapter.emit("Identity", result)
