"""Reads recordings, and turns them into what speech models take."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from onnxkit.errors import OptionError, require_extra
from onnxkit.graph.tensors import Array

_LINEAR_HERTZ, _HERTZ_PER_MEL, _MELS_PER_LOG = 1000.0, 200 / 3, 27 / np.log(6.4)
"""Slaney's mel scale, which is linear at first and logarithmic above."""
_DYNAMIC_RANGE = 8
_VOWELS = ((730, 1090, 2440), (270, 2290, 3010), (300, 870, 2240), (530, 1840, 2480))
"""Formants, in hertz."""


def read_sound(path: Path, rate: int, longest: int) -> Array:
    """The first samples, in one channel and at this rate."""
    require_extra("audio", "reading sound", "soundfile", "soxr")
    import soundfile
    import soxr

    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as sound:
            own_rate = sound.samplerate
            samples = sound.read(-(-longest * own_rate // rate), "float32", always_2d=True).mean(1)
    except (OSError, soundfile.LibsndfileError) as error:
        raise OptionError(f"cannot read {path}: {getattr(error, 'error_string', None) or error}") from error
    if not samples.size:
        raise OptionError(f"{path} holds no sound")
    return np.asarray(soxr.resample(samples, own_rate, rate))[:longest]


def built_in_sound(seed: int, rate: int) -> Array:
    """A few seconds of spoken vowels."""
    rng, time = np.random.default_rng(seed), np.arange(rate // 3) / rate
    syllables = []
    for _ in range(6 + seed % 4):
        pitches = rng.uniform(90, 220) * np.arange(1, 25)[:, None]
        gains = (1 / (1 + ((pitches - _VOWELS[rng.integers(len(_VOWELS))]) / 90) ** 2)).sum(1, keepdims=True)
        syllables.append((gains * np.sin(2 * np.pi * pitches * time * (1 - time / 4))).sum(0) * np.hanning(len(time)))
    samples = np.concatenate(syllables)
    return np.asarray(0.5 * samples / np.abs(samples).max() + rng.normal(0, 0.002, len(samples)), np.float32)


def log_mel(samples: Array, rate: int, bands: int, frames: int, window: int, hop: int) -> Array:
    """Whisper's spectrogram, as [bands, frames]. Silence fills what the samples do not."""
    padded = np.pad(np.pad(samples, (0, max(0, frames * hop - len(samples))))[: frames * hop], window // 2, "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, window)[::hop][:frames]
    power = np.abs(np.fft.rfft(windows * np.hanning(window + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(_mel_filters(rate, bands, window) @ power.T, 1e-10))
    return np.asarray((np.maximum(levels, levels.max() - _DYNAMIC_RANGE) + 4) / 4, np.float32)


def _mel_filters(rate: int, bands: int, window: int) -> Array:
    """Triangles of equal area."""
    knee = _LINEAR_HERTZ / _HERTZ_PER_MEL
    mels = np.linspace(0, knee + np.log(rate / 2 / _LINEAR_HERTZ) * _MELS_PER_LOG, bands + 2)
    corners = np.where(mels < knee, mels * _HERTZ_PER_MEL, _LINEAR_HERTZ * np.exp((mels - knee) / _MELS_PER_LOG))
    bins, triples = np.fft.rfftfreq(window, 1 / rate), np.lib.stride_tricks.sliding_window_view(corners, 3)
    return np.stack([np.interp(bins, it, [0, 2 / (it[2] - it[0]), 0]) for it in triples])
