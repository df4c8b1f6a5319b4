"""What a chain is asked to continue."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import cycle, islice

import numpy as np

from onnxkit.data.roles import Role, fixed_size, role_of
from onnxkit.data.samples import LONGEST_PASSAGE, Samples, main_input
from onnxkit.graph.tensors import Array
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedMaker
from onnxkit.workloads.decode.decoding import Prompt
from onnxkit.workloads.decode.wiring import ModelChain, context_of, input_for, logits_of

STEPS = 8
"""How many steps follow the first."""
HELD_OUT_EVERY = 4
_ROWS = 3
_MOST_GIVEN_STEPS = 24
_MADE_UP_LENGTHS = (12, 5, 9, 14)


class Prompter:
    def __init__(self, chain: ModelChain, models: Mapping[str, Executable], samples: Samples) -> None:
        self._samples, self._decoder = samples, models[chain.first].model
        self._encoder = models[chain.encoder].model if chain.encoder else None
        main = main_input(self._encoder) if self._encoder else input_for(self._decoder, Role.TOKENS)
        lacks_own_data = main is None or (role_of(main) is Role.TOKENS and not samples.can_tokenize)
        self.is_made_up = lacks_own_data and not samples.files
        self._has_unknown_encoder = self._encoder is not None and main is None and self.is_made_up
        self.context = context_of(self._decoder)
        self._fixed_rows: int | None = None
        for name in chain.names:
            value = main_input(models[name].model) or input_for(models[name].model, Role.TOKENS)
            if value is not None:
                self._fixed_rows = self._fixed_rows or fixed_size(value, 0) or None

    def prompts(self, most: int | None = None) -> list[Prompt]:
        """One row alone, and then batches whose rows differ in length, if the models take those."""
        if self._encoder is not None and self._has_unknown_encoder:
            feeds = [next(FeedMaker(self._encoder).candidates(index, {})) for index in (2, 0)]
            return [Prompt([self._start] * len(next(iter(feed.values()))), feed) for feed in feeds]
        rows = self._rows[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY] if self.is_held_out else self._rows
        if self._samples.holds_out:  # rows of a like length waste less on padding
            most_rows = None if most is None else (most - 1) * (self._fixed_rows or _ROWS) + 1
            rows = sorted(rows[:most_rows], key=len)
        return [self._prompt(batch) for batch in islice(self._batches(rows), most)]

    def for_calibration(self, batch: int) -> list[Prompt]:
        """The prompts that are not held out. The first has rows of unlike lengths, so that padding is met."""
        if self._has_unknown_encoder:
            return self.prompts()
        rows = self._in_whole_batches(self._own_rows)
        first_count, count = self._fixed_rows or max(batch, 2), self._fixed_rows or batch
        rest = sorted(rows[first_count:], key=len)
        batches = [rows[:first_count], *(rest[start : start + count] for start in range(0, len(rest), count))]
        return [self._prompt(batch_rows) for batch_rows in batches]

    def filling_the_context(self) -> Prompt | None:
        """For a static decoder alone, the calibration data joined into the longest prompt that it has room for."""
        if self._encoder is not None or self._longest is None:
            return None
        return self._prompt([np.resize(np.concatenate(self._own_rows), self._longest)] * (self._fixed_rows or 1))

    def with_given_steps(self, prompt: Prompt) -> tuple[Prompt, list[Array]]:
        """The start of the prompt, and the tokens that are left for the steps, if a budget judges a static decoder.

        That gives no logits within a prompt, and a model's own continuation is easier to predict than real text.
        """
        if self._encoder is not None or self.context is None or not self.is_held_out:
            return prompt, []
        lengths = [len(row) for row in prompt.rows]
        for count in range(min(_MOST_GIVEN_STEPS, min(lengths) // 2), self.steps - 1, -1):
            if count and math.ceil((max(lengths) - count) / self._chunk) * self._chunk + count <= self.context:
                return Prompt([row[:-count] for row in prompt.rows]), [
                    *np.array([row[-count:] for row in prompt.rows]).T
                ]
        return prompt, []

    @property
    def _chunk(self) -> int:
        tokens = input_for(self._decoder, Role.TOKENS)
        return (None if tokens is None else fixed_size(tokens, 1)) or 1

    @property
    def _own_rows(self) -> list[Array]:
        return [row for number, row in enumerate(self._rows, 1) if number % HELD_OUT_EVERY or not self.is_held_out]

    def _in_whole_batches(self, rows: list[Array]) -> list[Array]:
        """The rows, with the first repeated until a model with a fixed batch can take them all."""
        missing = -len(rows) % (self._fixed_rows or 1)
        return [*rows, *islice(cycle(rows), missing)]

    @property
    def is_held_out(self) -> bool:
        return self._samples.holds_out and bool(self._samples.files) and len(self._rows) >= HELD_OUT_EVERY

    @cached_property
    def _rows(self) -> list[Array]:
        if self.is_made_up:
            logits = logits_of(self._decoder)
            declared = fixed_size(logits, -1) if logits and logits.shape else None
            vocabulary = declared or self._samples.companions.number("vocab_size") or 2
            return [np.random.default_rng(length).integers(vocabulary, size=length) for length in _MADE_UP_LENGTHS]
        if self._encoder is not None:
            return self._samples.rows_for(self._encoder)
        room = (self._samples.companions.context_length or 2 * LONGEST_PASSAGE) - STEPS
        return [*map(np.array, self._samples.tokens(max(1, min(room, LONGEST_PASSAGE))))]

    def _batches(self, rows: list[Array]) -> Iterator[list[Array]]:
        count = self._fixed_rows or _ROWS
        if self._fixed_rows is None:
            yield rows[:1]
            first = rows[0]
            shorter = first[: max(1, len(first) // 2)] if first.ndim == 1 else first
            rows = rows[1:] or [first, shorter]
        rows = self._in_whole_batches(rows)
        yield from (rows[start : start + count] for start in range(0, len(rows), count))

    def _prompt(self, rows: Sequence[Array]) -> Prompt:
        if rows[0].ndim == 1 and input_for(self._encoder or self._decoder, Role.MASK) is None:
            rows = [row[: min(map(len, rows))] for row in rows]
        if self._encoder is None:
            return Prompt([row[: self._longest].tolist() for row in rows])
        return Prompt([self._start] * len(rows), self._samples.feed_of(self._encoder, rows))

    @property
    def _longest(self) -> int | None:
        """For a static decoder, the longest prompt whose chunks leave the cache room for the steps after them."""
        if self.context is None:
            return None
        chunk, room = self._chunk, self.context - self.steps
        return max(1, room if room < chunk else room // chunk * chunk)

    @property
    def steps(self) -> int:
        """How many follow the first."""
        return STEPS if self.context is None else min(STEPS, self.context // 2)

    @property
    def _start(self) -> list[int]:
        return [self._samples.companions.number("decoder_start_token_id", "bos_token_id") or 0]
