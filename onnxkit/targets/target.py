"""A target: what rules may build for one runtime, and which nodes are illegal there."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxkit.graph import constants, walk
from onnxkit.shapes.facts import Facts
from onnxkit.targets.kinds import Kind, at_version, holds_sizes, kind_of, on_type
from onnxkit.targets.limits import Limit, Limits, Objection
from onnxkit.targets.releases import NEWEST, Release

SIZES_ON_HOST = "sizes_on_host"
"""The feature of an accelerator whose runtime computes sizes, and reads integer inputs, on the CPU by design."""
FIXED_SIZES = "fixed_sizes"
"""The feature of an engine that takes no dynamic size."""
ANY_VENDOR = "any_vendor"
"""The feature of a target that also stands for engines which its table is not from."""
HALF_ARITHMETIC = "half_arithmetic"
"""The feature of an engine that computes float32 in float16."""
FULL_INTEGER = "full_integer"
"""The feature of an engine on which `quantize` makes every op an integer op."""
BLOCKED_PRODUCTS = "blocked_products"
"""The feature of an engine that has onnxruntime's MatMulNBits."""
SYMMETRIC_PAIRS = "symmetric_pairs"
"""The feature of an engine that takes only Q/DQ pairs with no zero points."""
NO_4_BIT_CAST = "no_4_bit_cast"
"""The feature of onnxruntime-web's WebGPU bundle, which is built without that kernel even for constants."""
TIED_NAMES = "tied_names"
"""The feature of an engine that holds all sizes of one name equal, even if that name is `?`."""
PLAIN_SHAPES = "plain_shapes"
"""The feature of an engine that parses the names of sizes, and refuses a stored shape that it cannot prove."""
_LONGEST_HOST_SEARCH = 64


@dataclass(frozen=True)
class Kernel:
    """Where an op runs. None means wherever its schema allows."""

    dtypes: frozenset[ir.DataType] | None = None
    opsets: range | None = None


@dataclass(frozen=True)
class Target:
    name: str
    kernels: Mapping[str, Kernel]
    """What onnxruntime runs of the ops that rules build, written `domain::Op` outside the standard domain."""
    limits: tuple[Limits, ...] = ()
    """What the engine does not take. Rules build no such node, and those of the model are lowered."""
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

    def limited_by(self, limits: Limits) -> Target:
        return replace(self, limits=(*self.limits, limits))

    def runs(self, op: str, dtype: ir.DataType | None, opset: int) -> bool:
        """Whether some nodes of this op run on data of this type. An unknown type runs only where all do."""
        if not self.has_kernel(op, dtype, opset):
            return False
        return not self.limits or self.takes(op, at_version(op, opset), None if dtype is None else on_type(dtype))

    def takes(self, op: str, *traits: str | None) -> bool:
        """Whether some nodes of this op that have these traits are legal."""
        return self._limit_on(Kind(op, frozenset(filter(None, traits)))) is None

    def lacks_version(self, op: str, opset: int) -> bool:
        """Whether the target has the op, but not in the version that it has at this opset."""
        version = at_version(op, opset)
        limit = version and self._limit_on(Kind(op, frozenset([version])))
        return bool(limit and limit.is_of_a_version)

    def has_kernel(self, op: str, dtype: ir.DataType | None, opset: int) -> bool:
        if (kernel := self.kernels.get(op)) is None:
            return "::" not in op
        return (kernel.dtypes is None or dtype in kernel.dtypes) and (kernel.opsets is None or opset in kernel.opsets)

    def limit_on(self, facts: Facts, node: ir.Node) -> Limit | None:
        """Why the node is illegal, or None if it is legal."""
        if not self.limits or node.op_type == "Constant":
            return None
        kind = kind_of(facts, node)
        found = filter(None, (limits.against(kind) for limits in self.limits))
        return next((limit for limit in found if not self._is_exempt(facts, node, limit)), None)

    def _limit_on(self, kind: Kind) -> Limit | None:
        return next(filter(None, (limits.against(kind) for limits in self.limits)), None)

    def _is_exempt(self, facts: Facts, node: ir.Node, limit: Limit) -> bool:
        """A stored table tells how an engine treats data, and says nothing of what it computes apart from that."""
        if limit.words or limit.fault is Objection.UNWANTED:
            return False
        if all(holds_sizes(facts, value) for value in walk.operands(node)) and holds_sizes(facts, node.outputs[0]):
            return True
        return (
            limit.fault is Objection.CPU and SIZES_ON_HOST in self.features and self._reads_only_host_data(facts, node)
        )

    def _reads_only_host_data(self, facts: Facts, node: ir.Node) -> bool:
        """Whether the node costs no copy from the device: all that it reads are sizes, or come from the CPU."""
        pending, seen = walk.operands(node), set[ir.Node]()
        if node.op_type == "If":  # whose branches stay on the device
            del pending[1:]
        while pending and len(seen) < _LONGEST_HOST_SEARCH:
            value = pending.pop()
            source, fact = value.producer(), facts[value]
            if constants.tensor_of(value) is not None or holds_sizes(facts, value) or source in seen:
                continue
            if source is None:
                if fact.dtype is None or fact.dtype.is_floating_point():
                    return False
            elif self._limit_on(kind_of(facts, source)) is None:
                return False
            else:
                seen.add(source)
                pending += walk.operands(source)
        return not pending


def kernels(ops: str, dtypes: str = "", opsets: range | None = None) -> dict[str, Kernel]:
    """Rows of a table, from names that are separated by spaces."""
    types = frozenset(ir.DataType[name.upper()] for name in dtypes.split()) or None
    return dict.fromkeys(ops.split(), Kernel(types, opsets))
