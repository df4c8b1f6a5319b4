"""Half precision on its own."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.compress.half import Half, Restamp
from onnxkit.compress.half.request import Request
from onnxkit.compress.half.summary import Conversion
from onnxkit.data.reader import Data, DataSources
from onnxkit.engines.session import Runtime
from onnxkit.graph.select import NameList
from onnxkit.passes.rewrite import Inline, Rewrite
from onnxkit.pipeline import Pipeline
from onnxkit.rewrite import Settings
from onnxkit.rules import rules_in
from onnxkit.rules.cleanup.dead_code import remove_dead_nodes
from onnxkit.targets import target_named
from onnxkit.verify.reference import VerificationOptions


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
    cleanup = Settings(rules_in("cleanup.casts") + remove_dead_nodes, target_named(target))
    request = Request.of(dtype, keep_fp32, keep_io_types, max_error)
    passes = [Inline(), Rewrite(cleanup), Half(request, cleanup), Rewrite(cleanup), Restamp(request)]
    data = Data.of(feeds)
    conditions = VerificationOptions(data.feeds(), Runtime(provider), samples=data.samples)
    outcomes = Pipeline(passes, conditions).apply(model)
    (conversion,) = (outcome.details for outcome in outcomes if isinstance(outcome.details, Conversion))
    conversion.warnings += data.warnings
    return conversion
