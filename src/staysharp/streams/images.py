"""Image files, read as a viewer shows them."""

import io
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from staysharp.errors import InputError

MAX_PIXELS = 120_000_000
TOO_LARGE = f"larger than the limit of {MAX_PIXELS // 10**6} million pixels"
# Named, because Pillow's full list has formats that it hands to other programs.
FORMATS = [
    name
    for name in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
    if name in Image.registered_extensions().values()
]
DRAFT_MARGIN = 2  # decoding at twice the size needed leaves the model's own filter to shape the result


class UnreadableImageError(InputError):
    """An image cannot be read. `cause` says why, without the file's name."""

    cause = ""


def read_image(source: Path | BinaryIO, at_least: int | None = None) -> Image.Image:
    """Return the upright 8-bit sRGB picture, with transparency over white.

    Args:
        source: The file. Its content decides the format, not its name.
        at_least: The shortest side that the caller needs. A much larger JPEG is decoded at reduced scale.
    """
    try:
        with Image.open(source, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            reduced = image.draft(None, (DRAFT_MARGIN * at_least,) * 2) if at_least else None
            image.load()
            picture: Image.Image = image
            if reduced and reduced[1][2:] != image.size:  # the reduced size was rounded up with padding
                picture = image.resize(image.size, box=reduced[1])
            ImageOps.exif_transpose(picture, in_place=True)
            return _as_rgb(picture)
    except Exception as error:  # a damaged file can fail anywhere in a decoder
        cause = _cause(error, source)
        refusal = UnreadableImageError(f"{source}: {cause}" if isinstance(source, Path) else cause)
        refusal.cause = cause
        raise refusal from error


def is_image(path: Path) -> bool:
    """Whether the file begins as an image does, whatever its name."""
    try:
        Image.open(path, formats=FORMATS).close()
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
    return True


def _cause(error: Exception, source: Path | BinaryIO) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return TOO_LARGE
    if isinstance(error, UnidentifiedImageError):
        if isinstance(source, Path) and source.stat().st_size == 0:
            return "empty file"
        return f"not an image in a supported format ({', '.join(FORMATS)})"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, InputError):
        return str(error)
    return f"damaged image: {error}"


def _as_rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _as_eight_bits(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers ignore a profile that does not fit, too
            image = _to_srgb(profile, image.mode).apply(image)
    if alpha:
        return Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=8)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform:
    return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")


def _as_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey pixels, which Pillow's own conversion would clip."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise InputError(f"pixel values lie outside 0 to {white}, so black and white are unknown")
    grey = (values * 255 + 0.5 if image.mode == "F" else values >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
