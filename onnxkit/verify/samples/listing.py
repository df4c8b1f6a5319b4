"""Finds the data files in a folder, among notes, labels and transcripts."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from onnxkit.io.tree import Tree

TEXT, SOUND = (".txt", ".jsonl"), (".wav",)
_ARRAYS = (".npz", ".npy")


def files_of_one_kind(path: Path, kinds: Sequence[Collection[str]]) -> list[Path]:
    """The file itself, or the folder's files of the first kind that it holds. A kind is some extensions.

    Pictures and sound count at any depth, since data sets sort them by class or speaker. Arrays and text in subfolders
    are often another split, and count only if none lie at the top.
    """
    if not os.path.isdir(path):  # noqa: PTH112 (`is_dir` raises on a name that is too long)
        return _first_kind([path], kinds)
    everywhere = Tree.at(path, is_complete=False).files
    at_top = _first_kind([file for file in everywhere if len(file.parts) == 1], kinds)
    found = _first_kind(everywhere, kinds)
    if at_top:
        suffix = at_top[0].suffix.lower()
        is_labels = suffix in TEXT and found[0].suffix.lower() not in TEXT and len(found) > len(at_top)
        if suffix not in (*TEXT, *_ARRAYS):
            found = _first_kind(everywhere, [kind for kind in kinds if suffix in kind])
        elif not is_labels:
            found = at_top
    # Reading a dangling link names it, which says more than that the folder holds no data.
    return [path / file for file in found] or _first_kind(dangling_links(path), kinds)


def dangling_links(folder: Path) -> list[Path]:
    links = (folder / link for link in Tree.at(folder, is_complete=False).links)
    return [link for link in links if not link.exists()]


def _first_kind(files: Sequence[Path], kinds: Sequence[Collection[str]]) -> list[Path]:
    for kind in kinds:
        if found := [file for file in files if file.suffix.lower() in kind]:
            return found
    return []
