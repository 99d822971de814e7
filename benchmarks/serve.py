"""`staysharp serve` with 20 shifted cameras, against the same server with `--method source`, in one run.

    python benchmarks/serve.py PHOTOS --model timm:resnet18.tv_in1k --runtime openvino

The cameras are new, so the learner is busy throughout. Half load is half of the frozen server's throughput, at
random times. The cameras run in this process, on the same cores. Run it on a quiet machine.

Memory is the resident size, shared libraries included. Adapting 200 streams afresh takes minutes, so the further
ones resume copies of the state of an adapted camera, with all the frames that it holds, and then send frames too.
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

CAMERAS = 20


def cameras(lights, numbers):
    return [Camera(f"camera-{n}", lights[n % 3], sent=7 * n) for n in numbers]


def timed(server, lights, seconds, rate=None):
    """Frames a second at full load, and the 99th percentile in ms at `rate`, or else at half of that."""
    own = cameras(lights, range(CAMERAS))
    speed = len(film(server, own, after(seconds))) / seconds
    early = sum(camera.adapted for camera in own)
    latencies = 1000 * np.array(film(server, own, after(seconds), (rate or speed / 2) / CAMERAS))
    middle, late = np.percentile(latencies, [50, 99])
    print(
        f"  {speed:.1f} frames/s, then {early} cameras adapted. At half load {middle:.0f} ms, 99% within "
        f"{late:.0f} ms, then {sum(c.adapted for c in own)} adapted. {sum(c.refused for c in own)} refused.",
        flush=True,
    )
    return speed, late


def memory(server, folder, lights, streams):
    own = cameras(lights, range(CAMERAS))
    film(server, own, lambda camera: len(camera.latencies) >= 16)  # fills the pools
    time.sleep(1)
    adapted = [camera for camera in own if camera.adapted and folder.file(camera.name).exists()]
    largest = max((folder.file(camera.name) for camera in adapted), key=lambda file: file.stat().st_size)
    sizes = [server.megabytes()]
    for first in range(CAMERAS, streams, CAMERAS):
        further = cameras(lights, range(first, first + CAMERAS))
        for camera in further:
            shutil.copy(largest, folder.file(camera.name))
        film(server, further, lambda camera: len(camera.latencies) >= 2)
        sizes.append(server.megabytes())
    print(f"Memory at each {CAMERAS} streams, from states of {largest.stat().st_size / 1e6:.1f} MB:", end="")
    print("".join(f" {size:.0f}" for size in sizes))
    count = CAMERAS * len(sizes)
    each = (sizes[-1] - sizes[0]) / (count - CAMERAS)
    print(f"{each:.1f} MB for each further stream (target 3); {sizes[-1]:.0f} MB at {count} (1,500 at 200)")


def main():
    parser = data_and_model(__doc__, "timm:resnet18.tv_in1k")
    parser.add_argument("--runtime", default="torch")
    parser.add_argument("--seconds", type=float, default=30, help="of each load; the frozen server gets half")
    parser.add_argument("--streams", type=int, default=200, help="0 leaves memory out")
    arguments = parser.parse_args()
    paths = sorted(path for path in Path(arguments.data).glob("*/*"))
    paths = np.random.default_rng(0).permutation(paths)[:256]
    pictures = [np.array(Image.open(path).convert("RGB")) for path in paths]
    lights = [shifted(pictures, kind) for kind in range(3)]
    options = ["--model", arguments.model, "--runtime", arguments.runtime]
    options += ["--weights", arguments.weights] if arguments.weights else []
    print("source")
    with Server(*options, "--method", "source") as server:
        frozen = timed(server, lights, arguments.seconds / 2)
    print("auto")
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(*options, "--state-dir", folder, "--save-every", 10) as server,
    ):
        speed, late = timed(server, lights, arguments.seconds, frozen[0] / 2)
        print(f"Throughput {speed / frozen[0]:.2f} (target 0.7); 99th percentile {late / frozen[1]:.2f} (2)")
        if arguments.streams:
            memory(server, StateFolder(Path(folder)), lights, arguments.streams)


if __name__ == "__main__":
    main()
