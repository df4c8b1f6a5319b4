"""What a model consists of."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxkit.graph import marks, walk
from onnxkit.io.types import encode_type
from onnxkit.io.write import SingleFile
from onnxkit.report.weights import bytes_by_type, type_name

_STANDARD_DOMAINS = ("", "ai.onnx.ml", "ai.onnx.preview.training", "ai.onnx.preview")


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    name: str
    type: str
    shape: list[int | str | None] | None

    @classmethod
    def of(cls, value: ir.Value) -> Port:
        encode_type(proto := onnx.TypeProto(), value)
        shape = None if value.shape is None else [dim if isinstance(dim, int) else dim.value for dim in value.shape]
        return cls(value.name or "", _spelled(proto), shape)

    def __str__(self) -> str:
        if self.shape is None:
            return self.type
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.type}[{sizes}]"


@dataclass(frozen=True)
class Summary:
    nodes: int
    """In all graphs and functions. Constant nodes are data, and do not count."""
    op_counts: dict[str, int]
    opsets: dict[str, int]
    ir_version: int
    nonstandard_domains: list[str]
    size_bytes: int
    """With the data files."""
    inputs: list[Port]
    outputs: list[Port]
    weight_bytes: dict[str, int] = field(default_factory=dict, compare=False)
    """By element type."""

    @classmethod
    def of(cls, model: ir.Model, size_bytes: int | None = None) -> Summary:
        counts = walk.op_counts(model)
        domains = {name.partition("::")[0] for name in counts if "::" in name}
        return cls(
            nodes=counts.total(),
            op_counts=dict(sorted(counts.items())),
            opsets=dict(model.opset_imports),
            ir_version=model.ir_version,
            nonstandard_domains=sorted(domains.difference(_STANDARD_DOMAINS)),
            size_bytes=SingleFile(model).size if size_bytes is None else size_bytes,
            inputs=[
                Port.of(value) for value in model.graph.inputs if model.ir_version >= 4 or not value.is_initializer()
            ],
            outputs=[Port.of(value) for value in model.graph.outputs],
            weight_bytes=bytes_by_type(model),
        )

    @classmethod
    def total(cls, parts: Sequence[Summary]) -> Summary:
        """The summary of several models together."""
        return cls(
            nodes=sum(part.nodes for part in parts),
            op_counts=dict(sorted(sum((Counter(part.op_counts) for part in parts), Counter[str]()).items())),
            opsets=dict(sorted(item for part in parts for item in part.opsets.items())),
            ir_version=max(part.ir_version for part in parts),
            nonstandard_domains=sorted({domain for part in parts for domain in part.nonstandard_domains}),
            size_bytes=sum(part.size_bytes for part in parts),
            inputs=[port for part in parts for port in part.inputs],
            outputs=[port for part in parts for port in part.outputs],
            weight_bytes=dict(sum((Counter(part.weight_bytes) for part in parts), Counter[str]())),
        )


def size_on_disk(path: Path, model: ir.Model) -> int:
    """The bytes of the files that the model was loaded from."""
    return path.stat().st_size + sum(file.size for file in set(model.meta[marks.EXTERNAL_DATA].values()))


def _spelled(proto: onnx.TypeProto) -> str:
    match kind := proto.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type":
            return ("sparse " if kind == "sparse_tensor_type" else "") + type_name(getattr(proto, kind).elem_type)
        case "sequence_type" | "optional_type":
            return f"{kind.removesuffix('_type')}({_spelled(getattr(proto, kind).elem_type)})"
        case "map_type":
            return f"map({type_name(proto.map_type.key_type)}, {_spelled(proto.map_type.value_type)})"
    return "unknown"
