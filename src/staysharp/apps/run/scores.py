"""A labelled run's scores by class, and against the frozen model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from staysharp.apps.run.history import SAMPLE
from staysharp.apps.run.rows import Row
from staysharp.apps.wording import class_name
from staysharp.class_metrics import NO_CLASS, ClassScore, Confusion, WorstStretch, balanced_accuracy, macro_f1

MOST_LISTED = 10
"""Classes in the closing lines. The record has them all."""


@dataclass
class Scores:
    """`frozen` is counted only if the frozen model sees every image. `worst` takes whichever it saw."""

    own: Confusion = field(default_factory=Confusion)
    frozen: Confusion = field(default_factory=Confusion)
    worst: WorstStretch = field(default_factory=WorstStretch)

    @classmethod
    def restore(cls, values: Mapping[str, Any]) -> Scores:
        return cls(Confusion(values["own"]), Confusion(values["frozen"]), WorstStretch(**values["worst"]))

    def add(self, rows: Sequence[Row], *, all_compared: bool) -> None:
        scored = [row for row in rows if row.guesses and row.frame.label is not None]
        if not scored:
            return
        labels, own, frozen = np.array(
            [
                (
                    row.frame.label,
                    row.guesses[0].class_index,
                    row.frozen.class_index if row.frozen else NO_CLASS,
                )
                for row in scored
            ]
        ).T
        self.own.add(labels, own)
        if all_compared:
            self.frozen.add(labels, frozen)
        compared = np.array([all_compared or (row.sampled and row.frozen is not None) for row in scored])
        self.worst.add((own == labels)[compared], (frozen == labels)[compared])

    def lines(self) -> list[tuple[str, str]]:
        """Headings and their values, for the run as a whole."""
        lines = []
        for heading, measure in (("Balanced", balanced_accuracy), ("Macro F1", macro_f1)):
            frozen = f" (frozen {measure(self.frozen.classes().values()):.2f}%)" if self.frozen.counts else ""
            lines.append((heading, f"{measure(self.own.classes().values()):.2f}%{frozen}"))
        if self.worst.images:
            sampled = "" if self.frozen.counts else f", counting only the one in {SAMPLE} that it saw"
            lines.append(("Worst part", f"{self.worst}{sampled}"))
        return lines

    def class_lines(self, names: Sequence[str] | None) -> list[tuple[str, str]]:
        """A line for each class, the lowest recall first."""
        own, frozen = self.own.classes(), self.frozen.classes()
        ranked = sorted(own, key=lambda index: (own[index].recall is None, own[index].recall or 0))
        lines = [
            f"{class_name(index, names)}: {own[index].images} images, {_measures(own[index])}"
            + (f" (frozen {_measures(frozen[index])})" if index in frozen else "")
            for index in ranked[:MOST_LISTED]
        ]
        if len(ranked) > MOST_LISTED:
            lines.append(f"{len(ranked) - MOST_LISTED} more, none with a lower recall")
        return [("Class", line) for line in lines]

    def record(self, names: Sequence[str] | None) -> dict[str, Any]:
        """The same as JSON values, with every class."""
        worst = {name: getattr(self.worst, name) for name in ("start", "images", "correct", "frozen_correct")}
        return _record(self.own, names) | {
            "frozen": _record(self.frozen, names) if self.frozen.counts else None,
            "worst_stretch": worst if self.worst.images else None,
        }


def _measures(score: ClassScore) -> str:
    values = {"recall": score.recall, "precision": score.precision}
    return ", ".join(f"{name} {value:.1f}%" for name, value in values.items() if value is not None)


def _record(confusion: Confusion, names: Sequence[str] | None) -> dict[str, Any]:
    classes = confusion.classes()
    return {
        "balanced_accuracy": balanced_accuracy(classes.values()),
        "macro_f1": macro_f1(classes.values()),
        "classes": [
            {
                "class_index": index,
                "class_name": names[index] if names else None,
                "images": score.images,
                "recall": score.recall,
                "precision": score.precision,
            }
            for index, score in classes.items()
        ],
    }
