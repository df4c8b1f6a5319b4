"""A model of one node or a few, whose outputs need no declaration."""

import onnx
from lowering import feeds_for
from models import parse, run


def model_of(inputs, body, constants="", opset=20, outputs="y", feed=None):
    """The outputs get the types and ranks that onnxruntime gives them."""
    weights = f"<{constants}>" if constants else ""
    proto = parse(f"g ({inputs}) => ({outputs}) {weights} {{ {body} }}", opset)
    results = run(proto, next(feeds_for(proto, feed or {})))
    for port in proto.graph.output:
        array = results[port.name]
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        port.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, [None] * array.ndim))
    return proto


def ints(name, *numbers):
    return f"int64[{len(numbers)}] {name} = {{{', '.join(map(str, numbers))}}}"


def floats(name, *numbers):
    return f"float[{len(numbers)}] {name} = {{{', '.join(map(str, numbers))}}}"
