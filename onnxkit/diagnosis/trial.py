"""Asks an engine about one specimen, and says what is amiss."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.diagnosis.specimen import Specimen
from onnxkit.engines.engine import CrashError, Engine, Loaded, RefusedError, UnrunnableError
from onnxkit.engines.providers import on_disk
from onnxkit.engines.session import Feed, Outputs
from onnxkit.graph import walk
from onnxkit.io.naming import runtimes_can_open
from onnxkit.metrics.tolerance import Difference, Tolerance, compare
from onnxkit.targets.limits import Objection
from onnxkit.verify.engine_outputs import as_expected

_ACROSS_ENGINES = Tolerance(rtol=1e-3, atol=2e-7, skips_undefined=True)
"""Other engines approximate Exp or Sin more coarsely than a rewrite may, and a shader need not make a NaN.

onnxruntime's own Sigmoid is right only to the absolute term, and gives 0 where others give 1e-10.
"""
_BETWEEN_GRIDS = 0.05
"""The relative L2 error of a quantised model, in which any other rounding moves some elements by a whole step."""
_PARTICULARS = re.compile(r"""'[^']*'|"[^"]*"|\S*[/\\\d]\S*""")
_QUOTED = re.compile(r"""(?<=['"(\[])[^'"()\[\]]+(?=['")\]])""")
_LEAST_LIKENESS = 0.6


@dataclass(frozen=True)
class Symptom:
    fault: Objection
    words: str
    """The engine's own, where it has any."""
    on_cpu: Sequence[str] = ()
    """The names of nodes."""
    differences: Mapping[str, Difference] = field(default_factory=dict)
    """Of the outputs that are wrong."""
    is_crash: bool = False

    def is_like(self, other: Symptom | None) -> bool:
        """Whether both may have one cause. A cut can bring on a refusal of its own, which has other words."""
        if other is None or (other.fault, other.is_crash) != (self.fault, self.is_crash):
            return False
        if self.fault is not Objection.REFUSED or self.is_crash:
            return True
        ours, theirs = (_PARTICULARS.sub("", symptom.words).split() for symptom in (self, other))
        return ours == theirs or SequenceMatcher(None, ours, theirs).ratio() >= _LEAST_LIKENESS

    def named_among(self, nodes: Iterable[ir.Node]) -> ir.Node | None:
        """The node whose name a refusal gives in quotes or brackets. Of several, the last is the innermost."""
        if self.fault is not Objection.REFUSED:
            return None
        by_name = {node.name: node for node in nodes}
        return next((by_name[name] for name in reversed(_QUOTED.findall(self.words)) if name in by_name), None)


@dataclass(frozen=True)
class Answer:
    """All that one load of a model showed."""

    symptom: Symptom | None
    partitions: int | None = None
    """None if the engine refused the model."""
    runs: Sequence[Outputs] = ()
    """The outputs on each feed. Empty if the engine did not run."""
    feed: int = 0
    """The number of the feed on which a run failed."""


class EngineTrials:
    """Questions one engine, and counts the loads."""

    def __init__(self, engine: Engine, checks_numbers: bool = True, tolerance: Tolerance | None = None) -> None:
        """A `tolerance` that the user has given takes the place of the one that suits the engine."""
        self.engine, self.checks_numbers = engine, checks_numbers
        self._given = tolerance if tolerance is not None and tolerance.is_given else None
        self.loads = 0
        self.has_compared = False

    def symptom(self, specimen: Specimen, sought: Objection | None = None) -> Symptom | None:
        """What is amiss with the specimen. A search for misplaced nodes runs nothing, and any other ignores those."""
        if sought is Objection.CPU:
            return self.ask(specimen, []).symptom
        answer = self.ask(specimen, [specimen.feed], ignores_placement=sought is not None)
        if answer.symptom is None and answer.runs and specimen.expected is not None:
            return self.wrong_numbers(specimen.model, specimen.expected, answer.runs[0])
        return answer.symptom

    def ask(self, specimen: Specimen, feeds: Sequence[Feed], ignores_placement: bool = False) -> Answer:
        """Load the model, and run it on the feeds if the engine can."""
        self.loads += 1
        runs: list[Outputs] = []
        is_stored = specimen.path is not None and runtimes_can_open(specimen.path)
        with nullcontext(specimen.path) if is_stored else on_disk(specimen.model) as path:
            assert path is not None
            try:
                loaded = self.engine.load(path, specimen.feed)
                with suppress(UnrunnableError):
                    for feed in feeds if self.checks_numbers and loaded.run else ():
                        runs.append(loaded.run(feed))  # type: ignore[misc]
            except RefusedError as error:
                words = str(error).replace(str(path), path.name) or "it gives no reason"
                return Answer(Symptom(Objection.REFUSED, words, is_crash=isinstance(error, CrashError)), feed=len(runs))
        return Answer(None if ignores_placement else _misplacement(loaded), loaded.partitions, runs)

    def wrong_numbers(self, model: ir.Model, expected: Outputs, actual: Outputs) -> Symptom | None:
        tolerance, wrong, self.has_compared = self.tolerance(model), {}, True
        for name, want in expected.items():
            difference = compare(*_comparable(want, actual.get(name), tolerance), tolerance)
            if not difference.passed:
                wrong[name] = difference
        if not wrong:
            return None
        name, difference = next(iter(wrong.items()))
        return Symptom(Objection.WRONG, f"output {name!r} differs: {difference}", differences=wrong)

    def tolerance(self, model: ir.Model) -> Tolerance:
        """The tolerance at the precision in which the engine computes this model."""
        suiting = self._suiting(model)
        if self._given is None:
            return suiting
        # An absolute tolerance alone does not take back the margin that every engine needs.
        return replace(
            self._given, rtol=suiting.rtol if self._given.rtol is None else self._given.rtol, skips_undefined=True
        )

    def _suiting(self, model: ir.Model) -> Tolerance:
        nodes = list(walk.model_nodes(model))
        if any(node.op_type.endswith("QuantizeLinear") for node in nodes):
            return Tolerance(half="float16", relative_l2=_BETWEEN_GRIDS, skips_undefined=True)
        types = {value.dtype for value in walk.own_values(model.graph)}
        if ir.DataType.BFLOAT16 in types:
            return Tolerance(half="bfloat16", skips_undefined=True)
        if ir.DataType.FLOAT16 in types or self.engine.precision == "float16":
            return Tolerance(half="float16", skips_undefined=True)
        return _ACROSS_ENGINES


def _misplacement(loaded: Loaded) -> Symptom | None:
    if loaded.is_whole:
        return None
    words = "its placement says so" if loaded.on_cpu else f"it runs the model in {loaded.partitions} partitions"
    return Symptom(Objection.CPU, words, loaded.on_cpu)


def _comparable(want: Any, got: Any, tolerance: Tolerance) -> tuple[Any, Any]:
    """Quantised integers may be a step apart, so they are compared as numbers."""
    got = as_expected(want, got, tolerance)
    is_on_a_grid = (
        tolerance.relative_l2 and isinstance(want, np.ndarray) and want.dtype.kind in "iu" and want.itemsize <= 2
    )
    return (want.astype(np.float32), np.asarray(got, np.float32)) if is_on_a_grid else (want, got)
