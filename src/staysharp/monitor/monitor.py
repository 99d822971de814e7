"""The part that keeps an adapter's logbook, whatever its method."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from staysharp.domains import Array
from staysharp.domains.glance import Glance
from staysharp.monitor.estimates import UNJUDGED
from staysharp.monitor.fallback import Contest
from staysharp.monitor.health import Health
from staysharp.monitor.logbook import REFITTED, Logbook
from staysharp.monitor.reference import Reference
from staysharp.parts.base import Part, state
from staysharp.parts.readouts import Prediction, Taught
from staysharp.parts.source import SourceData
from staysharp.parts.step import Step

COMPARED_SHARE, FIRST_COMPARED, MOST_OWED = 1 / 40, 12.0, 32
"""The frozen model also sees this share of the adapted images, and the first few."""
SIGNED_EVERY = 4
"""Where the method has no use for signatures, only every so many samples after the baseline get one."""
REMEMBERED_LABELS = 4096


@dataclass(eq=False)
class Monitor(Part):
    reference: Reference | None = None
    logbook: Logbook = state(Logbook(), on_reset="keep")
    contest: Contest = state(Contest())
    owed: float = state(FIRST_COMPARED, on_reset="keep")
    """How many samples the frozen model has yet to see."""
    known: tuple[str, ...] = state((), on_reset="keep")
    """Hashes of the latest labelled images, each with its label."""

    @property
    def fallen_back(self) -> bool:
        return self.contest.frozen_answers

    def expect(self, *, judges: bool) -> None:
        self.logbook = replace(self.logbook, doubt=1.0 if judges else UNJUDGED)

    def prepare(self, source: SourceData) -> None:
        self.reference = self.reference or source.reference
        if self.reference:
            self.reference.require_model(source.network.fingerprint)

    def restored(self, step: Step, share: float) -> None:
        self.logbook = replace(self.logbook, labels=self.logbook.labels[:0], reset_at=self.logbook.seen)

    def see(self, glance: Glance) -> None:
        """Every frame, fresh or not."""
        if glance.thumbnails.size and glance.thumbnails.shape[2:] != (1, 1):
            self.logbook = replace(self.logbook, camera=self.logbook.camera.see(glance.thumbnails))

    def answered(
        self, step: Step, prediction: Prediction, adapted: Sequence[bool], *, refitted: bool
    ) -> None:
        logits, samples, reference = (
            _logits(step.summary(prediction.probabilities)),
            [*step.samples],
            self.reference,
        )
        features = step.on_host(prediction.basis.features) if reference and reference.confidence else logits
        book = self.logbook if self.logbook.refitted == refitted else replace(self.logbook, refitted=refitted)
        sparing = step.glance.known is None and book.baseline is not None
        signed = samples[-book.seen % SIGNED_EVERY :: SIGNED_EVERY] if sparing else samples
        if not step.network.task.whole_images and book.whole_images:
            book = replace(book, whole_images=False)
        book = book.answered(logits, features, np.array(adapted), np.array(samples, int), reference)
        if signed:
            book = book.glanced(step.glance[signed].signatures, logits[signed])
        gap = step.signals.get("divergence")
        self.logbook = book if gap is None else replace(book, gap=float(gap))
        if book.whole_images:
            self._compare(step, logits, [row for row in samples if adapted[row]], sum(adapted))

    def _compare(self, step: Step, logits: Array, candidates: list[int], adapted: int) -> None:
        book, reference = self.logbook, self.reference
        compared = [] if book.refitted else list(step.compared)
        self.owed = min(self.owed, 0) if compared else self.owed
        self.owed = min(MOST_OWED, self.owed + COMPARED_SHARE * adapted)
        worthwhile = 4 if step.images.is_cpu else MOST_OWED  # a pass over fewer costs nearly as much
        if candidates and self.owed >= min(
            len(candidates), worthwhile if len(book.pairs) else FIRST_COMPARED
        ):
            rows = candidates[-int(self.owed) :]
            frozen = step.network.run(step.inputs[torch.tensor(rows)])
            compared.append((logits[rows], _logits(step.on_host(frozen.probabilities))))
            self.owed -= len(rows)
        for own, frozen_logits in compared:
            finite = np.isfinite(frozen_logits).all(1)
            book = book.compared(own[finite], frozen_logits[finite], reference)
        self.logbook = book

    def unknown(self, images: Tensor, labels: Tensor) -> list[int]:
        """The rows that have not been given before, which are known from now on. A label must count only once."""
        known, rows = dict.fromkeys(self.known), []
        for row, (image, label) in enumerate(zip(images.float().cpu(), labels.tolist(), strict=True)):
            key = f"{hashlib.sha256(image.contiguous().numpy().data).hexdigest()[:16]} {label}"
            rows += [] if key in known else [row]
            known[key] = None
        self.known = tuple(known)[-REMEMBERED_LABELS:]
        return rows

    def scored(self, answers: Taught) -> None:
        """Take labels, with what both models made of their images before anything was learned from them."""
        adapted, frozen = (each.argmax(1) == answers.labels for each in answers[:2])
        self.contest = self.contest.after(int((adapted & ~frozen).sum()), int((frozen & ~adapted).sum()))
        self._note(answers)

    def refitted(self, refitted: bool, left_out: Taught | None) -> None:
        """A new head's answers to its own labels, each left out in turn, replace those of the heads before it."""
        self.logbook = book = replace(self.logbook, refitted=refitted)
        if refitted and left_out is not None:
            self.logbook = replace(book, labels=book.labels[book.labels[:, REFITTED] == 0])
            self._note(left_out)

    def health(self, *, judges: bool) -> Health:
        return self.logbook.health(self.reference, judges=judges, fallen_back=self.fallen_back)

    def _note(self, answers: Taught) -> None:
        adapted, frozen, labels = (each.cpu().numpy() for each in answers)
        self.logbook = self.logbook.labelled(_logits(adapted), _logits(frozen), labels, self.reference)


def _logits(probabilities: Array) -> Array:
    return np.log(np.maximum(probabilities, 1e-37))
