"""Saves a model so that whatever was at the destination loads until the moment it is replaced."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxkit.errors import ModelError
from onnxkit.graph import walk
from onnxkit.graph.data_file import DataFile
from onnxkit.io import hub, naming
from onnxkit.io.data_names import Origin
from onnxkit.io.draft import Draft
from onnxkit.io.encode import encode
from onnxkit.io.load import PathLike
from onnxkit.io.locking import locked
from onnxkit.io.renaming import rename_all, rename_onward
from onnxkit.io.write import WithSharedData


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The whole model as a ModelProto, with its weights in memory."""
    return encode(model).filled()


def save(model: ir.Model, path: PathLike, *, external_data: bool = False) -> None:
    """Write the model atomically.

    Weights go to `PATH.data` if the model was loaded with external data, if it would pass 2 GB, or on request.
    In a folder of the hub's kind they go to `PATH_data`, and config.json follows the number of their chunks.
    A model that is saved over its own files must be loaded again before its weights are read.
    """
    with staged(model, Path(path), external_data) as draft:
        publish([draft])


def write_sharing(models: Mapping[Path, ir.Model]) -> dict[Path, int]:
    """Write models of one folder with one data file, named after the last. Returns what each adds to the room taken.

    This is not atomic, so the folder must be a draft.
    """
    last = list(models)[-1]
    data = last.with_name(f"{last.name}.data")
    with walk.collector_paused():
        layout = WithSharedData(list(models.values()), data.name)
    try:
        with data.open("xb") as file:
            layout.write_data(file)
        parts = zip(models, layout.messages(), layout.added_bytes, strict=True)
        return {path: path.write_bytes(message) + added for path, message, added in parts}
    except OSError as error:
        raise ModelError(f"cannot write {data.name}: {error.strerror or error}") from error


def write_text(path: Path, text: str) -> None:
    """Write a report or a plan atomically."""
    with staged_text(path, text) as draft:
        publish([draft])


def require_writable(destination: Path) -> None:
    """Fail now, and not after all the work, when nothing can be written to `destination`."""
    with Draft(destination).cleaning_up() as draft:
        draft.holding(b"")


@contextmanager
def staged(
    model: ir.Model,
    destination: Path,
    external_data: bool = False,
    data_name: str | None = None,
    earlier: Sequence[Draft] = (),
) -> Iterator[Draft]:
    """Write the model under temporary names, which vanish unless the draft is published, with the `earlier` ones."""
    with Draft(destination, Origin.of(model)).cleaning_up() as draft:
        with walk.collector_paused():
            draft.write(model, external_data, data_name, earlier)
        yield draft


def staged_text(destination: Path, text: str) -> AbstractContextManager[Draft]:
    return staged_bytes(destination, text.encode(errors="backslashreplace"))  # a file's name need not be UTF-8


@contextmanager
def staged_bytes(destination: Path, data: bytes) -> Iterator[Draft]:
    with Draft(destination).cleaning_up() as draft:
        draft.path = draft.holding(data)
        yield draft


def publish(drafts: Sequence[Draft], inputs: Collection[DataFile] = ()) -> None:
    """Give the files of all drafts their names, or of none. One of `inputs` that has changed may be a newer model."""
    with ExitStack() as stack:
        for folder in sorted({naming.real(draft.destination.parent) for draft in drafts}):
            stack.enter_context(locked(folder))  # or another run's weights could land between this one's renames
        configs = [stack.enter_context(staged_text(config.path, config.text())) for config in _new_configs(drafts)]
        rounds = [draft.renames() for draft in (*drafts, *configs)]
        renames = [rename for each in rounds for rename in each.stand_ins]
        renames += [rename for each in rounds for rename in each.data]
        renames += [rename for each in rounds for rename in each.finals]
        for file in inputs:
            file.require_unchanged()
        try:
            if len(rounds) > 1:
                rename_all(renames)
            else:  # a lone model is whole after each rename
                rename_onward(renames)
        except BaseException:
            for draft in drafts:
                draft.spare_live_data()
            raise
    for draft in drafts:
        draft.discard_leftovers()


def _new_configs(drafts: Sequence[Draft]) -> list[hub.HubConfig]:
    """The config.json files that must change, for transformers.js to fetch the chunks that these models have."""
    changed: dict[Path, hub.HubConfig] = {}
    for draft in drafts:
        name, origin = draft.destination.name, draft.origin
        if origin is None or not hub.is_fetched_by_name(name):
            continue
        if (config := hub.HubConfig.of(draft.destination)) is None or not config.is_for_browsers:
            continue
        count = hub.chunk_count(name, draft.locations)
        fetched = config.fetched_chunks(name)
        if count == fetched or (count, fetched) == (origin.chunk_count, _fetched_chunks(origin.path)):
            continue  # in the second case, the folder's users give the count themselves
        config.require_writable(name, count)
        folders = [path.parent for path in (draft.destination, origin.path) if path is not None]
        neighbours = {path.name for folder in folders for path in folder.glob("*.onnx")}
        changed.setdefault(config.path, config).set_chunks(name, count, neighbours)
    return list(changed.values())


def _fetched_chunks(model: Path | None) -> int | None:
    config = hub.HubConfig.of(model)
    return config.fetched_chunks(model.name) if config and model else None
