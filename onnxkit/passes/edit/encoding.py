"""Refuses an edit whose text no model can hold. A terminal in another encoding gives such arguments."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

from onnxkit.errors import OptionError
from onnxkit.io.naming import is_utf8
from onnxkit.passes.edit.protocol import ModelEdit


def require_utf8(edit: ModelEdit) -> None:
    file_names = {os.fspath(path) for path in edit.files}
    for text in _texts_in(vars(edit)):
        if not is_utf8(text) and text not in file_names:
            raise OptionError(f"{edit.name}: {text!r} is not UTF-8, so a model cannot hold it")


def _texts_in(setting: object) -> Iterator[str]:
    if isinstance(setting, str):
        yield setting
    elif isinstance(setting, Mapping):
        yield from _texts_in(list(setting.items()))
    elif isinstance(setting, (list, tuple)):
        for item in setting:
            yield from _texts_in(item)
