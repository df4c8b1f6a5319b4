"""Reads recordings, and turns them into what speech models take."""

from __future__ import annotations

import math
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
    """The start of a recording, in mono, at this rate, and with at most `longest` samples."""
    require_extra("audio", "reading sound", "soundfile", "soxr")
    import soundfile
    import soxr

    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as sound:
            own_rate = sound.samplerate
            frames = math.ceil(longest * own_rate / rate)
            samples = sound.read(frames, "float32", always_2d=True).mean(1)
    except (OSError, soundfile.LibsndfileError) as error:
        raise OptionError(f"cannot read {path}: {getattr(error, 'error_string', None) or error}") from error
    if not samples.size:
        raise OptionError(f"{path} holds no sound")
    return np.asarray(soxr.resample(samples, own_rate, rate))[:longest]


def built_in_sound(seed: int, rate: int) -> Array:
    """A few seconds of spoken vowels."""
    rng = np.random.default_rng(seed)
    time = np.arange(rate // 3) / rate
    syllables = []
    for _ in range(6 + seed % 4):
        harmonics = rng.uniform(90, 220) * np.arange(1, 25)[:, None]
        formants = _VOWELS[rng.integers(len(_VOWELS))]
        gains = (1 / (1 + ((harmonics - formants) / 90) ** 2)).sum(1, keepdims=True)
        falling_tones = np.sin(2 * np.pi * harmonics * time * (1 - time / 4))
        syllables.append((gains * falling_tones).sum(0) * np.hanning(len(time)))
    samples = np.concatenate(syllables)
    return np.asarray(0.5 * samples / np.abs(samples).max() + rng.normal(0, 0.002, len(samples)), np.float32)


def log_mel(samples: Array, rate: int, bands: int, frames: int, window: int, hop: int) -> Array:
    """Whisper's spectrogram, as [bands, frames]. Silence fills what the samples do not."""
    length = frames * hop
    clip = np.pad(samples, (0, max(0, length - len(samples))))[:length]
    padded = np.pad(clip, window // 2, "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, window)[::hop][:frames]
    power = np.abs(np.fft.rfft(windows * np.hanning(window + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(_mel_filters(rate, bands, window) @ power.T, 1e-10))
    return np.asarray((np.maximum(levels, levels.max() - _DYNAMIC_RANGE) + 4) / 4, np.float32)


def _mel_filters(rate: int, bands: int, window: int) -> Array:
    """The mel filter bank, as [bands, frequencies]. Its filters are triangles of equal area."""
    knee = _LINEAR_HERTZ / _HERTZ_PER_MEL
    mels = np.linspace(0, knee + np.log(rate / 2 / _LINEAR_HERTZ) * _MELS_PER_LOG, bands + 2)
    corners = np.where(mels < knee, mels * _HERTZ_PER_MEL, _LINEAR_HERTZ * np.exp((mels - knee) / _MELS_PER_LOG))
    frequencies = np.fft.rfftfreq(window, 1 / rate)
    filters = []
    for low, peak, high in np.lib.stride_tricks.sliding_window_view(corners, 3):
        filters.append(np.interp(frequencies, [low, peak, high], [0, 2 / (high - low), 0]))
    return np.stack(filters)
