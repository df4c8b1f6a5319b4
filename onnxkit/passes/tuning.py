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
class Trial:
    family: str
    spelling: str
    lead: Lead | None
    """Over the fastest model until then. None if it does not run."""


@dataclass(frozen=True)
class Tuning(Pass):
    """What was found. As a pass it only reports that, since the rewriting already goes by it."""

    spellings: Mapping[str, str]
    """Those that beat the target's own."""
    trials: Sequence[Trial]
    provider: str
    inputs: Sequence[Mapping[str, list[int]]]
    has_made_up_sizes: bool
    name = "the tuning"

    def run(self, model: ir.Model, context: Context) -> Outcome:
        warnings = ["--tune timed made-up sizes; --feed gives those that you run"] * self.has_made_up_sizes
        return Outcome(False, Exact(), self._section(), warnings)

    def _section(self) -> Section:
        kept = [it.lead for it in self.trials if it.lead and self.spellings.get(it.family) == it.spelling]
        speedup = math.prod(lead.speedup for lead in kept)
        flag = ",".join(f"{family}={name}" for family, name in self.spellings.items())
        sizes = ", ".join([*dict.fromkeys("x".join(map(str, it)) for feed in self.inputs for it in feed.values())][:4])
        lines = [
            f"timed on {self.provider}, with inputs of {sizes}",
            f"--spelling {flag} runs {speedup:.2f} times as fast"
            if flag
            else "nothing beats the target's own spellings",
        ]
        table = Table(["family", "spelling", "speed-up", "noise", ""], [*map(self._row, self.trials)])
        trials = [
            {"family": it.family, "spelling": it.spelling, **(asdict(it.lead) if it.lead else {})} for it in self.trials
        ]
        data = {"spellings": dict(self.spellings), "speedup": speedup, "provider": self.provider}
        return Section(
            KEY, "tuning", lines, [table] * bool(trials), data=data | {"inputs": [*self.inputs], "trials": trials}
        )

    def _row(self, trial: Trial) -> list[str]:
        if trial.lead is None:
            return [trial.family, trial.spelling, "", "", "does not run"]
        is_kept = self.spellings.get(trial.family) == trial.spelling
        return [trial.family, trial.spelling, f"{trial.lead.speedup:.3f}", f"{trial.lead.noise:.3f}", "kept" * is_kept]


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
        spellings, trials = dict[str, str](), list[Trial]()
        with ExitStack() as resources, progress("tuning", len(families), "family") as bar:
            self._is_new(model := self._build({}))
            try:
                best = self._entered(model, resources)
            except RunError as error:
                raise ModelError(f"--tune needs a model that runs, and this one does not: {error}") from error
            for name, family in families.items():
                is_present = any(walk.op_name(node) in family.signs for node in walk.model_nodes(best.model))
                rivals, failed = dict[str, _Variant](), list[str]()
                for spelling in family.spellings if is_present else ():
                    try:
                        if self._is_new(model := self._build({**spellings, name: spelling})):
                            rivals[spelling] = self._entered(model, resources)
                    except RunError:
                        failed.append(spelling)
                leads = race(best.run, {key: it.run for key, it in rivals.items()}, _SECONDS_A_FAMILY) if rivals else {}
                trials += [Trial(name, spelling, leads.get(spelling)) for spelling in (*rivals, *failed)]
                if real := [spelling for spelling, lead in leads.items() if lead.is_real]:
                    spellings[name] = winner = max(real, key=lambda spelling: leads[spelling].speedup)
                    best, rivals[winner] = rivals[winner], best
                for loser in rivals.values():
                    loser.resources.close()
                bar.update()
        inputs = [*map(shapes_in, self._feeds)]
        is_dynamic = any(not it.shape or not it.shape.is_static() for it in walk.required_inputs(best.model))
        return Tuning(spellings, trials, self._provider, inputs, is_dynamic and not self._conditions.feeds)

    def _is_new(self, model: ir.Model) -> bool:
        """A spelling that nothing in the model takes gives the same graph again."""
        digest = hashlib.sha256(encode(model).proto.SerializeToString()).digest()
        is_new = digest not in self._seen
        self._seen.add(digest)
        return is_new

    def _entered(self, model: ir.Model, resources: ExitStack) -> _Variant:
        """Loaded, and warmed by a run."""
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
