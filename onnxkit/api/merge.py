"""`merge`."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from onnxkit.api.options import Options
from onnxkit.api.pipelines import pipeline_of
from onnxkit.api.sources import executable_of, summary_of
from onnxkit.errors import OptionError
from onnxkit.graph import marks
from onnxkit.graph.names import Names
from onnxkit.io.clashes import require_apart
from onnxkit.io.copy import copy
from onnxkit.io.load import PathLike
from onnxkit.io.naming import as_utf8
from onnxkit.options.keywords import MergeKeywords
from onnxkit.passes.compose.merging import merged, share_weights
from onnxkit.pipeline import Result
from onnxkit.report.section import Section, Table
from onnxkit.report.summary import Summary
from onnxkit.verify import chain
from onnxkit.verify.checker import check
from onnxkit.verify.executable import Executable
from onnxkit.verify.verdicts import Verification


def merge(models: Sequence[Any], output: PathLike | None = None, **options: Unpack[MergeKeywords]) -> Result:
    """One model that runs these in turn, verified against doing so. The options are those of `edit`.

    `connect` pairs an output with an input of a later model. An input also takes an earlier output of its own name.
    """
    started, settings = time.perf_counter(), Options.of("merge", options)
    if len(parts := [executable_of(model) for model in models]) < 2:
        raise OptionError("merging takes two or more models")
    require_apart([*((part.path, None) for part in parts), (None, output)], settings.files)
    labels = Names()
    copies = {
        labels.fresh(as_utf8(it.path.stem) if it.path else f"model{at}"): copy(it.model) for at, it in enumerate(parts)
    }
    connect = settings.connect
    whole = merged(copies, connect.items() if isinstance(connect, Mapping) else connect)
    share_weights(whole.model.graph)
    whole.model.meta.pop(marks.SOURCE, None)
    links = [chain.Link(*each) for each in zip(parts, whole.inputs, whole.outputs, strict=True)]

    def testimony(result: Executable, _: bool) -> tuple[Verification, Section]:
        if (fault := check(result.model).first) is not None and not any(check(it.model).first for it in parts):
            verification = Verification("failed", f"the result fails the ONNX checker: {fault}")
        elif settings.verify:
            is_proved = chain.has_structure_of(result, links)
            verification = chain.verdict(result, links, pipeline.conditions, is_proved)
        else:
            verification = Verification("skipped", "it was turned off")
        return verification, _section(dict(zip(copies, links, strict=True)))

    pipeline = replace(pipeline_of(settings, []), verify=False)
    result = pipeline.run(whole.model, output, testimony)
    before, warnings = Summary.total([*map(summary_of, parts)]), [*whole.warnings, *result.report.warnings]
    report = replace(result.report, before=before, warnings=warnings, seconds=time.perf_counter() - started)
    return replace(result, report=report, changed=True)


def _section(links: Mapping[str, chain.Link]) -> Section:
    feeders = {name: f"{label}:{own}" for label, link in links.items() for own, name in link.outputs.items()}
    pairs = [
        [feeders[name], f"{label}:{own}"]
        for label, link in links.items()
        for own, name in link.inputs.items()
        if name in feeders
    ]
    lines = [] if pairs else ["none; the models stand side by side"]
    return Section(
        "merge", "connections", lines, [Table(["output", "input"], pairs)] * bool(pairs), data={"connections": pairs}
    )
