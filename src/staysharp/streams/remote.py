"""A file at a URL, read from any byte, that reconnects where it stopped."""

import io
import time
from collections.abc import Callable
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from staysharp.errors import InputError

RETRY_WAITS = (0, 0.5, 1, 2, 4, 8, 15, 30)  # seconds before each new attempt; any progress starts them again
TIMEOUT = 30
_TEMPORARY = {408, 429, 500, 502, 503, 504}


def is_url(data: str) -> bool:
    return data.lower().startswith(("http://", "https://"))


def remote_size(url: str, *, patient: bool = True) -> int | None:
    """The file's length in bytes, or None if the server has no such file.

    Args:
        patient: Whether to wait out an outage. A first contact should not, since the URL may be mistyped.
    """

    def ask() -> int | None:
        try:
            with urlopen(Request(url, method="HEAD"), timeout=TIMEOUT) as response:
                length = response.headers.get("Content-Length", "")
        except HTTPError as error:
            if error.code == 404:
                return None
            raise
        if not length.isdecimal():
            raise InputError(f"{url}: the server does not say how long the file is.")
        return int(length)

    return _retry(url, ask, RETRY_WAITS if patient else RETRY_WAITS[:3])


class RemoteFile(io.RawIOBase):
    """Bytes `start` to `size` of the file at `url`."""

    def __init__(self, url: str, size: int, start: int = 0) -> None:
        self._url, self._size, self._position = url, size, start
        self._response: HTTPResponse | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size or not len(buffer):
            return 0
        data = _retry(self._url, lambda: self._receive(len(buffer)), RETRY_WAITS)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _receive(self, count: int) -> bytes:
        try:
            if self._response is None:
                request = Request(self._url, headers={"Range": f"bytes={self._position}-"})
                self._response = urlopen(request, timeout=TIMEOUT)
                unwanted = 0 if self._response.status == 206 else self._position  # ranges are optional
                while unwanted:
                    unwanted -= len(_some(self._response, min(unwanted, 2**20)))
            return _some(self._response, count)
        except OSError, HTTPException:
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        if self._response is not None:
            self._response.close()
            self._response = None


def _some(response: HTTPResponse, count: int) -> bytes:
    if data := response.read1(count):
        return data
    raise ConnectionError("the connection closed early")


def _retry[T](url: str, attempt: Callable[[], T], waits: tuple[float, ...]) -> T:
    remaining = list(waits)
    while True:
        try:
            return attempt()
        except (OSError, HTTPException) as error:
            if isinstance(error, HTTPError) and error.code not in _TEMPORARY:
                raise InputError(f"{url} cannot be read: {error}") from error
            if not remaining:
                raise InputError(f"{url} cannot be read after {len(waits) + 1} attempts: {error}") from error
            time.sleep(remaining.pop(0))
