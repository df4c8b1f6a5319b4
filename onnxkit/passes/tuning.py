"""Times the spellings of each family on the user's machine, and keeps the fastest."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace

import onnx_ir as ir

from onnxkit.data.feeds import bind
from onnxkit.engines.session import Feed, RunError, shapes_in
from onnxkit.engines.timing import Lead, race
from onnxkit.errors import ModelError
from onnxkit.graph import walk
from onnxkit.io.encode import encode
from onnxkit.passes import Context, Outcome, Pass
from onnxkit.report.section import Section, Table
from onnxkit.targets.spellings import Family
from onnxkit.terminal import progress
from onnxkit.verify.claims import Exact
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedMaker
from onnxkit.verify.reference import VerificationOptions

KEY = "tuning"
_SECONDS_A_FAMILY = 4.0
_MOST_FEEDS = 4


@dataclass(frozen=True)
class SpellingTrial:
    family: str
    spelling: str
    lead: Lead | None
    """Its lead over the fastest model until then. None if it does not run."""


@dataclass(frozen=True)
class Tuning(Pass):
    """What the tuner has found. As a pass it only reports that, since the rewriting already goes by it."""

    spellings: Mapping[str, str]
    """The spellings that beat the target's own."""
    trials: Sequence[SpellingTrial]
    provider: str
    inputs: Sequence[Mapping[str, list[int]]]
    has_made_up_sizes: bool
    name = "the tuning"

    def run(self, model: ir.Model, context: Context) -> Outcome:
        warnings = ["--tune timed made-up sizes; --feed gives those that you run"] if self.has_made_up_sizes else []
        return Outcome(False, Exact(), self._section(), warnings)

    def _section(self) -> Section:
        speedup = math.prod(trial.lead.speedup for trial in self.trials if trial.lead and self._is_kept(trial))
        flag = ",".join(f"{family}={name}" for family, name in self.spellings.items())
        shapes = dict.fromkeys("x".join(map(str, shape)) for feed in self.inputs for shape in feed.values())
        lines = [f"timed on {self.provider}, with inputs of {', '.join(list(shapes)[:4])}"]
        if flag:
            lines.append(f"--spelling {flag} runs {speedup:.2f} times as fast")
        else:
            lines.append("nothing beats the target's own spellings")
        table = Table(["family", "spelling", "speed-up", "noise", ""], [self._row(trial) for trial in self.trials])
        trials = [
            {"family": trial.family, "spelling": trial.spelling, **(asdict(trial.lead) if trial.lead else {})}
            for trial in self.trials
        ]
        data: dict[str, object] = {"spellings": dict(self.spellings), "speedup": speedup, "provider": self.provider}
        data |= {"inputs": list(self.inputs), "trials": trials}
        return Section(KEY, "tuning", lines, [table] if trials else [], data=data)

    def _is_kept(self, trial: SpellingTrial) -> bool:
        return self.spellings.get(trial.family) == trial.spelling

    def _row(self, trial: SpellingTrial) -> list[str]:
        if trial.lead is None:
            return [trial.family, trial.spelling, "", "", "does not run"]
        figures = [f"{trial.lead.speedup:.3f}", f"{trial.lead.noise:.3f}"]
        return [trial.family, trial.spelling, *figures, "kept" if self._is_kept(trial) else ""]


@dataclass(frozen=True)
class _Variant:
    model: ir.Model
    resources: ExitStack
    run: Callable[[], object]


class Tuner:
    """One family at a time, each against the fastest model so far. Only one family's sessions are open at once."""

    def __init__(self, build: Callable[[Mapping[str, str]], ir.Model], conditions: VerificationOptions) -> None:
        """`build` gives the model that would be written with these spellings."""
        self._build, self._conditions = build, conditions
        self._runtime = replace(conditions.runtime, takes_turns=True)
        self._feeds: list[Feed] = []
        self._seen: set[bytes] = set()
        self._provider = ""

    def tune(self, families: Mapping[str, Family]) -> Tuning:
        spellings, trials = dict[str, str](), list[SpellingTrial]()
        with ExitStack() as resources, progress("tuning", len(families), "family") as bar:
            self._is_new(model := self._build({}))
            try:
                best = self._entered(model, resources)
            except RunError as error:
                raise ModelError(f"--tune needs a model that runs, and this one does not: {error}") from error
            for name, family in families.items():
                rivals, failed = self._rivals(name, family, spellings, best, resources)
                calls = {spelling: rival.run for spelling, rival in rivals.items()}
                leads = race(best.run, calls, _SECONDS_A_FAMILY) if rivals else {}
                trials += [SpellingTrial(name, spelling, leads.get(spelling)) for spelling in (*rivals, *failed)]
                if real := [spelling for spelling, lead in leads.items() if lead.is_real]:
                    spellings[name] = winner = max(real, key=lambda spelling: leads[spelling].speedup)
                    best, rivals[winner] = rivals[winner], best
                for loser in rivals.values():
                    loser.resources.close()
                bar.update()
        inputs = [*map(shapes_in, self._feeds)]
        is_dynamic = any(not value.shape or not value.shape.is_static() for value in walk.required_inputs(best.model))
        return Tuning(spellings, trials, self._provider, inputs, is_dynamic and not self._conditions.feeds)

    def _rivals(
        self, name: str, family: Family, chosen: Mapping[str, str], best: _Variant, resources: ExitStack
    ) -> tuple[dict[str, _Variant], list[str]]:
        """The models with the family's other spellings, and the spellings whose models do not run."""
        rivals, failed = dict[str, _Variant](), list[str]()
        if not any(walk.op_name(node) in family.signs for node in walk.model_nodes(best.model)):
            return rivals, failed
        for spelling in family.spellings:
            try:
                model = self._build({**chosen, name: spelling})
                if self._is_new(model):
                    rivals[spelling] = self._entered(model, resources)
            except RunError:
                failed.append(spelling)
        return rivals, failed

    def _is_new(self, model: ir.Model) -> bool:
        """A spelling that nothing in the model takes gives the same graph again."""
        digest = hashlib.sha256(encode(model).proto.SerializeToString()).digest()
        is_new = digest not in self._seen
        self._seen.add(digest)
        return is_new

    def _entered(self, model: ir.Model, resources: ExitStack) -> _Variant:
        """The model, loaded and warmed by a run."""
        own, executable = resources.enter_context(ExitStack()), Executable(model)
        session = own.enter_context(executable.opened(self._runtime, as_deployed=True))
        if not self._feeds:
            specs = bind(self._conditions.feeds[:_MOST_FEEDS], model)[:_MOST_FEEDS]
            runs = FeedMaker(model, self._conditions.distinct_dims).find(session, specs)
            by_sizes = {str(shapes_in(feed)): feed for feed, _ in runs[: len(specs) or 1]}
            self._feeds, self._provider = [*by_sizes.values()], session.provider

        def run() -> None:
            for feed in self._feeds:
                session.run(feed)

        run()
        return _Variant(model, own, run)
