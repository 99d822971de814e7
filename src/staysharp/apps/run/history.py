"""How a run went over time, gathered as JSON values whose size does not depend on its length."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from staysharp.apps.pages.pictures import jpeg
from staysharp.apps.run.frames import Frame
from staysharp.apps.run.loop import Answer
from staysharp.apps.run.rows import Row
from staysharp.apps.wording import named
from staysharp.monitor.health import Estimate, Health

MOST_BINS, MOST_ALERTS, MOST_EXAMPLES, MOST_RATES = 400, 60, 24, 20
THUMBNAIL, SAMPLE = 160, 8
OFTEN, SELDOM, EARLY = 32, 128, 1024
"""Frames between readings of the health: often in a live run, and early in any."""
LULL = 512
"""An alert that returns within so many frames is the same one."""
ESTIMATES = ("accuracy", "frozen_accuracy", "gain")
Bin = dict[str, float]
"""Sums over consecutive frames."""
Json = dict[str, Any]


def is_sampled(position: int) -> bool:
    """True for one frame in `SAMPLE`, with no period that the input could share."""
    return hashlib.blake2s(str(position).encode()).digest()[0] % SAMPLE == 0


def merged(bins: Sequence[Bin]) -> Bin:
    total: Bin = {}
    for each in bins:
        total |= {name: total.get(name, 0) + value for name, value in each.items()}
    return total


@dataclass
class History:
    """When the bins run out, neighbours merge. Readings are thinned, and alerts lose their middle."""

    frames: int = 0
    width: int = 32
    bins: list[Bin] = field(default_factory=list)
    classes: dict[str, int] = field(default_factory=dict)
    """How often each was the answer."""
    readings: list[Json] = field(default_factory=list)
    """Of the health, at least `spacing` frames apart, and the latest."""
    spacing: int = 0
    alerts: list[Json] = field(default_factory=list)
    raised: int = 0
    examples: list[Json] = field(default_factory=list)
    """Changed answers, drawn evenly from the whole run."""
    recent: list[Json] = field(default_factory=list)
    """Thumbnails from the last three readings."""

    def add(self, answer: Answer, *, pictures: bool) -> None:
        latest = _sums(answer)
        for position, row in enumerate(answer.rows, self.frames):
            if row.guesses:
                index = str(row.guesses[0].class_index)
                self.classes[index] = self.classes.get(index, 0) + 1
            if pictures and (row.changed or (row.finding and row.change is not None)):
                self._consider(row, position)
        self.frames += len(answer.rows)
        if self.bins and self.bins[-1]["frames"] < self.width:
            latest = merged([self.bins.pop(), latest])
        self.bins.append(latest)
        if len(self.bins) > MOST_BINS:
            self.bins = [merged(self.bins[start : start + 2]) for start in range(0, len(self.bins), 2)]
            self.width = int(self.bins[-2]["frames"])

    @property
    def unread(self) -> int:
        """Frames since the last reading."""
        return self.frames - (self.readings[-1]["at"] if self.readings else 0)

    def is_due(self, *, live: bool) -> bool:
        return self.unread >= (OFTEN if live or self.frames <= EARLY else SELDOM)

    def read(
        self, health: Health, frame: Frame, names: Sequence[str] | None, *, pictures: bool
    ) -> list[Json]:
        """Note the health after `frame`, and return the alerts that are new."""
        previous = self.frames - self.unread
        if pictures and frame.pixels is not None:
            self.recent = [*self.recent[-2:], _thumbnail(frame)]
        if len(self.readings) > 1 and previous - self.readings[-2]["at"] < self.spacing:
            self.readings.pop()
        self.readings.append(reading(health, self.frames))
        if len(self.readings) > MOST_BINS:
            self.readings, self.spacing = self.readings[::-2][::-1], 2 * self.frames // MOST_BINS
        lasting = {
            (each["kind"], each["class_index"]): each
            for each in self.alerts
            if each["end"] >= previous - LULL
        }
        new = []
        for alert in health.alerts:
            if known := lasting.get((alert.kind, alert.class_index)):
                known["end"] = self.frames
            else:
                place = {"start": self.frames, "end": self.frames, "title": frame.title[-200:]}
                new.append(vars(alert) | place | {"message": named(alert, names), "thumbnails": self.recent})
        self.alerts, self.raised = self.alerts + new, self.raised + len(new)
        while len(self.alerts) > MOST_ALERTS:
            self.alerts.remove(min(self.alerts[MOST_ALERTS // 3 :], key=lambda each: each["end"]))
        return new

    def estimate(self, name: str) -> Estimate | None:
        """One of `ESTIMATES` for the whole run. Readings share most of their error, so bounds are averaged too."""
        mean = self._overall(name)
        return None if mean is None else Estimate(*mean)

    def changed(self) -> float | None:
        """The share of changed answers: from the rows that the frozen model saw, or else from the health."""
        total = merged(self.bins)
        if total.get("compared"):
            return 1 - total["agreed"] / total["compared"]
        return self._overall("changed")

    def _overall(self, name: str) -> Any:
        """The mean of readings whose windows do not overlap, if those with a value cover half of the run."""
        chosen: list[Json] = []
        total = merged(self.bins)
        stretch = self.frames / max(
            1, total.get("images", 0) - total.get("skipped", 0)
        )  # a window omits repeats
        for each in reversed(self.readings):
            if not chosen or each["at"] <= chosen[-1]["at"] - chosen[-1]["span"] * stretch:
                chosen.append(each)
        spans = -np.diff([*(each["at"] for each in chosen), 0])
        known = [index for index, each in enumerate(chosen) if each[name] is not None]
        if not known or spans[known].sum() < self.frames / 2:
            return None
        return np.average([chosen[index][name] for index in known], 0, spans[known]).tolist()

    def _consider(self, row: Row, position: int) -> None:
        """Keep the rows with the lowest hashes of their positions. Findings that agree fill what room is left."""
        lot = "z" * (not row.changed) + hashlib.sha256(str(position).encode()).hexdigest()[:12]
        if len(self.examples) < MOST_EXAMPLES or lot < self.examples[-1]["lot"]:
            self.examples.append(_example(row) | {"lot": lot, "at": position})
            self.examples = sorted(self.examples, key=lambda each: each["lot"])[:MOST_EXAMPLES]


def reading(health: Health, at: int) -> Json:
    estimates = {name: getattr(health, name) for name in ESTIMATES}
    rates = Counter(dict(enumerate(health.class_rates)))
    kept = {*dict(rates.most_common(MOST_RATES)), *(alert.class_index for alert in health.alerts)}
    return {name: None if e is None else [e.value, e.low, e.high] for name, e in estimates.items()} | {
        "at": at,
        "span": health.images,
        "changed": health.changed,
        "rates": {str(index): round(rate, 4) for index, rate in rates.items() if index in kept},
    }


def _sums(answer: Answer) -> Bin:
    rows = [row for row in answer.rows if row.guesses or row.finding]
    pairs = [(row, row.frozen) for row in rows if row.frozen and row.sampled]
    changes = [row.change for row in rows if row.change is not None and row.sampled]
    return {
        "frames": len(answer.rows),
        "images": len(rows),
        "adapted": sum(row.adapted for row in rows),
        "skipped": sum(row.skipped for row in rows),
        "compared": len(changes),
        "agreed": len(changes) - sum(changes),
        "labelled": sum(row.frame.label is not None for row in rows),
        "right": sum(row.frame.label == row.guesses[0].class_index for row in rows if row.guesses),
        "frozen_labelled": sum(row.frame.label is not None for row, _ in pairs),
        "frozen_right": sum(row.frame.label == frozen.class_index for row, frozen in pairs),
    }


def _example(row: Row) -> Json:
    if row.finding:
        return row.finding.drawn() | {"title": row.frame.title[-200:]}
    assert row.frozen is not None
    answers = {"adapted": list(row.guesses[0]), "frozen": list(row.frozen), "label": row.frame.label}
    return _thumbnail(row.frame) | answers


def _thumbnail(frame: Frame) -> Json:
    assert frame.pixels is not None
    image = Image.fromarray(frame.pixels.permute(1, 2, 0).numpy())
    return {"title": frame.title[-200:], "jpeg": jpeg(image, THUMBNAIL)}
