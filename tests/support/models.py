"""Small models in ONNX's text syntax, and running them."""

import re

import numpy as np
import onnx
import onnxruntime

import onnxkit

_RANDOM_WEIGHT = re.compile(r"(\w+)\[([\d, ]*)\]\s+(\w+)\s*=\s*(random|positive)")


def parse(text, opset=17, domains=None, ir_version=None):
    """A model from a graph's text. `float[2,3] w = random` (or `positive`) stands for seeded weights."""
    rng = np.random.default_rng(0)

    def fill(match):
        dtype, shape, name, kind = match.groups()
        count = int(np.prod([int(size) for size in shape.split(",") if size]))
        numbers = rng.uniform(0.5 if kind == "positive" else -1, 1.5 if kind == "positive" else 1, count)
        return f"{dtype}[{shape}] {name} = {{{', '.join(f'{number:.4f}' for number in numbers)}}}"

    imports = ", ".join(f'"{name}": {version}' for name, version in {"": opset, **(domains or {})}.items())
    version = ir_version or max(8, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]))
    return onnx.parser.parse_model(
        f"<ir_version: {version}, opset_import: [{imports}]>{_RANDOM_WEIGHT.sub(fill, text)}"
    )


def run(model, feed):
    """The outputs by name, from onnxruntime with its optimiser off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


def slimmed(text, opset=17, *, to_opset=None, **options):
    """The verified result of all default rules."""
    return onnxkit.slim(parse(text, opset), strict=True, opset=to_opset, **options)


def ops(result):
    return result.report.after.op_counts


def signature(infos):
    """The shapes of inputs or outputs, by name."""
    return {it.name: [dim.dim_param or dim.dim_value for dim in it.type.tensor_type.shape.dim] for it in infos}


def files_in(folder):
    """The folder's files and links at any depth, relative to it."""
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
