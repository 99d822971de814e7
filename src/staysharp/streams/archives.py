"""Tar files, read member by member in bounded memory. Nothing is ever unpacked to disk."""

import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO, NamedTuple, Self

from staysharp.errors import InputError

LARGEST_HEADER = 2**20


class ArchiveError(InputError):
    """An archive or a member cannot be read. The message does not name the archive."""


class Member(NamedTuple):
    """`read` works until the next member is asked for."""

    name: str
    read: Callable[[], bytes]


def tar_members(file: BinaryIO, largest: int, mode: Any = "r|") -> Iterator[Member]:
    """Every member but the folders, as stored. One of more than `largest` bytes is refused unread.

    Args:
        mode: As for `tarfile.open`. Use "r:*" for compressed files, since "r|*" inflates without a bound.
    """
    with _as_archive_error(), tarfile.open(fileobj=file, mode=mode, tarinfo=_CheckedHeader) as archive:
        while (header := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]  # or it would keep every header
            if not header.isdir():
                yield Member(header.name, partial(_read, archive, header, largest))
            if header.size > largest and (mode != "r:*" or archive.fileobj is not file):
                # Passing over it would mean fetching or inflating all of it.
                raise ArchiveError(f"not read past {header.name}, which is {too_large(largest)}")


def too_large(largest: int) -> str:
    return f"larger than the limit of {largest // 2**20} MiB"


def _read(archive: tarfile.TarFile, header: tarfile.TarInfo, largest: int) -> bytes:
    if header.size > largest:
        raise ArchiveError(too_large(largest))
    content = archive.extractfile(header) if header.isfile() else None
    if content is None:
        raise ArchiveError("a link or a device, which is not followed inside an archive")
    with _as_archive_error():
        return content.read()


@contextmanager
def _as_archive_error() -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, RecursionError) as error:
        cause = str(error).partition(":\n")[0]
        raise ArchiveError(f"not a whole tar file ({cause})") from error


class _CheckedHeader(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        """By itself, `tarfile` takes a damaged or missing header for the archive's end."""
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(str(error)) from error

    def _proc_member(self, archive: tarfile.TarFile) -> Self:
        """The hook that `tarfile` has for subclasses. It would read a long name of any length."""
        extends = self.type in (b"L", b"K", b"x", b"X", b"g")
        if extends and self.size > LARGEST_HEADER:
            raise ArchiveError(f"a header is {too_large(LARGEST_HEADER)}")
        return super()._proc_member(archive)  # type: ignore[misc]
