"""The images in a tar file or a WebDataset shard, in the order in which they are stored."""

import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath

from PIL import Image

from staysharp.errors import InputError
from staysharp.predict.frames import LARGEST_MEMBER, Frame
from staysharp.streams import folders
from staysharp.streams.archives import Member, tar_members
from staysharp.streams.images import read_image

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def read(path: Path) -> Iterator[Frame]:
    with path.open("rb") as file:
        for member in tar_members(file, LARGEST_MEMBER, "r:*"):
            name = PurePosixPath(member.name.lower())
            if any((part.startswith(".") and part != "..") or part in folders.LITTER for part in name.parts):
                continue
            shown = member.name.removeprefix("./")
            if name.name.endswith((*SUFFIXES, ".zip")):
                yield Frame(shown, error="an archive inside an archive, which is not opened")
            elif name.suffix in folders.SUFFIXES:
                yield Frame(shown, partial(_load, member))


def _load(member: Member, at_least: int) -> Image.Image:
    try:
        content = member.read()
    except OSError as error:  # gzip's and bzip2's word for damage
        raise InputError(f"damaged archive: {error}") from error
    if not content:
        raise InputError("empty file")
    return read_image(io.BytesIO(content), at_least)
