"""The frames of a video, as a player shows them."""

import struct
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from PIL import Image
from PIL.Image import Transpose

from staysharp.apps.run.frames import Frame
from staysharp.apps.run.inputs.endings import missing_bytes
from staysharp.errors import InputError, import_extra
from staysharp.streams.depth import Depth, eight_bits
from staysharp.streams.images import MAX_PIXELS, TOO_LARGE

_MOTION_JPEG = (".mjpeg", ".mjpg", ".mjp", ".mpjpeg")
SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".mkv", ".webm", ".avi", ".flv", ".wmv", ".asf"),
    *(".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2t", ".m2ts", ".ogv", ".mxf", ".nut", ".ivf", ".dv", ".dav"),
    *(".h264", ".264", ".avc", ".h265", ".265", ".hevc", ".h266", ".266", ".vvc", ".h263", ".obu", ".y4m"),
    *(".m1v", ".m2v", *_MOTION_JPEG),
)
# Named, because FFmpeg's full list has playlists, which would open other files and addresses.
FORMATS = (
    "mov,matroska,avi,flv,live_flv,asf,mpeg,mpegts,ogg,mxf,nut,ivf,dv,dhav,"
    "h264,hevc,vvc,h263,obu,av1,yuv4mpegpipe,m4v,mpegvideo,mjpeg,mpjpeg,jpeg_pipe"
)
CUT_SHORT = "the video is cut short: the file ends before it is whole"
_HDR_TRANSFERS = (16, 18)  # PQ and HLG, as ITU-T H.273 numbers them
# This intent keeps HDR's reference white as white, and clips highlights. The perceptual one dims it all.
_TO_SRGB = "out_transfer=iec61966-2-1:out_primaries=bt709:intent=relative_colorimetric"
_SIXTEEN_BITS = ("gray16le", "gray16be", "rgb48le", "rgb48be", "gbrp16le", "gbrp16be")
_TRANSPORT_PACKETS = (188, 192, 204)
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
_TURNS = {  # by the signs of a, b, c and d in the display matrix
    (0, -1, 1, 0): Transpose.ROTATE_90,
    (-1, 0, 0, -1): Transpose.ROTATE_180,
    (0, 1, -1, 0): Transpose.ROTATE_270,
    (-1, 0, 0, 1): Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Transpose.TRANSPOSE,
    (0, -1, -1, 0): Transpose.TRANSVERSE,
}


def read(path: Path, bit_depth: int | None = None) -> Iterator[Frame]:
    av = import_extra("av", "video")
    options = {"format_whitelist": FORMATS, "max_pixels": str(MAX_PIXELS)}
    missing = missing_bytes(path)
    # This reader takes JPEGs from among any headers. The multipart one needs a dump to begin and end neatly.
    kind = "mjpeg" if missing is None and path.suffix.lower() in _MOTION_JPEG else None
    try:
        with av.open(f"file:{path}", format=kind, options=options) as container:
            yield from decode(av, container, container.demux(), bit_depth, may_be_cut=missing is None)
    except av.FFmpegError as error:
        if not missing:
            raise InputError(f"not a whole video in a supported format ({error.strerror})") from error
    if missing:
        raise InputError(CUT_SHORT)


class _Colours:
    """Gives the frames of one video their 8-bit sRGB pixels."""

    def __init__(self, av: Any, depth: Depth) -> None:
        self._av, self._depth = av, depth
        self._graph: Any = None
        self._layout: tuple[int, int, str] | None = None

    def of(self, picture: Any) -> Callable[[], NDArray[Any]]:
        """Call it for every frame, in order. The work is left to the function that it returns."""
        if picture.color_trc in _HDR_TRANSFERS:
            return partial(self._from_hdr, picture)
        if picture.format.name in _SIXTEEN_BITS:
            values = picture.to_ndarray()
            return partial(eight_bits, values, self._depth.of(values))
        return partial(picture.to_ndarray, format="rgb24")

    def _from_hdr(self, picture: Any) -> NDArray[Any]:
        width, height, pixels = layout = picture.width, picture.height, picture.format.name
        try:
            if layout != self._layout:  # FFmpeg is slow to make its colour table, so the graph is kept
                graph = self._graph = self._av.filter.Graph()
                source = graph.add_buffer(width=width, height=height, format=pixels, time_base=Fraction(1))
                steps = graph.add("scale", _TO_SRGB), graph.add("format", "rgb24"), graph.add("buffersink")
                graph.link_nodes(source, *steps).configure()
                self._layout = layout
            self._graph.push(picture)
            return self._graph.pull().to_ndarray()
        except self._av.FFmpegError as error:
            raise InputError(f"its HDR colours cannot be converted ({error.strerror})") from error


def decode(
    av: Any, container: Any, packets: Iterable[Any], bit_depth: int | None, *, may_be_cut: bool = False
) -> Iterator[Frame]:
    """A file that states no size `may_be_cut`, which only an incomplete last packet or picture shows."""
    colours = _Colours(av, Depth(bit_depth))
    stream = container.streams.best("video")
    if stream is None or stream.codec_context is None:
        raise InputError("it has no video track that can be decoded")
    if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
        raise InputError(f"each frame is {TOO_LARGE}")
    stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}  # the size may change on the way
    origin, stretch = (container.start_time or 0) / av.time_base, float(stream.sample_aspect_ratio or 1)
    number, turn, oriented = 0, None, False
    last, is_damaged = None, False
    for packet in packets:
        if packet.size:
            last, is_damaged = packet, False
        if packet.stream.index != stream.index:
            continue
        try:
            pictures = packet.decode()
        except av.FFmpegError as error:
            yield Frame("", error=f"damaged frame: {error.strerror}", number=number)
            number, is_damaged = number + 1, True
            continue
        for picture in pictures:
            if not oriented:
                turn, oriented = _turn(picture), True
            time = None if picture.time is None else picture.time - origin
            yield Frame("", partial(_shown, colours.of(picture), stretch, turn), number=number, time=time)
            number, is_damaged = number + 1, is_damaged or picture.is_corrupt
    if may_be_cut and last is not None and (is_damaged or _ends_inside(container, last)):
        raise InputError(CUT_SHORT)


def _ends_inside(container: Any, last: Any) -> bool:
    """Whether the file ends inside a packet. FFmpeg flags most such packets, but drops those of fixed size."""
    if (
        last.stream.type == "video"
        and last.stream.codec_context
        and last.stream.codec_context.name == "mjpeg"
    ):
        content = bytes(last)
        return content.rfind(_END_OF_IMAGE) <= content.rfind(_START_OF_SCAN)
    if last.is_corrupt:
        return True
    if container.format.name == "yuv4mpegpipe":
        return last.pos + last.size < container.size
    if container.format.name == "mpegts" and last.pos is not None:
        return all((container.size - last.pos) % size for size in _TRANSPORT_PACKETS)
    return False


def _turn(picture: Any) -> Transpose | None:
    matrix = picture.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    a, b, c, d = ((value > 0) - (value < 0) for value in (a, b, c, d))
    return _TURNS.get((a, b, c, d))


def _shown(
    pixels: Callable[[], NDArray[Any]], stretch: float, turn: Transpose | None, at_least: int
) -> Image.Image:
    """Pixels that are not square are made so by shrinking, which needs no further limit on size."""
    image = Image.fromarray(pixels()).convert("RGB")
    width, height = image.width * min(stretch, 1), image.height / max(stretch, 1)
    if stretch != 1:
        image = image.resize((max(1, round(width)), max(1, round(height))))
    return image if turn is None else image.transpose(turn)
