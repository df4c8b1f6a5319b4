"""Reads arrays from numpy's files, and from the folders of ONNX's own tests."""

from __future__ import annotations

import lzma
import re
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from onnxkit.errors import OptionError
from onnxkit.graph.tensors import Array
from onnxkit.io.load import LFS_POINTER

_DAMAGED_FILE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, RuntimeError)
_DAMAGED_HEADER = (SyntaxError, TypeError, tokenize.TokenError, OverflowError, MemoryError)
_UNREADABLE = _DAMAGED_FILE + _DAMAGED_HEADER


def read_arrays(path: Path) -> Any:
    """The array in an .npy file, or the arrays in an .npz file by name."""
    try:
        _require_numpy_format(path)
        if path.suffix.lower() == ".npz":
            return _read_archive(path)
        return np.load(path, allow_pickle=False)
    except _UNREADABLE as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if "allow_pickle" in cause:
            cause = "it holds Python objects or is damaged; save plain arrays of numbers or strings"
        raise OptionError(f"cannot read the feed {path}: {cause}") from error


def _read_archive(path: Path) -> dict[str, Array]:
    arrays = {}
    with np.load(path, allow_pickle=False) as archive:
        for name in archive.files:
            if Path(name).name.startswith("._"):  # macOS adds one beside each file that it puts in an archive
                continue
            arrays[name] = archive[name]
            if not isinstance(arrays[name], np.ndarray):
                raise ValueError(f"its member {name!r} is not an array")
    return arrays


def _require_numpy_format(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise ValueError("it is not a regular file")
    with path.open("rb") as file:
        head = file.read(len(LFS_POINTER))
    if not head:
        raise ValueError("it is empty")
    if head == LFS_POINTER:
        raise ValueError("it is a Git LFS pointer; fetch it with `git lfs pull`")
    magic = b"PK" if path.suffix.lower() == ".npz" else np.lib.format.MAGIC_PREFIX
    if not head.startswith(magic):
        raise ValueError(f"it is not in numpy's {path.suffix} format")


def read_test_case(folder: Path, inputs: Sequence[str]) -> dict[str, Array]:
    """The tensors of a `test_data_set_*` folder. Each goes to the input of its name, or else of its file's number."""
    feed = {}
    for path in sorted(folder.glob("input_*.pb")):
        numbered = re.fullmatch(r"input_(\d+)", path.stem)
        if numbered is None:
            continue
        name, array = _read_tensor(path)
        if name not in inputs:
            position = int(numbered[1])
            name = inputs[position] if position < len(inputs) else path.stem
        feed[name] = array
    return feed


def _read_tensor(path: Path) -> tuple[str, Array]:
    try:
        tensor = onnx.load_tensor(path)
        if onnx.external_data_helper.uses_external_data(tensor):
            raise ValueError("its data is in another file")
        return tensor.name, onnx.numpy_helper.to_array(tensor)
    except (OSError, DecodeError, ValueError, TypeError, KeyError) as error:
        raise OptionError(f"cannot read {path} as a tensor: {error}") from error
