"""Paths that come again after a stop, and whose rows were delivered after the last save."""

from collections.abc import Sequence
from pathlib import Path

from staysharp.apps.run.progress import Progress
from staysharp.apps.run.rows import JsonLines, Row


class Replay:
    """They are learned from again, but their rows are neither replaced nor repeated."""

    def __init__(self, output: Path, layout: JsonLines, progress: Progress) -> None:
        self._output, self._layout, self._progress = output, layout, progress
        self._stopped = output.stat().st_mtime_ns if progress.ahead else 0

    def undelivered(self, rows: Sequence[Row]) -> Sequence[Row]:
        """The rows from the first that the output does not hold next."""
        progress = self._progress
        if not progress.ahead:
            return rows
        with self._output.open("rb") as file:
            file.seek(progress.extent.size - progress.ahead)
            records = self._layout.records(file)
            for count, row in enumerate(rows):
                record = next(records, b"")
                if not self._answers(record, row):
                    progress.ahead = 0
                    return rows[count:]
                progress.ahead -= len(record)
        return []

    def _answers(self, record: bytes, row: Row) -> bool:
        """Other batches give the same picture another row, and a camera may give its name to another picture."""
        if record == self._layout.record(row):
            return True
        if not self._layout.is_about(record, row.frame):
            return False
        try:
            return Path(row.frame.name).stat().st_mtime_ns <= self._stopped
        except OSError, ValueError:
            return True
