"""The user's text and sound files, as feeds for a given model."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxkit.data import sound, text
from onnxkit.data.feeds import NamedFeed
from onnxkit.data.listing import SOUND, TEXT
from onnxkit.data.passages import read_passages
from onnxkit.data.roles import Role, fixed_size, padded, role_of, typed
from onnxkit.engines.session import Feed
from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.graph.tensors import Array
from onnxkit.io.companions import Companions

LONGEST_PASSAGE = 256
"""In tokens."""
_LONGEST_SOUND = 30
"""In seconds."""
_ROWS = 8


@dataclass(frozen=True)
class Samples:
    """Without files, there are a few built-in ones."""

    files: Sequence[Path] = ()
    tokenizer: Path | None = None
    companions: Companions = Companions()  # noqa: RUF009 (it is frozen)
    holds_out: bool = False
    """Whether a pass is going to learn from them, so that only some are left to judge it."""

    def beside(self, model: Path | None) -> Samples:
        """With the tokenizer and the settings that came with that model."""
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

    def tokens(self, longest: int, keeps_end: bool = False) -> list[list[int]]:
        """For each passage."""
        passages = [it for path in self._files(TEXT, "text") for it in read_passages(path)] or [*text.BUILT_IN]
        return [ids for it in passages if (ids := self._tokenizer.encode(it, longest, keeps_end))]

    def rows_for(self, model: ir.Model) -> list[Array]:
        """One for each sample, of the input that holds the model's text or sound."""
        main = main_input(model)
        if main is None:
            names = ", ".join(repr(it.name) for it in walk.required_inputs(model))
            raise OptionError(f"text and sound cannot fill the inputs {names}; give arrays in .npz files")
        if role_of(main) is Role.TOKENS:
            longest = fixed_size(main, 1) or min(LONGEST_PASSAGE, self.companions.context_length or LONGEST_PASSAGE)
            return [*map(np.array, self.tokens(longest, keeps_end=True))]
        rate = self.companions.number("sampling_rate") or 16000
        recordings = [sound.read_sound(path, rate, _LONGEST_SOUND * rate) for path in self._files(SOUND, "sound")]
        return [self._heard(main, it, rate) for it in recordings or [sound.built_in_sound(it, rate) for it in range(4)]]

    def feed_of(self, model: ir.Model, rows: Sequence[Array]) -> Feed:
        """Some of `rows_for`, as a batch that is padded on the right."""
        main = main_input(model)
        assert main is not None
        if rows[0].ndim > 1:
            data, mask = np.stack(rows), np.ones((len(rows), rows[0].shape[-1]), bool)
        else:
            fill = self.companions.number("pad_token_id") if role_of(main) is Role.TOKENS else 0
            data, mask = padded(rows, max(fill or 0, 0), fixed_size(main, 1))
        arrays = {Role.MASK: mask, Role.SEGMENTS: 0 * mask, Role.POSITIONS: np.indices(mask.shape)[1]}
        return {
            it.name or "": typed(it, arrays.get(role_of(it) or Role.TOKENS, data)) for it in walk.required_inputs(model)
        }

    def feeds_for(self, model: ir.Model) -> list[NamedFeed]:
        """In batches, if the model can be told of padding. There are at least four, if there are as many samples."""
        rows, inputs = self.rows_for(model), walk.required_inputs(model)
        fixed, has_mask = fixed_size(inputs[0], 0), Role.MASK in map(role_of, inputs)
        count = fixed or (min(_ROWS, max(2, len(rows) // 4)) if has_mask else 1)
        rows += (rows * count)[: -len(rows) % (fixed or 1)]
        return [
            NamedFeed(f"the batch from sample {start + 1}", self.feed_of(model, rows[start : start + count]))
            for start in range(0, len(rows), count)
        ]

    def _files(self, suffixes: Sequence[str], kind: str) -> Sequence[Path]:
        for path in (path for path in self.files if path.suffix.lower() not in suffixes):
            raise OptionError(f"the model takes {kind}, in {' or '.join(suffixes)} files, and not {path}")
        return self.files

    def _heard(self, value: ir.Value, samples: Array, rate: int) -> Array:
        settings, number = self.companions.feature_extractor, self.companions.number
        if len(value.shape or ()) == 2:
            samples = samples[: fixed_size(value, 1)]
            return (
                (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7) if settings.get("do_normalize") else samples
            )
        if "Whisper" not in (kind := str(settings.get("feature_extractor_type", "Whisper"))):
            raise OptionError(
                f"only Whisper's spectrogram is built in, and not that of {kind}; give arrays in .npz files"
            )
        bands = fixed_size(value, 1) or number("num_mel_bins", "feature_size") or 80
        frames = fixed_size(value, 2) or number("nb_max_frames") or 2 * (number("max_source_positions") or 1500)
        return sound.log_mel(samples, rate, bands, frames, number("n_fft") or 400, number("hop_length") or 160)


def main_input(model: ir.Model) -> ir.Value | None:
    """The one that holds text or sound, if the others follow from it."""
    roles = {value: role_of(value) for value in walk.required_inputs(model)}
    rest = [value for value, role in roles.items() if role not in (Role.MASK, Role.SEGMENTS, Role.POSITIONS)]
    return rest[0] if len(rest) == 1 and roles[rest[0]] in (Role.TOKENS, Role.SOUND) else None


def has_real_data(samples: Samples, model: ir.Model) -> bool:
    """Whether there is text that the model can be given, if only the built-in one."""
    is_text = (main := main_input(model)) is not None and role_of(main) is Role.TOKENS
    return bool(samples.files) or (is_text and samples.can_tokenize)
