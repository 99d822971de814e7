"""The frames of a video, as a player shows them."""

import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from PIL.Image import Transpose

from staysharp.errors import InputError, import_extra
from staysharp.predict.frames import Frame
from staysharp.streams.images import MAX_PIXELS, TOO_LARGE

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
    *(".flv", ".wmv", ".ogv", ".y4m", ".h264", ".h265", ".hevc", ".mjpeg"),
)
# Named, because FFmpeg's full list has playlists, which would open other files and addresses.
FORMATS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,flv,asf,ogg,yuv4mpegpipe,h264,hevc,mjpeg,jpeg_pipe"
SHORTFALL = 1.0
"""Seconds by which a whole video may end before its stated duration."""
_TURNS = {  # by the signs of a, b, c and d in the display matrix
    (0, -1, 1, 0): Transpose.ROTATE_90,
    (-1, 0, 0, -1): Transpose.ROTATE_180,
    (0, 1, -1, 0): Transpose.ROTATE_270,
    (-1, 0, 0, 1): Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Transpose.TRANSPOSE,
    (0, -1, -1, 0): Transpose.TRANSVERSE,
}


def read(path: Path) -> Iterator[Frame]:
    av = import_extra("av", "video")
    options = {"format_whitelist": FORMATS, "max_pixels": str(MAX_PIXELS)}
    try:
        with av.open(f"file:{path}", options=options) as container:
            yield from _frames(av, container)
    except av.FFmpegError as error:
        raise InputError(f"not a whole video in a supported format ({error.strerror})") from error


def _frames(av: Any, container: Any) -> Iterator[Frame]:
    stream = container.streams.best("video")
    if stream is None or stream.codec_context is None:
        raise InputError("it has no video track that can be decoded")
    if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
        raise InputError(f"each frame is {TOO_LARGE}")
    stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}  # the size may change on the way
    origin, stretch = (container.start_time or 0) / av.time_base, float(stream.sample_aspect_ratio or 1)
    number, reached, turn, oriented = 0, 0.0, None, False
    for packet in container.demux():
        if packet.pts is not None:
            reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index != stream.index:
            continue
        try:
            pictures = packet.decode()
        except av.FFmpegError as error:
            yield Frame("", error=f"damaged frame: {error.strerror}", number=number)
            number += 1
            continue
        for picture in pictures:
            if not oriented:
                turn, oriented = _turn(picture), True
            time = None if picture.time is None else picture.time - origin
            yield Frame("", partial(_shown, picture, stretch, turn), number=number, time=time)
            number += 1
    duration = (container.duration or 0) / av.time_base
    if 0 < reached < duration - SHORTFALL:
        raise InputError(f"the video is cut short: it ends after {reached:.1f} of its {duration:.1f} seconds")


def _turn(picture: Any) -> Transpose | None:
    matrix = picture.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    a, b, c, d = ((value > 0) - (value < 0) for value in (a, b, c, d))
    return _TURNS.get((a, b, c, d))


def _shown(picture: Any, stretch: float, turn: Transpose | None, at_least: int) -> Image.Image:
    """Pixels that are not square are made so by shrinking, which needs no further limit on size."""
    width, height = picture.width * min(stretch, 1), picture.height / max(stretch, 1)
    image = Image.fromarray(picture.to_ndarray(format="rgb24"))
    if stretch != 1:
        image = image.resize((max(1, round(width)), max(1, round(height))))
    return image if turn is None else image.transpose(turn)
