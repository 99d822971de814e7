"""The rules for alerts, and their sentences. Each is set for well under one false alarm in 20,000 images."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from staysharp.domains import BLOCK, LEAST_BLOCK, Array
from staysharp.domains.detection import sampling_limit
from staysharp.domains.signatures import SIZE, distance, spread
from staysharp.monitor.health import Alert
from staysharp.records import record

COVERED_FRAMES, STUCK_FRAMES, FAINT = 30, 100, 0.04
BASELINE, LEAST_DISTANCE = 4 * BLOCK, 4.0
SPANS, HISTORY, LONGEST_USUAL = (128, 256, 512, 1024, 2048, 4096), 4096 + 512, 20_000
LEAST_RATIO, RARITY = 1.25, 2500
MANY, PAIRS = 20, 12

SHIFTED = Alert(
    "shifted",
    "The input has shifted: it no longer looks as it did.",
    "Check the camera and the light, and label a few images to see what it costs.",
)
NOT_HELPING = Alert(
    "not_helping",
    "The input has shifted, and adapting does not help.",
    "Undo the change if you can. Otherwise label about 50 images, and give them to learn() or staysharp audit.",
)
FALLEN_BACK = Alert(
    "not_helping",
    "Labels show that adapting does harm here, so the frozen model answers.",
    "Look for what has changed in the input. More labels can bring adapting back.",
)
COVERED = Alert(
    "covered",
    "The camera shows next to nothing: it is covered, dazzled or in the dark.",
    "Check the lens and the light, and do not trust these answers.",
)
STUCK = Alert(
    "stuck",
    "The camera seems stuck: it keeps sending the very same frame.",
    "Check its connection, or restart it.",
)


@record("camera")
@dataclass(frozen=True)
class Camera:
    """Counts the latest frames that are faint, and those that are identical."""

    contrast: float = 0.0
    """That of about the last 200 frames that were not faint."""
    faint: int = 0
    last: float | None = None
    identical: int = 0

    def see(self, thumbnails: Array) -> Camera:
        """A frame's contrast is the deviation of its rows' means plus that of its columns', which averages out noise.

        It is faint at up to `FAINT` of the usual, or if it is not finite.
        """
        with np.errstate(all="ignore"):
            rows, columns = thumbnails.mean((1, 3), dtype=float), thumbnails.mean((1, 2), dtype=float)
            contrasts, marks = rows.std(1) + columns.std(1), np.sin(rows).sum(1) + np.cos(columns).sum(1)
        usual, faint, last, identical = self.contrast, self.faint, self.last, self.identical
        for contrast, mark in zip(contrasts.tolist(), marks.tolist(), strict=True):
            faint = 0 if contrast > max(FAINT * usual, 1e-5) else faint + 1
            usual = (
                usual if faint else usual + (min(contrast, 4 * usual) - usual) / 200 if usual else contrast
            )
            last, identical = mark, identical + 1 if mark == last else 1
        return Camera(usual, faint, last if last == last else None, identical)

    def alerts(self) -> list[Alert]:
        return (
            [COVERED] if self.faint >= COVERED_FRAMES else [STUCK] if self.identical >= STUCK_FRAMES else []
        )


@record("baseline")
@dataclass(frozen=True)
class Baseline:
    """The signatures of normal input, and how far a mere change of class mix can move them."""

    spread: Array
    images: int
    limit: float

    @classmethod
    def of(cls, signatures: Array, classes: Array) -> Baseline:
        """The limit is twice the distance of the farthest class, less what sampling adds to that."""
        whole, groups = spread(signatures), (signatures[classes == each] for each in np.unique(classes))
        apart = [distance(spread(own), whole) - SIZE / len(own) for own in groups if len(own) >= 8]
        return cls(whole, len(signatures), max(LEAST_DISTANCE, 2 * max(apart, default=0)))

    def departure(self, signatures: Array) -> float:
        """Their distance, as a multiple of what the class mix and sampling can explain."""
        if len(signatures) < BLOCK // 2:
            return 0
        explained = self.limit + sampling_limit(len(signatures), self.images)
        return distance(spread(signatures), self.spread) / explained


@record("rates")
@dataclass(frozen=True)
class Rates:
    """The classes of the latest samples, and counts of the earlier ones."""

    latest: Array = field(default_factory=lambda: np.empty(0, np.int32))
    earlier: Array | None = None

    def see(self, answers: Array, classes: int) -> Rates:
        latest = np.concatenate([self.latest, answers.astype(np.int32)])
        if len(latest) < HISTORY + BLOCK:
            return Rates(latest, self.earlier)
        earlier = np.bincount(latest[:-HISTORY], minlength=classes) + (
            0.0 if self.earlier is None else self.earlier
        )
        return Rates(latest[-HISTORY:], earlier * min(1, LONGEST_USUAL / earlier.sum()))

    def usual(self, span: int, classes: int) -> Array:
        """The counts before the latest `span` samples."""
        return np.bincount(self.latest[:-span], minlength=classes) + (
            0.0 if self.earlier is None else self.earlier
        )

    def alerts(self, classes: int) -> Iterator[Alert]:
        """For up to three classes whose rate in one of the `SPANS` differs from that before it.

        It must differ by a factor of 1.25, and the likelihood ratio G must exceed 2·ln(2500·C). G is divided by
        (1 + ρ)/(1 − ρ), where ρ is the correlation of consecutive answers, as in video. Within the span it counts
        up to 0.9, since a class that takes over is one long run.
        """
        found: dict[int, tuple[float, float, float]] = {}
        for span in (span for span in SPANS if len(self.latest) >= span + 4 * BLOCK):
            counts, usual = np.bincount(self.latest[-span:], minlength=classes), self.usual(span, classes)
            now, before = counts / span, usual / usual.sum()
            pooled = (counts + usual) / (span + usual.sum())
            evidence = 2 * (span * _divergence(now, pooled) + usual.sum() * _divergence(before, pooled))
            within = _correlation(self.latest[-span:], classes).clip(0, 0.9)
            correlation = np.maximum(_correlation(self.latest[:-span], classes), within).clip(0, 0.999)
            evidence *= (1 - correlation) / (1 + correlation)
            large = np.maximum(now, before) > LEAST_RATIO * np.minimum(now, before)
            for index in np.flatnonzero(large & (evidence > 2 * math.log(RARITY * classes))).tolist():
                found[index] = max(found.get(index, (0, 0, 0)), (evidence[index], now[index], before[index]))
        for index in sorted(found, key=found.__getitem__, reverse=True)[:3]:
            _, rate, usual_rate = found[index]
            yield Alert(
                "class_rate",
                f"The rate of class {index} has left its usual range: it is {rate:.1%}, and was {usual_rate:.1%}.",
                "If nothing real explains that, label a few images: the model may be missing or inventing it.",
                index,
            )


def stretches(images: int) -> Array:
    """Where images have no one class, what a stretch of 16 in a row shows stands for a class."""
    return np.arange(images, dtype=float) // LEAST_BLOCK


def breadth(answers: Array) -> float:
    """How many classes are in use, up to `MANY`: 1 / the chance that two different images get the same."""
    counts = np.bincount(answers.astype(int))
    return min(MANY, len(answers) * (len(answers) - 1) / max(1, int(counts @ (counts - 1))))


def collapse(answers: Array, pairs: Array, usual: Array | None) -> list[Alert]:
    """The last 128 answers are narrow, and the cause is the model rather than the classes.

    That shows in frozen answers that are broad on the same images; or in a shift, for which `usual` are the shares
    from before it. A breadth of b is narrow beside B ≥ 1.5 if b − 1 ≤ (B − 1)/4.
    """

    def narrow(own: float, other: float) -> bool:
        return other >= 1.5 and own - 1 <= (other - 1) / 4

    latest, pairs = answers[-2 * BLOCK :], pairs[-PAIRS:]
    if len(latest) < BLOCK:
        return []
    own = breadth(latest)
    beside_frozen = len(pairs) == PAIRS and narrow(
        max(own, breadth(pairs[:, 0])), breadth(pairs[:, 1]) / 1.25
    )
    if not (beside_frozen or (usual is not None and narrow(own, min(MANY, 1 / (usual @ usual))))):
        return []
    counts = np.bincount(latest.astype(int))
    return [
        Alert(
            "collapsed",
            f"Predictions have collapsed: {counts.max() / len(latest):.0%} of the latest are class {counts.argmax()}.",
            "Unless that is really what comes, reset the adapter, or give it a few labels.",
            int(counts.argmax()),
        )
    ]


def _divergence(p: Array, q: Array) -> Array:
    """Kullback and Leibler's, between coins."""
    p, q = (np.clip(each, 1e-12, 1 - 1e-12) for each in (p, q))
    return p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q))


def _correlation(answers: Array, classes: int) -> Array:
    counts = np.bincount(answers, minlength=classes)
    repeated, shares = (
        np.bincount(answers[1:][answers[1:] == answers[:-1]], minlength=classes),
        counts / len(answers),
    )
    overall = (repeated.sum() / (len(answers) - 1) - shares @ shares) / max(float(1 - shares @ shares), 1e-9)
    own = (repeated / (counts + 1) - shares) / np.maximum(1 - shares, 1e-9)
    return np.maximum(own, overall)
