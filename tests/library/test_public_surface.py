"""What is listed here must keep working in every later release. Add to it; do not change it."""

import inspect
import pkgutil
import typing
from operator import attrgetter

import pytest

import onnxkit

SIGNATURES = {
    "Runner": "model, providers=",
    "apply_rules": "model, rules=, *, target=, distinct_dims=",
    "bench": "models, *, batch_sizes=, providers=, feeds=, runs=, warmup=",
    "compare": "original, result, *, layers=, feeds=, rtol=, atol=, provider=, distinct_dims=",
    "convert_opset": "model, opset",
    "diff": "old, new",
    "merge": "models, output=, *, connect=",
    "split": "model, folder=, *, at=, max_size=",
    "view": "model, output, *, before=, around=, steps=, fold=",
    "edit": "model, edits, output=, options",
    "explain": "rule, model, *, alongside=, opset=, target=, distinct_dims=",
    "export": "module, example_inputs=, path=, *, method=, dynamic_axes=, input_names=, output_names=",
    "fix_shapes": "model, shapes, sizes, distinct_dims=",
    "graphsurgeon_pass": "function",
    "inspect": "model, *, input_shapes=, dims=",
    "load": "source",
    "debug": "model, output=, options",
    "lowering": "ops, *, name=",
    "model_pass": ", *, late=, name=",
    "prune": "model, output=, *, calibration=, max_error=, flops=",
    "quantize": "model, output=, *, calibration=, max_error=",
    "rule": "where, *, late=, name=",
    "run_passes": "model, passes, output=, options",
    "save": "model, path, *, external_data=",
    "select_inputs": "model, names",
    "select_outputs": "model, names",
    "slim": "model, output=, options",
    "testing.assert_declines": "rule, model, *, alongside=, options",
    "testing.assert_rewrites": "rule, model, *, alongside=, options",
    "to_half": "model, dtype=, *, keep_fp32=, keep_io_types=, max_error=",
    "to_proto": "model",
}
OTHERS = {
    *("Builder", "DEFAULT_RULES", "Listener", "Report", "Result", "Rewriter", "Rule", "RuleSet", "op"),
    *("Approximate", "Context", "Exact", "Outcome", "Pass"),
    *("Engine", "Loaded", "RefusedError"),
    *("ModelError", "OnnxkitError", "OptionError", "RuleError", "VerificationError"),
}


def test_the_names():
    assert set(onnxkit.__all__) == {name for name in SIGNATURES if "." not in name} | OTHERS
    assert all(getattr(onnxkit, name) is not None for name in onnxkit.__all__)


def test_no_name_is_shadowed_by_a_submodule():
    assert not set(onnxkit.__all__) & {found.name for found in pkgutil.iter_modules(onnxkit.__path__)}


def typed_keywords(function):
    """The keys of the TypedDict that the function's `**options` unpacks."""
    annotation = function.__annotations__.get("options") if inspect.isfunction(function) else None
    if annotation is None:
        return set()
    (record,) = typing.get_args(eval(annotation, function.__globals__))
    return record.__optional_keys__


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures_only_grow(name):
    """Positional parameters keep their order, and any new parameter has a default."""
    positional, _, keywords = (part.split(", ") for part in SIGNATURES[name].partition(", *, "))
    function = attrgetter(name)(onnxkit)
    parameters = inspect.signature(function).parameters.values()
    spelled = [parameter.name + "=" * (parameter.default is not parameter.empty) for parameter in parameters]
    spelled += [f"{keyword}=" for keyword in typed_keywords(function)]
    positional = list(filter(None, positional))
    assert spelled[: len(positional)] == positional
    assert set(filter(None, keywords)) <= set(spelled)
    assert all(new.endswith("=") or new == "options" for new in set(spelled) - {*positional, *keywords})


@pytest.mark.parametrize(
    ("keyword", "value", "wanted"),
    [
        ("opset", "21", "a whole number"),
        ("threads", 1.5, "a whole number"),
        ("rtol", "0.1", "a number"),
        ("verify", "no", "True or False"),
        ("provider", ["cpu"], "a string"),
        ("spellings", "attention=unfused", "a dict"),
    ],
)
def test_a_keyword_of_a_wrong_type_is_explained(keyword, value, wanted):
    with pytest.raises(onnxkit.OptionError, match=f"{keyword} must be {wanted}"):
        onnxkit.slim("never_read.onnx", **{keyword: value})
