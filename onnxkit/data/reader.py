"""Reads the words of `--feed` and `--calibration`, which take the same data."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeAlias

from onnxkit.data.arrays import read_arrays
from onnxkit.data.feeds import FeedSpec, FileFeed, NamedFeed, StackedFeed
from onnxkit.data.listing import PAIRS, SOUND, TEXT, dangling_links, data_in, is_data_name, is_file, is_folder
from onnxkit.data.samples import Samples
from onnxkit.errors import OptionError
from onnxkit.io.load import PathLike

DataSource: TypeAlias = FeedSpec | PathLike
"""A feed, a file, a folder, `NAME:FILE.npy` or `NAME:2,77`."""
DataSources: TypeAlias = DataSource | Iterable[DataSource]

_SIZES = re.compile(r"( *\d+ *(, *\d+ *)*,? *)?")


@dataclass(frozen=True)
class Data:
    """What the user's words name. No file is read before its feeds are asked for."""

    items: Sequence[Path | FeedSpec] = ()
    """Feeds, files of arrays, pictures, and folders in the layout of ONNX's tests."""
    named: Mapping[str, Path | tuple[int, ...]] = field(default_factory=dict)
    """By input, the file or the sizes that it has in every feed."""
    samples: Samples = field(default_factory=Samples)
    """Text and sound."""
    missing: Sequence[Path] = ()
    """The dangling links among the data files."""

    @classmethod
    def of(cls, sources: DataSources | None, tokenizer: Path | None = None, holds_out: bool = False) -> Data:
        """The data in these sources. `holds_out` says that a pass is going to learn from it."""
        items: list[Path | FeedSpec] = []
        named: dict[str, Path | tuple[int, ...]] = {}
        sample_files: list[Path] = []
        missing: list[Path] = []
        for source in _listed(sources):
            if isinstance(source, Mapping):
                items.append(source)
                continue
            if not isinstance(source, (str, os.PathLike)):
                raise OptionError(f"a feed maps input names to arrays, and is not a {type(source).__name__}")
            if (part := _named_part(os.fspath(source))) is not None:
                named.update([part])
                continue
            found = _require_data_in(Path(source))
            missing += _missing_among(found, Path(source))
            if found[0].suffix.lower() in (*TEXT, *PAIRS, *SOUND):
                sample_files += found
            else:
                items += found
        return cls(items, named, Samples(sample_files, tokenizer, holds_out=holds_out), missing)

    def __bool__(self) -> bool:
        """Whether the data holds real values. Sizes alone do not count."""
        return bool(self.items or self.samples.files or self._named_files)

    @property
    def has_feeds(self) -> bool:
        """Whether the data gives arrays, pictures or sizes, as opposed to only text or sound."""
        return bool(self.items or self.named)

    @property
    def files(self) -> list[Path]:
        paths = [item for item in self.items if isinstance(item, Path)]
        return [*paths, *self._named_files, *self.samples.files]

    @property
    def warnings(self) -> list[str]:
        if not self.missing:
            return []
        return [f"left out {len(self.missing)} link(s) to missing data files, such as {self.missing[0]}"]

    def beside(self, model: Path | None) -> Data:
        """The same data, with the tokenizer and the settings that came with that model."""
        return replace(self, samples=self.samples.beside(model))

    def feeds(self) -> list[FeedSpec]:
        """The feeds, without the text and the sound. Some are complete only once `feeds.bind` is given a model."""
        shared = {name: read_arrays(given) if isinstance(given, Path) else given for name, given in self.named.items()}
        if self.items:
            return [_feed_of(item, shared) for item in self.items]
        if self._named_files:
            return [StackedFeed(" and ".join(map(str, self._named_files)), shared)]
        return [shared, shared] if shared else []  # data of these sizes is made up in two ways

    @property
    def _named_files(self) -> list[Path]:
        return [given for given in self.named.values() if isinstance(given, Path)]


def relative_to(folder: Path, word: str) -> str:
    """The same word, for a file that a settings file in this folder names."""
    part = _named_part(word, folder)
    if part is None:
        return str(folder / word)
    name, given = part
    return f"{name}:{given}" if isinstance(given, Path) else word


def _listed(sources: DataSources | None) -> Iterable[object]:
    if sources is None:
        return ()
    if isinstance(sources, (str, Mapping)) or not isinstance(sources, Iterable):
        return [sources]
    return sources


def _named_part(word: str, folder: Path = Path()) -> tuple[str, Path | tuple[int, ...]] | None:
    """The input and its data, if the word is `NAME:2,77` or `NAME:FILE.npy`. Names and paths may both hold colons."""
    name, colon, rest = word.rpartition(":")
    if not colon or is_folder(folder / word) or is_file(folder / word):
        return None
    if _SIZES.fullmatch(rest):
        return name, tuple(int(size) for size in rest.split(",") if size.strip())
    if not word.lower().endswith(".npy"):
        return None
    for separator in re.finditer(":", word):
        path = folder / word[separator.end() :]
        if is_file(path):
            return word[: separator.start()], path
    return name, folder / rest


def _require_data_in(path: Path) -> list[Path]:
    if found := data_in(path):
        return found
    raise OptionError(
        "data is FILE.npz, .npy, .txt, .jsonl, .wav or an image, a folder of those or of test_data_set_* folders, "
        f"NAME:FILE.npy or NAME:2,77, and {path} is neither"
    )


def _missing_among(found: Sequence[Path], source: Path) -> list[Path]:
    """The dangling links in a folder that would have been data of the kind that was found there."""
    if not is_folder(source):
        return []
    return [link for link in dangling_links(source) if is_data_name(link, like=found[0])]


def _feed_of(item: Path | FeedSpec, shared: FeedSpec) -> FeedSpec:
    if not isinstance(item, Path):
        return {**item, **shared}
    if item.suffix.lower() == ".npz":
        return NamedFeed(str(item), read_arrays(item) | shared)
    return FileFeed(item, shared)
