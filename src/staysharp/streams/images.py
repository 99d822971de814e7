"""Image files, read as a viewer shows them."""

import io
import os
import stat
from contextlib import nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from PIL import ExifTags, Image, ImageCms, ImageFile, UnidentifiedImageError
from PIL.Image import Transpose
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import TiffImageFile

from staysharp.errors import InputError, MissingExtraError, StaysharpError, import_extra
from staysharp.streams.depth import is_deep, load_deep

MAX_PIXELS = 120_000_000
TOO_LARGE = f"larger than the limit of {MAX_PIXELS // 10**6} million pixels"
# Named, because Pillow's full list has formats that it hands to other programs.
FORMATS = [
    name
    for name in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
    if name in Image.registered_extensions().values()
]
DRAFT_MARGIN = 2  # decoding at twice the size needed leaves the model's own filter to shape the result
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_TURNS = {  # by EXIF orientation
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_SIDEWAYS = [_TURNS[orientation] for orientation in (5, 6, 7, 8)]
_FULL_SIZE = "staysharp-size"


class UnreadableImageError(InputError):
    """An image cannot be read. `cause` says why, without the file's name."""

    cause = ""


def read_image(
    source: Path | BinaryIO, at_least: int | None = None, bit_depth: int | None = None
) -> Image.Image:
    """Return the upright 8-bit sRGB picture, with transparency over white.

    Args:
        source: The file. Its content decides the format, not its name.
        at_least: The shortest side that the caller needs. A much larger JPEG is decoded at reduced scale.
        bit_depth: How many bits, from the lowest, are used in 16-bit pixels that do not declare it.
    """
    try:
        with open_regular(source) if isinstance(source, Path) else nullcontext(source) as file:
            image = _identify(file)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            stored = image.size
            picture = load_deep(image, file, bit_depth) if is_deep(image) else _load(image, at_least)
            width, height = stored if isinstance(image, JpegImageFile) else picture.size
            turn = _turn(image)
            picture = _as_rgb(picture, image.info.get("icc_profile"))
            picture = picture if turn is None else picture.transpose(turn)
            picture.info[_FULL_SIZE] = (height, width) if turn in _SIDEWAYS else (width, height)
            return picture
    except Exception as error:  # a damaged file can fail anywhere in a decoder
        cause = _cause(error)
        refusal = UnreadableImageError(f"{source}: {cause}" if isinstance(source, Path) else cause)
        refusal.cause = cause
        raise refusal from error


def full_size(picture: Image.Image) -> tuple[int, int]:
    """Its upright width and height, though `read_image` may have decoded it at a reduced scale."""
    return picture.info.get(_FULL_SIZE, picture.size)


def is_image(path: Path) -> bool:
    """Whether the file begins as an image does, whatever its name."""
    try:
        with open_regular(path) as file:
            _identify(file)
    except Image.DecompressionBombError, MissingExtraError:
        return True
    except OSError, ValueError, SyntaxError:
        return False
    return True


def open_regular(path: Path) -> BinaryIO:
    """Open a file, but no pipe or device, which would block."""
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        os.scandir(path).close()  # a folder that cannot be listed says why
    if not stat.S_ISREG(mode):
        raise InputError("not a regular file")
    return path.open("rb")


class _Jpeg(JpegImageFile):
    """Pillow takes a photo for no image at all if it cannot work out the resolution, which nothing here needs."""

    def _read_dpi_from_exif(self) -> None:
        pass


class _Tiff(TiffImageFile):
    """As `_Jpeg`."""

    def _setup(self) -> None:
        self.tag_v2[ExifTags.Base.ResolutionUnit] = 1  # none, so that Pillow converts nothing
        try:
            super()._setup()
        except SyntaxError as error:
            raise InputError("an unsupported kind of TIFF, such as 10 or 14 packed bits") from error


def _identify(file: BinaryIO) -> ImageFile.ImageFile:
    with suppress(UnidentifiedImageError):
        return Image.open(file, formats=FORMATS)
    file.seek(0)
    head = file.read(12)
    file.seek(0)
    if head[4:8] == b"ftyp" and head[8:] in _HEIF_BRANDS:
        return import_extra("pillow_heif", "heic").HeifImageFile(file)
    if head.startswith(b"\xff\xd8\xff"):
        return _Jpeg(file)
    if head.startswith((b"II*\0", b"MM\0*")):
        return _Tiff(file)
    raise InputError(
        f"not an image in a supported format ({', '.join(FORMATS)}, HEIC)" if head else "empty file"
    )


def _load(image: ImageFile.ImageFile, at_least: int | None) -> Image.Image:
    reduced = image.draft(None, (DRAFT_MARGIN * at_least,) * 2) if at_least else None
    image.load()
    if reduced and reduced[1][2:] != image.size:  # the reduced size was rounded up with padding
        return image.resize(image.size, box=reduced[1])
    return image


def _turn(image: Image.Image) -> Transpose | None:
    """Read the one tag. `ImageOps.exif_transpose` writes all the others back, and fails on any odd one."""
    try:
        return _TURNS.get(int(image.getexif()[ExifTags.Base.Orientation]))
    except Exception:  # junk can fail anywhere in the parser, and viewers show the picture all the same
        return None


def _cause(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return TOO_LARGE
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, StaysharpError):
        return str(error)
    return f"damaged image: {error}"


def _as_rgb(image: Image.Image, profile: bytes | None) -> Image.Image:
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
