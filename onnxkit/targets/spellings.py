"""Equal ways to write a part of a model, of which the fastest depends on the runtime, the device and the sizes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from onnxkit.errors import OptionError, unknown_name
from onnxkit.targets.target import Target, kernels

_OWN = "com.microsoft::"
_MULTI_HEAD = f"{_OWN}MultiHeadAttention"
_SKIP_NORMS = f"{_OWN}SkipLayerNormalization", f"{_OWN}SkipSimplifiedLayerNormalization"
_NORMS = "LayerNormalization", "RMSNormalization"


@dataclass(frozen=True)
class Spelling:
    """A change to a target's table."""

    adds: Collection[str] = ()
    """Of onnxruntime's own ops."""
    avoids: Collection[str] = ()
    wants: Collection[str] = ()
    """Features."""

    def suits(self, target: Target) -> bool:
        return not self.adds or any(op.startswith(_OWN) for op in target.kernels)


@dataclass(frozen=True)
class Family:
    signs: Collection[str]
    """Ops, of which a slimmed model holds one if the choice matters to it."""
    spellings: Mapping[str, Spelling]

    def spelled(self, target: Target, chosen: Spelling) -> Target:
        features = {feature for spelling in self.spellings.values() for feature in spelling.wants}
        return replace(
            target,
            kernels={**kernels(" ".join(chosen.adds), "float float16"), **target.kernels},
            avoided=target.avoided.union(chosen.avoids),
            features=target.features.difference(features).union(chosen.wants),
        )

    def beside(self, target: Target) -> Family:
        rivals = {
            name: rival
            for name, rival in self.spellings.items()
            if rival.suits(target) and self.spelled(target, rival) != target
        }
        return replace(self, spellings=rivals)


FAMILIES = {
    "attention": Family(
        ["Attention", _MULTI_HEAD],
        {
            "standard": Spelling(avoids=[_MULTI_HEAD]),
            "multi-head": Spelling(adds=[_MULTI_HEAD], avoids=["Attention"]),
            "unfused": Spelling(avoids=["Attention", _MULTI_HEAD]),
        },
    ),
    "projections": Family(["MatMul"], {"packed": Spelling(wants=["packed_projections"]), "separate": Spelling()}),
    "residuals": Family(
        [*_NORMS, *_SKIP_NORMS, "ReduceMean"],
        {
            "skip-norm": Spelling(adds=_SKIP_NORMS),
            "sum": Spelling(avoids=_SKIP_NORMS, wants=["unfused_residuals"]),
            "add": Spelling(avoids=_SKIP_NORMS),
        },
    ),
    "norms": Family([*_NORMS, *_SKIP_NORMS], {"fused": Spelling(), "unfused": Spelling(avoids=_NORMS)}),
    "gelu": Family(
        ["Gelu"],
        {
            "standard": Spelling(),
            "runtime": Spelling(adds=[f"{_OWN}Gelu", f"{_OWN}BiasGelu", f"{_OWN}FastGelu"]),
            "unfused": Spelling(avoids=["Gelu"]),
        },
    ),
    "rotary": Family(["RotaryEmbedding"], {"fused": Spelling(), "unfused": Spelling(avoids=["RotaryEmbedding"])}),
    "linear": Family(
        ["Gemm", "MatMul"], {"gemm": Spelling(wants=["linear_as_gemm"]), "matmul": Spelling(wants=["linear_as_matmul"])}
    ),
    "pointwise": Family(["Conv"], {"conv": Spelling(), "matmul": Spelling(wants=["pointwise_as_matmul"])}),
}
"""In the order in which they are tuned."""


def spelled(target: Target, choices: Mapping[str, str]) -> Target:
    for name, choice in choices.items():
        if name not in FAMILIES:
            raise unknown_name("family", name, FAMILIES)
        if (spelling := FAMILIES[name].spellings.get(choice)) is None:
            raise OptionError(f"{name} is spelled {' or '.join(FAMILIES[name].spellings)}, not {choice!r}")
        if not spelling.suits(target):
            raise OptionError(f"{name}={choice} needs onnxruntime's own ops, which the target {target.name} lacks")
        target = FAMILIES[name].spelled(target, spelling)
    return target


def families_for(target: Target, fixed: Collection[str]) -> dict[str, Family]:
    """The choices that are open, without those that the target makes anyway."""
    shared_cache = ("attention", "rotary") if "shared_cache" in target.features else ()  # it needs the fused ops
    return {name: family.beside(target) for name, family in FAMILIES.items() if name not in (*fixed, *shared_cache)}
