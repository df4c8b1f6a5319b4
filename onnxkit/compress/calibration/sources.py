"""Reads calibration data in all its formats, and checks it against the model."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxkit.compress.calibration.pictures import IMAGES, read_picture
from onnxkit.engines.session import Feed
from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.graph.tensors import Array
from onnxkit.io.load import PathLike
from onnxkit.verify.feeds.files import is_sample, read_arrays
from onnxkit.verify.feeds.maker import FeedMaker, NamedFeed
from onnxkit.verify.samples.listing import SOUND, TEXT, dangling_links, files_of_one_kind
from onnxkit.verify.samples.roles import fixed_size
from onnxkit.verify.samples.samples import Samples, has_real_data

Data: TypeAlias = PathLike | Feed | Iterable[PathLike | Feed]

_KINDS = ((".npz",), (".npy",), SOUND, IMAGES, TEXT)
"""A folder gives the first kind that it holds, so that notes and transcripts beside the data are none."""


@dataclass(frozen=True)
class Sources:
    items: Sequence[Path | Feed] = ()
    """Feeds, files of arrays, images, and folders in the layout of ONNX's tests."""
    samples: Samples = field(default_factory=Samples)
    missing: Sequence[Path] = ()
    """The dangling links among the data files."""

    @classmethod
    def of(cls, data: Data | None, tokenizer: Path | None = None) -> Sources:
        given: list[Any] = [] if data is None else [data]
        if isinstance(data, Iterable) and not isinstance(data, (str, Mapping)):
            given = list(data)
        items = [item for source in given for item in _items_of(source)]
        if data is not None and not items:
            raise OptionError("the calibration data holds no feed")
        texts = [item for item in items if isinstance(item, Path) and is_sample(item)]
        arrays = [item for item in items if not (isinstance(item, Path) and is_sample(item))]
        suffixes = {item.suffix.lower() for item in items if isinstance(item, Path)}
        folders = [Path(source) for source in given if not isinstance(source, Mapping) and os.path.isdir(source)]  # noqa: PTH112
        missing = [link for folder in folders for link in dangling_links(folder) if link.suffix.lower() in suffixes]
        return cls(arrays, Samples(texts, tokenizer, holds_out=True), missing)

    def __bool__(self) -> bool:
        return bool(self.items or self.samples.files)

    @property
    def files(self) -> list[Path]:
        return [*(item for item in self.items if isinstance(item, Path)), *self.samples.files]

    def beside(self, model: Path | None) -> Sources:
        return replace(self, samples=self.samples.beside(model))

    def feeds(self, model: ir.Model, maker: FeedMaker) -> list[NamedFeed]:
        found = [feed for index, item in enumerate(self.items) for feed in _read(index, item, model)]
        if self.samples.files or (not found and has_real_data(self.samples, model)):
            found += self.samples.feeds_for(model)
        return [_checked(feed, model, maker) for feed in found]


def _items_of(source: object) -> Sequence[Path | Feed]:
    if isinstance(source, Mapping):
        return [source]
    if not isinstance(source, (str, os.PathLike)):
        raise OptionError(f"a calibration feed maps input names to arrays, and is not a {type(source).__name__}")
    path = Path(source)
    folders = [path, *path.glob("*")] if os.path.isdir(path) else []  # noqa: PTH112 (`is_dir` raises on a long name)
    if cases := [folder for folder in folders if os.path.isfile(folder / "input_0.pb")]:  # noqa: PTH113
        return sorted(cases, key=lambda case: (len(case.name), case.name))
    if found := files_of_one_kind(path, _KINDS):
        return found
    raise OptionError(
        "calibration data is an .npz, .npy, .txt, .jsonl, .wav or image file, or a folder that holds such files or "
        f"test_data_set_* folders, and {path} is neither"
    )


def _read(index: int, item: Path | Feed, model: ir.Model) -> Iterator[NamedFeed]:
    if not isinstance(item, Path):
        yield NamedFeed(f"calibration feed {index}", item)
    elif item.is_dir():
        yield NamedFeed(str(item), _test_case(item, model))
    elif item.suffix.lower() == ".npz":
        yield NamedFeed(str(item), read_arrays(item))
    else:
        if len(inputs := walk.required_inputs(model)) != 1:
            names = ", ".join(repr(it.name) for it in inputs)
            raise OptionError(f"{item} can fill only one input, and the model takes {names}; use .npz files")
        is_array = item.suffix.lower() == ".npy"
        arrays = _batches(read_arrays(item), inputs[0]) if is_array else [read_picture(item, inputs[0])]
        yield from (NamedFeed(str(item), {inputs[0].name or "": array}) for array in arrays)


def _batches(array: Array, value: ir.Value) -> list[Array]:
    """The array may be one sample, a batch, more samples than a fixed batch takes, or a stack of batches."""
    if not value.shape:
        return [array]
    if (extra := array.ndim - len(value.shape)) in (-1, 1):
        return [array[None]] if extra < 0 else [*array]
    size = fixed_size(value, 0)
    return (
        np.split(array, len(array) // size) if size and not extra and len(array) and not len(array) % size else [array]
    )


def _test_case(folder: Path, model: ir.Model) -> Feed:
    """A tensor goes to the input of its name, or else to the one at its file's number."""
    names, feed = [it.name or "" for it in walk.required_inputs(model)], {}
    for path in sorted(folder.glob("input_*.pb")):
        if number := re.fullmatch(r"input_(\d+)", path.stem):
            try:
                tensor = onnx.load_tensor(path)
                if onnx.external_data_helper.uses_external_data(tensor):
                    raise ValueError("its data is in another file")
                name = tensor.name if tensor.name in names else next(iter(names[int(number[1]) :]), path.stem)
                feed[name] = onnx.numpy_helper.to_array(tensor)
            except (OSError, DecodeError, ValueError, TypeError, KeyError) as error:
                raise OptionError(f"cannot read {path} as a tensor: {error}") from error
    return feed


def _checked(feed: NamedFeed, model: ir.Model, maker: FeedMaker) -> NamedFeed:
    try:
        for value in walk.required_inputs(model):
            if value.name not in feed and not isinstance(value.type, ir.OptionalType):
                raise OptionError(
                    f"input {value.name!r} is missing; it holds {', '.join(map(repr, feed)) or 'nothing'}"
                )
        checked = maker.checked({name: list(data) if isinstance(data, tuple) else data for name, data in feed.items()})
        for name, data in checked.items():
            if isinstance(data, np.ndarray) and data.dtype.kind == "f" and np.isnan(data).any():
                raise OptionError(f"input {name!r} holds NaN")
    except OptionError as error:
        raise OptionError(f"{feed.name}: {error}") from None
    return NamedFeed(feed.name, checked)
