"""Where the results of a run go. No other code stages and publishes a result."""

from __future__ import annotations

import io
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.engines.session import Feed
from onnxkit.errors import OptionError
from onnxkit.graph.data_file import DataFile
from onnxkit.io import naming
from onnxkit.io.companions import GENAI_CONFIG
from onnxkit.io.draft import Draft
from onnxkit.io.folder import ModelFolder
from onnxkit.io.folder_copy import FolderCopy
from onnxkit.io.load import PathLike, data_paths, load
from onnxkit.io.save import publish, require_writable, staged, staged_bytes, staged_text, write_sharing
from onnxkit.io.staging import require_replaceable, staged_folder
from onnxkit.verify.executable import Executable


@dataclass(frozen=True)
class ResultModel:
    model: ir.Model
    is_changed: bool
    external_data: bool


@dataclass(frozen=True)
class Contents:
    """All that a run writes."""

    models: Mapping[str, ResultModel]
    texts: Mapping[str, str] = field(default_factory=dict)
    """The settings files that go beside the models of a folder, by name."""
    inputs: Sequence[DataFile] = ()
    """The files that the results were made of. If one has changed, it may be a newer model, so nothing is written."""
    sharing: Sequence[Sequence[str]] = ()
    """Groups of models that have the same weights, and get one data file in a new folder."""
    feed: Feed = field(default_factory=dict)
    """The inputs that go beside a model which shows a fault."""


@dataclass(frozen=True)
class StagedModel:
    """A model under a temporary name, so that what is verified is the very file that is published."""

    path: Path
    size: int


Staging = AbstractContextManager[Mapping[str, StagedModel]]


class Destination(ABC):
    @abstractmethod
    def require_writable(self) -> None:
        """Fail now, and not after the work, if nothing can be written there."""

    @abstractmethod
    def staging(self, contents: Contents) -> Staging:
        """Gives the staged models. All of the contents are published if the block ends well, and otherwise none."""

    def write(self, contents: Contents) -> dict[str, ir.Model]:
        """Publish the contents at once, and return the models as `published` does."""
        with self.staging(contents):
            pass
        return self.published(contents)

    def published(self, contents: Contents) -> dict[str, ir.Model]:
        """The models once they are published. The files that held their weights until then may be gone."""
        return {name: self._reloaded(name, result) for name, result in contents.models.items()}

    @abstractmethod
    def _reloaded(self, name: str, result: ResultModel) -> ir.Model: ...


def destination_of(source: ModelFolder | None, output: PathLike, may_be_in_place: bool = False) -> Destination:
    """The result of a folder is a folder, and any other is a file."""
    path = Path(output)
    if source is None:
        return ModelFile(path)
    if may_be_in_place and path == source.root:
        return FolderInPlace(source)
    return CopiedFolder(source, path)


@dataclass(frozen=True)
class ModelFile(Destination):
    path: Path

    def require_writable(self) -> None:
        require_writable(self.path)

    @contextmanager
    def staging(self, contents: Contents) -> Iterator[Mapping[str, StagedModel]]:
        ((name, result),) = contents.models.items()
        with staged(result.model, self.path, result.external_data) as draft:
            yield {name: StagedModel(draft.path, draft.size)}
            publish([draft], contents.inputs)

    def _reloaded(self, name: str, result: ResultModel) -> ir.Model:
        return load(self.path)


@dataclass(frozen=True)
class ModelWithFeed(ModelFile):
    """A model, and an .npz file of the same name."""

    @property
    def feed_path(self) -> Path:
        return self.path.with_suffix(".npz")

    @contextmanager
    def staging(self, contents: Contents) -> Iterator[Mapping[str, StagedModel]]:
        ((name, result),) = contents.models.items()
        arrays = {port: _storable(data) for port, data in contents.feed.items() if not isinstance(data, (list, dict))}
        np.savez(archive := io.BytesIO(), **arrays)
        with staged(result.model, self.path) as model, staged_bytes(self.feed_path, archive.getvalue()) as feed:
            yield {name: StagedModel(model.path, model.size)}
            publish([model, feed])


def _storable(data: Any) -> Any:
    """Without pickles, an .npz file holds strings only as text, and has no bfloat16."""
    kind = np.asarray(data).dtype.kind
    return data.astype(str) if kind == "O" else data.astype(np.float32) if kind == "V" else data


@dataclass(frozen=True)
class CopiedFolder(Destination):
    """A folder that holds the results, and a copy of every other file of the source."""

    source: ModelFolder
    path: Path
    further_files: Sequence[str] = ()
    """The names of files that the caller writes there afterwards, so that those of an earlier run are no loss."""
    further_models: Sequence[str] = ()
    """The names of the results that the source does not have."""

    def require_writable(self) -> None:
        FolderCopy(self.source, self.path, [GENAI_CONFIG, *self.further_files], self.further_models).require_writable()

    @contextmanager
    def staging(self, contents: Contents) -> Iterator[Mapping[str, StagedModel]]:
        added = [*contents.texts, *self.further_files]
        with FolderCopy(self.source, self.path, added, [*contents.models, *self.further_models]).staged() as draft:
            written = dict[str, StagedModel]()
            for group in contents.sharing:
                sizes = write_sharing({draft / name: contents.models[name].model for name in group})
                written |= {name: StagedModel(draft / name, sizes[draft / name]) for name in group}
            alone = {name: result for name, result in contents.models.items() if name not in written}
            yield written | _write_all(replace(contents, models=alone), draft, self.source)

    def _reloaded(self, name: str, result: ResultModel) -> ir.Model:
        return load(self.path / name)


@dataclass(frozen=True)
class NewFolder(Destination):
    """A folder that holds nothing but the results."""

    path: Path
    own_files: re.Pattern[str]
    """Matches the files that such a run writes. A folder that holds any other is not replaced."""

    def require_writable(self) -> None:
        require_replaceable(self.path, self._is_own)

    @contextmanager
    def staging(self, contents: Contents) -> Iterator[Mapping[str, StagedModel]]:
        with staged_folder(self.path, self._is_own) as draft:
            yield _write_all(contents, draft)

    def _reloaded(self, name: str, result: ResultModel) -> ir.Model:
        return load(self.path / name)

    def _is_own(self, path: Path) -> bool:
        return self.own_files.fullmatch(str(path)) is not None


@dataclass
class FolderInPlace(Destination):
    """The source itself, in which only the models that have changed are replaced."""

    folder: ModelFolder
    _touched: set[str] = field(default_factory=set)
    """The models that were replaced, and the links to them."""

    def require_writable(self) -> None:
        self.folder.require_own_models()

    @contextmanager
    def staging(self, contents: Contents) -> Iterator[Mapping[str, StagedModel]]:
        for first, *others in contents.sharing:
            is_shared = bool({*data_paths(self.folder.root / first)} & {*data_paths(self.folder.root / others[0])})
            if is_shared and any(contents.models[name].is_changed for name in (first, *others)):
                raise OptionError(f"{first} and {others[0]} share their weights, so name another folder with -o")
        yield {}  # the models are verified in memory, since a link has no draft of its own
        root, models = self.folder.root, contents.models
        changed = {naming.entry(root / name): name for name, result in models.items() if result.is_changed}
        replaced = {}
        for name, result in models.items():
            target = changed.get(naming.real(root / name), name)
            is_link_to_changed = target != name
            if is_link_to_changed or result.is_changed:
                self._touched.add(name)
                if not (is_link_to_changed and self._can_stay_a_link(name, target, models)):
                    replaced[name] = result
        _write_all(replace(contents, models=replaced), root, self.folder)

    def _reloaded(self, name: str, result: ResultModel) -> ir.Model:
        return load(self.folder.root / name) if name in self._touched else result.model

    def _can_stay_a_link(self, name: str, target: str, models: Mapping[str, ResultModel]) -> bool:
        """Whether both have the same result, and the link will find the weights of its target."""
        root = self.folder.root
        is_beside = (root / name).parent == (root / target).parent
        has_data = models[target].external_data or bool(data_paths(root / target))
        if has_data and not is_beside:
            return False
        return Executable(models[name].model).fingerprint == Executable(models[target].model).fingerprint


def _write_all(contents: Contents, root: Path, source: ModelFolder | None = None) -> dict[str, StagedModel]:
    """Write the contents into a folder, all or none. Data files are named as the loaders of `source` expect."""
    written = {}
    with ExitStack() as stack:
        drafts: list[Draft] = []
        for name, result in contents.models.items():
            data_name = source.data_name(name) if source else None
            draft = stack.enter_context(staged(result.model, root / name, result.external_data, data_name, drafts))
            drafts.append(draft)
            written[name] = StagedModel(root / name, draft.size)
        for name, text in contents.texts.items():
            drafts.append(stack.enter_context(staged_text(root / name, text)))
        publish(drafts, contents.inputs)
    return written
