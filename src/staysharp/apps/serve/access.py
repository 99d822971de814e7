"""Who may use the server."""

import base64
import hmac
import ipaddress
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from staysharp.apps.serve.settings import RefusalError
from staysharp.errors import OptionError

VARIABLE, SHORTEST = "STAYSHARP_TOKEN", 16


def find_token(file: Path | None, host: str) -> str | None:
    """From the file, or else the environment. Only a loopback `host` may go without."""
    token = os.environ.get(VARIABLE)
    if file:
        content = file.read_bytes()
        token = content.decode(
            "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace"
        )
    if token is None:
        if is_loopback(host):
            return None
        raise OptionError(f"Other machines could reach {host}. Give a token in {VARIABLE} or --token-file.")
    if not re.fullmatch(rf"[!-~]{{{SHORTEST},}}", token := token.strip()):
        raise OptionError(
            f"The token in {file or VARIABLE} must be {SHORTEST} or more ASCII characters, without spaces."
        )
    return token


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def admit(headers: Mapping[str, str], token: str | None) -> None:
    """Refuse other sites' pages, which a browser lets post anywhere, or read too once their name points here."""
    host = headers.get("host", "")
    if headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
        raise RefusalError(403, "Pages of other sites may not use this server.")
    if token is None:
        if not is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
            raise RefusalError(
                403, "Without a token, the server must be addressed as localhost or 127.0.0.1."
            )
    elif not hmac.compare_digest(_offered(headers.get("authorization", "")), token.encode()):
        raise RefusalError(
            401, "Send the token as 'Authorization: Bearer TOKEN', or as a browser's password."
        )


def _offered(authorization: str) -> bytes:
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.strip().encode() if scheme.lower() == "bearer" else b""
