"""Models that generate, as a workload: they are fed the original's tokens, and give the logits of each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnxkit.engines.session import Feed, Outputs, RunError, Runtime
from onnxkit.graph.tensors import Array
from onnxkit.io.companions import Companions
from onnxkit.verify.executable import Executable
from onnxkit.verify.workload import Workload
from onnxkit.workloads.decode.decoding import Decoding, Generator, Prompt, generating
from onnxkit.workloads.decode.wiring import ModelChain

LOGITS = "logits"


class Transcript(dict[str, Array]):
    """A prompt, and how the original continued it. As a feed, it holds what a report gives the shapes of."""

    def __init__(self, prompt: Prompt, tokens: Array, steps: Array) -> None:
        longest = max(len(row) for row in prompt.rows)
        super().__init__({**prompt.source, "prompt": np.zeros((len(prompt.rows), longest))})
        self.prompt = prompt
        self.tokens = tokens
        """The tokens that the original chose, as [steps, rows]."""
        self.steps = steps
        """For each row of the logits, the step that gave it."""


class Decode(Workload):
    """Decodes transcripts. It takes their tokens and not its own, so that a near tie does not lead it astray."""

    does_not_run = "the result does not generate"

    def __init__(
        self, chain: ModelChain, models: Mapping[str, Executable], companions: Companions, most_logits: int
    ) -> None:
        """`most_logits` is for how many tokens of each row of a prompt the logits are kept."""
        super().__init__({name: models[name] for name in chain.names})
        self.chain, self._companions, self._most_logits = chain, companions, most_logits

    def each_run(self, cases: Sequence[Feed], runtime: Runtime, optimize: bool = False) -> Iterator[Outputs]:
        with generating(self.chain, self.models, runtime, self._companions, optimize) as generator:
            for index, transcript in enumerate(cases):
                assert isinstance(transcript, Transcript)
                try:
                    yield {LOGITS: np.concatenate(list(self._logits(generator, transcript, has_gap=index % 2 == 0)))}
                except RunError as error:
                    error.feed = index
                    raise
            self.provider = generator.sessions(self.chain.first).provider

    def kept_logits(self, decoding: Decoding) -> Array:
        """The logits of the last step, for tokens that are spread evenly over each row. One alone is the last."""
        rows = []
        for row in decoding.logits:
            picks = np.linspace(0, len(row) - 1, min(len(row), self._most_logits)).astype(int)
            rows.append(row[picks] if len(picks) > 1 else row[-1:])
        return np.concatenate(rows)

    def _logits(self, generator: Generator, transcript: Transcript, has_gap: bool) -> Iterator[Array]:
        decoding = generator.start(transcript.prompt)
        yield self.kept_logits(decoding)
        if has_gap:
            decoding.leave_gap(len(transcript.tokens))
        for tokens in transcript.tokens:
            decoding.step(tokens)
            yield self.kept_logits(decoding)
