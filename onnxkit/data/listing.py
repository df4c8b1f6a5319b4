"""Finds the data files in a folder, among notes, labels and transcripts."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from onnxkit.io.tree import Tree

TEXT = (".txt", ".jsonl")
PAIRS = (".tsv",)
SOUND = (".wav",)
IMAGES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm")
_KINDS: Sequence[Sequence[str]] = ((".npz",), (".npy",), SOUND, IMAGES, TEXT, PAIRS)
"""A folder gives the first kind that it holds, so that notes and transcripts beside the data are left out."""

# The methods of Path raise on a name that is too long, and a word of `--feed` need not be a path at all.
is_file = os.path.isfile
is_folder = os.path.isdir


def data_in(path: Path) -> list[Path]:
    """The file itself if it is data, or else the folder's test cases, or else its files of one kind."""
    if not is_folder(path):
        return _first_kind([path])
    cases = [folder for folder in (path, *path.glob("*")) if is_file(folder / "input_0.pb")]
    if cases:
        return sorted(cases, key=lambda case: (len(case.name), case.name))
    if files := _files_of_one_kind(path):
        return [path / file for file in files]
    # Reading a dangling link names it, which says more than that the folder holds no data.
    return _first_kind(dangling_links(path))


def dangling_links(folder: Path) -> list[Path]:
    links = (folder / link for link in Tree.at(folder, is_complete=False).links)
    return [link for link in links if not link.exists()]


def is_data_name(path: Path, like: Path) -> bool:
    """Whether the name is that of data of the same kind as another file, or another test case."""
    if is_folder(like):
        return path.name.startswith(("test_data_set", "input_"))
    return path.suffix.lower() in _kind_of(like)


def _files_of_one_kind(folder: Path) -> list[Path]:
    """The folder's data files, relative to it.

    Pictures and sound count at any depth, since data sets sort them by class or speaker. Arrays and text in subfolders
    are often another split, and count only if none lie at the top.
    """
    everywhere = Tree.at(folder, is_complete=False).files
    at_any_depth = _first_kind(everywhere)
    at_top = _first_kind([file for file in everywhere if len(file.parts) == 1])
    if not at_top:
        return at_any_depth
    kind = _kind_of(at_top[0])
    if kind in (SOUND, IMAGES):
        return [file for file in everywhere if file.suffix.lower() in kind]
    # A few lists or arrays beside many files of another kind are their labels.
    below = _first_kind([file for file in everywhere if len(file.parts) > 1])
    if kind == (".npz",) or len(below) <= len(at_top):
        return at_top
    kind_below = _kind_of(below[0])
    top_holds_labels = kind_below in (SOUND, IMAGES) or (kind in (TEXT, PAIRS) and kind_below != kind)
    return below if top_holds_labels else at_top


def _kind_of(file: Path) -> Sequence[str]:
    return next(kind for kind in _KINDS if file.suffix.lower() in kind)


def _first_kind(files: Sequence[Path]) -> list[Path]:
    for kind in _KINDS:
        if found := [file for file in files if file.suffix.lower() in kind]:
            return found
    return []
