"""A model with its data, and the judge of a compressed copy of it, which runs none of onnxkit."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnxruntime

Feed = dict[str, np.ndarray]

JUDGED_COLUMNS = {"yolox": np.s_[..., 4:]}
"""Its scores, which its boxes in pixels would drown."""


@dataclass(frozen=True)
class Verdict:
    size: float
    speed: float
    errors: list[float]
    """Relative L2, of each feed's worst output."""
    same_labels: float


@dataclass(frozen=True)
class Task:
    folder: Path
    """With model.onnx, calibration/*.npz and test/*.npz."""

    @property
    def model(self) -> Path:
        return self.folder / "model.onnx"

    def feeds(self, part: str) -> list[Feed]:
        return [dict(np.load(path)) for path in sorted((self.folder / part).glob("*.npz"))]

    def judged(self, output: np.ndarray) -> np.ndarray:
        return output[JUDGED_COLUMNS.get(self.folder.name, ...)]

    def judge(self, path: Path) -> Verdict:
        session, errors, labels = _session(path), [], []
        for feed, wanted in zip(self.feeds("test"), self._expected, strict=True):
            pairs = list(zip(wanted, self._outputs(session, feed), strict=True))
            errors.append(max(np.linalg.norm(got - want) / np.linalg.norm(want) for want, got in pairs))
            labels.append(np.ravel(pairs[0][0].argmax(-1) == pairs[0][1].argmax(-1)))
        feed = self.feeds("test")[0]
        runs = [lambda it=it: it.run(None, feed) for it in (self._original, session)]
        count = int(np.clip(2 / seconds(runs[0]), 7, 500))
        old, new = np.min([[*map(seconds, runs)] for _ in range(count)], 0)
        return Verdict(_size(path) / _size(self.model), old / new, errors, np.concatenate(labels).mean())

    @cached_property
    def _original(self) -> onnxruntime.InferenceSession:
        return _session(self.model)

    @cached_property
    def _expected(self) -> list[list[np.ndarray]]:
        return [self._outputs(self._original, feed) for feed in self.feeds("test")]

    def _outputs(self, session: onnxruntime.InferenceSession, feed: Feed) -> list[np.ndarray]:
        mask, outputs = feed.get("attention_mask"), map(self.judged, session.run(None, feed))
        return [it[mask != 0] if mask is not None and it.ndim == 3 else it for it in outputs]


def first_feed(folder: Path) -> Feed:
    """Of a task, or of a model of the corpus."""
    return dict(np.load(min([*folder.glob("feed_*.npz"), *folder.glob("test/*.npz")])))


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def written(write: Callable[[Path], object], output: Path) -> str:
    """How long it took. A file that an earlier run left is kept."""
    if not (note := output.with_suffix(".time")).exists():
        note.write_text(f"{seconds(lambda: write(output)):.0f} s")
    return note.read_text()


def _session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it holds a core while the other runs
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _size(path: Path) -> int:
    return sum(it.stat().st_size for it in path.parent.glob(f"{path.name}*"))
