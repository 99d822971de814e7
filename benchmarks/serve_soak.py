"""Soak a server: cameras that change their light and fall silent, with `kill -9` now and then.

    python benchmarks/serve_soak.py IMAGES.npz --model cifar10-resnet20 --weights FILE --minutes 20

It prints the server's memory twice a minute. After each kill, every saved state must load. The last life is the
longest, so that a leak has time to show.
"""

import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from options import data_and_model
from serve_kit import Camera, Server, after, film, shifted

ROUND, LIVES = 30, (0.1, 0.1, 0.1, 0.7)
"""Seconds, and each life's share of the time."""


def main():
    parser = data_and_model(__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--cameras", type=int, default=8)
    parser.add_argument("--rate", type=float, default=2, help="frames a second from each camera")
    arguments = parser.parse_args()
    pictures = np.load(arguments.data)["images"][:2000]
    lights = [shifted(pictures, kind) for kind in range(3)]
    cameras = [Camera(f"camera-{index}", [], sent=200 * index) for index in range(arguments.cameras)]
    began, rounds = time.perf_counter(), 0
    with tempfile.TemporaryDirectory() as folder:
        options = [
            "--model",
            arguments.model,
            *(["--weights", arguments.weights] if arguments.weights else []),
        ]
        options += ["--state-dir", folder, "--save-every", 2, "--idle-after", 15, "--recent", 4]
        for life, share in enumerate(LIVES):
            with Server(*options) as server:
                if life:
                    states = [server.health(camera.name) for camera in cameras]
                    whole = sum(state.get("images", 0) > 0 and not state["state_error"] for state in states)
                    print(f"After kill -9: {whole} of {len(cameras)} states load", flush=True)
                sizes = []
                for _ in range(max(1, round(60 * arguments.minutes * share / ROUND))):
                    rounds += 1
                    for index, camera in enumerate(cameras):
                        camera.files = lights[(index + rounds // 6) % 3]
                    silent = cameras[rounds % len(cameras)]  # long enough to be evicted
                    frames = film(
                        server, [c for c in cameras if c is not silent], after(ROUND), arguments.rate
                    )
                    sizes.append(server.megabytes())
                    print(
                        f"{(time.perf_counter() - began) / 60:5.1f} min {sizes[-1]:6.0f} MB {len(frames):6} frames, "
                        f"{sum(c.refused for c in cameras)} refused, {sum(c.adapted for c in cameras)} adapted",
                        flush=True,
                    )
                threading.Timer(0.5, server.process.kill).start()  # with requests under way
                film(server, cameras, after(1), arguments.rate)
        stored = sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e6
    half = sizes[len(sizes) // 2 :]
    print(f"Second half of the last life: {min(half):.0f} to {max(half):.0f} MB. On disk: {stored:.0f} MB.")


if __name__ == "__main__":
    main()
