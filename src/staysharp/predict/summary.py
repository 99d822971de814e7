"""The counts of a run, and the lines that close it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from staysharp.predict.rows import Row


@dataclass
class Summary:
    """`labels` holds each row's true class. Without them, `unscored` says why."""

    labels: Sequence[int] | None
    unscored: str
    notes: list[str] = field(default_factory=list)
    images: int = 0
    unreadable: int = 0
    first_error: str = ""
    resets: int = 0
    correct: int = 0
    compared: int = 0
    frozen_correct: int = 0
    changed: int = 0
    seconds: float = 0.0

    def add(self, row: Row) -> None:
        self.resets += row.reset
        if row.error:
            self.unreadable += 1
            self.first_error = self.first_error or f"{row.file!r}: {row.error}"
            return
        self.images += 1
        if row.frozen_index is not None:
            self.compared += 1
            self.changed += row.frozen_index != row.class_index
        if self.labels:
            self.correct += row.class_index == self.labels[row.position]
            self.frozen_correct += row.frozen_index == self.labels[row.position]

    def lines(self) -> list[tuple[str, str]]:
        """Headings and their values."""
        first = f" (the first is {self.first_error})" if self.unreadable else ""
        speed = f"{self.images / self.seconds:.1f} images/s"
        lines = [
            ("Images", str(self.images)),
            ("Unreadable", f"{self.unreadable}{first}"),
            ("Resets", str(self.resets)),
            ("Speed", f"{speed}, the frozen model's pass included" if self.compared else speed),
            ("Accuracy", self._share(self.correct) if self.labels else f"cannot score: {self.unscored}"),
        ]
        if self.compared:
            accuracy = f"{self._share(self.frozen_correct)}; " if self.labels else ""
            lines.append(("Frozen", f"{accuracy}predicts another class for {self.changed} images"))
        return lines + [("Note", note) for note in self.notes]

    def _share(self, count: int) -> str:
        return f"{100 * count / self.images:.2f}% ({count} of {self.images})"
