"""Engines whose faults are known."""

import onnx
from models import run

import onnxkit


class Picky(onnxkit.Engine):
    """onnxruntime, but for the nodes that it refuses, leaves to the CPU, or takes for a Relu."""

    def __init__(self, refuses=None, falls_back=(), mistakes=(), newest_opset=99):
        self.refuses, self.falls_back, self.mistakes = refuses, falls_back, mistakes
        self.newest_opset, self.loads = newest_opset, 0

    def load(self, model, feed):
        self.loads += 1
        proto = onnx.load(model)
        if proto.opset_import[0].version > self.newest_opset:
            raise onnxkit.RefusedError("too new")
        producers = {name: node.op_type for node in proto.graph.node for name in node.output}
        for node in all_nodes(proto.graph):
            if self.refuses and self.refuses(node.op_type, producers.get(node.input[0])):
                raise onnxkit.RefusedError("not supported")
            if node.op_type in self.mistakes:
                node.op_type = "Relu"
        on_cpu = [node.name for node in proto.graph.node if node.op_type in self.falls_back]
        return onnxkit.Loaded(lambda feed: run(proto, feed), on_cpu, 1 + len(on_cpu))


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)
