"""`staysharp serve` with 20 shifted cameras, against the same server with `--method source`, in one run.

    python benchmarks/serve.py PHOTOS --model timm:resnet18.tv_in1k --runtime openvino

Three cameras get their first corrections, and all others resume copies of their states, with the frames that those
hold. So every stream has just shifted, has a correction of its own, and keeps the learner busy. Half load is
half of the frozen server's throughput, at random times. The cameras run in this process, on the same cores.

Memory is the resident size, shared libraries included. Run it on Linux, on a quiet machine.
"""

import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from options import data_and_model
from PIL import Image
from serve_kit import Camera, Server, after, film, shifted

from staysharp.apps.serve.states import StateFolder

CAMERAS, LIGHTS = 20, 3


def cameras(lights, numbers):
    return [Camera(f"camera-{n}", lights[n % LIGHTS], sent=7 * n + 32) for n in numbers]


def frames(count):
    return lambda camera: len(camera.latencies) >= count


def first_states(server, folder, lights):
    """The file of a newly shifted stream for each light."""
    first = [Camera(f"first-{index}", files) for index, files in enumerate(lights)]
    for _ in range(4):
        if frozen := [camera for camera in first if not camera.adapted]:
            film(server, frozen, frames(16))
            server.rest()
            film(server, frozen, frames(1))
    began, files = time.time(), [folder.file(camera.name) for camera in first]
    while not all(file.exists() and file.stat().st_mtime > began for file in files):
        film(server, first, frames(1), rate=1)
    return files


def resumed(server, folder, states, lights, numbers):
    own = cameras(lights, numbers)
    for number, camera in zip(numbers, own, strict=True):
        shutil.copy(states[number % LIGHTS], folder.file(camera.name))
    film(server, own, frames(1))
    return own


def at_rest(server, folder, state, name):
    """Megabytes in use. Loading one more stream makes the server give back what its last pass left free."""
    server.rest()
    shutil.copy(state, folder.file(name))
    server.health(name)
    return server.rest()


def timed(server, own, seconds, rate=None):
    """Frames a second at full load, and the 99th percentile in ms at `rate`, or else at half of that."""

    def observed():
        return sum(server.health(camera.name).get("observed", 0) for camera in own)

    before, began = observed(), time.perf_counter()
    speed = len(film(server, own, after(seconds))) / (time.perf_counter() - began)
    learned = observed() - before
    latencies = 1000 * np.array(film(server, own, after(seconds), (rate or speed / 2) / CAMERAS))
    middle, late = np.percentile(latencies, [50, 99])
    print(
        f"  Full load: {speed:.1f} frames/s, {learned} observed. Half load: {middle:.0f} ms, 99% of "
        f"{len(latencies)} within {late:.0f} ms. {sum(c.adapted for c in own)} cameras adapted, "
        f"{sum(c.refused for c in own)} frames refused.",
        flush=True,
    )
    return speed, late


def main():
    parser = data_and_model(__doc__, "timm:resnet18.tv_in1k")
    parser.add_argument("--runtime", default="torch")
    parser.add_argument("--seconds", type=float, default=15, help="of each of the four loads")
    parser.add_argument("--streams", type=int, default=200, help="0 leaves memory out")
    arguments = parser.parse_args()
    paths = np.random.default_rng(0).permutation(sorted(Path(arguments.data).glob("*/*")))[:256]
    pictures = [np.array(Image.open(path).convert("RGB")) for path in paths]
    lights = [shifted(pictures, kind) for kind in range(LIGHTS)]
    options = ["--model", arguments.model, "--runtime", arguments.runtime]
    options += ["--weights", arguments.weights] if arguments.weights else []
    print("source")
    with Server(*options, "--method", "source") as server:
        film(server, own := cameras(lights, range(CAMERAS)), frames(1))
        frozen = timed(server, own, arguments.seconds)
    print("auto")
    with (
        tempfile.TemporaryDirectory() as path,
        Server(*options, "--state-dir", path, "--save-every", 10) as server,
    ):
        folder = StateFolder(Path(path))
        states = first_states(server, folder, lights)
        own = resumed(server, folder, states, lights, range(CAMERAS))
        few = at_rest(server, folder, states[0], "few")
        speed, late = timed(server, own, arguments.seconds, frozen[0] / 2)
        print(f"Throughput {speed / frozen[0]:.2f} (target 0.7); 99th percentile {late / frozen[1]:.2f} (2)")
        if arguments.streams:
            for first in range(CAMERAS, arguments.streams, CAMERAS):
                resumed(server, folder, states, lights, range(first, min(first + CAMERAS, arguments.streams)))
            many = at_rest(server, folder, states[0], "many")
            print(
                f"{(many - few) / (arguments.streams + 1 - CAMERAS):.1f} MB for each further stream (target 3). "
                f"At {arguments.streams} streams (1,500 at 200): {many:.0f} MB once learning rests, and a peak of "
                f"{server.megabytes('VmHWM'):.0f}. Shared libraries are {server.megabytes('RssFile'):.0f} of both."
            )


if __name__ == "__main__":
    main()
