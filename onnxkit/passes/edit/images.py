"""Lets a model take pixels as they come from a decoder."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from fractions import Fraction
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layouts import IMAGE_NOTE, has_channels_last, looks_channels_last, note_layout
from onnxkit.errors import OptionError
from onnxkit.graph.tensors import Array
from onnxkit.pairs import key_and_text
from onnxkit.passes.edit.fitting import Fitting
from onnxkit.passes.edit.ports import Sizes, port_named, wrap_input
from onnxkit.passes.edit.protocol import ModelEdit
from onnxkit.rewrite import Builder
from onnxkit.verify.claims import Adapter, Remapped

_KEYS = "mean|std|scale|bgr|resize|crop|letterbox|pad|layout"
SizeSetting = bool | int | tuple[int, int]


@dataclass(frozen=True, eq=False)
class ImageInput(ModelEdit):
    """The input becomes uint8 NHWC. The model gets `(pixels / scale - mean) / std`, in its own order of channels."""

    input: str
    _: KW_ONLY
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    scale: float = 255.0
    """The divisor of the pixels. A number below 1 is taken for a factor."""
    bgr: bool = False
    """Whether the pixels come with blue first, as OpenCV gives them."""
    resize: SizeSetting = False
    crop: SizeSetting = False
    letterbox: SizeSetting = False
    pad: float = 114.0
    layout: str | None = field(default=None, repr=False)
    """The model's own, `nchw` or `nhwc`, for a graph that does not show it."""
    name, form = "--image-input", "NAME:mean=R/G/B,std=R/G/B, also with scale=, bgr, resize, crop and letterbox"

    def __post_init__(self) -> None:
        object.__setattr__(self, "bgr", bool(self.bgr))  # the note on the input spells it out
        numbers = np.concatenate([np.ravel(setting) for setting in (self.mean, self.std, self.scale, self.pad)])
        if not np.isfinite(numbers).all() or not np.all(self.std) or self.scale <= 0:
            raise OptionError(f"{self.name} needs finite numbers, a scale above 0 and no std of 0")
        if self.layout not in (None, "nchw", "nhwc"):
            raise OptionError(f"{self.name} takes layout=nchw or layout=nhwc, not {self.layout!r}")

    @classmethod
    def from_text(cls, text: str) -> Self:
        if (found := re.search(rf":\s*(?=({_KEYS})\b)", text)) is None:
            if "=" in text:
                raise ValueError
            return cls(text.removesuffix(":"))
        settings: dict[str, Any] = {}
        for part in map(str.strip, text[found.end() :].split(",")):
            key, value = key_and_text(part) if "=" in part else (part, "")
            if key in ("mean", "std"):
                settings[key] = tuple(map(float, value.split("/")))
            elif key in ("scale", "pad"):
                settings[key] = float(Fraction(value) if "/" in value else value)
            elif key in ("resize", "crop", "letterbox") and value:
                sizes = tuple(map(int, value.split("x")))
                settings[key] = sizes[0] if len(sizes) == 1 else sizes
            elif key == "layout":
                settings[key] = value.lower()
            elif key in _KEYS.split("|") and not value:
                settings[key] = True
            else:
                raise ValueError
        return cls(text[: found.start()], **settings)

    @property
    def least_opset(self) -> int:
        return 11 if self.resize or self.crop or self.letterbox else 0

    def apply(self, model: ir.Model) -> Remapped | None:
        port = port_named("input", self.input, model.graph.inputs)
        settings = repr(self).partition(", mean=")[2]
        if port.metadata_props.get(IMAGE_NOTE) == settings:
            return None
        if port.dtype is None or not port.dtype.is_floating_point() or port.shape is None or len(port.shape) != 4:
            raise OptionError(f"{self.name} needs an input of floats with four axes, and {self.input!r} is not one")
        is_last, guesses = self._has_channels_last(port, port.shape)
        if is_last:
            batch, height, width, channels = port.shape
        else:
            batch, channels, height, width = port.shape
        count = self._channel_count(channels)
        fitting = Fitting.of(self.resize, self.crop, self.letterbox, self.pad, (height, width))
        steps = _Preprocessing(self, fitting, count, port.dtype, is_last)
        sizes: Sizes = [f"{self.input}_height", f"{self.input}_width"] if fitting else [height, width]
        port.metadata_props[IMAGE_NOTE] = settings
        note_layout(port, "nhwc")
        with self.rewriting(model) as rewriter:
            inner = wrap_input(rewriter, port, ir.DataType.UINT8, [batch, *sizes, channels], steps.build).name or ""
        adapter = Adapter([self.input], [inner], steps.compute, steps.sample)
        return Remapped({self.input: inner}, adapters=[adapter], guesses=guesses)

    def _channel_count(self, declared: int | ir.SymbolicDim) -> int:
        """The number of channels, which the settings give where the model leaves it open."""
        lengths = {np.size(self.mean), np.size(self.std)}
        count = declared if isinstance(declared, int) else max(*lengths, 3 if self.bgr else 1)
        if not lengths <= {1, count} or (self.bgr and count < 3):
            raise OptionError(f"input {self.input!r} has {count} channel(s), which mean, std or bgr does not fit")
        return count

    def _has_channels_last(self, port: ir.Value, shape: ir.Shape) -> tuple[bool, list[str]]:
        """Whether the model itself has its channels last, and a guess if nothing settles that."""
        if self.layout is not None:
            return self.layout == "nhwc", []
        if (shown := has_channels_last(port)) is not None:
            return shown, []
        colours = max(np.size(self.mean), np.size(self.std), 3)
        if (shape[1] == colours) != (shape[3] == colours):
            return shape[3] == colours, []
        if (likely := looks_channels_last(shape)) is not None:
            return likely, []
        return False, [f"{self.input!r} is taken to be nchw, which the graph does not show; layout=nchw settles it"]


@dataclass(frozen=True)
class _Preprocessing:
    """The way from pixels to the model's own input, as nodes and in numpy."""

    settings: ImageInput
    fitting: Fitting | None
    channels: int
    dtype: ir.DataType
    is_last: bool
    """Whether the model itself has its channels last."""

    @property
    def _divisor(self) -> float:
        return max(self.settings.scale, 1 / self.settings.scale)

    @property
    def _order(self) -> list[int]:
        return [2, 1, 0, *range(3, self.channels)] if self.settings.bgr else list(range(self.channels))

    def build(self, b: Builder, pixels: ir.Value) -> ir.Value:
        """The swap comes last and the factor before it, since those fold into any Conv."""
        x = b.Cast(pixels, to=ir.DataType.FLOAT.value)
        is_last = self.is_last and not self.fitting
        if not is_last:
            x = b.Transpose(x, perm=[0, 3, 1, 2])
        if self.fitting:
            x = self.fitting.build(b, x)
        shift = np.asarray(np.multiply(self.settings.mean, self._divisor))
        if np.any(shift):
            x = b.Sub(x, self._per_channel(shift, is_last))
        factor = np.asarray(1 / np.multiply(self.settings.std, self._divisor))
        if np.any(factor != 1):
            x = b.Mul(x, self._per_channel(factor, is_last))
        if self.settings.bgr:
            x = b.Gather(x, self._order, axis=3 if is_last else 1)
        if self.is_last and not is_last:
            x = b.Transpose(x, perm=[0, 2, 3, 1])
        return x if self.dtype == ir.DataType.FLOAT else b.Cast(x, to=self.dtype.value)

    def _per_channel(self, numbers: Array, is_last: bool) -> Array:
        """The numbers in the pixels' order of channels, and in a shape that broadcasts along them."""
        if numbers.size == 1:
            return np.asarray(numbers.reshape(()), np.float32)
        ordered = numbers.ravel()[self._order].astype(np.float32)
        return ordered if is_last else ordered[:, None, None]

    def compute(self, pixels: Array) -> list[Array]:
        x = self.fitting.compute(pixels.astype(np.float64)) if self.fitting else pixels
        x = (x[..., self._order] / self._divisor - np.asarray(self.settings.mean)) / np.asarray(self.settings.std)
        return [(x if self.is_last else np.moveaxis(x, 3, 1)).astype(self.dtype.numpy())]

    def sample(self, rng: np.random.Generator, pixels: Array) -> list[Array]:
        """Pixels to check on. Those to be resized are smooth, since a runtime places the new ones in float32."""
        if not self.fitting:
            return [rng.integers(0, 256, (*pixels.shape[:3], self.channels), np.uint8)]
        height, width = max(self.fitting.size) + rng.integers(1, 60, 2)
        phases = rng.uniform(0, 6, (len(pixels), 1, 1, self.channels))
        waves = np.sin(np.arange(height)[:, None, None] / 7 + np.arange(width)[:, None] / 5 + phases)
        return [(128 + 120 * waves).astype(np.uint8)]
