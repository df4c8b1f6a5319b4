"""The ways to quantise one layer, and which of them a run may choose from."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from onnxkit.analysis.layers import Layer
from onnxkit.analysis.weights import Weight
from onnxkit.compress.quantize.grids import WeightFormat
from onnxkit.errors import OptionError, unknown_name
from onnxkit.graph.select import split_names
from onnxkit.targets.releases import Flaw
from onnxkit.targets.target import BLOCKED_PRODUCTS, NO_4_BIT_CAST, SIZES_ON_HOST, SYMMETRIC_PAIRS, Target

Choices: TypeAlias = int | str | Iterable[int | str]

BITS = (8, 4)
BLOCKS = (None, 32, 64, 128, 256, 512)
_REFUSED_BY_SOME = 512
"""Some releases of onnxruntime load no MatMulNBits with this block, so only the user may choose it."""
ACTIVATIONS = ("float", "dynamic-row", "dynamic-tensor", "static-minmax", "static-percentile")


@dataclass(frozen=True)
class Scheme:
    bits: int
    block: int | None
    """How many weights share a scale. None is a whole output channel."""
    activations: str
    has_zero_points: bool = False
    is_smoothed: bool = True
    """Whether the layer gets nodes that even out its input, if calibration has found that uneven."""

    def __str__(self) -> str:
        if self == FLOAT:
            return "float"
        integer = "uint" if self.has_zero_points else "int"
        name = f"{integer}{self.bits}/{self.block or 'channel'}/{self.activations}"
        return name if self.is_smoothed else f"{name}/unsmoothed"

    @property
    def is_dynamic(self) -> bool:
        return self.activations.startswith("dynamic")

    @property
    def is_static(self) -> bool:
        return self.activations.startswith("static")

    @property
    def has_one_range(self) -> bool:
        """Whether all the input is rounded to one grid, so that small rows suffer as much as large ones."""
        return self.is_static or self.activations == "dynamic-tensor"

    @property
    def unsmoothed(self) -> Scheme:
        """Only an integer product with a range of its own can do without: a fixed range would clip too much."""
        return replace(self, is_smoothed=False) if self.is_dynamic and not self.block else self

    def for_layer(self, layer: Layer) -> Scheme:
        """A table has no activations."""
        return replace(self, activations="float") if layer.kind == "embedding" else self

    def nearest(self, offered: Sequence[Scheme]) -> Scheme:
        """The offered scheme that is most like this: with another size of block, or else with 8 bits per channel."""
        alike = [other for other in offered if (other.bits, bool(other.block)) == (self.bits, bool(self.block))]
        per_channel = [other for other in offered if (other.bits, other.block) == (8, None)]

        def distance(other: Scheme) -> tuple[float, ...]:
            blocks = abs(math.log((other.block or 1) / (self.block or 1)))
            activations = other.activations != self.activations, other.activations != "float"
            details = other.has_zero_points != self.has_zero_points, blocks, other.is_smoothed != self.is_smoothed
            return *activations, *details

        return min(alike or per_channel or [FLOAT], key=distance)


FLOAT = Scheme(32, None, "float")
Assignment: TypeAlias = dict[Layer, Scheme]
_SCHEMES = [Scheme(*parts) for parts in itertools.product(BITS, BLOCKS, ACTIVATIONS)]
_SCHEMES += [replace(scheme, has_zero_points=True) for scheme in _SCHEMES if scheme.bits == 4 and scheme.block]


def assignment_of(layers: Sequence[Layer], schemes: Mapping[Weight, Scheme]) -> Assignment:
    """Each layer with its weight's scheme, or in float if that has none."""
    chosen = {layer: scheme.for_layer(layer) for weight, scheme in schemes.items() for layer in weight.layers}
    return dict.fromkeys(layers, FLOAT) | chosen


def scheme_named(name: str) -> Scheme:
    known = {str(scheme): scheme for scheme in (FLOAT, *_SCHEMES, *(scheme.unsmoothed for scheme in _SCHEMES))}
    if name not in known:
        raise unknown_name("scheme", name, known)
    return known[name]


def is_symmetric(target: Target) -> bool:
    """Whether the target takes only Q/DQ pairs, with positive scales and no zero points."""
    return SYMMETRIC_PAIRS in target.features


def has_own_op(layer: Layer, scheme: Scheme, target: Target) -> bool:
    """Whether the layer is written as MatMulNBits."""
    has_bits = scheme.bits == 4 or not target.release.has(Flaw.NO_8_BIT_BLOCKS)
    return layer.kind == "matmul" and bool(scheme.block) and BLOCKED_PRODUCTS in target.features and has_bits


def is_fused_on_loading(weight: Weight, layer: Layer, scheme: Scheme, target: Target) -> bool:
    """onnxruntime makes a MatMulNBits with 8-bit inputs of a DequantizeLinear in blocks and its product.

    In a body it fails to load that if the weight is an outer graph's, so there the weight is widened by other ops.
    """
    is_blocked = layer.kind == "matmul" and bool(scheme.block) and not has_own_op(layer, scheme, target)
    return is_blocked and not weight.is_tied and (is_symmetric(target) or not layer.is_nested)


def rounds_output(layer: Layer, scheme: Scheme, target: Target) -> bool:
    """onnxruntime has an integer convolution only for a result that is rounded too."""
    return layer.kind == "conv" and scheme.is_static and not is_symmetric(target)


def format_of(schemes: Sequence[Scheme], target: Target) -> WeightFormat:
    """A format that suits all these schemes, which differ only in their activations."""
    first = schemes[0]
    is_integer = not first.block and any(scheme.activations != "float" for scheme in schemes)
    is_positive = is_symmetric(target) or any(scheme.is_static for scheme in schemes)
    return WeightFormat(first.bits, first.block, first.has_zero_points, is_positive and first.bits == 4, is_integer)


def opset_for(layer: Layer, scheme: Scheme, target: Target) -> int:
    """The oldest opset in which the scheme can be written."""
    if scheme == FLOAT:
        return 1
    if layer.kind == "embedding":
        return 7
    if has_own_op(layer, scheme, target):
        return 11
    if scheme.bits == 4 or (layer.kind == "matmul" and scheme.block):
        return 21
    if scheme.is_static or is_symmetric(target):
        return 13
    return 7 if scheme.activations == "float" else 11


def fits(layer: Layer, scheme: Scheme, target: Target) -> bool:
    """Whether the target can run the layer that way."""
    is_weight_only, depth = scheme.activations == "float", layer.matrix_shape[1]
    if scheme.block and scheme.block >= depth and (layer.kind != "matmul" or scheme.block > 32):
        return False
    if is_symmetric(target):
        if scheme.block:
            is_offered = scheme in (Scheme(4, 64, "float"), Scheme(4, 128, "float"))
            return is_offered and layer.kind == "matmul" and depth % scheme.block == 0  # it takes no partial block
        return layer.kind in ("matmul", "conv") and scheme.bits == 8 and scheme.is_static
    if not (_release_has_kernels(layer, scheme, target) and _is_legal(layer, scheme, target)):
        return False
    if layer.kind == "matmul":
        is_per_block = has_own_op(layer, scheme, target) and scheme.activations == "dynamic-row"
        return not scheme.block or is_weight_only or is_per_block
    if scheme.block and depth % scheme.block:
        return False
    if layer.kind != "embedding":
        return is_weight_only or (layer.kind == "conv" and scheme.has_one_range and not scheme.block)
    is_reshaped = scheme.block or scheme.bits == 4
    can_be_reshaped = layer.input_rank is not None and depth % 2 == 0
    return is_weight_only and not scheme.has_zero_points and (not is_reshaped or can_be_reshaped)


def _release_has_kernels(layer: Layer, scheme: Scheme, target: Target) -> bool:
    may_cast = scheme.bits == 4 and layer.kind != "embedding" and not has_own_op(layer, scheme, target)
    if may_cast and (NO_4_BIT_CAST in target.features or target.release.has(Flaw.NO_4_BIT_CAST)):
        return False
    is_integer_conv = layer.kind == "conv" and scheme.is_dynamic
    return not (is_integer_conv and target.release.has(Flaw.NO_SIGNED_CONV))


def _is_legal(layer: Layer, scheme: Scheme, target: Target) -> bool:
    """Whether the target's table has the ops in which the layer would be written."""
    if has_own_op(layer, scheme, target):
        return True
    if layer.kind == "embedding":
        on_bytes = "on int8" if scheme == Scheme(8, None, "float") else "on uint8"
        return SIZES_ON_HOST in target.features or (target.takes("Gather", on_bytes) and target.takes("Cast", on_bytes))
    on_weights = f"on {'u' if scheme.has_zero_points else ''}int{scheme.bits}"
    if layer.kind == "matmul" and scheme.block:
        partial = "with a partial block" if layer.matrix_shape[1] % scheme.block else None
        return target.takes("DequantizeLinear", on_weights, "with constant x", "outside a pair", "in blocks", partial)
    is_cast = scheme.bits == 4 or scheme.activations == "float"
    return takes_activations(target, scheme, layer.kind) and (
        not is_cast or target.takes("Cast", on_weights, "with constant input")
    )


def takes_activations(target: Target, scheme: Scheme, kind: str = "matmul") -> bool:
    """Whether the target has the ops that round the input of such a layer. MatMulNBits rounds its own."""
    if scheme.is_static:
        return target.takes("QuantizeLinear", "in a pair") and target.takes("DequantizeLinear", "in a pair")
    if scheme.is_dynamic and not scheme.block:
        product = "ConvInteger" if kind == "conv" else "MatMulInteger"
        return target.takes("DynamicQuantizeLinear") and target.takes(product)
    return True


@dataclass(frozen=True)
class SchemeSpace:
    """The schemes that the flags allow."""

    bits: Sequence[int] = BITS
    blocks: Sequence[int | None] = BLOCKS
    activations: Sequence[str] = ACTIVATIONS

    @classmethod
    def of(cls, weights: Choices | None, block_sizes: Choices | None, activations: Choices | None) -> SchemeSpace:
        bit_names = _chosen("weights", weights, [str(bits) for bits in BITS])
        block_names = _chosen("block sizes", block_sizes, [str(block or "channel") for block in BLOCKS])
        if block_sizes is None:
            block_names = [name for name in block_names if name != str(_REFUSED_BY_SOME)]
        kinds = _chosen("activations", activations, ["dynamic", "static", *ACTIVATIONS])
        return cls(
            bits=[int(name) for name in bit_names],
            blocks=[None if name == "channel" else int(name) for name in block_names],
            activations=[name for kind in kinds for name in ACTIVATIONS if name.startswith(kind)],
        )

    def __contains__(self, scheme: Scheme) -> bool:
        return scheme.bits in self.bits and scheme.block in self.blocks and scheme.activations in self.activations

    def schemes(self, layer: Layer, target: Target, opset: int) -> list[Scheme]:
        """The schemes that fit the layer, the finest first. A table has no activations, so any are allowed."""
        space = replace(self, activations=ACTIVATIONS) if layer.kind == "embedding" else self
        fitting = (scheme for scheme in _SCHEMES if scheme in space and fits(layer, scheme, target))
        return [scheme for scheme in fitting if opset_for(layer, scheme, target) <= opset]

    def shared(self, weight: Weight, target: Target, opset: int) -> list[Scheme]:
        """The schemes under which all the weight's layers read one constant."""
        by_layer = {layer: set(self.schemes(layer, target, opset)) for layer in weight.layers}

        def suits_all(scheme: Scheme) -> bool:
            if weight.is_tied and scheme.bits == 4 and not scheme.block and scheme.activations != "float":
                return False  # no integer product reads a table's nibbles
            return all(scheme.for_layer(layer) in own for layer, own in by_layer.items())

        return list(filter(suits_all, self.schemes(weight.lead, target, opset)))


def _chosen(what: str, given: Choices | None, known: list[str]) -> list[str]:
    if given is None:
        return known
    words = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
    names = split_names(map(str, words), ())
    if not names or not set(names) <= set(known):
        raise OptionError(f"the {what} must be among {', '.join(known)}, not {','.join(names)!r}")
    return names
