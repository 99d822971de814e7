"""The images in a folder, in the order that people expect."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from staysharp.errors import InputError
from staysharp.streams.images import is_image

# A file named like a picture is listed even if it cannot be read, so that its absence is never silent.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif", ".jxl"),
}
LITTER = {
    "thumbs.db",
    "desktop.ini",
    "__macosx",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "lost+found",
}


def find_images(folder: str | Path) -> list[Path]:
    """The images under `folder`, relative to it, in natural order."""
    return scan_folder(folder)[0]


def scan_folder(folder: str | Path) -> tuple[list[Path], list[Path]]:
    """The images under `folder` and its other files, leaving out hidden files and system litter."""
    folder = Path(folder)
    if not folder.is_dir():
        raise InputError(
            f"{folder} is a file, not a folder." if folder.exists() else f"There is no folder {folder}."
        )
    images: list[Path] = []
    others: list[Path] = []
    for file in _walk(folder, Path(), frozenset()):
        (images if file.suffix.lower() in SUFFIXES or is_image(folder / file) else others).append(file)
    return images, others


def natural_key(name: str) -> tuple[list[int | str], str]:
    """Sort `frame_2` before `frame_10`, whatever their case."""
    pieces = re.split(r"(\d+)", name.casefold())
    return [int(piece) if position % 2 else piece for position, piece in enumerate(pieces)], name


def _walk(folder: Path, relative: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Follow links, except those that lead back up; pass over pipes and devices, which would block."""
    here = folder.resolve()
    if here in ancestors:
        return
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: natural_key(entry.name))
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in LITTER:
            continue
        if entry.is_symlink() and not Path(entry).exists():
            yield relative / entry.name
        elif entry.is_dir():
            yield from _walk(Path(entry), relative / entry.name, ancestors | {here})
        elif entry.is_file():
            yield relative / entry.name
