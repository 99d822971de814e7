"""The HTTP routes, and the limits that hold before a request reaches a worker."""

import asyncio
import re
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import StrictInt, StrictStr, TypeAdapter, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from staysharp.apps.serve import access, status
from staysharp.apps.serve.metrics import Metrics
from staysharp.apps.serve.pool import Call
from staysharp.apps.serve.settings import MEGA, RefusalError, Settings
from staysharp.apps.serve.worker import Json

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
MOST_PER_STREAM, MOST_LABELS, LABELS_BYTES = 8, 256, MEGA // 10
UPLOAD_SECONDS, OVERVIEW_SECONDS = 30.0, 5.0
_LABELS = TypeAdapter(dict[str, StrictInt | StrictStr])
_HEADERS = {
    401: {"WWW-Authenticate": 'Basic realm="staysharp"'},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def owner(name: str, workers: int) -> int:
    return zlib.crc32(name.encode()) % workers


def application(settings: Settings, workers: Sequence[Call], token: str | None) -> FastAPI:
    # FastAPI's docs pages load scripts from a CDN, and its telemetry can be started by the environment.
    quiet: Json = {"telemetry": dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)}
    app, metrics, in_service = FastAPI(openapi_url=None, **quiet), Metrics(), Counter[str | int]()
    surveying = asyncio.Lock()

    @contextmanager
    def served(route: str, name: str, request: Request) -> Iterator[Call]:
        """The stream's worker, with a place in its queue."""
        outcome, index, places = 500, owner(name, len(workers)), Counter[str | int]()
        try:
            access.admit(request.headers, token)
            if not NAME.fullmatch(name):
                raise RefusalError(
                    400,
                    "A stream's name is a letter or digit, then up to 63 more of those or of '_', '.' and '-'.",
                )
            if in_service[name] >= MOST_PER_STREAM:
                raise RefusalError(429, f"A stream may have {MOST_PER_STREAM} requests open at once.")
            if in_service[index] >= settings.max_queue:
                raise RefusalError(503, f"The limit is {settings.max_queue} open requests (--max-queue).")
            places.update([name, index])
            in_service.update(places)
            with metrics.queued.track_inprogress():
                yield workers[index]
            outcome = 200
        except RefusalError as refusal:
            outcome = refusal.status
            raise
        finally:
            in_service.subtract(places)
            if not in_service[name]:
                del in_service[name]
            metrics.requests.labels(route, outcome).inc()

    async def overview(request: Request) -> tuple[list[Json], int]:
        """The streams in memory, and how many workers did not tell theirs."""
        access.admit(request.headers, token)
        async with surveying:  # so that these cannot crowd frames out of a worker's queue
            calls = (asyncio.wait_for(worker("overview"), OVERVIEW_SECONDS) for worker in workers)
            replies = await asyncio.gather(*calls, return_exceptions=True)
        told = [each for each in replies if isinstance(each, list)]
        return [stream for each in told for stream in each], len(workers) - len(told)

    @app.post("/streams/{name}/predict")
    async def predict(name: str, request: Request) -> Response:
        with served("predict", name, request) as worker:
            upload, began = await _body(request, settings.max_upload), time.monotonic()
            answer = await worker("predict", name, upload)
        metrics.latency.observe(time.monotonic() - began)
        metrics.adapted.inc(answer["adapted"])
        return JSONResponse(answer)

    @app.post("/streams/{name}/labels")
    async def labels(name: str, request: Request) -> Response:
        with served("labels", name, request) as worker:
            return JSONResponse(await worker("labels", name, _labels(await _body(request, LABELS_BYTES))))

    @app.get("/streams/{name}")
    async def health(name: str, request: Request) -> Response:
        with served("health", name, request) as worker:
            return JSONResponse(await worker("health", name))

    @app.get("/")
    async def page(request: Request) -> Response:
        html = status.page(settings, *await overview(request))
        return HTMLResponse(html, headers={"Content-Security-Policy": status.POLICY})

    @app.get("/metrics")
    async def scraped(request: Request) -> Response:
        return Response(metrics.text(*await overview(request)), media_type=CONTENT_TYPE_LATEST)

    @app.get("/healthz")
    async def alive() -> Response:
        return JSONResponse({"status": "ok"})

    @app.exception_handler(RefusalError)
    async def refused(_: Request, refusal: RefusalError) -> Response:
        return JSONResponse({"error": refusal.message}, refusal.status, _HEADERS.get(refusal.status))

    @app.exception_handler(HTTPException)
    async def astray(_: Request, error: HTTPException) -> Response:
        message = f"{error.detail}. Post an image file to /streams/NAME/predict."
        return JSONResponse({"error": message}, error.status_code, error.headers)

    @app.exception_handler(Exception)
    async def failed(_: Request, error: Exception) -> Response:
        return JSONResponse({"error": "The server failed. Its log has the cause."}, 500)

    return app


async def _body(request: Request, limit: int) -> bytes:
    too_large, body = RefusalError(413, f"The body has over {limit:,} bytes."), bytearray()
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > limit:
                    raise too_large
    except TimeoutError, ClientDisconnect:
        raise RefusalError(408, f"The body did not arrive within {UPLOAD_SECONDS:g} seconds.") from None
    return bytes(body)


def _labels(body: bytes) -> dict[str, int | str]:
    try:
        labels = _LABELS.validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError:
        raise RefusalError(400, 'Send a JSON object from ids to class indices or names: {"ID": 3}.') from None
    if len(labels) > MOST_LABELS:
        raise RefusalError(413, f"Send at most {MOST_LABELS} labels at once.")
    return labels
