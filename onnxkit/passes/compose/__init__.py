"""The bundle passes that join models into one, and cut one into parts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import PurePath

import onnx

from onnxkit.errors import OptionError
from onnxkit.graph import marks
from onnxkit.graph.select import NameList
from onnxkit.io.copy import copy
from onnxkit.passes import BundleOutcome, BundlePass
from onnxkit.passes.compose.merging import merged, share_weights
from onnxkit.passes.compose.splitting import split_at, split_by_size
from onnxkit.report.section import Section, Table
from onnxkit.report.summary import Summary
from onnxkit.report.table import spell_bytes
from onnxkit.verify.checker import check
from onnxkit.verify.claims import Remapped
from onnxkit.verify.executable import Executable
from onnxkit.verify.findings import Fault, Finding
from onnxkit.verify.reference import VerificationOptions
from onnxkit.verify.remapping import disproofs
from onnxkit.workloads.chain import Chain, Link, examine_chain

_MERGED = "the result"


@dataclass(frozen=True)
class Merge(BundlePass):
    """Makes one model that runs the bundle's models in turn."""

    connections: Sequence[tuple[str, str]] = ()
    """Each pairs an output with an input of a later model."""

    def run(self, models: Mapping[str, Executable]) -> BundleOutcome:
        whole = merged({label: copy(part.model) for label, part in models.items()}, self.connections)
        share_weights(whole.model.graph)
        whole.model.meta.pop(marks.SOURCE, None)
        links = dict(zip(models, map(Link, whole.inputs, whole.outputs), strict=True))
        chain = Chain(models, links)

        def examine(results: Mapping[str, Executable], conditions: VerificationOptions) -> list[Finding]:
            result = results[_MERGED]
            return examine_chain(result, chain, conditions, is_proved=chain.has_structure_of(result.model))

        findings = []
        complaint = check(whole.model).first
        if complaint is not None and not any(check(part.model).first for part in models.values()):
            findings.append(Fault(f"the result fails the ONNX checker: {complaint}"))
        section = _connections_section(links)
        return BundleOutcome({_MERGED: whole.model}, examine, lambda _: section, whole.warnings, findings)


@dataclass(frozen=True)
class Split(BundlePass):
    """Cuts the bundle's one model into parts that run in turn."""

    cuts: Sequence[NameList] = ()
    """Each has the tensors with which a part ends."""
    max_size: int | None = None
    """The most bytes that a part may take. It takes the place of `cuts`."""

    def run(self, models: Mapping[str, Executable]) -> BundleOutcome:
        (whole,) = models.values()
        if onnx.ModelProto.FromString(whole.model.meta.get(marks.EXTRA_FIELDS, b"")).training_info:
            raise OptionError("the model has training data, which its parts would lose")
        if self.max_size is None:
            parts = split_at(copy(whole.model), self.cuts)
        else:
            parts = split_by_size(copy(whole.model), self.max_size)
        digits = len(str(len(parts)))
        named = {f"part{number:0{digits}}.onnx": part for number, part in enumerate(parts, 1)}

        def examine(results: Mapping[str, Executable], conditions: VerificationOptions) -> list[Finding]:
            can_rejoin = marks.EXTRA_FIELDS not in whole.model.graph.meta  # only a first part may have sparse weights
            if can_rejoin:
                rejoined = merged({PurePath(name).stem: copy(part) for name, part in named.items()})
                if (untruth := next(disproofs(whole.model, rejoined.model, Remapped()), None)) is not None:
                    return [Fault(f"once the parts are merged again, {untruth}")]
            links = {name: Link.by_name(part.model) for name, part in results.items()}
            return examine_chain(whole, Chain(results, links), conditions, is_proved=can_rejoin)

        return BundleOutcome(named, examine, _parts_section)


def _connections_section(links: Mapping[str, Link]) -> Section:
    feeders = {whole: f"{label}:{own}" for label, link in links.items() for own, whole in link.outputs.items()}
    pairs = []
    for label, link in links.items():
        pairs += [[feeders[whole], f"{label}:{own}"] for own, whole in link.inputs.items() if whole in feeders]
    if not pairs:
        return Section("merge", "connections", ["none; the models stand side by side"], data={"connections": []})
    return Section("merge", "connections", tables=[Table(["output", "input"], pairs)], data={"connections": pairs})


def _parts_section(parts: Mapping[str, Summary]) -> Section:
    rows = [
        [name, str(part.nodes), spell_bytes(part.size_bytes), str(len(part.inputs)), str(len(part.outputs))]
        for name, part in parts.items()
    ]
    data = {"parts": [{"file": name, **asdict(part)} for name, part in parts.items()]}
    return Section("split", "parts", tables=[Table(["file", "nodes", "size", "inputs", "outputs"], rows)], data=data)
