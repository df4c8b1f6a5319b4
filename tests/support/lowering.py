"""Lowers a small model for a made-up engine, and judges the result in onnxruntime."""

from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
from models import parse, run

import onnxkit
from onnxkit.passes.lowering import legalizer_for
from onnxkit.rewrite import RuleSet, Settings
from onnxkit.rewrite.driver import rewrite
from onnxkit.rewrite.record import EditCounter
from onnxkit.targets import target_named
from onnxkit.targets.audit import illegal_nodes
from onnxkit.targets.limits import Limit, LimitTable, Objection


def lacking(*limits):
    """A target that refuses what each limit describes: `"Pad"`, `"Pad: with mode wrap"` or `"*: on int64"`."""
    table = LimitTable("the test's engine")
    for text in limits:
        op, _, traits = text.partition(": ")
        table = table.adding(op, Limit(table.engine, Objection.REFUSED, frozenset(filter(None, traits.split(", ")))))
    return target_named("onnx").limited_by(table)


def lowered(proto, target):
    """The result, the count of each rule that fired, and the ops of the nodes that are still illegal."""
    model, counter = onnxkit.load(proto), EditCounter()
    settings = Settings(onnxkit.DEFAULT_RULES, target)
    rules = RuleSet(settings.rules) + legalizer_for(settings).as_rule()
    rewrite(model, replace(settings, rules=rules), [counter])
    return onnxkit.to_proto(model), counter.counts, [node.op_type for node in illegal_nodes(model, target)]


def feeds_for(proto, given):
    """Two seeded feeds. A dynamic size is 3 or more in one, and 5 or more in the other."""
    rng = np.random.default_rng(0)
    for least in (3, 5):
        sizes, feed = {}, {}
        for port in proto.graph.input:
            kind = port.type.tensor_type
            shape = [dim.dim_value or sizes.setdefault(dim.dim_param, least + len(sizes)) for dim in kind.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            numbers = 2 * rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(0, 2, shape)
            feed[port.name] = np.asarray(given.get(port.name, numbers)).astype(dtype)
        yield feed


def assert_lowers(name, model, *limits, opset=20, domains=None, feed=None, tolerance=1e-5):
    """That lowering fires, nothing illegal is left, and the outputs stay. Returns the result's op counts."""
    proto = parse(model, opset, domains) if isinstance(model, str) else model
    result, fired, left = lowered(proto, lacking(*limits))
    assert name in fired and not left, f"fired: {dict(fired)}; left: {left}"
    onnx.checker.check_model(result, full_check=True)
    for each in feeds_for(proto, feed or {}):
        expected, actual = run(proto, each), run(result, each)
        for output, want in expected.items():
            scale = np.abs(want[np.isfinite(want)]).max(initial=0) if want.dtype.kind == "f" else 0
            np.testing.assert_allclose(actual[output], want, rtol=0, atol=tolerance * float(scale), strict=True)
    return Counter(node.op_type for node in result.graph.node)


def assert_stays(name, model, *limits, opset=20, domains=None):
    """A near miss: that lowering does not fire, although the model holds an illegal node."""
    proto, target = parse(model, opset, domains) if isinstance(model, str) else model, lacking(*limits)
    assert illegal_nodes(onnxkit.load(proto), target)
    assert name not in lowered(proto, target)[1]
