"""How far a run has come. It is saved inside the state file, so the two can never disagree."""

import hashlib
import json
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from staysharp.errors import InputError, StateError
from staysharp.predict.frames import Cursor, Source
from staysharp.predict.history import History
from staysharp.predict.output import Extent, measure
from staysharp.predict.rows import JsonLines
from staysharp.predict.settings import STANDARD, Settings
from staysharp.predict.summary import Summary
from staysharp.state import differences

KEY, VERSION = "staysharp-run", 1


@dataclass
class Progress:
    command: dict[str, Any]
    """All that shapes the rows, besides the weights and the recipe, which the adapter checks."""
    partial: str | None
    """The file that holds the rows until they are all there, unless they are written in place."""
    continued: bool
    """Whether the run began with what earlier runs had learned."""
    identity: str = ""
    finished: bool = False
    cursor: Cursor = field(default_factory=Cursor)
    extent: Extent = field(default_factory=Extent)
    summary: Summary = field(default_factory=Summary)
    history: History = field(default_factory=History)

    @classmethod
    def begin(cls, settings: Settings, command: dict[str, Any], earlier: "Progress | None") -> "Progress":
        """With a state file the partial file's name is repeatable, so that early kills leave only one."""
        partial = None
        if not settings.live and settings.output != STANDARD:
            seed = (settings.state.resolve(), earlier and earlier.partial) if settings.state else uuid.uuid4()
            partial = (
                f"{settings.output.resolve()}.{hashlib.sha256(ascii(seed).encode()).hexdigest()[:8]}.partial"
            )
        return cls(command, partial, continued=bool(settings.state and settings.state.exists()))

    @classmethod
    def read(cls, metadata: Mapping[str, str], origin: Path) -> "Progress | None":
        if KEY not in metadata:  # the library saved it
            return None
        values = json.loads(metadata[KEY])
        if values.pop("version") > VERSION:
            raise StateError(f"{origin} holds a run in a newer format than this staysharp reads. Upgrade.")
        kinds = {"cursor": Cursor, "extent": Extent, "summary": Summary, "history": History}
        return cls(**values | {name: kind(**values[name]) for name, kind in kinds.items()})

    def metadata(self) -> dict[str, str]:
        return {KEY: json.dumps({"version": VERSION} | asdict(self))}

    @property
    def pending(self) -> bool:
        """Whether it has rows that have not reached the output."""
        return self.partial is not None and (not self.finished or Path(self.partial).exists())


def resume(
    earlier: Progress, command: dict[str, Any], settings: Settings, source: Source, layout: JsonLines
) -> bool:
    """Whether this run is `earlier` again. Refuses to leave an unfinished run behind unasked."""
    obstacle = next(differences(earlier.command, command), None) or _change(earlier, settings, source, layout)
    if obstacle and earlier.pending and not settings.overwrite:
        raise StateError(
            f"{settings.state} holds an unfinished run, with {earlier.cursor.rows} rows for "
            f"{earlier.command['output']}, that this one cannot resume: {obstacle}. Run that command again, "
            "or pass --overwrite to start this one from what has been learned."
        )
    if not obstacle and settings.live:
        _rejoin(earlier, settings, source, layout)
    return not obstacle


def _change(earlier: Progress, settings: Settings, source: Source, layout: JsonLines) -> str | None:
    if settings.output == STANDARD:
        return None
    rows = Path(earlier.partial or "") if earlier.pending else settings.output
    whole = earlier.finished and not earlier.pending and not settings.live
    if measure(rows, layout, None if whole else earlier.extent.size) != earlier.extent:
        return f"{rows} is missing or has been changed"
    if settings.live:
        return None
    grown = earlier.finished and source.total not in (None, earlier.cursor.rows)
    if grown or source.identity() != earlier.identity or not source.begins_with(earlier.cursor):
        return "the input has changed"
    return None


def _rejoin(earlier: Progress, settings: Settings, source: Source, layout: JsonLines) -> None:
    """A list that is sent again goes on from the checkpoint. New paths go after every row that was written."""
    earlier.finished = False
    if settings.output == STANDARD:
        return
    if source.identity() != earlier.identity:
        earlier.cursor, earlier.extent = Cursor(), measure(settings.output, layout)
    elif not source.begins_with(earlier.cursor):
        raise InputError(
            f"The paths begin like those in {settings.output} and then differ. Choose another --output."
        )
