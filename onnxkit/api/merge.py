"""`merge`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

from onnxkit.api.options import Options
from onnxkit.api.pipelines import pipeline_of
from onnxkit.errors import OptionError
from onnxkit.graph.names import Names
from onnxkit.interop.source import as_source
from onnxkit.io.clashes import require_apart
from onnxkit.io.load import ModelSource, PathLike, path_of
from onnxkit.io.naming import as_utf8
from onnxkit.options.keywords import MergeKeywords
from onnxkit.passes.compose import Merge
from onnxkit.pipeline import Result
from onnxkit.workloads.bundle import Bundle


def merge(models: Sequence[Any], output: PathLike | None = None, **options: Unpack[MergeKeywords]) -> Result:
    """One model that runs these in turn, verified against doing so. The options are those of `edit`.

    A folder stands for its models, in the order of their names. `connect` pairs an output with an input of a later
    model. An input also takes an earlier output of its own name.
    """
    settings = Options.of("merge", options)
    is_list = isinstance(models, Iterable) and path_of(models) is None
    given = models if is_list else [models]
    sources = [source for model in given for source in Bundle.of(as_source(model)).sources.values()]
    if len(sources) < 2:
        raise OptionError("merging takes two or more models")
    require_apart([*((path_of(source), None) for source in sources), (None, output)], settings.files)
    connect = settings.connect
    connections = list(connect.items() if isinstance(connect, Mapping) else connect)
    return pipeline_of(settings, [Merge(connections)]).run(Bundle(_labelled(sources)), output)


def _labelled(sources: Sequence[ModelSource]) -> dict[str, ModelSource]:
    """The models by the labels that `connect` and messages know them by."""
    labels = Names()
    labelled = {}
    for index, source in enumerate(sources):
        path = path_of(source)
        labelled[labels.fresh(as_utf8(path.stem) if path else f"model{index}")] = source
    return labelled
