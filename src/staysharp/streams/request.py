"""What the caller asked of a stream, checked once."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from staysharp.errors import OptionError, look_up
from staysharp.streams.stream import Segment, Stream
from staysharp.zoo import Classifier

DIFFICULTIES = {"easy": 40, "medium": 20, "hard": 0}  # the frozen ResNet-50's accuracy that CCC aims for
CCC_IMAGES = 7_500_000
_LARGEST_COUNTS = {
    "batch_size": 10**6,
    "images_per_domain": 10**9,
    "laps": 10**4,
    "speed": 10**6,
    "images": 10**9,
    "dwell": 10**7,
}
_NEEDS = {"mix_every": "class_mix", "pan": "dwell", "shuffle_frames": "dwell"}


@dataclass(frozen=True)
class Request:
    """The arguments of `open_stream`. None stands for a default that depends on the data."""

    name: str
    data: str
    classifier: Classifier
    batch_size: int
    seed: int
    images_per_domain: int | None
    device: torch.device
    severity: float | None = None
    corruptions: str | Sequence[str] | None = None
    image_list: str | Path | None = None
    labels: str | Path | None = None
    order: str = "standard"
    laps: int = 20
    delta: float | None = None
    pooled: bool = False
    sort: bool = False
    difficulty: str | None = None
    speed: int | None = None
    images: int | None = None
    subset: str | None = None
    domain_names: str | Sequence[str] | None = None
    class_mix: str | None = None
    mix_every: int | str | None = None
    dwell: int | None = None
    pan: float | None = None
    sensor_noise: float | None = None
    shuffle_frames: bool = False
    fade_in: int = 0
    fade_out: int = 0

    def __post_init__(self) -> None:
        for option, largest in _LARGEST_COUNTS.items():
            self._check(option, int, f"a whole number from 1 to {largest:,}", 1, largest)
        self._check("seed", int, "a whole number from 0", 0, 2**64)
        self._check("severity", (int, float), "a number from 0 to 5", 0, 5)
        self._check("delta", (int, float), "a number from 1e-6 to 1e6", 1e-6, 1e6)
        self._check("pan", (int, float), "a number of pixels from 0 to 100", 0, 100)
        self._check("sensor_noise", (int, float), "a number of grey levels from 0 to 255", 0, 255)
        for option in ("fade_in", "fade_out"):
            self._check(option, int, "a whole number of images", 0, 10**9)
        if self.mix_every != "domain":
            self._check("mix_every", int, "domain, or a whole number of images from 1", 1, 10**9)
        for option, needed in _NEEDS.items():
            if getattr(self, needed) is None and getattr(self, option):
                raise OptionError(f"{option} needs {needed} to be given too.")
        for option in ("pooled", "sort", "shuffle_frames"):
            if not isinstance(getattr(self, option), bool):
                raise OptionError(f"{option} must be true or false, not {getattr(self, option)!r}.")
        look_up("order", str(self.order), dict.fromkeys(("standard", "permuted")))
        if self.subset is not None:
            look_up("subset", str(self.subset), dict.fromkeys(("random", "first")))
        if self.difficulty is not None:
            look_up("difficulty", str(self.difficulty), DIFFICULTIES)

    @property
    def path(self) -> Path:
        return Path(self.data).expanduser()

    @property
    def ccc_length(self) -> int | None:
        """The number of images asked of `ccc`. A count per domain makes it as long as `continual`."""
        return self.images or (self.images_per_domain and 15 * self.images_per_domain)

    @property
    def is_mixed(self) -> bool:
        return self.name == "mixed" or self.pooled

    @property
    def fades(self) -> bool:
        return bool(self.fade_in or self.fade_out)

    @property
    def pan_speed(self) -> float:
        return 0.25 if self.pan is None else self.pan

    @property
    def noise_level(self) -> float:
        return 2 * bool(self.dwell) if self.sensor_noise is None else self.sensor_noise

    def stream(self, segments: Sequence[Segment], facts: dict[str, Any], **traits: Any) -> Stream:
        """The stream of `segments`, described by this request and `facts`."""
        description = {"stream": self.name, "data": self.data, "seed": self.seed, **facts}
        return Stream(segments, self.batch_size, self.device, description, **traits)

    def _check(
        self, option: str, kinds: type | tuple[type, ...], expected: str, low: float, high: float
    ) -> None:
        value: Any = getattr(self, option)
        if value is None:
            return
        if type(value) is bool or not isinstance(value, kinds) or not low <= value <= high:  # type: ignore[operator]
            raise OptionError(f"{option} must be {expected}, not {value!r}.")


def split_names(option: str, asked: str | Sequence[str], expected: str) -> list[str]:
    """The names in a list, or in text with commas between. A name such as 2024 may come as a number."""
    parts = asked if isinstance(asked, Sequence) and not isinstance(asked, str) else str(asked).split(",")
    if not parts or not all(type(part) in (str, int) and str(part).strip() for part in parts):
        raise OptionError(f"{option} must be {expected}, not {asked!r}.")
    return [str(part).strip() for part in parts]
