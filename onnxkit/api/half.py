"""Half precision on its own."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.compress.half import Half, Restamp
from onnxkit.compress.half.request import Request
from onnxkit.compress.half.summary import Conversion
from onnxkit.data.reader import Data, DataSources
from onnxkit.engines.session import Runtime
from onnxkit.graph import marks
from onnxkit.graph.select import NameList
from onnxkit.io.copy import copy
from onnxkit.passes import Context
from onnxkit.passes.rewrite import Rewrite
from onnxkit.rewrite import Settings
from onnxkit.rewrite.driver import rewrite
from onnxkit.rewrite.inlining import inline_all
from onnxkit.rules import rules_in
from onnxkit.rules.cleanup.dead_code import remove_dead_nodes
from onnxkit.targets import target_named
from onnxkit.verify.executable import Executable
from onnxkit.verify.reference import Conditions


def to_half(
    model: ir.Model,
    dtype: str = "float16",
    *,
    keep_fp32: NameList = (),
    keep_io_types: bool = False,
    max_error: float | None = None,
    feeds: DataSources = (),
    target: str = "onnx",
    provider: str | None = None,
) -> Conversion:
    """Convert a model to `float16` or `bfloat16` in place. `slim` does the same after its rewrites, and verifies it."""
    tidying = Settings(rules_in("cleanup.casts") + remove_dead_nodes, target_named(target))
    half = Half(request := Request.of(dtype, keep_fp32, keep_io_types, max_error), tidying)
    original, data = copy(model), Data.of(feeds)
    conditions = Conditions(data.feeds(), Runtime(provider), samples=data.samples)
    conditions = conditions.fitted(Executable(original, model.meta.get(marks.PATH)))
    context = Context(conditions, [lambda: Executable(original)], tidying=[Rewrite(tidying), Restamp(request)])
    try:
        half.resolve(model)
        inline_all(model)
        rewrite(model, tidying)
        conversion = half.convert(model, context)
        conversion.warnings += data.warnings
        context.finished(model)
    finally:
        marks.clear(model)
    return conversion
