"""Converts a whole model: its graph, its functions and its IR version."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import schemas, walk
from onnxkit.graph.functions import CallGraph
from onnxkit.io.copy import copy
from onnxkit.passes import Context, Outcome, Pass
from onnxkit.passes.opset import ir_versions, loadable
from onnxkit.passes.opset.adapter import InconvertibleError
from onnxkit.passes.opset.plan import CONVERSION, OpsetPlan, converting
from onnxkit.rewrite import Listener, Rewriter
from onnxkit.rewrite.inlining import inline
from onnxkit.rewrite.settings import VERBATIM
from onnxkit.targets.releases import Release, installed
from onnxkit.verify.claims import Exact

_LAST_WITHOUT_GAPS = 21
"""onnxruntime lacks a few ops at each later opset."""


@dataclass(frozen=True)
class ConvertOpset(Pass):
    opset: int | None
    preferred: Sequence[int] = ()
    """Without an opset, the model is raised to the first of these that it converts to."""
    deployed_on: Release | None = None
    """The result must load there, so a newer opset and IR version are lowered."""
    is_release_assumed: bool = False
    """Whether that release is only the oldest in use. A newer opset that the user asks for then gets a warning."""
    name = CONVERSION
    reports_rewrites = True

    def run(self, model: ir.Model, context: Context) -> Outcome:
        before = (dict(model.opset_imports), model.ir_version)
        release = self.deployed_on or installed()
        if self.opset is not None:
            _convert(model, self.opset, context.check_listeners, installed() if self.is_release_assumed else release)
        if self.opset is None:
            for opset in self.preferred:
                if model.opset_imports.get("", opset) < opset:
                    with suppress(OptionError):  # a refusal leaves the model at its opset
                        _convert(model, opset, context.check_listeners, release)
        warnings = self._lower(model, release, context.check_listeners) if self.deployed_on else []
        if self.is_release_assumed:
            warnings = [f"{warning}; --runtime-version names a newer release" for warning in warnings]
        return Outcome((model.opset_imports, model.ir_version) != before, Exact(), warnings=warnings)

    def _lower(self, model: ir.Model, release: Release, listeners: Sequence[Listener]) -> list[str]:
        """Lower the opset and the IR version to what the release loads. Returns why the model still does not load."""
        newest = release.newest_opset
        causes: list[str] = []
        for opset in dict.fromkeys([*self.preferred, newest, _LAST_WITHOUT_GAPS]):
            try:
                if model.opset_imports.get("", 0) > newest and self.opset is None:
                    _convert(model, opset, listeners, release)
            except OptionError as error:
                causes.append(str(error))
        if (opset := model.opset_imports.get("", 0)) > newest:
            return [": ".join([f"onnxruntime {release} will not load opset {opset}", *causes[:1]])]
        if model.ir_version > release.newest_ir_version:
            model.ir_version = max(ir_versions.least(model), release.newest_ir_version)
        if model.ir_version > release.newest_ir_version:
            return [f"onnxruntime {release} will not load IR version {model.ir_version}"]
        return []


def at_opset(model: ir.Model, opset: int) -> ir.Model:
    """A copy of the model whose opset is at least this one."""
    model = copy(model)
    if model.opset_imports.get("", 0) < opset:
        convert_opset(model, opset)
    return model


def convert_opset(model: ir.Model, opset: int) -> None:
    """Convert the model in place. Raises OptionError, naming the op, and leaves it as it was if that cannot be done."""
    _convert(model, opset, (), installed())


def _convert(model: ir.Model, opset: int, listeners: Sequence[Listener], release: Release) -> None:
    source = model.opset_imports.get("", opset)
    if all(root.opset_imports.get("") == opset for root in walk.roots(model)):
        return
    if opset != model.opset_imports.get(""):
        loadable.require_opset(opset, release)
    for root in walk.roots(model):
        if not 0 < root.opset_imports.setdefault("", source) <= schemas.NEWEST_OPSET:
            raise OptionError(f"there is no conversion from opset {root.opset_imports['']}, which is not known")
    loadable.require_same_on(release, model, opset)
    _inline_stuck_functions(model, opset)
    optional = CallGraph(model).optional_inputs()
    with converting(model, opset, listeners) as rewriter:
        try:
            plans = [OpsetPlan(rewriter, root, optional) for root in walk.roots(model)]
        except InconvertibleError as error:
            raise OptionError(f"cannot convert to opset {opset}: {error}") from error
        for plan in plans:
            plan.commit()
    model.ir_version = (
        ir_versions.least(model) if opset < source else max(model.ir_version, ir_versions.for_opsets(model))
    )


def _inline_stuck_functions(model: ir.Model, opset: int) -> None:
    """Inline the functions whose conversion depends on a type, a rank or an argument that only the callers know."""
    while True:
        graph = CallGraph(model)
        optional = graph.optional_inputs()
        inlinable = graph.inlinable()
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
    return all(name in call.attributes and not call.attributes[name].is_ref() for call in calls for name in needed)
