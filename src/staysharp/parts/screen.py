"""Keeping frames that carry no information away from the learning. It needs NumPy alone."""

from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple

import numpy as np

from staysharp.domains import Array, Values, repeats
from staysharp.domains.glance import Glance
from staysharp.domains.signatures import Scenes
from staysharp.errors import InputError
from staysharp.parts.base import Part, require_number, state

Normalization = tuple[tuple[float, ...], tuple[float, ...]]
BLANK = 1e-3
ALWAYS_SOUND, OUTLANDISH, LARGEST = 255, 100, 1e8
"""A magnitude between the first and the last is unsound if it is `OUTLANDISH` times the stream's usual peak."""
RECENT_PEAKS = 31


class Screening(NamedTuple):
    """For each image, whether it is of each kind. Each kind is part of the one before."""

    sound: list[bool]
    fresh: list[bool]
    """Neither blank nor a repeat."""
    samples: list[bool]
    """Of another scene than the last sample, so that samples are about independent."""

    def without(self, kept: list[bool]) -> Screening:
        """With only the `kept` rows fresh."""
        fresh, samples = ([a and b for a, b in zip(each, kept, strict=True)] for each in self[1:])
        return Screening(self.sound, fresh, samples)


@dataclass(eq=False)
class Screen(Part):
    """Sorts a batch into sound images, fresh ones and samples.

    Args:
        tolerance: A frame repeats the last fresh one if, noise aside, their thumbnails differ by at most this
            share of its contrast. So slow change adds up. `None` takes every sound frame as fresh.
    """

    tolerance: float | None = 0.15
    last: Array | None = state(on_reset="keep")
    """The last fresh frame's thumbnail, as channels × cells."""
    peaks: list[float] = state([], on_reset="keep")
    """The largest magnitude in each of the latest frames."""
    scenes: Scenes = state(Scenes(), on_reset="keep")

    def __post_init__(self) -> None:
        if self.tolerance is not None:
            require_number("repeat_tolerance", self.tolerance)

    def __call__(self, images: Values, glance: Glance, normalization: Normalization | None) -> Screening:
        lows, highs, spans = glance.extremes.T.tolist()
        sound = self._sound(images, [max(-a, b) for a, b in zip(lows, highs, strict=True)])
        _refuse_raw_pixels([(a, b) for a, b, ok in zip(lows, highs, sound, strict=True) if ok], normalization)
        frames, rows = glance.thumbnails, [row for row, ok in enumerate(sound) if ok]
        if not frames.size:
            return Screening(sound, sound, sound)
        if self.tolerance is not None:
            rows = [row for row in rows if spans[row] > BLANK or images.shape[2:] == (1, 1)]
            rows = [rows[index] for index in self._fresh(frames[rows], self.tolerance)] if rows else rows
        chosen: list[int] = []
        if rows:
            self.scenes, chosen = self.scenes.thin(frames[rows].reshape(len(rows), frames.shape[1], -1))
        fresh, samples = set(rows), {rows[index] for index in chosen}
        return Screening(sound, *([row in kind for row in range(len(sound))] for kind in (fresh, samples)))

    def _sound(self, images: Values, peaks: list[float]) -> list[bool]:
        """Which images are finite, and not so large beside the stream's others that they would swamp statistics."""
        known = self.peaks + [peak for peak in peaks if peak < LARGEST]
        self.peaks, usual = known[-RECENT_PEAKS:], median_low(known or [0])
        if len(known) == 1 and usual > ALWAYS_SOUND:  # a first frame has only its own values to go by
            values = abs(images[peaks.index(usual)])
            values = values[values > 0].tolist()
            usual = median_low(values) if len(values) > images.shape[1] else 0
        return [peak < LARGEST and peak <= max(ALWAYS_SOUND, OUTLANDISH * usual) for peak in peaks]

    def _fresh(self, frames: Array, tolerance: float) -> list[int]:
        flat = frames.reshape(*frames.shape[:2], -1)
        comparable = self.last is not None and self.last.shape == flat.shape[1:]
        last = np.reshape(self.last, frames.shape[1:]) if comparable else None  # type: ignore[arg-type]
        accepted = repeats.accepted(frames, last, tolerance)
        if accepted:
            self.last = flat[accepted[-1]].copy()
        return accepted


def _refuse_raw_pixels(ranges: list[tuple[float, float]], normalization: Normalization | None) -> None:
    white = 1.0 if normalization is None else (1 - min(normalization[0])) / min(normalization[1])
    raw = sum(low >= 0 and max(16.0, 2 * white) < high <= 255 for low, high in ranges)
    if 2 * raw > len(ranges):
        raise InputError(
            "The batch looks like raw pixels from 0 to 255. Normalize it as the model expects. If the model "
            "does take raw pixels, pass normalization=(0, 1 / 255) to adapt()."
        )
