"""Compares two models as if no near tie, in an ArgMax for one, had fallen differently in them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkit.engines.session import Outputs
from onnxkit.graph import constants, edges, traits, walk
from onnxkit.metrics.tolerance import Difference, Tolerance, compare_runs
from onnxkit.shapes.facts import Facts
from onnxkit.verify.reference import Reference
from onnxkit.verify.taps import Taps, showing
from onnxkit.verify.workload import Workload

DECIDING_OPS = traits.COMPARISON_OPS | {
    "TopK",
    "ArgMax",
    "ArgMin",
    "NonMaxSuppression",
    "Hardmax",
    "Round",
    "Floor",
    "Ceil",
    "Sign",
    "Cast",
}
_QUANTISERS = frozenset({"QuantizeLinear", "DynamicQuantizeLinear"})


@dataclass(frozen=True)
class Ties:
    """How the models compare once both take the same decisions."""

    differences: dict[str, Difference]
    flipped_share: float


def with_ties_settled(reference: Reference, result: Workload, tolerance: Tolerance) -> Ties | None:
    """Make the result decide as the original did, and compare the floats behind that too. None if nothing decides."""
    candidate, original = reference.comparable(result).single, reference.original
    if candidate is None or original is None:
        return None
    known = {value.name for value in walk.own_values(original.model.graph)}
    probe = _FollowingResult(Taps(candidate.model), known, is_half=tolerance.half is not None)
    if not probe.floats:
        return None

    tapped = showing(original.model, [*probe.floats, *probe.forced.values(), *probe.decisions])
    expected = tapped.run(reference.feeds, reference.runtime)
    forcing_feeds = [
        {**feed, **{name: run[source] for name, source in probe.forced.items()}}
        for feed, run in zip(reference.feeds, expected, strict=True)
    ]
    actual = probe.taps.executable().run(forcing_feeds, reference.runtime)

    compared = [*(value.name or "" for value in original.model.graph.outputs), *probe.floats]
    wanted = [{name: run[name] for name in compared} for run in expected]
    differences = compare_runs(wanted, actual, tolerance, reference.layouts)
    return Ties(differences, _flipped_share(expected, actual, probe.decisions))


def _flipped_share(expected: Sequence[Outputs], actual: Sequence[Outputs], decisions: Mapping[str, str]) -> float:
    flips = total = 0
    for original_run, result_run in zip(expected, actual, strict=True):
        for name, own_name in decisions.items():
            want, got = original_run[name], result_run[own_name]
            total += want.size
            if want.shape == got.shape:
                flips += int(np.count_nonzero(want.astype(got.dtype) != got))
            else:
                flips += abs(want.size - got.size)
    return flips / max(1, total)


class _FollowingResult:
    """The result, edited so that its deciding ops follow the original. Values are matched by name."""

    def __init__(self, taps: Taps, known: Collection[str | None], is_half: bool) -> None:
        self.taps, self._facts, self._known = taps, taps.facts, known
        self.floats: list[str] = []
        """The floats that feed the deciding ops."""
        self.forced: dict[str, str] = {}
        """For each new input, the original's tensor that it is fed."""
        self.decisions: dict[str, str] = {}
        """For each of the original's decisions, the new output that shows what the result would have decided."""
        graph = taps.model.graph
        deciding = [node for node in graph if self._decides(node) or (is_half and node.op_type in _QUANTISERS)]
        for node, sources in [(node, sources) for node in deciding if (sources := self._sources(node))]:
            self.floats += [taps.show(source) for source in sources.values()]
            # Half precision cannot hold the original's floats. It rewrites no op, so the op needs no test.
            self._force(node, {} if is_half else sources)

    def _decides(self, node: ir.Node) -> bool:
        if node.domain or node.op_type not in DECIDING_OPS or not node.outputs:
            return False
        dtype = self._facts[node.outputs[0]].dtype
        return node.op_type != "Cast" or (dtype is not None and not dtype.is_floating_point())

    def _sources(self, node: ir.Node) -> dict[int, ir.Value]:
        """The node's float operands by position, if the original has them all."""
        floats = {at: value for at, value in enumerate(node.inputs) if value and _is_varying_float(self._facts, value)}
        found = {at: source for at, value in floats.items() if (source := _counterpart(value, self._known))}
        return found if len(found) == len(floats) else {}

    def _force(self, node: ir.Node, operands: dict[int, ir.Value]) -> None:
        """Feed the node the original's operands, or with none, replace its results by the original's."""
        rewriter, index = self.taps.rewriter, 0 if node.op_type in _QUANTISERS else -1
        if (decision := _counterpart(node.outputs[index], self._known)) is not None:
            b, outputs = rewriter.at(node), len(node.outputs)
            own = getattr(b, node.op_type)(*node.inputs, outputs=outputs, **b.attributes(node))[index]
            self.decisions[decision.name or ""] = self.taps.show(own)
        for position, source in operands.items():
            rewriter.rewire(node, position, self._stand_in(source, like=node.inputs[position] or source))
        if operands:
            return
        results = ((value, _counterpart(value, self._known)) for value in node.outputs)
        if forced := {value: self._stand_in(source, like=value) for value, source in results if source is not None}:
            rewriter.replace({value: rewriter.at(node).Identity(given) for value, given in forced.items()})

    def _stand_in(self, source: ir.Value, like: ir.Value) -> ir.Value:
        value = self.taps.input(self._facts[like].dtype or ir.DataType.FLOAT)
        self.forced[value.name or ""] = source.name or ""
        return value


def _is_varying_float(facts: Facts, value: ir.Value) -> bool:
    dtype = facts[value].dtype
    return (
        dtype is not None
        and dtype.is_floating_point()
        and value.const_value is None
        and constants.tensor_of(value) is None
    )


def _counterpart(value: ir.Value, known: Collection[str | None]) -> ir.Value | None:
    """The value, or one that differs from it only by Casts, under a name that the original has too."""
    near = [value]
    for value in near:
        if value.name in known:
            return value
        casts = (node for node in (value.producer(), *edges.readers(value)) if node and node.op_type == "Cast")
        ends = (end for node in casts for end in (*node.inputs, *node.outputs) if end and end not in near)
        near += [end for end in ends if end.graph is value.graph and end.dtype and end.dtype.is_floating_point()]
    return None
