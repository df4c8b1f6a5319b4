"""Puts preprocessing in front of an image model, so that it takes bytes in NHWC order as a decoder gives them.

python examples/add_preprocessing.py model.onnx with_preprocessing.onnx
"""

import sys

import onnx

import onnxkit

PREPROCESSING = """
<ir_version: 8, opset_import: ["": {opset}]>
preprocess (uint8[batch, height, width, 3] pixels) => (float[batch, 3, height, width] normalised)
<float[3, 1, 1] mean = {{123.675, 116.28, 103.53}}, float[3, 1, 1] deviation = {{58.395, 57.12, 57.375}}>
{{
    planes = Transpose <perm = [0, 3, 1, 2]> (pixels)
    floats = Cast <to = 1> (planes)
    centred = Sub(floats, mean)
    normalised = Div(centred, deviation)
}}
"""


def with_preprocessing(path):
    model = onnxkit.load(path)
    front = onnx.parser.parse_model(PREPROCESSING.format(opset=model.opset_imports[""]))
    front = onnx.compose.add_prefix(front, "preprocess/", rename_inputs=False)
    front.ir_version = model.ir_version
    joint = [("preprocess/normalised", model.graph.inputs[0].name)]
    # Slimming folds what it can of the new nodes into the model, and verifies the result against the plain join.
    return onnxkit.slim(onnx.compose.merge_models(front, onnxkit.to_proto(model), joint))


if __name__ == "__main__":
    source, destination = sys.argv[1:]
    result = with_preprocessing(source)
    result.save(destination)
    print(result.report)
