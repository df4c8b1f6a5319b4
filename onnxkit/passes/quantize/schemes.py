"""The ways to quantise one layer, and which of them a run may choose from."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnxkit.analysis.layers import Layer
from onnxkit.errors import OptionError, unknown_name
from onnxkit.graph.select import split_names

Choices: TypeAlias = int | str | Iterable[int | str]

BITS = (8, 4)
BLOCKS = (None, 32, 64, 128, 256, 512)
ACTIVATIONS = ("float", "dynamic-row", "dynamic-tensor", "static-minmax", "static-percentile")


@dataclass(frozen=True)
class Scheme:
    bits: int
    block: int | None
    """How many weights share a scale. None is a whole output channel."""
    activations: str

    def __str__(self) -> str:
        return "float" if self == FLOAT else f"int{self.bits}/{self.block or 'channel'}/{self.activations}"

    @property
    def is_static(self) -> bool:
        return self.activations.startswith("static")

    @property
    def has_one_range(self) -> bool:
        """Whether all the input is rounded to one grid, so that small rows suffer as much as large ones."""
        return self.is_static or self.activations == "dynamic-tensor"


FLOAT = Scheme(32, None, "float")
Assignment: TypeAlias = dict[Layer, Scheme]
_SCHEMES = [Scheme(*parts) for parts in itertools.product(BITS, BLOCKS, ACTIVATIONS)]


def scheme_named(name: str) -> Scheme:
    known = {str(scheme): scheme for scheme in (FLOAT, *_SCHEMES)}
    if name not in known:
        raise unknown_name("scheme", name, known)
    return known[name]


def opset_for(layer: Layer, scheme: Scheme, target: str) -> int:
    """The oldest opset in which the scheme can be written."""
    if scheme == FLOAT:
        return 1
    if layer.kind == "embedding":
        return 7
    if layer.kind == "matmul" and scheme.block and target == "onnxruntime":
        return 11
    if scheme.bits == 4 or (layer.kind == "matmul" and scheme.block):
        return 21
    if scheme.is_static or target == "tensorrt":
        return 13
    return 7 if scheme.activations == "float" else 11


def fits(layer: Layer, scheme: Scheme, target: str) -> bool:
    """Whether the target can run the layer that way."""
    is_weight_only = scheme.activations == "float"
    if scheme.block and scheme.block >= layer.depth and (layer.kind != "matmul" or scheme.block > 32):
        return False
    if target == "tensorrt":
        if scheme.block:
            return layer.kind == "matmul" and is_weight_only and scheme.bits == 4 and scheme.block in (64, 128)
        return layer.kind != "embedding" and scheme.bits == 8 and scheme.is_static
    if layer.kind == "matmul":
        has_own_op = target == "onnxruntime" and scheme.activations == "dynamic-row"
        return not scheme.block or is_weight_only or has_own_op
    if scheme.block and layer.depth % scheme.block:
        return False
    if layer.kind == "conv":
        return is_weight_only or (scheme.has_one_range and not scheme.block)
    is_reshaped = scheme.block or scheme.bits == 4
    return is_weight_only and (not is_reshaped or (layer.input_rank is not None and layer.depth % 2 == 0))


@dataclass(frozen=True)
class SchemeSpace:
    """What the flags allow."""

    bits: Sequence[int] = BITS
    blocks: Sequence[int | None] = BLOCKS
    activations: Sequence[str] = ACTIVATIONS

    @classmethod
    def of(cls, weights: Choices | None, block_sizes: Choices | None, activations: Choices | None) -> SchemeSpace:
        kinds = {
            kind: [it for it in ACTIVATIONS if it.startswith(kind)] for kind in ("dynamic", "static", *ACTIVATIONS)
        }
        return cls(
            [int(name) for name in _chosen("weights", weights, [str(bits) for bits in BITS])],
            [
                None if name == "channel" else int(name)
                for name in _chosen("block sizes", block_sizes, [str(block or "channel") for block in BLOCKS])
            ],
            [name for kind in _chosen("activations", activations, list(kinds)) for name in kinds[kind]],
        )

    def schemes(self, layer: Layer, target: str, opset: int) -> list[Scheme]:
        """The finest first. A table has no activations, so that flag does not bind it."""
        return [
            scheme
            for scheme in _SCHEMES
            if scheme.bits in self.bits
            and scheme.block in self.blocks
            and (scheme.activations in self.activations or layer.kind == "embedding")
            and fits(layer, scheme, target)
            and opset_for(layer, scheme, target) <= opset
        ]


def _chosen(what: str, given: Choices | None, known: list[str]) -> list[str]:
    if given is None:
        return known
    names = split_names(map(str, given if isinstance(given, Iterable) and not isinstance(given, str) else [given]), ())
    if not names or not set(names) <= set(known):
        raise OptionError(f"the {what} must be among {', '.join(known)}, not {','.join(names)!r}")
    return names
