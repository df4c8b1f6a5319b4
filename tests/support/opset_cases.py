"""Converts the installed onnx package's operator test cases to other opsets, and runs them in onnxruntime.

    python tests/support/opset_cases.py [--opsets 11,13,18,23] [--only SUBSTRING] [--refusals]

Integer and scalar inputs after the first become constants, as they are in exported models. Each conversion that
works is converted on to every other opset, so that old versions of ops are sources too. A conversion must be
refused, or pass the checker and give the expected outputs. Exits 1 if one does neither.
"""

import argparse
import sys
import warnings
from collections import Counter

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.node import collect_testcases

from onnxkit import OptionError, load
from onnxkit.io.save import to_proto
from onnxkit.passes.opset import convert_opset

SESSION_OPTIONS = onnxruntime.SessionOptions()
SESSION_OPTIONS.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
SESSION_OPTIONS.log_severity_level = 4
SESSION_OPTIONS.intra_op_num_threads = 1


def with_constants(case):
    """The case's model and feed."""
    model, feed = onnx.ModelProto.FromString(case.model.SerializeToString()), {}
    for index, (info, data) in enumerate(zip(case.model.graph.input, case.data_sets[0][0], strict=True)):
        data = np.asarray(data) if isinstance(data, np.generic) else data
        if index and isinstance(data, np.ndarray) and data.ndim <= 1 and data.dtype.kind in "fib":
            model.graph.initializer.append(onnx.numpy_helper.from_array(data, info.name))
            model.graph.input.remove(info)
        else:
            feed[info.name] = data
    return model, feed


def fault(model, feed, expected):
    """Why the model does not give the expected outputs, or None."""
    try:
        onnx.checker.check_model(model, full_check=True)
        session = onnxruntime.InferenceSession(model.SerializeToString(), SESSION_OPTIONS, enable_fallback=0)
        for found, wanted in zip(session.run(None, feed), expected, strict=True):
            if isinstance(wanted, np.ndarray) and wanted.dtype.kind == "f":
                slack = 1e-2 if wanted.dtype == np.float16 else 1e-4
                np.testing.assert_allclose(found, wanted, rtol=10 * slack, atol=slack, strict=True)
            else:
                np.testing.assert_equal(found, wanted)
    except Exception as error:  # noqa: BLE001 (onnxruntime's errors have no common base)
        return " ".join(str(error).split())[-220:]
    return None


def converted(model, opset):
    convert_opset(result := load(model), opset)
    return to_proto(result)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--opsets", default="7,9,10,11,13,17,18,21,23,25,28")
    parser.add_argument("--only", default="")
    parser.add_argument("--refusals", action="store_true", help="also list why conversions were refused")
    arguments = parser.parse_args()
    opsets = [int(word) for word in arguments.opsets.split(",")]
    with warnings.catch_warnings(action="ignore"):
        cases = [
            case for case in collect_testcases(None) if arguments.only in case.name and "_expanded" not in case.name
        ]
    counts, refusals = Counter(), Counter()

    def attempt(label, model, opset, feed, expected):
        try:
            result = converted(model, opset)
        except OptionError as error:
            counts["refused"] += 1
            refusals[f"{model.graph.node[-1].op_type}: {str(error).rpartition(': ')[2]}"] += 1
            return None
        problem = fault(result, feed, expected)
        counts["wrong" if problem else "right"] += 1
        if problem:
            print(f"{label} -> {opset}: {problem}", flush=True)
        return None if problem else result

    for case in cases:
        (model, feed), expected = with_constants(case), case.data_sets[0][1]
        if fault(model, feed, expected):
            counts["cases that onnxruntime fails as given"] += 1
            continue
        results = [(opset, attempt(case.name, model, opset, feed, expected)) for opset in opsets]
        oldest, source = next((pair for pair in results if pair[1] is not None), (0, None))
        for opset in (opset for opset in opsets if source is not None and opset > oldest):
            attempt(f"{case.name} -> {oldest}", source, opset, feed, expected)
    for reason, count in sorted(refusals.items()) if arguments.refusals else ():
        print(count, reason)
    print(dict(counts))
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
