"""Runs the installed onnx package's operator test cases through `slim`.

    python tests/support/operator_cases.py [SUBSTRING]

Each case is tried as given and with its inputs made constant. Where onnxruntime gets it right before,
it must get it right after. Exits 1 otherwise.
"""

import sys
import warnings
from collections import Counter

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from opset_cases import fault

import onnxkit


def as_arrays(items):
    return [np.asarray(item) if isinstance(item, np.generic) else item for item in items]


def variants(case):
    """The case as given, and with each tensor input as an initializer."""
    given = as_arrays(case.data_sets[0][0])
    feed = dict(zip((info.name for info in case.model.graph.input), given, strict=True))
    yield "as given", case.model, feed
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    model.ir_version, rest = max(model.ir_version, 4), {}
    for info in list(model.graph.input):
        data = feed[info.name]
        if info.type.HasField("tensor_type") and isinstance(data, (np.ndarray, onnx.TensorProto)):
            model.graph.initializer.append(onnx.numpy_helper.from_array(data) if isinstance(data, np.ndarray) else data)
            model.graph.initializer[-1].name = info.name
            model.graph.input.remove(info)
        else:
            rest[info.name] = data
    yield "constant", model, rest


def main(only=""):
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases(None) if only in case.name]
    counts = Counter()
    for case in cases:
        for label, model, feed in variants(case):
            expected = as_arrays(case.data_sets[0][1])
            was_right = fault(model, feed, expected) is None
            try:
                result = onnxkit.slim(model, verify=False)
                problem = fault(result.to_proto(), feed, expected) if was_right and result.changed else None
                counts["folded away"] += was_right and not result.report.after.nodes
            except onnxkit.OnnxkitError as error:
                problem = str(error)
            counts["broken" if problem else "right before and after" if was_right else "not right before"] += 1
            if problem:
                print(f"{case.name}, {label}: {problem}", flush=True)
    print(dict(counts))
    return int(counts["broken"] > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
