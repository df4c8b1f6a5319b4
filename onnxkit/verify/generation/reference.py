"""What an original generates, and how far other models are from it on the same tokens."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxkit.data.feeds import NamedFeed
from onnxkit.data.samples import Samples
from onnxkit.engines.session import Feed, Outputs, RunError
from onnxkit.graph.tensors import Array
from onnxkit.metrics.classes import divergences
from onnxkit.metrics.scoring import Score, Scorer
from onnxkit.metrics.tolerance import Difference, Tolerance, compare, compare_runs
from onnxkit.verify import verdicts
from onnxkit.verify.claims import Approximate, Exact
from onnxkit.verify.emulation import with_rounding
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import RecordedFeed
from onnxkit.verify.generation.decoding import Decoding, Generator, Prompt, generating
from onnxkit.verify.generation.prompts import STEPS, Prompter
from onnxkit.verify.generation.wiring import Stack
from onnxkit.verify.noise import with_shaken_weights
from onnxkit.verify.reference import Conditions, Reference
from onnxkit.verify.verdicts import Verification

LOGITS = "logits"
_MOST_BATCHES = 6
_RECORDED_BATCHES = 2
_MOST_PROMPT_LOGITS = 32
"""Of each row. One token's take up to a megabyte."""
_LEAD_IN = 3
"""Tokens that an encoder's decoder gets at once, so that its first step has something to mask."""
_BUDGET_BATCHES, _BUDGET_LOGITS, _BUDGET_LEAD_IN = 8, 64, 24
"""A mean over tokens needs more of them than a tolerance does."""


@dataclass(frozen=True)
class Transcript:
    prompt: Prompt
    tokens: Array
    """Those that the original chose, as [steps, rows]."""
    steps: Array
    """For each row of the logits, the step that gave it."""


@dataclass(frozen=True)
class Agreement:
    tokens: int
    kl_divergence: float
    """The mean for a token."""
    equal_top_tokens: float
    first_different_step: int | None
    """At which the top token is another, or an exact result is out of tolerance. Step 0 reads the prompt."""


class Generation(Reference):
    """Its feeds are prompts, and its one output holds the logits of all real tokens.

    A candidate stands in for the model `part`. Raises RunError if the originals do not generate.
    """

    def __init__(
        self, stack: Stack, models: Mapping[str, Executable], samples: Samples, conditions: Conditions
    ) -> None:
        self.stack, self.models, self.companions, self.part = stack, models, samples.companions, stack.later
        self.transcripts: list[Transcript] = []
        self.recorded: dict[str, list[RecordedFeed]] = {name: [] for name in stack.names}
        """What each model was fed in the first batches: at the first two steps, and at the last."""
        self.is_made_up = (prompter := Prompter(stack, models, samples)).is_made_up
        self.prompter, self.share = prompter, 1.0
        """Of the budget, for the models that have been settled and for `part`."""
        self.lessons: dict[str, list[NamedFeed]] = {}
        """What each model is fed on the other prompts, once a pass has asked."""
        self.settled: dict[str, Executable] = {}
        """Results that stand in for their originals."""
        self._lead_in, self._shown = (
            (_BUDGET_LEAD_IN, _BUDGET_LOGITS) if samples.holds_out else (_LEAD_IN, _MOST_PROMPT_LOGITS)
        )
        prompts, runs = prompter.prompts(_BUDGET_BATCHES if samples.holds_out else _MOST_BATCHES), []
        with generating(stack, models, conditions.runtime, self.companions) as generator:
            for number, prompt in enumerate(prompts):
                transcript, logits = self._transcribe(generator, prompt, number)
                self.transcripts.append(transcript)
                runs.append((_outline(transcript.prompt), {LOGITS: logits}))
            provider = generator.sessions(stack.first).provider
        super().__init__(replace(conditions, held_out=()), runs, "the original")
        self.provider = provider

    def _transcribe(self, generator: Generator, prompt: Prompt, number: int) -> tuple[Transcript, Array]:
        ends, tokens, fed = self.companions.numbers("eos_token_id"), list[Array](), list[tuple[str, Feed]]()
        if self.stack.encoder and number:
            prompt = continued(generator, prompt, self._lead_in, ends)
        generator.listener = lambda name, feed: fed.append((name, feed))
        decoding = generator.start(prompt)
        logits = [_shown(decoding, self._shown)]
        for _ in range(STEPS):
            tokens.append(_best(decoding, ends))
            del fed[2 + bool(self.stack.encoder) :]
            decoding.step(tokens[-1])
            logits.append(_shown(decoding, self._shown))
        for name, feed in fed if number < _RECORDED_BATCHES else ():
            self.recorded[name].append(RecordedFeed("a step of generation", feed, len(set(map(len, prompt.rows))) > 1))
        steps = np.repeat(np.arange(len(logits)), [len(it) for it in logits])
        return Transcript(prompt, np.array(tokens), steps), np.concatenate(logits)

    def about(self, part: str) -> Generation:
        """The same reference, for candidates that stand in for that model."""
        (other := copy.copy(self)).part = part
        other.share = (self.stack.names.index(part) + 1) / len(self.stack.names)
        return other

    @property
    def has_settled(self) -> bool:
        return not self.settled.keys().isdisjoint(self.stack.names)

    def allowance(self, budget: float) -> float:
        """The models of a stack get equal shares, and each also what those before it have left."""
        return float(budget * self.share ** (1 / self.conditions.metrics.power))

    def score(self, runs: Sequence[Outputs]) -> Score:
        """A model that takes only the later steps is judged on those, where the prompt's tokens would dilute it."""
        found = self.scorer.score(runs)
        if self.stack.first != self.stack.later and math.isfinite(found.error):
            later = Scorer(self.conditions.metrics, self._later(self.expected), self.layouts).score(self._later(runs))
            found = max(found, later, key=lambda it: it.upper_bound)
        return replace(found, held_out=found.error if self.prompter.is_held_out else None)

    def _later(self, runs: Sequence[Outputs]) -> list[Outputs]:
        return [{LOGITS: run[LOGITS][it.steps > 0]} for it, run in zip(self.transcripts, runs, strict=True)]

    def each_run(self, candidate: Executable, optimize: bool = False) -> Iterator[Outputs]:
        yield from self.replay(self.stack, {**self.models, **self.settled, self.part: candidate}, optimize)

    def replay(self, stack: Stack, models: Mapping[str, Executable], optimize: bool = False) -> list[Outputs]:
        """They get the original's tokens, so that a near tie does not part them."""
        runs: list[Outputs] = []
        with generating(stack, models, self.runtime, self.companions, optimize) as generator:
            try:
                runs.extend({LOGITS: np.concatenate([*_forced(generator, it, self._shown)])} for it in self.transcripts)
            except RunError as error:
                error.feed = len(runs)
                raise
        return runs

    def verdict(
        self, stack: Stack, models: Mapping[str, Executable], claim: Exact | Approximate
    ) -> tuple[Verification, Agreement | None]:
        base, lossy = verdicts.passed(self), claim if isinstance(claim, Approximate) else None
        ways, failure = [], "it does not run"
        for way in _ways(stack, models, lossy):
            try:
                ways.append(self.replay(stack, way, optimize=bool(lossy and lossy.is_deployed)))
            except RunError as error:
                failure = str(error)
        if not ways:
            return replace(base, status="failed", reason=f"the result does not generate: {failure}"), None
        if lossy is not None and self.has_budget(lossy):
            verification = verdicts.budget_verdict(self, self.measured(ways, failure), lossy)
            return verification, None if verification.outputs[LOGITS].mismatch else self._agreement(ways[-1], None)
        half = lossy.half.name.lower() if lossy and lossy.half else None
        tolerance = replace(self.tolerance, half=half, relative_l2=lossy.max_error if lossy else None)
        pairs = ((runs, compare_runs(self.expected, runs, tolerance, self.layouts)[LOGITS]) for runs in ways)
        runs, difference = max(pairs, key=lambda pair: (not pair[1].passed, pair[1].relative_l2))
        base = replace(base, outputs={LOGITS: difference})
        if any(want[LOGITS].shape != got[LOGITS].shape for want, got in zip(self.expected, runs, strict=True)):
            return replace(base, status="failed", reason=f"in generation, the logits differ: {difference}"), None
        agreement = self._agreement(runs, None if difference.passed else tolerance)
        if difference.passed:
            return base, agreement
        reason = f"in generation, the logits differ from step {agreement.first_different_step or 0} on: {difference}"
        failed = replace(base, status="failed", reason=reason)
        return (failed if lossy or tolerance.is_given else self._excused(failed, difference)), agreement

    def _excused(self, failure: Verification, difference: Difference) -> Verification:
        shaken = {name: with_shaken_weights(self.models[name]) for name in self.stack.names}
        noise = compare_runs(self.expected, self.replay(self.stack, shaken, optimize=True), Tolerance(), self.layouts)
        return verdicts.excused_by_noise(replace(failure, status="passed"), {LOGITS: difference}, noise) or failure

    def _agreement(self, runs: Sequence[Outputs], tolerance: Tolerance | None) -> Agreement:
        kl, is_equal, differing = [], [], []
        for transcript, expected, actual in zip(self.transcripts, self.expected, runs, strict=True):
            want, got, steps = expected[LOGITS], actual[LOGITS], transcript.steps
            kl.append(divergences(want, got))
            is_equal.append(want.argmax(-1) == got.argmax(-1))
            differing += steps[~is_equal[-1]].tolist()
            if tolerance is not None:
                differing += (
                    it for it in range(STEPS + 1) if not compare(want[steps == it], got[steps == it], tolerance).passed
                )
        pooled = np.concatenate(kl)
        return Agreement(
            len(pooled), float(pooled.mean()), float(np.concatenate(is_equal).mean()), min(differing, default=None)
        )


def continued(generator: Generator, prompt: Prompt, count: int, ends: Sequence[int]) -> Prompt:
    """The prompt with the tokens that follow it."""
    decoding, rows = generator.start(prompt), [[*row] for row in prompt.rows]
    for step in range(count):
        if step:
            decoding.step([row[-1] for row in rows])
        for row, token in zip(rows, _best(decoding, ends).tolist(), strict=True):
            row.append(token)
    return replace(prompt, rows=rows)


def _best(decoding: Decoding, ends: Sequence[int]) -> Array:
    """Never a token that ends the text, after which a model's output means nothing."""
    scores = np.array([row[-1] for row in decoding.logits], np.float32)
    scores[:, [it for it in ends if 0 <= it < scores.shape[1]]] = -np.inf
    return np.asarray(scores.argmax(-1))


def _shown(decoding: Decoding, most: int) -> Array:
    picks = (np.linspace(0, len(row) - 1, min(len(row), most)).astype(int) for row in decoding.logits)
    return np.concatenate([row[pick] for row, pick in zip(decoding.logits, picks, strict=True)])


def _forced(generator: Generator, transcript: Transcript, most: int) -> Iterator[Array]:
    yield _shown(decoding := generator.start(transcript.prompt), most)
    for tokens in transcript.tokens:
        decoding.step(tokens)
        yield _shown(decoding, most)


def _outline(prompt: Prompt) -> Feed:
    """For the shapes in a report."""
    return {**prompt.source, "prompt": np.empty((len(prompt.rows), max(map(len, prompt.rows))))}


def _ways(
    stack: Stack, models: Mapping[str, Executable], claim: Approximate | None
) -> Iterator[Mapping[str, Executable]]:
    """A half model counts by the worse of two runs: as it is, and really rounded."""
    yield models
    if claim is not None and claim.half is not None:
        yield {name: Executable(with_rounding(models[name].model, claim.half)) for name in stack.names}
