"""The user's text and sound files, as feeds for a given model."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, groupby, islice
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxkit.data import sound, text
from onnxkit.data.feeds import NamedFeed
from onnxkit.data.listing import PAIRS, SOUND, TEXT
from onnxkit.data.passages import Pair, Passage, read_passages
from onnxkit.data.roles import Role, fixed_size, padded, role_of, typed
from onnxkit.engines.session import Feed
from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.graph.tensors import Array
from onnxkit.io.companions import Companions
from onnxkit.shapes.bounds import Bounds

LONGEST_PASSAGE = 256
"""In tokens."""
_LONGEST_SOUND = 30
"""In seconds."""
_LARGEST_BATCH = 8
_MOST_FOR_A_QUERY = 32
_FEWEST_BATCHES = 4
_BUILT_IN_RECORDINGS = 4
_DEFAULT_RATE = 16000
_DERIVED_ROLES = (Role.MASK, Role.SEGMENTS, Role.POSITIONS)
"""The roles of the inputs that follow from the text or the sound."""


@dataclass(frozen=True)
class Samples:
    """Text or sound files. Without any, a few built-in passages or recordings stand in."""

    files: Sequence[Path] = ()
    tokenizer: Path | None = None
    companions: Companions = Companions()  # noqa: RUF009 (it is frozen)
    holds_out: bool = False
    """Whether a pass is going to learn from them, so that only some are left to judge it."""

    def beside(self, model: Path | None) -> Samples:
        """The same samples, with the tokenizer and the settings that came with that model."""
        companions = Companions.of(model)
        return replace(self, tokenizer=self.tokenizer or companions.find(text.TOKENIZER), companions=companions)

    def __bool__(self) -> bool:
        return bool(self.files or self.tokenizer)

    @property
    def can_tokenize(self) -> bool:
        return self.tokenizer is not None and importlib.util.find_spec("tokenizers") is not None

    @cached_property
    def _tokenizer(self) -> text.Tokenizer:
        if self.tokenizer is None:
            raise OptionError(
                f"text needs a tokenizer: there is no {text.TOKENIZER} beside the model, so pass --tokenizer"
            )
        return text.Tokenizer(self.tokenizer)

    @cached_property
    def _passages(self) -> list[Passage]:
        return [passage for path in self._files((*TEXT, *PAIRS), "text") for passage in read_passages(path)]

    def tokens(self, longest: int, keeps_end: bool = False) -> list[list[int]]:
        """The token ids of each passage, cut to at most `longest`."""
        encoded = (self._tokenizer.encode(passage, longest, keeps_end) for passage in self._passages or text.BUILT_IN)
        return [ids for ids in encoded if ids]

    def rows_for(self, model: ir.Model) -> list[Array]:
        """Each sample as one row of the input that holds the model's text or sound."""
        main = main_input(model)
        if main is None:
            names = ", ".join(repr(value.name) for value in walk.required_inputs(model))
            raise OptionError(f"text and sound cannot fill the inputs {names}; give arrays in .npz files")
        if role_of(main) is Role.TOKENS:
            return [np.array(ids) for ids in self.tokens(self._longest(main), keeps_end=True)]
        rate = self.companions.number("sampling_rate") or _DEFAULT_RATE
        return [self._audio_features(main, recording, rate) for recording in self._recordings(rate)]

    def feed_of(self, model: ir.Model, rows: Sequence[Array], segments: Sequence[Array] = ()) -> Feed:
        """A feed that holds these rows from `rows_for`, as a batch that is padded on the right."""
        main = main_input(model)
        assert main is not None
        if rows[0].ndim > 1:  # spectrograms, which all have one length
            batch = np.stack(rows)
            mask = np.ones((len(rows), batch.shape[-1]), bool)
        else:
            batch, mask = padded(rows, self._padding_of(main), fixed_size(main, 1))
        by_role = {
            role_of(main): batch,
            Role.MASK: mask,
            Role.SEGMENTS: padded(segments, 0, mask.shape[1])[0] if segments else np.zeros_like(mask),
            Role.POSITIONS: np.indices(mask.shape)[1],
        }
        return {value.name or "": typed(value, by_role[role_of(value)]) for value in walk.required_inputs(model)}

    def feeds_for(self, model: ir.Model) -> list[NamedFeed]:
        """All samples as feeds. They share a batch only if the model takes a mask, or has a fixed batch size."""
        if (bounds := Bounds.of(model)) is not None:
            feeds = self.feeds_for(bounds.unbounded(model))
            return [NamedFeed(feed.name, bounds.padded(bounds.shortened(feed))) for feed in feeds]
        main = main_input(model)
        pairs = self._pairs if main is not None and role_of(main) is Role.TOKENS else []
        if main is not None and pairs:
            encoded = [self._tokenizer.encode_pair(pair, self._longest(main)) for pair in pairs]
            rows, segments = ([np.array(numbers) for numbers in side] for side in zip(*encoded, strict=True))
        else:
            rows, segments = self.rows_for(model), []
        return [
            NamedFeed(
                f"the batch from sample {batch[0] + 1}",
                self.feed_of(model, [rows[at] for at in batch], [segments[at] for at in batch if segments]),
            )
            for batch in _batches(walk.required_inputs(model), len(rows), [pair.first for pair in pairs])
        ]

    @property
    def _pairs(self) -> list[Pair]:
        pairs = [passage for passage in self._passages if isinstance(passage, Pair)]
        if pairs and len(pairs) < len(self._passages):
            raise OptionError("the text holds both pairs and single passages, and a model takes only one kind")
        return pairs

    def _longest(self, tokens: ir.Value) -> int:
        return fixed_size(tokens, 1) or min(LONGEST_PASSAGE, self.companions.context_length or LONGEST_PASSAGE)

    def _files(self, suffixes: Sequence[str], kind: str) -> Sequence[Path]:
        """The files, which must all be of this kind."""
        for path in self.files:
            if path.suffix.lower() not in suffixes:
                raise OptionError(f"the model takes {kind}, in {' or '.join(suffixes)} files, and not {path}")
        return self.files

    def _padding_of(self, value: ir.Value) -> int:
        if role_of(value) is not Role.TOKENS:
            return 0
        return max(self.companions.number("pad_token_id") or 0, 0)  # -1 stands for none

    def _recordings(self, rate: int) -> list[Array]:
        if not self.files:
            return [sound.built_in_sound(seed, rate) for seed in range(_BUILT_IN_RECORDINGS)]
        return [sound.read_sound(path, rate, _LONGEST_SOUND * rate) for path in self._files(SOUND, "sound")]

    def _audio_features(self, value: ir.Value, recording: Array, rate: int) -> Array:
        """The recording as the input takes it: a waveform, or Whisper's spectrogram."""
        settings = self.companions.feature_extractor
        if len(value.shape or ()) == 2:
            waveform = recording[: fixed_size(value, 1)]
            if settings.get("do_normalize"):
                waveform = (waveform - waveform.mean()) / np.sqrt(waveform.var() + 1e-7)
            return waveform
        extractor = str(settings.get("feature_extractor_type", "Whisper"))
        if "Whisper" not in extractor:
            raise OptionError(
                f"only Whisper's spectrogram is built in, and not that of {extractor}; give arrays in .npz files"
            )
        number = self.companions.number
        bands = fixed_size(value, 1) or number("num_mel_bins", "feature_size") or 80
        frames = fixed_size(value, 2) or number("nb_max_frames") or 2 * (number("max_source_positions") or 1500)
        return sound.log_mel(recording, rate, bands, frames, number("n_fft") or 400, number("hop_length") or 160)


def _batches(inputs: Sequence[ir.Value], count: int, queries: Sequence[str]) -> list[list[int]]:
    """The numbers of the samples in each batch. The documents of one query are ranked together."""
    numbers = list(range(count))
    if (size := fixed_size(inputs[0], 0)) is not None:
        return _chunks([*numbers, *islice(cycle(numbers), -count % size)], size)
    if Role.MASK not in map(role_of, inputs):
        return _chunks(numbers, 1)
    by_query = [list(group) for _, group in groupby(range(len(queries)), queries.__getitem__)]
    if 0 < 2 * len(by_query) <= count:
        return [batch for group in by_query for batch in _chunks(group, _MOST_FOR_A_QUERY)]
    return _chunks(numbers, min(_LARGEST_BATCH, max(2, count // _FEWEST_BATCHES)))


def _chunks(numbers: list[int], size: int) -> list[list[int]]:
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]


def main_input(model: ir.Model) -> ir.Value | None:
    """The input that holds the text or the sound, if all other inputs follow from it."""
    sizes = [size.name for size in bounds.sizes] if (bounds := Bounds.of(model)) else []
    inputs = (value for value in walk.required_inputs(model) if value.name not in sizes)
    primary = [value for value in inputs if role_of(value) not in _DERIVED_ROLES]
    if len(primary) == 1 and role_of(primary[0]) in (Role.TOKENS, Role.SOUND):
        return primary[0]
    return None


def has_real_data(samples: Samples, model: ir.Model) -> bool:
    """Whether the user gave files, or the model takes text and the built-in passages can be tokenised."""
    main = main_input(model)
    takes_text = main is not None and role_of(main) is Role.TOKENS
    return bool(samples.files) or (takes_text and samples.can_tokenize)
