"""A server in a process of its own, and cameras that post to it."""

import http.client
import io
import json
import re
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil
from PIL import Image


class Server:
    def __init__(self, *arguments):
        command = [sys.executable, "-m", "staysharp", "serve", "--port", "0", *map(str, arguments)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.port = int(self.process.stdout.readline().rpartition(":")[2])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def health(self, name):
        connection = self.connect()
        connection.request("GET", f"/streams/{name}")
        return json.load(connection.getresponse())

    def megabytes(self, field="VmRSS"):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024 / 1e6

    def rest(self):
        """Wait until no frame is left to learn from. Returns the megabytes in use then."""
        process, calm = psutil.Process(self.process.pid), 0
        while calm < 3:
            calm = calm + 1 if process.cpu_percent(1) < 5 else 0
        return self.megabytes()


def shifted(pictures, kind):
    """JPEG files of the pictures under a shift: noise, dim light or haze, by `kind`."""
    random, files = np.random.default_rng(kind), []
    gain, offset, noise = [(1, 0, 40), (0.2, 0, 4), (0.25, 140, 2)][kind % 3]
    for picture in pictures:
        pixels = gain * picture + offset + noise * random.standard_normal(picture.shape, np.float32)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())
    return files


@dataclass
class Camera:
    name: str
    files: list
    sent: int = 0
    adapted: bool = False
    latencies: list = field(default_factory=list)
    refused: int = 0

    def film(self, server, until, rate=None):
        """Post until `until()`: at random times with a mean `rate`, or else as soon as each answer comes."""
        connection, random = server.connect(), np.random.default_rng([self.sent, *self.name.encode()])
        while not until(self):
            due = time.perf_counter() + (random.exponential(1 / rate) if rate else 0)
            while (left := due - time.perf_counter()) > 0 and not until(self):
                time.sleep(min(left, 0.5))
            if left > 0:
                break
            began, file = time.perf_counter(), self.files[self.sent % len(self.files)]
            try:
                connection.request("POST", f"/streams/{self.name}/predict", file)
                response = connection.getresponse()
                answer = json.load(response)
            except ConnectionError, http.client.HTTPException:  # it was idle, or the server is killed
                connection.close()
                continue
            self.latencies.append(time.perf_counter() - began)
            self.sent, self.adapted = self.sent + 1, answer.get("adapted", False)
            self.refused += response.status != 200
        connection.close()


def film(server, cameras, until, rate=None):
    """All cameras at once. Returns the latencies of their frames."""
    for camera in cameras:
        camera.latencies = []
    threads = [threading.Thread(target=camera.film, args=(server, until, rate)) for camera in cameras]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [latency for camera in cameras for latency in camera.latencies]


def after(seconds):
    end = time.perf_counter() + seconds
    return lambda _: time.perf_counter() > end
