"""A copy of a folder of models, in which the caller writes the models anew."""

from __future__ import annotations

import filecmp
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from onnxkit.errors import ModelError, OptionError
from onnxkit.io import hub, naming, sharing
from onnxkit.io.folder import ModelFolder
from onnxkit.io.load import data_paths
from onnxkit.io.staging import require_replaceable, staged_folder


@dataclass(frozen=True)
class FolderCopy:
    source: ModelFolder
    destination: Path
    added: Collection[str] = ()
    """The settings files that the caller may write too."""
    models: Collection[str] = ()
    """The models that the caller writes, if the source does not have them all."""

    def require_outside(self) -> None:
        root, destination = self.source.root, self.destination
        ours, theirs = naming.real(root), naming.real(destination)
        if ours == theirs:
            raise OptionError(f"{destination} is the folder that is read; name another, or use slim --in-place")
        if ours.is_relative_to(theirs) or theirs.is_relative_to(ours):
            raise OptionError(f"cannot write {destination}: it and {root} must lie outside each other")
        for path in (*self.source.model_files, *(root / other for other in self.source.other_files)):
            if naming.real(path).is_relative_to(theirs):
                raise OptionError(f"cannot write {destination}: {path} is a link into it")

    def require_writable(self) -> None:
        self.require_outside()
        require_replaceable(self.destination, self._is_earlier_result)
        if not self.destination.absolute().parent.is_dir():
            raise ModelError(f"cannot write {self.destination}: there is no folder {self.destination.parent}")

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A draft that lacks only the models. It takes the destination's place if the block ends well."""
        self.require_outside()
        is_new = not self.destination.exists()
        with staged_folder(self.destination, self._is_earlier_result) as draft:
            source_mode = self.source.root.stat().st_mode
            _set_folder_mode(draft, source_mode if is_new else source_mode & draft.stat().st_mode)
            self._copy_others(draft)
            yield draft
            self._copy_modes_of_models(draft)

    def _is_earlier_result(self, path: Path) -> bool:
        """Whether the destination's file at this relative path is one that such a run writes."""
        ours, theirs = self.source.root / path, self.destination / path
        if (
            path.as_posix() in (*self.source.names, *self.models)
            or naming.is_temporary(path.name)
            or theirs in self._earlier_data
        ):
            return True
        if path in self.source.tree.links:
            return theirs.is_symlink()
        if ours.is_file() and theirs.is_file() and path in self._other_files:
            return filecmp.cmp(ours, theirs, shallow=False) or hub.differ_only_in_chunks(ours, theirs)
        return path.as_posix() in self.added

    @cached_property
    def _earlier_data(self) -> set[Path]:
        """The weights of the models that are replaced, except those that a model which stays names too."""
        models = [self.destination / name for name in (*self.source.names, *self.models)]
        copied = [self.destination / path for path in self.source.other_files]
        weights = {path for model in models for path in data_paths(model)}
        return {path for path in weights if not sharing.is_needed(path, [*models, *copied])}

    @cached_property
    def _other_files(self) -> set[Path]:
        return set(self.source.other_files)

    def _copy_others(self, draft: Path) -> None:
        root, tree = self.source.root, self.source.tree
        try:
            for folder in tree.folders[1:]:
                (draft / folder).mkdir()
                _set_folder_mode(draft / folder, (root / folder).stat().st_mode)
            for path in self.source.other_files:
                shutil.copy(root / path, draft / path)
            for path, target in tree.links.items():
                (draft / path).symlink_to(target, target_is_directory=(root / path).is_dir())
        except OSError as error:
            raise ModelError(f"cannot copy {error.filename or root}: {error.strerror or error}") from error

    def _copy_modes_of_models(self, draft: Path) -> None:
        for name in (name for name in self.source.names if (draft / name).exists()):
            original = self.source.root / name
            weights = next((path for path in data_paths(original) if path.exists()), original)
            for path in data_paths(draft / name):
                shutil.copymode(weights, path)
            shutil.copymode(original, draft / name)


def _set_folder_mode(folder: Path, mode: int) -> None:
    """The owner must be able to fill the folder, and to replace it on the next run."""
    folder.chmod(stat.S_IMODE(mode) | stat.S_IRWXU)
