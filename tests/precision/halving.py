"""Converts small models, and looks at the result with onnx and onnxruntime alone."""

import numpy as np
import onnx
from models import parse, run
from onnx.reference import ReferenceEvaluator

import onnxkit

FLOAT, FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


class Halved:
    """A conversion that passed verification and the full checker, and that a second run leaves as it is."""

    def __init__(self, text, opset=17, domains=None, **options):
        self.original = parse(text, opset, domains) if isinstance(text, str) else text
        options = {"fp16": "bf16" not in options, "strict": True, **options}
        result = onnxkit.slim(self.original, **options)
        self.report, self.proto = result.report, result.to_proto()
        onnx.checker.check_model(self.proto, full_check=True)
        again = onnxkit.slim(self.proto, **{**options, "verify": False, "strict": False})
        assert not again.changed
        assert again.to_proto().SerializeToString() == self.proto.SerializeToString()
        graph = self.proto.graph
        described = [*graph.input, *graph.output, *graph.value_info]
        self.types = {value.name: value.type.tensor_type.elem_type for value in described}
        self.types.update({tensor.name: tensor.data_type for tensor in graph.initializer})
        self.casts = self.report.after.op_counts.get("Cast", 0)
        self.section = self.report.to_dict()["precision"]

    def type_of(self, op):
        """The type of the first float that the op reads."""
        node = next(node for node in self.proto.graph.node if node.op_type == op)
        return next(self.types[name] for name in node.input if self.types.get(name) in (FLOAT, FLOAT16, 16))

    def assert_close(self, tolerance=1e-2, **feed):
        """In onnxruntime, and in the reference evaluator, which really computes in float16."""
        feed = {name: np.asarray(data) for name, data in feed.items()}
        feed = {name: data.astype(np.float32) if data.dtype.kind == "f" else data for name, data in feed.items()}
        expected = run(self.original, feed)
        feed = {name: data.astype(np.float16) if self.types[name] == FLOAT16 else data for name, data in feed.items()}
        for outputs in (run(self.proto, feed).values(), ReferenceEvaluator(self.proto).run(None, feed)):
            for want, got in zip(expected.values(), outputs, strict=True):
                np.testing.assert_allclose(np.asarray(got, want.dtype), want, tolerance, tolerance, equal_nan=False)
