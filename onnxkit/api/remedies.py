"""Finds the flags of `slim` that avoid a fault, by trying them on the whole model."""

from __future__ import annotations

import glob
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxkit.api.options import Options
from onnxkit.api.pipelines import slim_pipeline
from onnxkit.diagnosis.overflow import find_overflow
from onnxkit.diagnosis.search import FoundFault, Trouble
from onnxkit.diagnosis.specimen import Specimen
from onnxkit.diagnosis.trial import EngineTrials
from onnxkit.errors import OnnxkitError
from onnxkit.graph import walk
from onnxkit.io.copy import copy
from onnxkit.targets.releases import installed
from onnxkit.verify.emulation import half_type


@dataclass(frozen=True)
class _Remedy:
    flags: Sequence[str]
    keywords: dict[str, Any]


def remedy_for(fault: FoundFault, original: ir.Model, trials: EngineTrials, options: Options) -> str | None:
    """The first command that gives a model without the fault. On an engine, that must have the original's outputs."""
    tried = set()
    for remedy in _remedies(fault, original, options):
        try:
            slim_pipeline(Options(verify=False, **remedy.keywords)).apply(result := copy(fault.steady or original))
        except OnnxkitError:  # these flags do not suit this model
            continue
        candidate = Specimen.of(result, fault.whole.feed, fault.whole.runtime)
        if candidate.fingerprint not in tried and _is_cured(candidate, fault, trials):
            return shlex.join(["onnxkit", "slim", "MODEL", *remedy.flags])
        tried.add(candidate.fingerprint)
    return None


def _remedies(fault: FoundFault, original: ir.Model, options: Options) -> Iterator[_Remedy]:
    """The least change comes first."""
    nodes = [node for node in fault.location.nodes if node.name not in fault.magnifiers] if fault.location else []
    if fault.trouble is Trouble.NOT_FINITE:
        yield from _wider_types(fault, original, nodes)
        yield _Remedy([], {})
        return
    if fault.trouble is Trouble.HALF_OVERFLOW:
        yield from _wider_types(fault, original, nodes)
        return

    yield _Remedy([], {})
    for op in dict.fromkeys(walk.op_name(node) for node in reversed(nodes)):
        yield _Remedy(["--lower", op], {"lower": [op]})
    if original.opset_imports.get("", 0) > (newest := installed().newest_opset):
        yield _Remedy(["--opset", str(newest)], {"opset": newest})
    if fault.trouble is not Trouble.WRONG_NUMBERS:
        yield _Remedy(["--fp32"], {"fp32": True})
        yield _Remedy(["--promote-types"], {"promote_types": True})
    if options.chosen_engine is not None:
        name = options.engine if isinstance(options.engine, str) else options.chosen_engine.name
        yield _Remedy(["--engine", name], {"engine": options.chosen_engine, "feeds": [fault.whole.feed]})


def _wider_types(fault: FoundFault, original: ir.Model, nodes: Sequence[ir.Node]) -> Iterator[_Remedy]:
    """Converting to float16 anew also keeps in float32 whatever else overflows on the feed."""
    if half_type(fault.whole.model) != ir.DataType.FLOAT16:
        return
    ports = (*original.graph.inputs, *original.graph.outputs)
    keeps_ports = not any(port.dtype == ir.DataType.FLOAT16 for port in ports)
    keywords = {"fp32": True, "fp16": True, "keep_io_types": keeps_ports, "feeds": [fault.whole.feed]}
    flags = ["--fp32", "--fp16", "--keep-io-types"] if keeps_ports else ["--fp32", "--fp16"]
    own_names = {node.name for node in walk.nodes(original.graph)}
    for node in nodes:
        name = glob.escape(node.name) if node.name and node.name in own_names else node.op_type
        kept = [f"--keep-fp32={name}"] if name.startswith("-") else ["--keep-fp32", name]
        yield _Remedy([*flags, *kept, "--feed", "DATA"], keywords | {"keep_fp32": [name]})
    yield _Remedy(["--fp32"], {"fp32": True})


def _is_cured(candidate: Specimen, fault: FoundFault, trials: EngineTrials) -> bool:
    if not fault.trouble.is_the_engines:
        is_sound = find_overflow(candidate, rounds=False) is None and find_overflow(candidate, rounds=True) is None
        return candidate.expected is not None and is_sound
    answer = trials.ask(candidate, [candidate.feed], ignores_placement=True)
    expected = fault.whole.expected
    if answer.symptom is not None or expected is None or not answer.runs:
        return answer.symptom is None
    return trials.wrong_numbers(fault.whole.model, expected, answer.runs[0]) is None
