"""Brings a picture of any size to the one that a model takes, in nodes and in numpy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Builder

Size = tuple[int, int]
_LARGEST_SIDE = 1 << 14


@dataclass(frozen=True)
class Fitting:
    """A bilinear resize, and then a crop or padding about the centre."""

    scaling: Literal["none", "stretch", "cover", "inside"]
    box: Size
    """What the scaling goes by."""
    size: Size
    pad: float

    @classmethod
    def of(cls, resize: object, crop: object, letterbox: object, pad: float, own: Sequence[object]) -> Fitting | None:
        """Each setting is False, True for the model's `own` height and width, one side, or both."""
        if not (resize or crop or letterbox):
            return None
        if letterbox and (resize or crop):
            raise OptionError("letterbox resizes by itself, so it cannot go with resize or crop")
        size = _size(letterbox or crop or resize, own)
        if any(isinstance(fixed, int) and fixed != side for fixed, side in zip(own, size, strict=True)):
            raise OptionError(f"the picture would be {size[0]}x{size[1]}, but the model takes {own[0]}x{own[1]}")
        if letterbox:
            return cls("inside", size, size, pad)
        if not (resize and crop):
            return cls("stretch" if resize else "none", size, size, pad)
        box = _size(resize, size)
        if box[0] < size[0] or box[1] < size[1]:
            raise OptionError(f"the picture would be resized to less than the crop of {size[0]}x{size[1]}")
        return cls("cover" if isinstance(resize, int) else "stretch", box, size, pad)

    def build(self, b: Builder, x: ir.Value) -> ir.Value:
        """The nodes that fit a batch of pictures in NCHW."""
        shape = b.Shape(x)
        sides = b.Slice(shape, [2], [4])
        if self.scaling != "none":
            sides = b.constant(np.array(self.box)) if self.scaling == "stretch" else self._scaled(b, sides)
            nothing = np.zeros(0, np.float32) if b.opset < 13 else None
            x = b.Resize(x, nothing, nothing, b.Concat(b.Slice(shape, [0], [2]), sides, axis=0), mode="linear")
        if self.scaling == "inside":
            spare = b.Sub(list(self.size), sides)
            before = b.Div(spare, 2)
            pads = b.Concat([0, 0], before, [0, 0], b.Sub(spare, before), axis=0)
            return self._labelled(b, b.Pad(x, pads, np.float32(self.pad)))
        if self.scaling == "stretch" and self.box == self.size:
            return x
        starts = b.Div(b.Sub(sides, list(self.size)), 2)
        return self._labelled(b, b.Slice(x, starts, b.Add(starts, list(self.size)), [2, 3]))

    def _scaled(self, b: Builder, sides: ir.Value) -> ir.Value:
        """The height and width after scaling. They are computed in integers, so that every runtime rounds alike."""
        box = b.constant(np.array(self.box))
        crossed = b.Mul(sides, list(self.box[::-1]))
        tall, wide = b.Gather(crossed, [0]), b.Gather(crossed, [1])
        goes_by_width = b.Less(wide, tall) if self.scaling == "cover" else b.Less(tall, wide)
        axis = b.Cast(goes_by_width, to=ir.DataType.INT64.value)
        scaled = b.Mul(sides, b.Gather(box, axis))
        side = b.Gather(sides, axis)
        if self.scaling == "cover":
            return b.Div(scaled, side)
        rounded = b.Div(b.Add(b.Mul(scaled, 2), side), b.Mul(side, 2))
        return b.Add(rounded, b.Cast(b.Equal(rounded, 0), to=ir.DataType.INT64.value))

    def _labelled(self, b: Builder, x: ir.Value) -> ir.Value:
        """A Reshape after which the sizes are known, and at which a picture that is smaller than the crop fails."""
        return b.Reshape(x, [0, 0, *self.size])

    def compute(self, x: Array) -> Array:
        """The fitted pictures in numpy, for a batch in NHWC."""
        sides = self._scaled_sides(x.shape[1:3])
        for axis, side, size in zip((1, 2), sides, self.size, strict=True):
            rows = _resized(np.moveaxis(x, axis, -1), side)
            x = np.moveaxis(self._centred(rows, size), -1, axis)
        return x

    def _scaled_sides(self, sides: Sequence[int]) -> Sequence[int]:
        if self.scaling == "none":
            return sides
        if self.scaling == "stretch":
            return self.box
        factors = [wanted / side for wanted, side in zip(self.box, sides, strict=True)]
        axis = factors.index(max(factors) if self.scaling == "cover" else min(factors))
        rounding = 0 if self.scaling == "cover" else sides[axis] / 2
        return [max(1, int((side * self.box[axis] + rounding) // sides[axis])) for side in sides]

    def _centred(self, x: Array, size: int) -> Array:
        """The last axis, cropped or padded to this size."""
        side = x.shape[-1]
        start = abs(side - size) // 2
        if side >= size:
            return x[..., start : start + size]
        return np.pad(x, [(0, 0), (0, 0), (0, 0), (start, size - side - start)], constant_values=self.pad)


def _resized(x: Array, side: int) -> Array:
    """The last axis, interpolated linearly to this length."""
    last = x.shape[-1] - 1
    places = ((np.arange(side) + 0.5) * x.shape[-1] / side - 0.5).clip(0, last)
    below = places.astype(int)
    share = places % 1
    resized: Array = x[..., below] * (1 - share) + x[..., np.minimum(below + 1, last)] * share
    return resized


def _size(setting: object, own: Sequence[object]) -> Size:
    if setting is True:
        sides = own
    elif isinstance(setting, Sequence):
        sides = setting
    else:
        sides = (setting, setting)
    numbers = [side for side in sides if isinstance(side, int) and 0 < side <= _LARGEST_SIDE]
    if len(numbers) == len(sides) == 2:
        return numbers[0], numbers[1]
    if setting is True:
        raise OptionError("the model takes pictures of any size, so give one, as in crop=224 or resize=480x640")
    raise OptionError(f"a picture's size is one or two numbers from 1 to {_LARGEST_SIDE}, not {setting!r}")
