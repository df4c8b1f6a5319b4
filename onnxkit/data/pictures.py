"""Reads an image file as the pixels that a model's input takes."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layouts import has_channels_last, takes_bgr
from onnxkit.data.roles import fixed_size
from onnxkit.errors import OptionError, require_extra
from onnxkit.graph.tensors import Array

if TYPE_CHECKING:
    from PIL.Image import Image

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read_picture(path: Path, value: ir.Value) -> Array:
    """A batch of the picture, upright, and stretched to the input's size if that is fixed."""
    axes = _axes(value)
    batch, height, width, channels = (fixed_size(value, axis) for axis in axes)
    require_extra("images", "reading images", "PIL")
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        # Given a name, Pillow maps the file, and scrambles an uncompressed TIFF that is to be turned.
        with path.open("rb") as file, Image.open(file) as opened:
            image = _with_8_bits(ImageOps.exif_transpose(opened), opened.format)
            if image.has_transparency_data:  # Pillow warns when a palette's transparency is dropped in one step
                image = image.convert("RGBA")
            image = image.convert(_MODES[channels or 3])
    except UnidentifiedImageError as error:
        raise OptionError(f"cannot read the image {path}: it is in no format that Pillow knows") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise OptionError(f"cannot read the image {path}: {error}") from error
    image = image.resize((width or image.width, height or image.height), Image.Resampling.BILINEAR)
    pixels = np.atleast_3d(np.array(image))
    if takes_bgr(value):
        pixels[..., [0, 2]] = pixels[..., [2, 0]]
    nhwc = np.repeat(pixels[None], batch or 1, 0)
    return np.ascontiguousarray(nhwc.transpose(np.argsort(axes)))


def _axes(value: ir.Value) -> tuple[int, ...]:
    """The input's axes of the batch, the height, the width and the channels."""
    if value.dtype == ir.DataType.UINT8 and len(value.shape or ()) == 4:
        is_last = has_channels_last(value)
        if is_last is None:
            is_last = fixed_size(value, 3) in _MODES or fixed_size(value, 1) not in _MODES
        axes = (0, 1, 2, 3) if is_last else (0, 2, 3, 1)
        if (fixed_size(value, axes[3]) or 3) in _MODES:
            return axes
    raise OptionError(
        f"images need an input of uint8 pixels, and {value.name!r} is not one; --image-input says how to prepare them"
    )


def _with_8_bits(image: Image, file_format: str | None) -> Image:
    """The image with its grey levels scaled to 8 bits. Pillow's own conversion would clip them."""
    from PIL.Image import fromarray

    if image.mode.startswith("I;16") or (image.mode == "I" and file_format != "TIFF"):
        whites = [65535]
    elif image.mode in ("I", "F"):  # floats and 32-bit integers do not say which level is white
        whites = [1, 255, 65535] if image.mode == "F" else [255, 65535]
    else:
        return image
    levels = np.asarray(image, np.float64)
    white = next((white for white in whites if 0 <= levels.min() <= levels.max() <= white), None)
    if white is None:
        raise ValueError("its levels do not lie between 0 and 65535; save it with 8 or 16 bits, or give arrays")
    return fromarray(np.rint(levels * 255 / white).astype(np.uint8))
