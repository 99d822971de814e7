"""A camera's address, which never shows its secrets."""

import os
import re
from pathlib import Path

from staysharp.errors import InputError

_MEANT_AS_ADDRESS = re.compile(r"[a-z]{2}:/|^[^/\\]{2,}:.*@|\?.*=", re.IGNORECASE)
_PARTS = re.compile(
    r"(?P<scheme>rtsps?|https?)://(?P<login>[^/?#]*@)?(?P<host>([\w.-]+|\[[\w:.%]+\])(:\d{1,5})?)"
    r"(?P<path>/[^?#@]*)?(\?(?P<query>[^#@]*))?",
    re.IGNORECASE,
)
_HIDDEN = "***"


class Address:
    """As text it lacks the user, the password, and all values in its query and path. Only `secret` is whole."""

    def __init__(self, text: str) -> None:
        text = text.strip()
        parts = _PARTS.fullmatch(text) if text.isprintable() else None
        if not parts:  # then there is no telling which part is the password
            raise InputError(
                "An input is neither a file nor an address such as rtsp://user:password@host:554/path, with "
                "rtsp, rtsps, http or https. In a password or a token, write @ / ? # as %40 %2F %3F %23."
            )
        self.scheme = parts["scheme"].lower()
        self.secret = self.scheme + text[len(self.scheme) :]
        path = re.sub("=.*", f"={_HIDDEN}", parts["path"] or "")  # as in /user=admin&password=1234
        self._shown = f"{self.scheme}://{parts['host']}{path}"
        if parts["query"]:
            keys = (re.match(r"[\w.-]+=(?=[^=])", field) for field in parts["query"].split("&"))
            self._shown += "?" + "&".join((key[0] if key else "") + _HIDDEN for key in keys)

    def __repr__(self) -> str:
        return self._shown


def parse_inputs(texts: list[str]) -> tuple[list[Path], Address | None]:
    """Paths, or one address. A mistyped address does not become a path, which messages would show."""
    addresses = [
        Address(text) for text in texts if _MEANT_AS_ADDRESS.search(text) and not os.path.lexists(text)
    ]
    if addresses and len(texts) > 1:
        raise InputError(f"{addresses[0]} must be the only input. Start a run for each camera.")
    return ([], addresses[0]) if addresses else (list(map(Path, texts)), None)
