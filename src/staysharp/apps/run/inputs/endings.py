"""Whether a video file ends before its container says it should.

FFmpeg takes such an end for the video's own, and shortens the duration to fit. Nor would durations settle it:
a whole video may hold its last frame for minutes.
"""

import os
import struct
import uuid
from pathlib import Path
from typing import BinaryIO

_HEAD = 2**16
_UNKNOWN = 2**32 - 1  # the size of an AVI file that was written to a pipe
_MEDIA_BOXES = (b"mdat", b"moov", b"moof")
_MATROSKA, _SEGMENT = bytes.fromhex("1a45dfa3"), bytes.fromhex("18538067")
_ASF = uuid.UUID("75b22630-668e-11cf-a6d9-00aa0062ce6c").bytes_le
_ASF_PROPERTIES = uuid.UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
_FLV_SIZE = b"\x00\x08filesize\x00"
_LARGEST_OGG_PAGE = 27 + 255 + 255**2


def missing_bytes(path: Path) -> int | None:
    """How many of the bytes that the file announces it lacks, or None if it announces no size."""
    with path.open("rb") as file:
        size, head = os.fstat(file.fileno()).st_size, file.read(_HEAD)
        try:
            stated = _stated_size(file, head, size)
        except struct.error, IndexError:  # it ends inside a header
            stated = size + 1
    return max(0, stated - size) if stated else None


def _stated_size(file: BinaryIO, head: bytes, size: int) -> int | None:
    if head.startswith(b"RIFF"):
        return _avi(file)
    if head[4:8] in (b"ftyp", b"wide", *_MEDIA_BOXES):
        return _mp4(file, size)
    if head.startswith(b"OggS"):
        return _ogg(file, size)
    if head.startswith(_MATROSKA) and _SEGMENT in head:
        return _matroska(head, head.index(_SEGMENT) + len(_SEGMENT))
    if head.startswith(_ASF) and _ASF_PROPERTIES in head:
        stated, flags = struct.unpack_from("<40xQ40xI", head, head.index(_ASF_PROPERTIES))
        return None if flags & 1 else stated  # a broadcast
    if head.startswith(b"FLV") and _FLV_SIZE in head:
        (stated,) = struct.unpack_from(">d", head, head.index(_FLV_SIZE) + len(_FLV_SIZE))
        return int(stated) if 0 < stated < 2**63 else None
    return None


def _avi(file: BinaryIO) -> int | None:
    """One RIFF chunk for each gigabyte. Some cameras count a chunk's own header, so 8 bytes may be missing."""
    end = 0
    while len(header := _read(file, end, 8)) == 8 and header.startswith(b"RIFF"):
        length = int.from_bytes(header[4:], "little")
        if length in (0, _UNKNOWN):
            return None
        end += 8 + length + length % 2
    return end - 8


def _mp4(file: BinaryIO, size: int) -> int | None:
    """The end of the last box of media. What phones and dashcams append after it need not be a box."""
    position, end = 0, None
    while position + 16 <= size:
        length, kind, long_length = struct.unpack(">I4sQ", _read(file, position, 16))
        length = long_length if length == 1 else length
        if length < 8:  # 0 stands for the rest of the file
            return None if kind in _MEDIA_BOXES else end
        position += length
        if kind in _MEDIA_BOXES:
            end = position + (kind == b"moof")  # a fragment's header promises its data
    return end


def _matroska(head: bytes, position: int) -> int | None:
    """The segment's size begins with as many zero bits as it has further bytes. All ones mean unknown."""
    width = 9 - head[position].bit_length()
    ones = 2 ** (7 * width) - 1
    length = int.from_bytes(head[position : position + width]) & ones
    return None if length == ones else position + width + length


def _ogg(file: BinaryIO, size: int) -> int:
    """The last page must be whole, and flagged as the last."""
    tail = _read(file, max(0, size - _LARGEST_OGG_PAGE), _LARGEST_OGG_PAGE)
    page = tail[tail.rfind(b"OggS\0") :]
    count, is_last = page[26], page[5] & 4
    return size - len(page) + 27 + count + sum(page[27 : 27 + count]) + (not is_last)


def _read(file: BinaryIO, position: int, count: int) -> bytes:
    file.seek(position)
    return file.read(count)
