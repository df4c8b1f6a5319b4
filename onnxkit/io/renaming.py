"""Renames several files into place, so that a run that is stopped does not leave them half done."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from onnxkit.io import naming

Rename = tuple[Path, Path]
"""A new file, and the path that it is to take."""


def rename_onward(renames: Sequence[Rename]) -> None:
    """Make renames that are each safe. After the first, an interrupt or a passing error does not stop the rest."""
    try:
        for source, target in renames:
            source.replace(target)
    except BaseException:
        left = [(source, target) for source, target in renames if source.exists()]
        if len(left) < len(renames):
            for source, target in left:
                source.replace(target)
        raise


def rename_all(renames: Sequence[Rename]) -> None:
    """Make all the renames or none: after an interrupt or an error, what was there is put back."""
    begun: list[tuple[Path, Path, Path]] = []
    try:
        for source, target in renames:
            backup = source.with_name(naming.temporary_name())
            begun.append((source, target, backup))
            _set_aside(target, backup)
            source.replace(target)
    except BaseException:
        for step in reversed(begun):
            _undo(*step)
        raise
    for _, _, backup in begun:
        backup.unlink(missing_ok=True)


def _set_aside(target: Path, backup: Path) -> None:
    """A second hard link leaves the file in place until it is replaced."""
    if target.is_symlink() or target.is_dir():
        target.rename(backup)
    elif target.exists():
        try:
            os.link(target, backup)
        except OSError:  # the file system has no hard links
            target.rename(backup)


def _undo(source: Path, target: Path, backup: Path) -> None:
    if os.path.lexists(backup):
        backup.replace(target)
        backup.unlink(missing_ok=True)  # a rename onto another link to the same file does nothing
    elif not os.path.lexists(source):
        target.replace(source)
