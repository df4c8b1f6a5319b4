"""What an original generates, and how far other models are from it on the same tokens."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxkit.data.feeds import NamedFeed
from onnxkit.data.samples import Samples
from onnxkit.engines.session import Feed, Outputs
from onnxkit.graph.tensors import Array
from onnxkit.metrics.classes import divergences
from onnxkit.metrics.metric import Sample
from onnxkit.metrics.scoring import Score, Scorer
from onnxkit.metrics.tolerance import Tolerance, compare
from onnxkit.shapes.bounds import Bounds
from onnxkit.verify.checks import examine
from onnxkit.verify.claims import Approximate, Exact
from onnxkit.verify.comparison import Comparison
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import RecordedFeed
from onnxkit.verify.findings import Finding, Measured, first_of, has_fault, without_runs
from onnxkit.verify.reference import Reference, VerificationOptions
from onnxkit.verify.workload import Workload
from onnxkit.workloads.decode.decoding import Decoding, Generator, Prompt, generating
from onnxkit.workloads.decode.prompts import Prompter
from onnxkit.workloads.decode.wiring import ModelChain
from onnxkit.workloads.decode.workload import LOGITS, Decode, Transcript

_RECORDED_BATCHES = 2
_STATIC_PROMPTS_FOR_A_BATCH = 2


@dataclass(frozen=True)
class _GenerationLimits:
    """How much is generated and compared."""

    batches: int
    logits: int
    """For how many tokens of each row of a prompt the logits are kept. One token's take up to a megabyte."""
    lead_in: int
    """The tokens that an encoder's decoder gets at once, so that its first step has something to mask."""


_FOR_A_TOLERANCE = _GenerationLimits(batches=6, logits=32, lead_in=3)
_FOR_A_BUDGET = _GenerationLimits(batches=8, logits=64, lead_in=24)
"""A mean over tokens needs more of them than a tolerance does."""


@dataclass(frozen=True)
class Agreement:
    tokens: int
    kl_divergence: float
    """The mean for a token."""
    equal_top_tokens: float
    first_different_step: int | None
    """The step at which the top token is another, or an exact result is out of tolerance. Step 0 reads the prompt."""


@dataclass(frozen=True)
class Generated:
    """What was found when some results generated."""

    chain: ModelChain
    findings: Sequence[Finding]
    agreement: Agreement | None = None


class Generation(Reference):
    """The reference of a `Decode` workload. Its one output holds the logits of all real tokens."""

    def __init__(
        self, chain: ModelChain, models: Mapping[str, Executable], samples: Samples, conditions: VerificationOptions
    ) -> None:
        """Raises RunError if the originals do not generate."""
        self.chain, self.models, self.companions = chain, models, samples.companions
        self.prompter, self._samples = Prompter(chain, models, samples), samples
        self.part = chain.later
        """The model that passes are working on."""
        self.share = 1.0
        """The share of the budget that `part` and the settled models may spend."""
        self.settled: dict[str, Executable] = {}
        """The lossy results so far, which stand in for their originals."""
        self.recorded: dict[str, list[RecordedFeed]] = {name: [] for name in chain.names}
        """What each model was fed in the first batches: at the first two steps, and at the last."""
        self.calibration_inputs: dict[str, list[NamedFeed]] = {}
        """What each model is fed on the other prompts, once a pass has asked."""
        self._limits = _FOR_A_BUDGET if samples.holds_out else _FOR_A_TOLERANCE

        workload = self._workload(chain, models)
        # A static decoder gives one token's logits for a prompt, and mostly takes one row.
        per_batch = _STATIC_PROMPTS_FOR_A_BATCH if self.prompter.context else 1
        prompts = self.prompter.prompts(self._limits.batches * per_batch)
        with generating(chain, models, conditions.runtime, self.companions) as generator:
            runs = [self._transcribe(workload, generator, prompt, number) for number, prompt in enumerate(prompts)]
            provider = generator.sessions(chain.first).provider
        super().__init__(replace(conditions, held_out=()), workload, runs)
        self.transcripts = [transcript for transcript, _ in runs]
        self.provider = provider

    def followed_by(self, chain: ModelChain, models: Mapping[str, Executable]) -> Generation:
        """The reference for static models that were made of these. What is right is still what these give."""
        other = Generation(chain, models, self._samples, self.conditions)
        bounds = Bounds.of(models[chain.encoder].model) if chain.encoder else None
        cases = []
        for transcript in other.transcripts:
            source = transcript.prompt.source if bounds is None else bounds.without_masked(transcript.prompt.source)
            cases.append(Transcript(replace(transcript.prompt, source=source), transcript.tokens, transcript.steps))
        other.expected = Decode(self.chain, self.models, self.companions, most_logits=1).run(cases, self.runtime)
        return other

    def about(self, part: str) -> Generation:
        """The same reference, for passes that work on that model."""
        other = copy.copy(self)
        other.part = part
        other.share = (self.chain.names.index(part) + 1) / len(self.chain.names)
        return other

    @property
    def has_settled(self) -> bool:
        return not self.settled.keys().isdisjoint(self.chain.names)

    def examine(self, chain: ModelChain, models: Mapping[str, Executable], claim: Exact | Approximate) -> Generated:
        """Hold these models to the claim. Their chain may be another than the original's."""
        findings = examine(Comparison(self, self._workload(chain, models), claim))
        measured = first_of(Measured, findings)
        findings = without_runs(findings)
        if measured is None or not self._has_right_shapes(measured.runs):
            return Generated(self.chain, findings)
        tolerance = self.tolerance if isinstance(claim, Exact) and has_fault(findings) else None
        return Generated(self.chain, findings, self._agreement(measured.runs, tolerance))

    def with_result(self, result: Executable) -> Workload:
        return self._workload(self.chain, {**self.models, **self.settled, self.part: result})

    def has_made_up_feeds(self, claim: Approximate) -> bool:
        """Made-up prompts get a warning of their own, and no file of arrays could replace them."""
        return False

    def describe_difference(self, name: str, result: Workload, runs: Sequence[Outputs], tolerance: Tolerance) -> str:
        if not self._has_right_shapes(runs):
            return "in generation, the logits differ"
        step = self._agreement(runs, tolerance).first_different_step or 0
        return f"in generation, the logits differ from step {step} on"

    def allowance(self, budget: float) -> float:
        """The models of a chain get equal shares, and each also what those before it have left."""
        return float(budget * self.share ** (1 / self.conditions.metrics.power))

    def score(self, runs: Sequence[Outputs], known: Sequence[Sequence[Sample]] = ()) -> Score:
        """A model that takes only the later steps is judged on those, where the prompt's tokens would dilute it."""
        found = self.scorer.score(runs, known)
        if self.chain.first != self.chain.later and math.isfinite(found.error):
            later = Scorer(self.conditions.metrics, self._later(self.expected), self.layouts).score(self._later(runs))
            found = max(found, later, key=lambda score: score.upper_bound)
        return replace(found, held_out=found.error if self.prompter.is_held_out else None)

    def _workload(self, chain: ModelChain, models: Mapping[str, Executable]) -> Decode:
        return Decode(chain, models, self.companions, self._limits.logits)

    def _transcribe(
        self, workload: Decode, generator: Generator, prompt: Prompt, number: int
    ) -> tuple[Transcript, Outputs]:
        """Let the original continue the prompt, and record what its models are fed if this is one of the first."""
        ends = self.companions.numbers("eos_token_id")
        if self.chain.encoder and number:
            room = (self.prompter.context or math.inf) - self.prompter.steps - 1
            prompt = continued(generator, prompt, int(min(self._limits.lead_in, room)), ends)
        fed: list[tuple[str, Feed]] = []
        first_feeds = 3 if self.chain.encoder else 2
        generator.listener = lambda name, feed: fed.append((name, feed))

        prompt, given = self.prompter.with_given_steps(prompt)
        decoding = generator.start(prompt)
        tokens, logits = [], [workload.kept_logits(decoding)]
        for step in range(len(given) or self.prompter.steps):
            tokens.append(given[step] if given else _best(decoding, ends))
            del fed[first_feeds:]  # so that only the last step's feed stays beside those
            decoding.step(tokens[-1])
            logits.append(workload.kept_logits(decoding))

        if number < _RECORDED_BATCHES:
            is_padded = len({len(row) for row in prompt.rows}) > 1
            for name, feed in fed:
                self.recorded[name].append(RecordedFeed("a step of generation", feed, is_padded))
        steps = np.repeat(np.arange(len(logits)), [len(rows) for rows in logits])
        return Transcript(prompt, np.array(tokens), steps), {LOGITS: np.concatenate(logits)}

    def _later(self, runs: Sequence[Outputs]) -> list[Outputs]:
        """The logits of the steps after the first."""
        pairs = zip(self.transcripts, runs, strict=True)
        return [{LOGITS: run[LOGITS][transcript.steps > 0]} for transcript, run in pairs]

    def _has_right_shapes(self, runs: Sequence[Outputs]) -> bool:
        return [run[LOGITS].shape for run in runs] == [run[LOGITS].shape for run in self.expected]

    def _agreement(self, runs: Sequence[Outputs], tolerance: Tolerance | None) -> Agreement:
        """With a tolerance, a step that is out of it counts as different too."""
        kl, is_equal, different_steps = [], [], []
        for transcript, expected, actual in zip(self.transcripts, self.expected, runs, strict=True):
            want, got, steps = expected[LOGITS], actual[LOGITS], transcript.steps
            kl.append(divergences(want, got))
            is_equal.append(want.argmax(-1) == got.argmax(-1))
            different_steps += steps[~is_equal[-1]].tolist()
            if tolerance is None:
                continue
            for step in range(len(transcript.tokens) + 1):
                if not compare(want[steps == step], got[steps == step], tolerance).passed:
                    different_steps.append(step)
        pooled = np.concatenate(kl)
        equal_share = float(np.concatenate(is_equal).mean())
        return Agreement(len(pooled), float(pooled.mean()), equal_share, min(different_steps, default=None))


def continued(generator: Generator, prompt: Prompt, count: int, ends: Sequence[int]) -> Prompt:
    """The prompt with the tokens that follow it."""
    decoding = generator.start(prompt)
    rows = [list(row) for row in prompt.rows]
    for step in range(count):
        if step:
            decoding.step([row[-1] for row in rows])
        for row, token in zip(rows, _best(decoding, ends).tolist(), strict=True):
            row.append(token)
    return replace(prompt, rows=rows)


def _best(decoding: Decoding, ends: Sequence[int]) -> Array:
    """The likeliest token of each row, but never one that ends the text, after which an output means nothing."""
    scores = np.array([row[-1] for row in decoding.logits], np.float32)
    scores[:, [token for token in ends if 0 <= token < scores.shape[1]]] = -np.inf
    return np.asarray(scores.argmax(-1))
