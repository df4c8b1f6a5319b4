"""A target: the table of what one runtime runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.targets.releases import NEWEST, Release


@dataclass(frozen=True)
class Kernel:
    """Where an op runs. None means wherever its schema allows."""

    dtypes: frozenset[ir.DataType] | None = None
    opsets: range | None = None


@dataclass(frozen=True)
class Target:
    name: str
    kernels: Mapping[str, Kernel]
    """By op, written `domain::Op` outside the standard domain."""
    runs_other_standard_ops: bool = True
    opsets: range = range(1, 1 << 10)
    """The opsets that it loads."""
    preferred_opsets: tuple[int, ...] = ()
    """Unless the user names an opset, a model is raised to the first of these that it converts to."""
    features: frozenset[str] = frozenset()
    """Rewrites that need no new op, but pay only on some runtimes."""
    avoided: frozenset[str] = frozenset()
    """Ops that it takes, and that rules leave unfused all the same."""
    release: Release = NEWEST
    """Of onnxruntime, which deploys the result, or at least verifies it."""
    follows_installed: bool = True
    """False where the installed onnxruntime says nothing about the one that deploys."""

    def runs(self, op: str, dtype: ir.DataType | None, opset: int) -> bool:
        """`dtype` is the type of the data that the op works on. An unknown one runs only where all do."""
        if (kernel := self.kernels.get(op)) is None:
            return self.runs_other_standard_ops and "::" not in op
        return (kernel.dtypes is None or dtype in kernel.dtypes) and (kernel.opsets is None or opset in kernel.opsets)


def kernels(ops: str, dtypes: str = "", opsets: range | None = None) -> dict[str, Kernel]:
    """Rows of a table, from names that are separated by spaces."""
    types = frozenset(ir.DataType[name.upper()] for name in dtypes.split()) or None
    return dict.fromkeys(ops.split(), Kernel(types, opsets))


def data_input(node: ir.Node) -> ir.Value | None:
    """The input whose type a table means: the first, except that Where chooses between the later ones."""
    inputs = node.inputs[1:] if node.op_type == "Where" else node.inputs
    return inputs[0] if inputs else None
