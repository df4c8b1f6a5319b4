"""Fuses Conv and Relu into an op of another domain: onnxruntime's FusedConv.

onnxkit slim model.onnx --plugin examples/fuse_custom_op.py
"""

import numpy as np

import onnxkit
from onnxkit import op


@onnxkit.rule(lambda x, w, bias, attributes: op.Relu(op.Conv(x, w, op.optional(bias), attributes=attributes)))
def fuse_conv_relu(b, x, w, bias, attributes):
    """Relu(Conv(x)) in float32 is com.microsoft::FusedConv."""
    if (dtype := b.dtype(x)) is None or dtype.numpy() != np.float32:
        return b.decline("the CPU kernel takes only float32")
    return b.domain("com.microsoft").FusedConv(x, w, bias, activation="Relu", **attributes)
