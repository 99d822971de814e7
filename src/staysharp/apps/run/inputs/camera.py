"""Live video from an RTSP or HTTP MJPEG address. One thread receives it, at the camera's pace."""

import errno
import logging
import math
import signal
import ssl
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from typing import Any

from staysharp.apps.run.address import Address
from staysharp.apps.run.frames import Frame, Source
from staysharp.apps.run.inputs import videos
from staysharp.errors import InputError, import_extra
from staysharp.streams.images import MAX_PIXELS
from staysharp.zoo import Preprocessing

STALL = 10.0
"""Seconds without a picture after which a connection is given up."""
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0
LONGEST_WAIT, MOST_WAITING = 1.0, 64
"""A frame gives way to newer ones after this many seconds, or behind this many frames."""
BATCH_SECONDS = 0.5
_POLL, _TEARDOWN = 0.1, 0.5
_log = logging.getLogger(__name__)


class Camera(Source):
    """It ends after `duration` seconds or `most` frames, or on SIGINT or SIGTERM."""

    def __init__(
        self, address: Address, bit_depth: int | None, duration: float | None = None, most: int | None = None
    ) -> None:
        super().__init__(columns=("frame", "time"), unscored="live video has no labels.")
        self._av, self._address, self._bit_depth = import_extra("av", "video"), address, bit_depth
        self._duration, self._most = duration or math.inf, most or math.inf
        self._waiting: deque[tuple[float, Frame]] = deque()
        self._changed = threading.Condition()
        self._received = self._dropped = self._reconnections = 0
        self._failure = ""
        self._end = math.inf
        self._identity = uuid.uuid4().hex

    def identity(self) -> str:
        """New each time, since a camera never sends a frame again."""
        return self._identity

    def losses(self) -> tuple[int, int]:
        with self._changed:
            counts = self._dropped, self._reconnections
            self._dropped = self._reconnections = 0
        return counts

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Wait for the first picture, so that a wrong address or region leaves no file behind."""
        self._av.logging.set_level(None)  # FFmpeg's log quotes addresses
        receiver = threading.Thread(target=self._receive, name="staysharp-camera", daemon=True)
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

        def stop(*_: object) -> None:
            self._end = 0
            for number, handler in handlers.items():  # a second signal does not wait for the batch
                signal.signal(number, handler)

        receiver.start()
        try:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._failure)
                self._raise_failure()
                first = self._waiting[0][1]
            if self.region and first.load:
                self.region.cut(first.load(0))
            self._end = time.monotonic() + self._duration
            for number in handlers:
                signal.signal(number, stop)
            yield
        finally:
            stop()
            receiver.join(_TEARDOWN)  # long enough to take leave of a camera that answers

    def frames(self, preprocessing: Preprocessing, start: int = 0) -> Iterator[Frame]:
        """A batch is what is waiting, up to as many as the last one's pace would answer in `BATCH_SECONDS`."""
        size, left = 1, self._most
        while left and self._running():
            with self._changed:
                self._changed.wait_for(lambda: self._waiting, _POLL)
                self._raise_failure()
                batch = [self._waiting.popleft()[1] for _ in range(int(min(size, left, len(self._waiting))))]
            began = time.perf_counter()
            for frame in batch:
                yield replace(frame, urgent=frame is batch[-1]).loaded(preprocessing, self.region)
            if batch:
                left -= len(batch)
                size = math.ceil(len(batch) * BATCH_SECONDS / (time.perf_counter() - began))

    def _running(self) -> bool:
        return time.monotonic() < self._end

    def _raise_failure(self) -> None:
        if self._failure:
            raise InputError(f"Cannot read {self._address}: {self._failure}.")

    def _receive(self) -> None:
        """The pause before connecting again doubles, until a connection brings a picture."""
        pause, cause = FIRST_PAUSE, ""
        try:
            while self._running():
                before, cause = self._received, self._connection()
                if not self._received or not self._running():
                    break
                pause = FIRST_PAUSE if self._received > before else min(2 * pause, LONGEST_PAUSE)
                _log.warning("Lost %s: %s. Connecting again in %g s.", self._address, cause, pause)
                time.sleep(pause)
        except Exception as error:  # its text or traceback might quote the address
            self._fail(f"an unexpected {type(error).__name__}")
        else:
            if not self._received:
                self._fail(cause)

    def _fail(self, cause: str) -> None:
        with self._changed:
            self._failure = cause
            self._changed.notify()

    def _connection(self) -> str:
        """Receive until the connection ends, and say why it did."""
        av, is_new, seen = self._av, True, time.monotonic()

        cause = "it sent no MJPEG or RTSP video"

        def is_alive(_: Any) -> bool:
            return self._running() and time.monotonic() - seen < STALL

        try:
            with av.open(self._address.secret, timeout=STALL, **_opening(self._address.scheme)) as container:
                packets = takewhile(is_alive, container.demux())
                for frame in videos.decode(av, container, packets, self._bit_depth):
                    if not frame.error:
                        self._put(frame, reconnected=is_new and self._received > 0)
                        is_new, seen, cause = False, time.monotonic(), "the stream ended"
                    elif not is_new:  # a stream that is joined between key frames begins with errors
                        self._put(frame)
        except av.HTTPUnauthorizedError, av.HTTPForbiddenError:
            return "it refused the user name, password or token"
        except av.FFmpegError as error:
            if error.errno != errno.EIO:  # FFmpeg's word both for a response's end and for a failed handshake
                cause = error.strerror
            elif is_new and self._address.scheme.endswith("s"):
                cause += (
                    ", or its certificate is not trusted (if it signs its own, set SSL_CERT_FILE to a copy)"
                )
        except InputError as error:
            cause = str(error)
        return cause if is_alive(None) else f"no picture came for {STALL:g} s"

    def _put(self, frame: Frame, *, reconnected: bool = False) -> None:
        number, now = self._received, time.monotonic()
        with self._changed:
            self._received, self._reconnections = number + 1, self._reconnections + reconnected
            if number % self.stride:
                return
            self._waiting.append(
                (now, replace(frame, name=str(self._address), number=number, time=time.time()))
            )
            while len(self._waiting) > MOST_WAITING or now - self._waiting[0][0] > LONGEST_WAIT:
                self._waiting.popleft()
                self._dropped += 1
            self._changed.notify()


def _opening(scheme: str) -> dict[str, Any]:
    """Keywords of `av.open`. With the format and the protocols fixed, no playlist is followed and no file read."""
    options = {"probesize": "32", "analyzeduration": "1", "fpsprobesize": "0"}  # probing holds frames back
    options |= {"max_pixels": str(MAX_PIXELS), "tls_verify": "1"}
    if authorities := ssl.get_default_verify_paths().cafile:
        options["ca_file"] = authorities
    if scheme.startswith("rtsp"):
        options |= {"protocol_whitelist": "tcp,tls", "rtsp_transport": "tcp", "allowed_media_types": "video"}
        return {"format": "rtsp", "options": options}
    # Many cameras bend the multipart format, so JPEGs are taken from among any headers.
    return {"format": "mjpeg", "options": options | {"protocol_whitelist": "http,https,httpproxy,tcp,tls"}}
