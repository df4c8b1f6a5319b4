"""`view`."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Unpack

from onnxkit.api.options import Options
from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.interop.source import load
from onnxkit.io.clashes import require_apart
from onnxkit.io.load import PathLike, path_of
from onnxkit.io.save import write_text
from onnxkit.options.keywords import ViewKeywords
from onnxkit.report.diff import MatchedModels
from onnxkit.report.view import formats
from onnxkit.report.view.boxes import boxes_of
from onnxkit.report.view.shortening import fold_repeats, keep_around


def view(model: Any, output: PathLike, *, before: Any = None, **options: Unpack[ViewKeywords]) -> None:
    """Draw the model to an .html, .svg or .dot file. With an earlier model as `before`, what changed is coloured.

    `around` names a node or a tensor, and leaves out what is more than `steps` edges from it.
    """
    settings = Options.of("view", options)
    if (kind := Path(output).suffix.lower()) not in (".html", ".htm", ".svg", ".dot", ".gv"):
        raise OptionError(f"a drawing is an .html, .svg or .dot file, not {Path(output).name!r}")
    if not (is_dot := kind in (".dot", ".gv")):
        formats.require_layout()
    paths = [path_of(source) for source in (before, model) if source is not None]
    require_apart([(path, None) for path in paths], writes=[output])
    with walk.collector_paused():
        later = load(model)
        whole = boxes_of(later, None if before is None else MatchedModels(load(before), later))
        if settings.around is not None:
            keep_around(whole, settings.around, settings.steps)
        elif settings.fold:
            fold_repeats(whole)
    title = " → ".join(path.name if path else "model" for path in paths)
    if is_dot:
        text = formats.dot(whole)
    elif kind == ".svg":
        text = formats.svg(whole)
    else:
        text = formats.html(whole, title)
    write_text(Path(output), text)
