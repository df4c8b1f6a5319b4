"""What `debug` has found."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.engines.session import Feed
from onnxkit.io.load import PathLike
from onnxkit.io.save import write_text
from onnxkit.report import table
from onnxkit.report.report import require_report_format
from onnxkit.report.section import Section, Table
from onnxkit.report.weights import type_name

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TensorRange:
    name: str
    type: str
    shape: list[int]
    low: float | None
    high: float | None
    """The range of its finite numbers, or None if it has none."""
    nans: int = 0
    infinities: int = 0

    @classmethod
    def of(cls, name: str, data: Any) -> TensorRange:
        if not isinstance(data, (np.ndarray, np.generic)):
            return cls(name, "sequence" if isinstance(data, list) else "map" if data else "none", [], None, None)
        if data.dtype.kind in "OUS":
            return cls(name, "string", list(data.shape), None, None)
        numbers = np.asarray(data if data.dtype.kind in "fiu" else data.astype(np.float32))
        finite = numbers[np.isfinite(numbers)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (None, None)
        counts = int(np.isnan(numbers).sum()), int(np.isinf(numbers).sum())
        return cls(name, type_name(ir.DataType.from_numpy(data.dtype)), list(data.shape), low, high, *counts)

    @property
    def contents(self) -> str:
        parts = [] if self.low is None else [f"{self.low:.4g} to {self.high:.4g}"]
        parts += [f"{count:,} {kind}" for count, kind in ((self.nans, "NaN"), (self.infinities, "infinite")) if count]
        return ", ".join(parts)


@dataclass(frozen=True)
class FaultyNode:
    name: str
    """Its own, or else that of its first output."""
    op: str
    inputs: Sequence[TensorRange] = ()

    def __str__(self) -> str:
        return f"{self.op} {self.name!r}"


@dataclass(frozen=True)
class SmallModel:
    """The smallest model that still shows the fault. The lists name what it holds of the original."""

    model: ir.Model = field(repr=False)
    feed: Feed = field(repr=False)
    nodes: int
    size_bytes: int
    real_weights: list[str]
    real_inputs: list[str]
    settings: list[str]
    """Constants of a few numbers, such as an epsilon or a shape."""
    has_real_names: bool

    @property
    def remains(self) -> str:
        parts = ["its ops and their attributes"]
        for label, names in (("settings", self.settings), ("weights", self.real_weights), ("data", self.real_inputs)):
            if names:
                parts.append(f"the {label} in {', '.join(names)}")
        return "; ".join([*parts, "its names"] if self.has_real_names else parts)


@dataclass(frozen=True)
class Diagnosis:
    engine: str
    trouble: str | None
    """`refusal`, `crash`, `wrong numbers`, `not finite` or `float16 overflow`. None if nothing was found."""
    summary: str
    words: str = ""
    """The engine's own, or what is amiss with an output."""
    nodes: Sequence[FaultyNode] = ()
    """The node at fault, or the group that is, in the graph's order. Empty if the fault lies in no node."""
    within: Sequence[str] = ()
    """The control flow round those nodes, the outermost first."""
    magnifiers: Sequence[str] = ()
    """The nodes that are right, and make that node's small error a large one."""
    remedy: str | None = None
    """The command that was seen to avoid the fault in the whole model."""
    has_sought_remedy: bool = False
    small: SmallModel | None = None
    layers: Section | None = None
    engine_runs: int = 0
    """The loads that it took to find the nodes."""
    feeds: Sequence[dict[str, list[int]]] = ()
    """The shape of each input, in the feed that shows the fault, or else in each that was tried."""
    warnings: Sequence[str] = ()
    seconds: float = 0.0

    @property
    def found(self) -> bool:
        return self.trouble is not None

    def __str__(self) -> str:
        return "\n\n".join(map(table.render_section, self.sections()))

    def sections(self) -> list[Section]:
        sections = [self._finding()]
        if self.small is not None:
            nodes = f"{self.small.nodes} node{'' if self.small.nodes == 1 else 's'}"
            lines = [
                f"{nodes}, {table.spell_bytes(self.small.size_bytes)}",
                f"left of the original: {self.small.remains}",
            ]
            sections.append(Section("", "small model", lines))
        if self.layers is not None:
            sections.append(self.layers)
        if self.has_sought_remedy:
            sections.append(Section("", "what avoids it", [self.remedy or "nothing that onnxkit has tried"]))
        return sections

    def _finding(self) -> Section:
        lines = [self.summary, *filter(None, [self.words])]
        if self.nodes:
            subject = "at fault" if len(self.nodes) == 1 else "at fault together"
            places = "".join(f", in {place}" for place in reversed(self.within))
            lines.append(f"{subject}: {', '.join(map(str, self.nodes))}{places}")
        if self.magnifiers:
            lines.append(f"its error is magnified by {', '.join(map(repr, self.magnifiers))}")
        rows = [
            [node.name, tensor.name, f"{tensor.type}{tensor.shape}", tensor.contents]
            for node in self.nodes
            for tensor in node.inputs
        ]
        tables = [Table(["node", "input", "type", "range"], rows)] if rows else []
        return Section("", self.trouble or "nothing found", lines, tables)

    def to_dict(self) -> dict[str, Any]:
        plain = ("engine", "trouble", "summary", "words", "remedy", "engine_runs", "seconds")
        listed = ("within", "magnifiers", "feeds", "warnings")
        small = self.small and {name: part for name, part in vars(self.small).items() if name not in ("model", "feed")}
        return {
            "format_version": FORMAT_VERSION,
            **{name: getattr(self, name) for name in plain},
            **{name: list(getattr(self, name)) for name in listed},
            "nodes": [asdict(node) for node in self.nodes],
            "small": small,
            "layers": self.layers and self.layers.data,
        }

    def save(self, path: PathLike) -> None:
        """Write the diagnosis as `.json` or `.html`."""
        require_report_format(path := Path(path))
        if path.suffix.lower() == ".json":
            write_text(path, json.dumps(self.to_dict(), indent=2) + "\n")
        else:
            from onnxkit.report import page

            write_text(path, page.render_sections("onnxkit debug", self.sections(), self.warnings))
