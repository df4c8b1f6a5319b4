"""Half precision as a step after the exact rewrites, and on its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxkit.graph.functions import inline_all
from onnxkit.graph.select import NameList
from onnxkit.io.load import load
from onnxkit.passes.half.converter import Conversion, Converter
from onnxkit.passes.half.request import Request
from onnxkit.passes.half.selection import Selection, unmark
from onnxkit.rewrite import RuleSet, Settings
from onnxkit.rewrite.driver import rewrite
from onnxkit.rewrite.record import Record
from onnxkit.rules import rules_in
from onnxkit.rules.cleanup import dead_code
from onnxkit.targets import target_named
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.files import FeedSource, read_feeds
from onnxkit.verify.feeds.maker import FeedSpec
from onnxkit.verify.half import half_verdict
from onnxkit.verify.reference import Comparison, Verification


def to_half(
    model: ir.Model,
    dtype: str = "float16",
    *,
    keep_fp32: NameList = (),
    keep_io_types: bool = False,
    max_error: float | None = None,
    feeds: FeedSource | Sequence[FeedSource] = (),
    target: str = "onnx",
    provider: str | None = None,
) -> Conversion:
    """Convert a model to `float16` or `bfloat16` in place. `slim` does the same after its rewrites, and verifies it."""
    request = Request.of(dtype, keep_fp32, keep_io_types, max_error)
    tidying = Settings(RuleSet([*rules_in("cleanup.casts"), dead_code.remove_dead_nodes]), target_named(target))
    step = HalfStep(model, request, tidying, read_feeds(feeds), provider)
    step.mark(model)
    step.run(model, rewrite(model, tidying))
    return step.conversion


class HalfStep:
    """Made from the input model, on which names are resolved. `mark` goes before the rewrites and `run` after."""

    def __init__(
        self, model: ir.Model, request: Request, settings: Settings, feeds: Sequence[FeedSpec], provider: str | None
    ) -> None:
        self._request, self._settings, self._feeds, self._provider = request, settings, feeds, provider
        self._selection = None if request.is_met_by(model) else Selection(model, request.keep_fp32)
        self.conversion = Conversion(request.half.name)
        self.exact: ir.Model | None = None
        """The model as it was just before the conversion, if that changed it."""

    def mark(self, model: ir.Model) -> None:
        if self._selection is not None:
            self._selection.mark(model)

    def run(self, model: ir.Model, record: Record) -> None:
        """`record` is that of the rewrites, and takes in the further ones that the conversion makes possible."""
        if self._selection is None:
            self._request.stamp(model)
            return
        try:
            # A function has one body for all its calls, and each call needs its own choice of types.
            if inline_all(model):
                self._rewrite(model, record)
            exact = load(model)
            converter = Converter(model, self._request, self._selection, self._settings, self._feeds, self._provider)
            self.conversion = converter.run()
        finally:
            unmark(model)
        if self.conversion.changed:
            self.exact = exact
            self._rewrite(model, record)
        # A second run must not look for names that the rewrites have removed.
        if self.conversion.changed or self._request.keep_fp32:
            self._request.stamp(model)

    def _rewrite(self, model: ir.Model, record: Record) -> None:
        further = rewrite(model, self._settings)
        record.counts += further.counts
        record.edits += further.edits
        record.facts = further.facts

    def verdict(self, comparison: Comparison, result: Executable) -> Verification:
        half, limit = self._request.half, self._request.max_error
        tolerance = replace(comparison.tolerance, half=half.name, relative_l2=limit)
        verification = half_verdict(comparison.within(tolerance), result, half.dtype)
        if verification.status != "failed":
            return verification
        flags = "--max-error 0.01" if self._request.keep_io_types else "--max-error 0.01 or --keep-io-types"
        advice = f"{flags} keeps more in float32, and --rtol allows more error"
        return replace(
            verification, reason=f"{verification.reason}. The conversion to {half.name} is at fault: {advice}."
        )
