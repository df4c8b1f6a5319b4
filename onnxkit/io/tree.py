"""Lists what a folder holds at any depth, whatever its links do."""

from __future__ import annotations

import heapq
import os
from dataclasses import dataclass, field
from pathlib import Path

from onnxkit.errors import ModelError
from onnxkit.io.naming import real

BOOKKEEPING = (".git", ".cache")
"""What git and the hub's client keep for themselves."""


@dataclass
class Tree:
    """Paths are relative to the root. Each folder is entered once, so links that lead back end there."""

    folders: list[Path] = field(default_factory=list)
    """Parents come first, and the root is `.`."""
    files: list[Path] = field(default_factory=list)
    """Regular files, and links to them."""
    links: dict[Path, Path] = field(default_factory=dict)
    """The links that were not followed, with their targets: dangling ones, and further names of a folder."""

    is_literal: bool = False
    """Whether it lists all that would go with the folder: no link is followed, and bookkeeping counts too."""

    @classmethod
    def at(cls, root: Path, is_complete: bool = True, is_literal: bool = False) -> Tree:
        """A tree that need not be complete lacks what is hidden, and the subfolders that the user may not read."""
        tree = cls(is_literal=is_literal)
        top = real(root)
        entered: dict[Path, Path] = {}
        pending = [(False, 0, Path())]  # a folder goes by a visible name, and then by that with the fewest links
        while pending:
            _, link_count, folder = heapq.heappop(pending)
            place = real(root / folder)
            if place in entered:
                tree.links[folder] = Path(os.path.relpath(root / entered[place], root / folder.parent))
            elif folder.parts and top.is_relative_to(place):
                tree.links[folder] = place
            else:
                entered[place] = folder
                for inner in tree._enter(root, folder, is_complete):
                    heapq.heappush(pending, (is_hidden(inner), link_count + (root / inner).is_symlink(), inner))
        tree.files.sort()
        return tree

    @property
    def entries(self) -> list[Path]:
        """The files and the links, in order."""
        return sorted([*self.files, *self.links])

    def _enter(self, root: Path, folder: Path, is_complete: bool) -> list[Path]:
        """Note the folder's files and dangling links, and return its subfolders."""
        self.folders.append(folder)
        subfolders = []
        try:
            for entry in sorted((root / folder).iterdir()):
                path = folder / entry.name
                if (entry.name in BOOKKEEPING and not self.is_literal) or (is_hidden(path) and not is_complete):
                    continue
                if self.is_literal and entry.is_symlink():
                    self.links[path] = entry.readlink()
                elif os.path.isdir(entry):  # noqa: PTH112 (it tolerates a link to a forbidden place)
                    if is_complete or os.access(entry, os.R_OK | os.X_OK):
                        subfolders.append(path)
                elif self.is_literal or os.path.isfile(entry):  # noqa: PTH113
                    self.files.append(path)
                elif entry.is_symlink():
                    self.links[path] = entry.readlink()
        except OSError as error:
            raise ModelError(f"cannot read {error.filename or root}: {error.strerror}") from error
        return subfolders


def is_hidden(path: Path) -> bool:
    """This covers the `._NAME` that macOS puts beside each file that it copies to a foreign disk."""
    return any(part.startswith(".") for part in path.parts)
