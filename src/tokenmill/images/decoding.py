"""Turns pictures, as people have them, into upright RGB."""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.images import ImageLimits

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")  # Pillow reads many more, some by running other programs
_MAX_ASPECT_RATIO = 200  # a processor that scales the short side would make a thinner picture huge


def decode(data: bytes, limits: ImageLimits) -> Image.Image:
    """Of an animation, take the first frame."""
    try:
        picture = Image.open(io.BytesIO(data), formats=_FORMATS)  # this reads only the header
    except UnidentifiedImageError:
        raise InvalidRequestError("it is not a JPEG, PNG, WebP, GIF or BMP file. Convert it to one.") from None
    except Image.DecompressionBombError:
        raise InvalidRequestError(f"it has more than {limits.max_pixels:,} pixels. Scale it down.") from None
    except Exception as error:
        raise _damaged(error) from error
    return to_rgb(picture, limits)


def from_array(array: Any) -> Image.Image:
    """Read bytes in numpy or torch, as [height, width], [height, width, channels] or [channels, height, width]."""
    pixels = np.asarray(array.cpu() if hasattr(array, "cpu") else array)
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise InvalidRequestError(f"it is {pixels.dtype} {list(pixels.shape)}. Give uint8 pixels, or a PIL image.")
    return Image.fromarray(pixels)


def to_rgb(picture: Image.Image, limits: ImageLimits) -> Image.Image:
    _check_size(*picture.size, limits)
    try:
        picture = ImageOps.exif_transpose(picture)
        if picture.mode.startswith("I"):  # Pillow would clip 16 bits, not scale them
            picture = Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
        if picture.has_transparency_data:
            background = Image.new("RGBA", picture.size, limits.background)
            picture = Image.alpha_composite(background, picture.convert("RGBA"))
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    except Exception as error:  # each decoder has errors of its own
        raise _damaged(error) from error


def _check_size(width: int, height: int, limits: ImageLimits) -> None:
    if width * height > limits.max_pixels:
        raise InvalidRequestError(
            f"it has {width} x {height} pixels, and the limit is {limits.max_pixels:,}. "
            "Scale it down, or raise max_image_pixels."
        )
    if max(width, height, 1) > _MAX_ASPECT_RATIO * min(width, height):
        raise InvalidRequestError(f"it is {width} x {height}. Crop it to at most {_MAX_ASPECT_RATIO} to 1.")


def _damaged(error: Exception) -> InvalidRequestError:
    return InvalidRequestError(f"its file is cut short or damaged ({error}). Save it again.")
