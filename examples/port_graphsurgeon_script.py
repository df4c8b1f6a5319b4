"""A graphsurgeon script, ported. Its loading, cleaning up and saving are gone, and its result is now verified.

onnxkit slim model.onnx --plugin examples/port_graphsurgeon_script.py
"""

import onnx_graphsurgeon as gs

import onnxkit


@onnxkit.graphsurgeon_pass
def prelu_to_leaky_relu(graph):
    """PRelu with one slope for all channels is LeakyRelu."""
    for node in graph.nodes:
        if node.op == "PRelu" and isinstance(slope := node.inputs[1], gs.Constant) and slope.values.size == 1:
            node.op, node.attrs = "LeakyRelu", {"alpha": slope.values.item()}
            del node.inputs[1]
