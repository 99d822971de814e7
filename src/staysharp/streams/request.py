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
}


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
    order: str = "standard"
    laps: int = 20
    delta: float | None = None
    pooled: bool = False
    sort: bool = False
    difficulty: str | None = None
    speed: int | None = None
    images: int | None = None

    def __post_init__(self) -> None:
        for option, largest in _LARGEST_COUNTS.items():
            self._check(option, int, f"a whole number from 1 to {largest:,}", 1, largest)
        self._check("seed", int, "a whole number from 0", 0, 2**64)
        self._check("severity", (int, float), "a number from 0 to 5", 0, 5)
        self._check("delta", (int, float), "a number from 1e-6 to 1e6", 1e-6, 1e6)
        for option in ("pooled", "sort"):
            if not isinstance(getattr(self, option), bool):
                raise OptionError(f"{option} must be true or false, not {getattr(self, option)!r}.")
        look_up("order", str(self.order), dict.fromkeys(("standard", "permuted")))
        if self.difficulty is not None:
            look_up("difficulty", str(self.difficulty), DIFFICULTIES)

    @property
    def path(self) -> Path:
        return Path(self.data).expanduser()

    @property
    def ccc_length(self) -> int | None:
        """The number of images asked of `ccc`. A count per domain makes it as long as `continual`."""
        return self.images or (self.images_per_domain and 15 * self.images_per_domain)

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
