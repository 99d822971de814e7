"""Hashes that tell one dataset or plugin from another, wherever it lies."""

import hashlib
import math
import os
from pathlib import Path

from staysharp.bench.results import MARKER
from staysharp.errors import InputError
from staysharp.streams import Stream, listing

READ_FILES = 4096
READ_BYTES = 256 * 2**20


def fingerprint(place: str) -> str:
    """Hash a URL's text, or the names, sizes and contents of a file or of the files in a folder.

    Datasets reach terabytes, so contents are read from at most `READ_FILES` evenly spaced files, which share
    `READ_BYTES`. Hidden files, and results of this program, do not count.
    """
    if "://" in place:
        return hashlib.sha256(place.rstrip("/").encode()).hexdigest()[:16]
    if not Path(place).exists():
        raise InputError(f"There is no file or folder {place}.")
    return _hash(_files(place) if Path(place).is_dir() else [place], root=place)


def fingerprint_listed(stream: Stream) -> str | None:
    """Hash an `as-is` stream's CSV with the images that it names. Other streams give None."""
    first = stream.segments[0]
    if not isinstance(first, listing.Run):
        return None
    rows = first.table.rows(0, stream.describe()["images"])
    images = _hash([str(first.table.locate(row)) for row in rows], root=str(first.table.path.parent))
    return hashlib.sha256((fingerprint(str(first.table.path)) + images).encode()).hexdigest()[:16]


def _hash(files: list[str], root: str) -> str:
    digest = hashlib.sha256()
    for file in files:
        digest.update(os.fsencode(f"{file.removeprefix(root)}\0{Path(file).stat().st_size}\0"))
    sample = files[:: math.ceil(len(files) / READ_FILES) or 1]
    for file in sample:
        with Path(file).open("rb") as opened:
            digest.update(opened.read(min(READ_BYTES // len(sample), Path(file).stat().st_size)))
    return digest.hexdigest()[:16]


def _files(folder: str) -> list[str]:
    files: list[str] = []
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        real = os.path.realpath(parent)
        if real in seen or MARKER in names:
            folders.clear()
            continue
        seen.add(real)
        paths = (f"{parent}{os.sep}{name}" for name in sorted(names) if not name.startswith("."))
        files += filter(os.path.isfile, paths)
    return files
