"""Reads the words of `--feed`."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from onnxkit.errors import OptionError
from onnxkit.io.load import PathLike
from onnxkit.verify.feeds import FeedSpec

FeedSource: TypeAlias = FeedSpec | PathLike

_SIZES = re.compile(r"\d+(,\d+)*,?|")


def read_feeds(sources: FeedSource | Iterable[FeedSource]) -> list[FeedSpec]:
    """A mapping or an .npz file is one feed. `NAME:FILE.npy` and `NAME:2,77` apply to every feed."""
    feeds: list[FeedSpec] = []
    common: dict[str, Any] = {}
    for source in [sources] if isinstance(sources, (str, os.PathLike, Mapping)) else sources:
        if isinstance(source, Mapping):
            feeds.append(source)
        elif (word := os.fspath(source)).lower().endswith(".npz"):
            feeds.append(read_arrays(Path(word)))
        else:
            common.update([_named_part(word)])
    return [{**feed, **common} for feed in feeds] or ([common] * 2 if common else [])


def _named_part(word: str) -> tuple[str, Any]:
    name, colon, rest = word.rpartition(":")
    if colon and _SIZES.fullmatch(rest):
        return name, tuple(int(size) for size in rest.split(",") if size)
    if not colon or not word.lower().endswith(".npy"):
        raise OptionError(f"a feed is FILE.npz, NAME:FILE.npy or NAME:2,77, not {word!r}")
    # Both a name and a path may hold colons.
    cuts = (match.start() for match in re.finditer(":", word))
    cut = next((cut for cut in cuts if Path(word[cut + 1 :]).is_file()), len(name))
    return word[:cut], read_arrays(Path(word[cut + 1 :]))


def read_arrays(path: Path) -> Any:
    """The array in an .npy file, or those in an .npz file by name."""
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray) == (path.suffix.lower() == ".npz"):
            raise ValueError("its contents do not match its extension")
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise OptionError(f"cannot read the feed {path}: {getattr(error, 'strerror', None) or error}") from error
