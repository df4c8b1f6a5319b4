"""A program that was written against the first release. It is never edited."""

import numpy as np

import onnxkit
from onnxkit import op


@onnxkit.rule(lambda x: op.Log(1 + op.Exp(x)))
def fuse_softplus(b, x):
    return b.Softplus(x) if b.rank(x) == 2 and b.dtype(x).is_floating_point() else b.decline("it is no matrix")


@onnxkit.rule("Relu", late=True, name="relu_twice")
def drop_second_relu(b, node):
    inner = b.producer(node.inputs[0], "Relu")
    return b.like(inner, *inner.inputs) if inner and b.is_exclusive(node.inputs[0]) else None


def main(path, folder):
    result = onnxkit.slim(path, rules=onnxkit.DEFAULT_RULES + fuse_softplus - "merge_nodes", dims={"batch": 2})
    assert isinstance(result, onnxkit.Result) and isinstance(result.report, onnxkit.Report) and result.changed
    assert result.report.rules["fuse_softplus"] == 1 and result.report.after.op_counts["Softplus"] == 1
    assert result.report.verification.status == "passed" and result.report.verification.outputs["y"].passed
    result.save(folder / "out.onnx"), result.report.save(folder / "report.html"), result.to_proto()
    assert onnxkit.explain(fuse_softplus, path).fired == 1
    onnxkit.testing.assert_rewrites(fuse_softplus, path), onnxkit.testing.assert_declines(drop_second_relu, path)

    model = onnxkit.load(path)
    assert onnxkit.apply_rules(model)["remove_identity"] == 1
    onnxkit.fix_shapes(model, {"x": [4, 16]}, {}), onnxkit.convert_opset(model, 21)
    assert onnxkit.compare(model, path, layers=True).verification.status == "passed"
    onnxkit.select_outputs(model, ["y"]), onnxkit.select_inputs(model, ["s"])
    conversion = onnxkit.to_half(model, keep_io_types=True, keep_fp32=["Exp"], max_error=0.01)
    assert conversion.changed and conversion.converted and conversion.dtype == "float16" and conversion.error < 0.01
    onnxkit.save(model, folder / "half.onnx")
    assert onnxkit.inspect(onnxkit.to_proto(model)).inputs[0].name == "s"

    feeds = [{"x": np.random.default_rng(seed).standard_normal((8, 16), np.float32)} for seed in range(4)]
    small = onnxkit.quantize(path, calibration=feeds, max_error=0.05, prefer="size", weights=8, exclude="down")
    assert small.report.to_dict()["quantization"]["quantized_layers"] == 1
    assert onnxkit.Runner(small)(feeds[0]["x"]).shape == (8, 16)
    assert onnxkit.bench([path, small.model], runs=1).measurements[1].speedup > 0
