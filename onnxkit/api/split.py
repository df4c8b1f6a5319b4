"""`split`."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import onnx
import onnx_ir as ir

from onnxkit.api.options import Options
from onnxkit.api.sources import executable_of, summary_of
from onnxkit.errors import OptionError
from onnxkit.graph import marks
from onnxkit.io import naming
from onnxkit.io.copy import copy
from onnxkit.io.load import PathLike, files_of, load
from onnxkit.io.save import save
from onnxkit.io.staging import staged_folder
from onnxkit.options.keywords import SplitKeywords
from onnxkit.passes.compose.merging import merged
from onnxkit.passes.compose.splitting import split_at, split_by_size
from onnxkit.pipeline import require_accepted
from onnxkit.report.report import Report
from onnxkit.report.section import Section, Table
from onnxkit.report.summary import Summary
from onnxkit.report.table import spell_bytes
from onnxkit.verify import chain
from onnxkit.verify.checker import check
from onnxkit.verify.claims import Remapped
from onnxkit.verify.executable import Executable
from onnxkit.verify.remapping import disproofs
from onnxkit.verify.verdicts import Verification

_PART = re.compile(r"part\d+\.onnx(\.data)?")
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Parts:
    models: list[ir.Model]
    """In the order in which they run. Each takes its inputs by name, from the feed and from those before it."""
    report: Report


def split(model: Any, folder: PathLike | None = None, **options: Unpack[SplitKeywords]) -> Parts:
    """Parts that give the model's outputs when they run in turn, also written to `folder` if that is given.

    Each entry of `at` is one cut, such as `"a,b"`. `max_size` is in bytes, or as in `"1.5GB"`. Options are `edit`'s.
    """
    started, settings, whole = time.perf_counter(), Options.of("split", options), executable_of(model)
    cuts, max_size = list(settings.at), settings.max_size
    if bool(cuts) == (max_size is not None):
        raise OptionError("splitting takes either --at or --max-size")
    if onnx.ModelProto.FromString(whole.model.meta.get(marks.EXTRA_FIELDS, b"")).training_info:
        raise OptionError("the model has training data, which its parts would lose")
    for file in files_of(whole.model) if folder is not None else ():
        if file.path.is_relative_to(naming.real(Path(folder or ""))):
            raise OptionError(f"writing {folder} would overwrite {file.path}, which is an input")
    models = (
        split_at(copy(whole.model), cuts) if max_size is None else split_by_size(copy(whole.model), _bytes(max_size))
    )
    names = [f"part{index:0{len(str(len(models)))}}.onnx" for index in range(1, len(models) + 1)]
    staging = staged_folder(Path(folder), lambda it: bool(_PART.fullmatch(str(it)))) if folder else nullcontext()
    with staging as draft:
        parts = {name: _written(it, draft and draft / name, settings) for name, it in zip(names, models, strict=True)}
        faults = {name: fault for name, it in parts.items() if (fault := check(it.model).first)}
        summaries, before = {name: summary_of(it) for name, it in parts.items()}, summary_of(whole)
        report = Report(
            before,
            replace(Summary.total([*summaries.values()]), inputs=before.inputs, outputs=before.outputs),
            _verdict(whole, models, [*parts.values()], settings),
            checker_passed=not faults,
            warnings=[
                *settings.data.warnings,
                *(f"{name} fails the ONNX checker: {fault}" for name, fault in faults.items()),
            ],
            seconds=time.perf_counter() - started,
            sections=[_section(summaries)],
        )
        require_accepted(report, settings.strict)
    return Parts([load(Path(folder, name)) for name in names] if folder else models, report)


def _bytes(size: int | str) -> int:
    if (found := _SIZE.fullmatch(str(size))) is None or not float(found[1]):
        raise OptionError(f"a size is a number above 0 with a unit, such as 1.5GB or 500MiB, not {size!r}")
    return int(float(found[1]) * math.pow(1024 if found[3] else 1000, " kmgt".index((found[2] or " ").lower())))


def _written(model: ir.Model, path: Path | None, settings: Options) -> Executable:
    if path is None:
        return Executable(model)
    save(model, path, external_data=settings.external_data)
    return Executable(load(path), path)


def _verdict(whole: Executable, models: list[ir.Model], parts: list[Executable], settings: Options) -> Verification:
    if not settings.verify:
        return Verification("skipped", "it was turned off")
    can_rejoin = marks.EXTRA_FIELDS not in whole.model.graph.meta  # only a first part may have sparse weights
    if can_rejoin:
        rejoined = merged({str(index): copy(model) for index, model in enumerate(models)})
        for fault in disproofs(whole.model, rejoined.model, Remapped()):
            return Verification("failed", f"once the parts are merged again, {fault}")
    ports = (
        [{it.name or "": it.name or "" for it in side} for side in (part.model.graph.inputs, part.model.graph.outputs)]
        for part in parts
    )
    links = [chain.Link(part, *sides) for part, sides in zip(parts, ports, strict=True)]
    return chain.verdict(whole, links, settings.conditions(), is_proved=can_rejoin)


def _section(parts: Mapping[str, Summary]) -> Section:
    rows = [
        [name, str(it.nodes), spell_bytes(it.size_bytes), str(len(it.inputs)), str(len(it.outputs))]
        for name, it in parts.items()
    ]
    data = {"parts": [{"file": name, **asdict(it)} for name, it in parts.items()]}
    return Section("split", "parts", tables=[Table(["file", "nodes", "size", "inputs", "outputs"], rows)], data=data)
