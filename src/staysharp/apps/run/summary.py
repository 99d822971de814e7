"""The counts of a run, and the lines that close it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from staysharp.apps.run.loop import Answer
from staysharp.apps.run.rows import Row

FEW_CLASSES = 0.7
"""Batches with less than this share of the classes that shuffled ones would hold count as sorted."""


@dataclass
class Summary:
    images: int = 0
    unreadable: int = 0
    first_error: str = ""
    skipped: int = 0
    resets: int = 0
    correct: int = 0
    frozen_correct: int = 0
    changed: int = 0
    seconds: float = 0.0
    batches: int = 0
    variety: int = 0
    """The number of true classes in each batch, summed."""
    labels: dict[str, int] = field(default_factory=dict)
    """The number of images with each label."""
    dropped: int = 0
    reconnections: int = 0
    adapted: int | None = 0
    """None if the run began in a version that did not count them."""

    @property
    def labelled(self) -> int:
        return sum(self.labels.values())

    def add(self, answer: Answer) -> None:
        self.batches += answer.images is not None
        self.skipped += len(answer.step.skipped)
        self.variety += len({row.frame.label for row in answer.rows if row.guesses})
        for row in answer.rows:
            self._count(row)

    def sorted_by_class(self) -> bool:
        if not self.labels:
            return False
        size = self.images / self.batches
        if_shuffled = sum(1 - (1 - count / self.images) ** size for count in self.labels.values())
        return self.variety / self.batches < FEW_CLASSES * if_shuffled

    def accuracy_lines(self, unscored: str, compared: bool) -> list[tuple[str, str]]:
        """`unscored` says why there are no labels, if there are none."""
        unscored = unscored or ("" if self.labelled else "no frame that was classified has a label.")
        lines = [("Accuracy", f"cannot score: {unscored}" if unscored else self._share(self.correct))]
        if compared:
            accuracy = "" if unscored else f"{self._share(self.frozen_correct)}; "
            lines.append(("Frozen", f"{accuracy}predicts another class for {self.changed} images"))
        return lines

    def lines(self, compared: bool, scores: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
        """Headings and their values."""
        first = f" (the first is {self.first_error})" if self.unreadable else ""
        speed = f"{self.images / self.seconds:.1f} images/s"
        lines = [
            ("Images", str(self.images)),
            ("Unreadable", f"{self.unreadable}{first}"),
            ("Resets", str(self.resets)),
            *([] if self.adapted is None else [("Adapted", f"{self.adapted} of the images")]),
            ("Speed", f"{speed}, the frozen model's pass included" if compared else speed),
            *scores,
        ]
        if self.skipped:
            lines.append(
                ("Skipped", f"{self.skipped} blank, repeated or non-finite images were not learned from")
            )
        return lines

    def live_lines(self) -> list[tuple[str, str]]:
        return [("Dropped", f"{self.dropped} frames, to keep up"), ("Reconnects", str(self.reconnections))]

    def _count(self, row: Row) -> None:
        self.resets += row.reset
        if row.error:
            self.unreadable += 1
            self.first_error = self.first_error or f"{row.frame.title!r}: {row.error}"
            return
        self.images += 1
        predicted, label = row.guesses[0].class_index if row.guesses else None, row.frame.label
        if self.adapted is not None:
            self.adapted += row.adapted
        if label is not None:
            self.labels[str(label)] = self.labels.get(str(label), 0) + 1
            self.correct += predicted == label
        if row.finding:
            self.changed += row.changed
        elif row.frozen:
            self.changed += row.frozen.class_index != predicted
            self.frozen_correct += row.frozen.class_index == label

    def _share(self, count: int) -> str:
        return f"{100 * count / self.labelled:.2f}% ({count} of {self.labelled})"
