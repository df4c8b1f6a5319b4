"""Converts a whole model: its graph, its functions and its IR version."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import marks, schemas, walk
from onnxkit.graph.functions import CallGraph
from onnxkit.io.copy import copy
from onnxkit.passes import Context, Outcome, Pass
from onnxkit.passes.opset import loadable
from onnxkit.passes.opset.adapter import InconvertibleError
from onnxkit.passes.opset.plan import CONVERSION, OpsetPlan, converting
from onnxkit.rewrite import Listener, Rewriter
from onnxkit.rewrite.inlining import inline
from onnxkit.rewrite.settings import VERBATIM
from onnxkit.verify.claims import Exact


@dataclass(frozen=True)
class ConvertOpset(Pass):
    opset: int | None
    preferred: Sequence[int] = ()
    """Without an opset, the model is raised to the first of these that it converts to."""
    name = CONVERSION

    def run(self, model: ir.Model, context: Context) -> Outcome:
        before = dict(model.opset_imports)
        if self.opset is not None:
            _convert(model, self.opset, context.auditors)
        for opset in self.preferred if self.opset is None else ():
            if model.opset_imports.get("", opset) < opset:
                with suppress(OptionError):  # a refusal leaves the model at its opset
                    _convert(model, opset, context.auditors)
        return Outcome(model.opset_imports != before, Exact())


def at_opset(model: ir.Model, opset: int) -> ir.Model:
    """A copy whose opset is at least that."""
    if (model := copy(model)).opset_imports.get("", 0) < opset:
        convert_opset(model, opset)
    return model


def convert_opset(model: ir.Model, opset: int) -> None:
    """Raises OptionError, naming the op, where there is no conversion. The model then stays at its opset."""
    _convert(model, opset, ())


def _convert(model: ir.Model, opset: int, listeners: Sequence[Listener]) -> None:
    source = model.opset_imports.get("", opset)
    if all(root.opset_imports.get("") == opset for root in walk.roots(model)):
        return
    if not schemas.OLDEST_OPSET <= opset <= loadable.NEWEST_OPSET and opset != model.opset_imports.get(""):
        raise OptionError(
            f"the opset must be between {schemas.OLDEST_OPSET} and {loadable.NEWEST_OPSET}, "
            f"which onnxruntime loads, not {opset}"
        )
    for root in walk.roots(model):
        if not 0 < root.opset_imports.setdefault("", source) <= schemas.NEWEST_OPSET:
            raise OptionError(f"there is no conversion from opset {root.opset_imports['']}, which is not known")
    _inline_stuck_functions(model, opset)
    optional = CallGraph(model).optional_inputs()
    with converting(model, opset, listeners) as rewriter:
        try:
            plans = [OpsetPlan(rewriter, root, optional) for root in walk.roots(model)]
        except InconvertibleError as error:
            raise OptionError(f"cannot convert to opset {opset}: {error}") from error
        for plan in plans:
            plan.commit()
    model.ir_version = _ir_version(model, may_lower=opset < source)


def _inline_stuck_functions(model: ir.Model, opset: int) -> None:
    """A conversion may depend on a type, a rank, a parameter or an omitted input that only the callers know."""
    while True:
        graph = CallGraph(model)
        optional, inlinable = graph.optional_inputs(), graph.inlinable()
        with converting(model, opset) as rewriter:
            called = (function for function in graph.callees_first() if graph.calls[function])
            stuck = [function for function in called if not _converts(rewriter, graph, function, optional)]
        # One that cannot be inlined yet may be waiting for its callers.
        roots = {root for function in set(stuck).difference(inlinable) for root, _ in graph.calls[function]}
        wanted = {*stuck, *(function for function in inlinable if function.graph in roots)}
        with Rewriter(model, VERBATIM) as rewriter:
            if not inline(rewriter, graph, (function for function in inlinable if function in wanted)):
                return


def _converts(rewriter: Rewriter, graph: CallGraph, function: ir.Function, optional: set[ir.Value]) -> bool:
    try:
        read = OpsetPlan(rewriter, function.graph, optional).parameters_read
    except InconvertibleError:
        return False
    # A Constant node cannot do without its parameter.
    needed = [name for name, default in function.attributes.items() if name in read and default.value is None]
    calls = (call for _, call in graph.calls[function])
    return all(name in it.attributes and not it.attributes[name].is_ref() for it in calls for name in needed)


def _ir_version(model: ir.Model, may_lower: bool) -> int:
    """A runtime that needs an old opset also refuses a new IR version, so it is lowered where nothing needs it."""
    imports = [onnx.helper.make_opsetid(*item) for item in model.opset_imports.items()]
    needed = max(4, onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True))
    graphs = list(walk.graphs(model.graph))
    values = (value for graph in graphs for value in walk.own_values(graph))
    has_newer_parts = (
        any(meta.get(marks.EXTRA_FIELDS) for meta in (model.meta, *(graph.meta for graph in graphs)))
        or any(function.overload for function in model.functions.values())
        or any((value.dtype or 0) > ir.DataType.BFLOAT16 for value in values)
    )
    if not may_lower or has_newer_parts:
        return max(model.ir_version, needed)
    return max(needed, min(model.ir_version, 9) if model.functions else 0)
