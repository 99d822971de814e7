"""Pictures, and servers to post them to."""

import asyncio
import functools
import io
import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import httpx
import numpy as np
import torch
import uvicorn
from PIL import Image
from serve import plugin

from staysharp.apps.serve.routes import application
from staysharp.apps.serve.settings import Settings
from staysharp.apps.serve.worker import Worker

MODEL = f"{plugin.__file__}:tiny"
TOKEN = "sixteen-letters-and-more"


def pictures(count, seed=0, gain=1.0):
    return (gain * np.random.default_rng(seed).integers(0, 256, (count, 8, 8, 3))).astype(np.uint8)


def png(picture):
    Image.fromarray(picture).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def normalized(pixels):
    return plugin.tiny().preprocessing.normalize(torch.from_numpy(pixels).permute(0, 3, 1, 2))


def in_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **keywords):
        asyncio.run(asyncio.wait_for(test(*arguments, **keywords), 120))

    return run


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


class Client(httpx.AsyncClient):
    async def predict(self, name, picture, **more):
        return await self.post(f"/streams/{name}/predict", content=png(picture), **more)

    async def film(self, name, pixels):
        return [(await self.predict(name, each)).raise_for_status().json() for each in pixels]

    async def health(self, name):
        return (await self.get(f"/streams/{name}")).raise_for_status().json()

    async def teach(self, name, pixels):
        """Post at most a block, and wait until it has been observed."""
        await self.film(name, pixels)
        await until(lambda: self.streams[name].observed == self.streams[name].frames)


@asynccontextmanager
async def serving(token=None, **settings):
    """A server in this process, whose `auto` adapts to anything."""
    always = {} if "method" in settings else {"options": {"gate": False}}
    settings = Settings(**{"model": MODEL, "precision": "float32", **always, **settings})
    worker = Worker(settings, threads=1)
    await worker.start()
    app = application(settings, [lambda method, *arguments: getattr(worker, method)(*arguments)], token)
    try:
        async with Client(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1:8000") as client:
            client.app, client.worker, client.streams = app, worker, worker._roster.streams
            client.learning = worker._fleet._learning  # whoever holds it stalls the learner
            yield client
    finally:
        client.failures = await worker.close()


@asynccontextmanager
async def listening(app):
    """Uvicorn on loopback, and its port."""
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
    running = asyncio.create_task(server.serve([listener]))
    try:
        yield server, listener.getsockname()[1]
    finally:
        server.should_exit = True
        await running


@contextmanager
def launched(*arguments, **environment):
    """The command in a process of its own, and a client for it."""
    command = [sys.executable, "-m", "staysharp", "serve", "--model", MODEL, "--option", "gate=false"]
    command += ["--port", "0", "--device", "cpu", *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = next(line for line in process.stdout if line.startswith("Serving on")).split()[-1]
            with httpx.Client(base_url=url, timeout=240, trust_env=False) as client:
                yield process, client
        finally:
            process.terminate()
            process.wait(240)


def post(client, name, pixels):
    return [client.post(f"/streams/{name}/predict", content=png(p)).raise_for_status().json() for p in pixels]


def files(folder):
    return sorted(Path(folder).glob("*.safetensors"))
