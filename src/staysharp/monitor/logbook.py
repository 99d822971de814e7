"""A few numbers for each recent image, and the health that follows from them."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from staysharp.domains import BLOCK, LEAST_BLOCK, Array, judge
from staysharp.domains.signatures import SIZE
from staysharp.monitor import alerts, estimates
from staysharp.monitor.alerts import BASELINE, Baseline, Camera, Rates
from staysharp.monitor.health import Alert, Estimate, Health
from staysharp.monitor.reference import Reference
from staysharp.records import record

WINDOW, MOST_PAIRS = 16 * BLOCK, 4 * BLOCK
LEAST_LABELS, LABEL_LIFE = 10, 10 * WINDOW
STRETCH = 4 * BLOCK
PLAIN_TEMPERATURE = 2.0
LOSS = 0.8
"""Margins under this share of the normal ones show that a shift does harm."""

# The columns of the tables.
ANSWER, REFITTED, CONFIDENCE, MARGIN, SPREAD, ADAPTED, SAMPLE = range(7)
FROZEN_ANSWER, EXPECTED_GAIN, TIME, LABEL = range(3, 7)


def _table(columns: int = 7) -> Array:
    return np.empty((0, columns), np.float32)


@record("logbook")
@dataclass(frozen=True)
class Logbook:
    """Rows of `images` describe one answer each; those of `pairs` and `labels` compare one with the frozen model's."""

    classes: int = 0
    seen: int = 0
    whole_images: bool = True
    """Whether each image has one class. Otherwise only the input is watched."""
    doubt: float = 1.0
    """See `estimates.UNJUDGED`."""
    gap: float = 1.0
    """What the latest review found."""
    reset_at: int = 0
    refitted: bool = False
    """Whether a head that labels have taught answers now. The reference cannot tell how well."""
    images: Array = field(default_factory=_table)
    pairs: Array = field(default_factory=_table)
    labels: Array = field(default_factory=_table)
    signatures: Array = field(default_factory=lambda: _table(SIZE + 2))
    """Of the latest samples, each with its answer and its margin."""
    baseline: Baseline | None = None
    """The start of the stream, for want of a reference's, and its mean `margin`."""
    margin: float = 0.0
    rates: Rates = field(default_factory=Rates)
    camera: Camera = field(default_factory=Camera)

    def answered(
        self, logits: Array, features: Array, adapted: Array, samples: Array, reference: Reference | None
    ) -> Logbook:
        """With fresh images, of which these are `adapted`, and these `samples`."""
        rows = np.zeros((len(logits), 7), np.float32)
        answers = rows[:, ANSWER] = logits.argmax(1)
        rows[:, CONFIDENCE] = judge.softmax(logits / _temperature(reference)).max(1)
        rows[:, REFITTED], rows[:, MARGIN], rows[:, ADAPTED] = self.refitted, judge.margin(logits), adapted
        rows[samples, SAMPLE] = 1
        if reference and reference.confidence and features.shape[1:] == reference.features.shape:
            rows[:, SPREAD] = np.linalg.norm(features - reference.features, axis=1)
        images, classes = np.concatenate([self.images, rows])[-WINDOW:], logits.shape[1]
        rates = self.rates.see(answers[samples], classes)
        return replace(self, classes=classes, seen=self.seen + len(rows), images=images, rates=rates)

    def glanced(self, signatures: Array, logits: Array) -> Logbook:
        rows = np.column_stack([signatures, logits.argmax(1), judge.margin(logits)]).astype(np.float32)
        rows = np.concatenate([self.signatures, rows])
        if self.baseline is not None:
            return replace(self, signatures=rows[-BLOCK:])
        if len(rows) < BASELINE:
            return replace(self, signatures=rows)
        first = rows[:BASELINE].astype(float)
        if not self.whole_images:
            first[:, SIZE] = alerts.stretches(BASELINE)
        baseline, margin = Baseline.of(first[:, :SIZE], first[:, SIZE]), float(first[:, -1].mean())
        return replace(self, signatures=rows[-BLOCK:], baseline=baseline, margin=margin)

    def compared(self, adapted: Array, frozen: Array, reference: Reference | None) -> Logbook:
        """With both models' logits for some adapted samples."""
        pairs = np.concatenate([self.pairs, self._comparison(adapted, frozen, reference)])
        return replace(self, pairs=pairs[-MOST_PAIRS:])

    def labelled(self, adapted: Array, frozen: Array, labels: Array, reference: Reference | None) -> Logbook:
        rows = self._comparison(adapted, frozen, reference)
        rows[:, LABEL] = labels
        return replace(self, labels=np.concatenate([self.labels, rows])[-WINDOW:])

    def health(self, reference: Reference | None, *, judges: bool, fallen_back: bool) -> Health:
        """`judges` is whether the method adapts only where it has found a shift."""
        images, labels = self.images, self._current(self.labels)
        adapted = float(images[:, ADAPTED].mean()) if len(images) else 0.0
        if not self.whole_images:
            return Health(
                len(images),
                adapted=adapted,
                alerts=tuple(self._alerts(reference, None, judges=judges, fallen_back=False)),
            )
        labels = labels[labels[:, TIME] >= self.seen - LABEL_LIFE]
        if fallen_back:  # the labels' rows describe the adapted model
            labels = labels.copy()
            labels[:, ANSWER] = labels[:, FROZEN_ANSWER]
        accuracy, (changed, gain) = self._accuracy(labels, reference), self._gain(labels, reference)
        if fallen_back:
            changed, gain = 0.0, Estimate(0, 0, 0)
        found = self._alerts(reference, gain, judges=judges, fallen_back=fallen_back)
        if (
            accuracy is not None
            and len(labels) < LEAST_LABELS
            and any(each.kind == "collapsed" for each in found)
        ):
            accuracy = Estimate(
                accuracy, min(accuracy.low, 1 / self.classes), accuracy.high
            )  # confidence is void
        rates = np.bincount(images[:, ANSWER].astype(int), minlength=self.classes) / max(1, len(images))
        return Health(
            images=len(images),
            accuracy=accuracy,
            frozen_accuracy=None if accuracy is None or gain is None else estimates.less(accuracy, gain),
            gain=None if accuracy is None else gain,
            adapted=adapted,
            changed=changed,
            class_rates=tuple(rates.tolist()),
            labels=len(labels),
            fallen_back=fallen_back,
            alerts=tuple(found),
        )

    def _comparison(self, adapted: Array, frozen: Array, reference: Reference | None) -> Array:
        offset = float(np.clip(self._offset(reference) or 0, *estimates.OFFSETS))
        beliefs = estimates.beliefs(
            adapted, frozen, _temperature(reference) * math.exp(-offset / 2), self.doubt
        )
        rows = np.zeros((len(adapted), 7))  # in single precision, `seen` would round within days
        rows[:, ANSWER], rows[:, FROZEN_ANSWER] = adapted.argmax(1), frozen.argmax(1)
        rows[:, CONFIDENCE] = judge.softmax(adapted / _temperature(reference)).max(1)
        rows[:, REFITTED], rows[:, EXPECTED_GAIN], rows[:, TIME] = self.refitted, beliefs @ [1, -1], self.seen
        return rows

    def _current(self, table: Array) -> Array:
        return table[table[:, REFITTED] == self.refitted]

    def _offset(self, reference: Reference | None) -> float | None:
        images = self._current(self.images)
        if reference is None or reference.confidence is None or self.refitted or len(images) < LEAST_BLOCK:
            return None
        return reference.confidence.offset(*images[:, [MARGIN, SPREAD]].mean(0).tolist())

    def _accuracy(self, labels: Array, reference: Reference | None) -> Estimate | None:
        images, offset = self._current(self.images), self._offset(reference)
        if offset is None and len(labels) < LEAST_LABELS:
            return None
        samples = images[:, SAMPLE].sum() if len(images) >= LEAST_BLOCK else WINDOW
        confidences = (images if len(images) >= LEAST_BLOCK else labels)[:, CONFIDENCE].astype(float)
        right = labels[:, ANSWER] == labels[:, LABEL]
        return estimates.accuracy(confidences, offset, labels[:, CONFIDENCE], right, max(1, int(samples)))

    def _gain(self, labels: Array, reference: Reference | None) -> tuple[float | None, Estimate | None]:
        """The share of changed answers, and what they gain."""
        images, pairs = self._current(self.images), self._current(self.pairs)
        since = min(self.seen - WINDOW, max(self.reset_at, self.seen - 4 * WINDOW))  # pairs are few
        pairs = pairs[pairs[:, TIME] >= since]
        adapted = float(images[:, ADAPTED].mean()) if len(images) >= LEAST_BLOCK else 1.0
        if not adapted:
            return 0.0, Estimate(0, 0, 0)
        if len(pairs) < LEAST_LABELS:
            pairs, adapted = labels, 1.0
        if len(pairs) < LEAST_LABELS:
            return None, None
        # Pairs come in bursts, so each stretch of time counts equally.
        _, stretch, sizes = np.unique(pairs[:, TIME] // STRETCH, return_inverse=True, return_counts=True)
        weights = 1 / (sizes[stretch] * len(sizes))
        differing = weights * (pairs[:, ANSWER] != pairs[:, FROZEN_ANSWER])
        settled = labels[labels[:, ANSWER] != labels[:, FROZEN_ANSWER]]
        changed, expected = adapted * float(differing.sum()), None
        if self._offset(reference) is not None:
            expected = float(differing @ pairs[:, EXPECTED_GAIN] / max(differing.sum(), 1e-9))
        elif len(labels) < LEAST_LABELS:
            return changed, None
        differences = (settled[:, [ANSWER, FROZEN_ANSWER]] == settled[:, [LABEL]]) @ np.array([1.0, -1.0])
        residuals = differences - settled[:, EXPECTED_GAIN]
        return changed, estimates.gain(
            changed, 1 / float(weights @ weights), expected, differences, residuals, self.doubt
        )

    def _alerts(
        self, reference: Reference | None, gain: Estimate | None, *, judges: bool, fallen_back: bool
    ) -> list[Alert]:
        if camera := self.camera.alerts():
            return camera
        baseline, margin = (reference and reference.baseline) or self.baseline, self.margin
        margin = reference.confidence.margin if reference and reference.confidence else margin
        signatures, latest = self.signatures[-BLOCK:].astype(float), self.images[self.images[:, SAMPLE] > 0]
        adapting = len(latest) >= BLOCK // 2 and latest[-BLOCK // 2 :, ADAPTED].all()
        departure = 0 if baseline is None else baseline.departure(signatures[:, :SIZE])
        harmed = not self.whole_images or (departure > 0 and signatures[:, -1].mean() < LOSS * margin)
        corrected = judges and adapting and not self.refitted and self.gap > judge.LARGE_GAP / 2
        shifted = corrected or departure > (1 if harmed or adapting else 2)
        found = [alerts.FALLEN_BACK] if fallen_back else []
        if shifted:
            idle = len(latest) >= 2 * BLOCK and not latest[-2 * BLOCK :, ADAPTED].any()
            losing = adapting and gain is not None and gain.low < gain < 0 and gain.high < -gain
            found = [alerts.SHIFTED, *(found or [alerts.NOT_HELPING] * bool((idle and harmed) or losing))]
        if not self.whole_images:
            return found
        usual = self.rates.usual(WINDOW, self.classes)
        usual = reference.counts if reference and usual.sum() < BASELINE else usual
        shares = usual / usual.sum() if shifted and usual.sum() >= BLOCK / 2 else None
        pairs = self.pairs[:, [ANSWER, FROZEN_ANSWER]] if adapting else self.pairs[:0]
        return [
            *found,
            *(alerts.collapse(self.rates.latest, pairs, shares) or self.rates.alerts(self.classes)),
        ]


def _temperature(reference: Reference | None) -> float:
    return reference.confidence.temperature if reference and reference.confidence else PLAIN_TEMPERATURE
