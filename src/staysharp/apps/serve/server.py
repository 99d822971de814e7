"""A server's life: listen, start the workers, serve until told to stop, save."""

import asyncio
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import uvicorn

from staysharp.apps.serve import pool, routes
from staysharp.apps.serve.settings import RefusalError, Settings
from staysharp.apps.serve.states import StateFolder
from staysharp.errors import OptionError, StateError

GRACE = 3
"""Seconds that open requests get at shutdown."""


def serve(
    settings: Settings,
    listening: tuple[str, int],
    token: str | None,
    ready: Callable[[str], None],
    *,
    workers: int | None = None,
    address: str | None = None,
    cpus: int | None = None,
) -> None:
    """Until SIGINT or SIGTERM. `ready` is given the server's URL once it answers."""
    claim = StateFolder(settings.state_dir).claim() if settings.state_dir else nullcontext()
    with claim, _listener(*listening) as listener, pool.opened(settings, workers, address, cpus) as calls:
        app = routes.application(settings, calls, token)
        config = uvicorn.Config(
            app, ws="none", lifespan="off", log_level="warning", timeout_graceful_shutdown=GRACE
        )
        asyncio.run(_run(uvicorn.Server(config), listener, calls, ready))


async def _run(
    server: uvicorn.Server,
    listener: socket.socket,
    workers: Sequence[pool.Call],
    ready: Callable[[str], None],
) -> None:
    await asyncio.gather(*(worker("overview") for worker in workers))
    # Uvicorn raises the signal again when it has stopped, and a second one must not cut the saving short.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    host, port = listener.getsockname()[:2]
    ready(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
    sweeping = asyncio.create_task(_sweep(server))
    try:
        await server.serve([listener])
    finally:
        sweeping.cancel()
        failures = [each for told in await asyncio.gather(*map(_closed, workers)) for each in told]
    if failures:
        raise StateError(" ".join(failures[:3]))


async def _sweep(server: uvicorn.Server) -> None:
    """Uvicorn would keep a connection for ever that sends nothing or half a header, until no more could open."""
    latest: dict[Any, object] = {}
    while True:
        await asyncio.sleep(routes.UPLOAD_SECONDS)
        earlier, latest = (
            latest,
            {each: getattr(each, "cycle", None) for each in server.server_state.connections},
        )
        for connection, request in latest.items():
            if connection in earlier and earlier[connection] is request:
                connection.shutdown()  # once any answer has been sent


async def _closed(worker: pool.Call) -> list[str]:
    try:
        return await worker("close")
    except RefusalError:
        return ["A worker was down, so its streams keep the states that it saved last."]


def _listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise OptionError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer's body waits 40 ms
    return listener
