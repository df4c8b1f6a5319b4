"""Reads the words of `--feed`."""

from __future__ import annotations

import lzma
import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from onnxkit.errors import OptionError
from onnxkit.io.load import LFS_POINTER, PathLike
from onnxkit.verify.feeds.maker import FeedSpec, NamedFeed
from onnxkit.verify.samples.listing import SOUND, TEXT, files_of_one_kind

FeedSource: TypeAlias = FeedSpec | PathLike

_SIZES = re.compile(r"( *\d+ *(, *\d+ *)*,? *)?")
_UNREADABLE = (
    *(OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, RuntimeError),
    *(SyntaxError, TypeError, tokenize.TokenError, OverflowError, MemoryError),  # from a damaged header
)


def read_feeds(sources: FeedSource | Iterable[FeedSource]) -> list[FeedSpec]:
    """A mapping or an .npz file is a feed, and a folder holds some. `NAME:FILE.npy` and `NAME:2,77` apply to all.

    Text and sound are left for `Samples`.
    """
    feeds: list[FeedSpec] = []
    common: dict[str, Any] = {}
    for source in [sources] if isinstance(sources, (str, os.PathLike, Mapping)) else sources:
        if isinstance(source, Mapping):
            feeds.append(source)
        elif _holds_feeds(word := os.fspath(source)):
            feeds += (NamedFeed(str(it), read_arrays(it)) for it in data_files(Path(word)) if not is_sample(it))
        else:
            common.update([_named_part(word)])
    return [{**feed, **common} for feed in feeds] or ([common] * 2 if common else [])


def _named_part(word: str) -> tuple[str, Any]:
    name, colon, rest = word.rpartition(":")
    if colon and _SIZES.fullmatch(rest):
        return name, tuple(int(size) for size in rest.split(",") if size.strip())
    if not _names_a_file(word):
        raise OptionError(
            f"a feed is FILE.npz, .txt, .jsonl or .wav, a folder of them, NAME:FILE.npy or NAME:2,77, not {word!r}"
        )
    name, path = _named_file(word)
    return name, read_arrays(path)


def feed_paths(sources: Iterable[FeedSource]) -> list[Path]:
    """The files that these feeds name."""
    words = [os.fspath(source) for source in sources if not isinstance(source, Mapping)]
    whole = [path for word in words if _holds_feeds(word) for path in data_files(Path(word))]
    return [*whole, *(_named_file(word)[1] for word in words if _names_a_file(word) and not _holds_feeds(word))]


def data_files(path: Path) -> list[Path]:
    """The file itself, or those in the folder. Notes and transcripts beside arrays or sound are no data."""
    if not (found := files_of_one_kind(path, ((".npz",), SOUND, TEXT))):
        raise OptionError(
            f"data is an .npz, .txt, .jsonl or .wav file or a folder that holds some, and {path} is neither"
        )
    return found


def is_sample(path: Path) -> bool:
    return path.suffix.lower() in (*TEXT, *SOUND)


def _holds_feeds(word: str) -> bool:
    return word.lower().endswith((".npz", *TEXT, *SOUND)) or os.path.isdir(word)  # noqa: PTH112


def _names_a_file(word: str) -> bool:
    return ":" in word and word.lower().endswith(".npy")


def _named_file(word: str) -> tuple[str, Path]:
    """Both a name and a path may hold colons. `Path.is_file` would raise on a name that is too long."""
    cuts = (match.start() for match in re.finditer(":", word))
    cut = next((cut for cut in cuts if os.path.isfile(word[cut + 1 :])), word.rindex(":"))  # noqa: PTH113
    return word[:cut], Path(word[cut + 1 :])


def read_arrays(path: Path) -> Any:
    """The array in an .npy file, or those in an .npz file by name."""
    try:
        _require_numpy_format(path)
        if path.suffix.lower() != ".npz":
            return np.load(path, allow_pickle=False)
        with np.load(path, allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in archive.files if not is_resource_fork(Path(name))}
        for name in (name for name, array in arrays.items() if not isinstance(array, np.ndarray)):
            raise ValueError(f"its member {name!r} is not an array")
        return arrays
    except _UNREADABLE as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if "allow_pickle" in cause:
            cause = "it holds Python objects or is damaged; save plain arrays of numbers or strings"
        raise OptionError(f"cannot read the feed {path}: {cause}") from error


def is_resource_fork(path: Path) -> bool:
    """macOS puts a `._NAME` beside each file that it copies to an archive or a foreign disk."""
    return path.name.startswith("._")


def _require_numpy_format(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise ValueError("it is not a regular file")
    with path.open("rb") as file:
        head = file.read(len(LFS_POINTER))
    if head == LFS_POINTER:
        raise ValueError("it is a Git LFS pointer; fetch it with `git lfs pull`")
    if not head.startswith(b"PK" if path.suffix.lower() == ".npz" else np.lib.format.MAGIC_PREFIX):
        raise ValueError(f"it is not in numpy's {path.suffix} format" if head else "it is empty")
