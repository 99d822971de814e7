"""What the report shows, gathered as JSON values whose size does not depend on the run's length."""

import base64
import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from staysharp.apps.run.frames import Frame
from staysharp.apps.run.loop import Answer
from staysharp.domains import BLOCK
from staysharp.domains.detection import Detector
from staysharp.domains.signatures import SIZE
from staysharp.parts.batches import glance_at

MOST_BINS, MOST_SHIFTS, THUMBNAIL, SAMPLE = 400, 60, 112, 8
Bin = dict[str, float]
"""Sums over consecutive frames; and the `shift` that came closest to its `threshold`, with the frame it was `at`."""
_PEAK = ("shift", "threshold", "at")


def is_sampled(position: int) -> bool:
    """True for one frame in `SAMPLE`, with no period that the input could share."""
    return hashlib.blake2s(str(position).encode()).digest()[0] % SAMPLE == 0


def merged(bins: Sequence[Bin]) -> Bin:
    total: Bin = {}
    for each in bins:
        total |= {name: total.get(name, 0) + value for name, value in each.items() if name not in _PEAK}
    if measured := [each for each in bins if "shift" in each]:
        peak = max(measured, key=lambda each: each["shift"] / each["threshold"])
        total |= {name: peak[name] for name in _PEAK}
    return total


@dataclass
class History:
    """When the bins run out, neighbours merge. When the shifts do, the weakest loses its thumbnails."""

    frames: int = 0
    width: int = 32
    bins: list[Bin] = field(default_factory=list)
    shifts: list[dict[str, Any]] = field(default_factory=list)
    recent: list[dict[str, str]] = field(default_factory=list)
    """Thumbnails from the last three measurements of shift."""
    last_class: int = -1
    waiting: list[list[float]] = field(default_factory=list)
    domain: list[list[float]] = field(default_factory=list)
    length: float = 0
    """In blocks."""
    previous: list[list[float]] = field(default_factory=list)
    distances: list[float] = field(default_factory=list)

    def add(self, answer: Answer, *, measures_shift: bool) -> None:
        """`measures_shift` says whether the method does so itself. If not, it is measured here."""
        self.frames += len(answer.rows)
        latest, signals = _sums(answer), answer.step.signals
        classes = [self.last_class, *(row.guesses[0].class_index for row in answer.rows if row.guesses)]
        latest["unchanged"], self.last_class = sum(a == b for a, b in pairwise(classes)), classes[-1]
        if answer.images is not None:
            frames = [row.frame for row in answer.rows if row.frame.pixels is not None]
            fresh = sorted(set(range(len(frames))) - set(answer.step.skipped))
            self.recent = self.recent or [_thumbnail(frames[0])]
            if fresh and not measures_shift:
                signals = self._measure(answer.images[fresh])
            if "shift" in signals:
                peak = dict(
                    zip(_PEAK, (signals["shift"], signals["shift_threshold"], self.frames), strict=True)
                )
                latest |= peak | {"shifts": self._note(peak, frames[fresh[-1]])}
        if self.bins and self.bins[-1]["frames"] < self.width:
            latest = merged([self.bins.pop(), latest])
        self.bins.append(latest)
        if len(self.bins) > MOST_BINS:
            self.bins = [merged(self.bins[start : start + 2]) for start in range(0, len(self.bins), 2)]
            self.width = int(self.bins[-2]["frames"])

    def _note(self, peak: Bin, frame: Frame) -> int:
        """Keep the thumbnails if this is a shift, and return 1 if so."""
        self.recent = [*self.recent[-2:], _thumbnail(frame)]
        # A shift in mid-block shows in that block and in the next.
        echo = self.shifts and self.shifts[-1]["thumbnails"][-1] == self.recent[-2]
        if echo or peak["shift"] <= peak["threshold"]:
            return 0
        self.shifts.append(peak | {"thumbnails": self.recent})
        if len(self.shifts) > MOST_SHIFTS:
            self.shifts.remove(min(self.shifts, key=lambda shift: shift["shift"] / shift["threshold"]))
        return 1

    def _measure(self, images: Tensor) -> dict[str, float]:
        """The default method's signal and threshold, from a few numbers per image instead of the images."""
        domain, previous = (np.array(spread) if spread else None for spread in (self.domain, self.previous))
        pending = np.array(self.waiting).reshape(-1, SIZE)
        detector = Detector(domain, self.length * BLOCK, pending, previous, tuple(self.distances))
        detector, jump = detector.see(glance_at(images).signatures)
        self.domain, self.previous = (
            [] if s is None else s.tolist() for s in (detector.domain, detector.previous)
        )
        self.length, self.waiting = detector.images / BLOCK, detector.pending.tolist()
        self.distances = list(detector.history)
        return {} if jump is None else {"shift": jump.distance, "shift_threshold": jump.threshold}


def _sums(answer: Answer) -> Bin:
    step, best = answer.step, [row.guesses[0] for row in answer.rows if row.guesses]
    pairs = [(row.guesses[0], row.frozen) for row in answer.rows if row.guesses and row.frozen]
    gated = (
        {"gated": len(best), "adapted": step.signals["adapted"] * len(best)}
        if "adapted" in step.signals
        else {}
    )
    return gated | {
        "frames": len(answer.rows),
        "images": len(best),
        "confidence": sum(guess.confidence for guess in best),
        "compared": len(pairs),
        "agreed": sum(own.class_index == frozen.class_index for own, frozen in pairs),
        "frozen": sum(frozen.confidence for _, frozen in pairs),
        "updates": int(step.updated),
        "resets": int(step.reset),
        "skipped": len(step.skipped),
    }


def _thumbnail(frame: Frame) -> dict[str, str]:
    assert frame.pixels is not None
    image, file = Image.fromarray(frame.pixels.permute(1, 2, 0).numpy()), io.BytesIO()
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(file, "JPEG", quality=85)
    return {"title": frame.title[-200:], "jpeg": base64.b64encode(file.getvalue()).decode()}
