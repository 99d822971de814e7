"""How far a run has come. It is saved inside the state file, so the two can never disagree."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from staysharp.apps.run.frames import Cursor, Source
from staysharp.apps.run.history import History, reading
from staysharp.apps.run.output import Extent, measure
from staysharp.apps.run.rows import JsonLines
from staysharp.apps.run.scores import Scores
from staysharp.apps.run.settings import STANDARD, Settings
from staysharp.apps.run.summary import Summary
from staysharp.class_metrics import Confusion
from staysharp.core.state import differences
from staysharp.errors import InputError, StateError
from staysharp.monitor.alerts import SHIFTED
from staysharp.monitor.health import Health

KEY, VERSION = "staysharp-run", 4


@dataclass
class Gathered:
    """What a run of labels, masks or boxes counts."""

    units: str
    journal: int = 0
    """In bytes."""
    scored: int = 0
    misfits: int = 0
    """Images whose labels could not be used."""
    first_misfit: str = ""
    scores: dict[str, dict[str, float]] = field(default_factory=dict)
    """By model and metric, once the run has ended."""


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
    scores: Scores | None = field(default_factory=Scores)
    """None if the run began in version 1, which did not count by class."""
    precisions: list[str] = field(default_factory=list)
    """Those that the model has run in. A run may resume on another device."""
    ahead: int = 0
    """The bytes at the end of `extent` whose rows were delivered before a stop, and that `cursor` has not reached."""
    brief: bool = False
    """Whether the run began before version 4, so that its rows have fewer columns."""
    gathered: Gathered | None = None

    @classmethod
    def read(cls, metadata: Mapping[str, str], origin: Path) -> Progress | None:
        if KEY not in metadata:  # the library saved it
            return None
        values = json.loads(metadata[KEY])
        version = values.pop("version")
        if version > VERSION:
            raise StateError(f"{origin} holds a run in a newer format than this staysharp reads. Upgrade.")
        if version == 1:
            values["command"] |= {"bit_depth": None, "reference": None}
            values |= {"scores": None, "precisions": ["unrecorded"] if values["summary"]["images"] else []}
        if version <= 2:
            values["command"] |= {"stride": 1, "roi": None, "labels": None}
        if version <= 3:
            values["command"]["shadow"], values["summary"]["adapted"] = False, None
            values |= {"brief": True, "history": _history_from_3(values["history"], values["summary"])}
        values["scores"] = values["scores"] and Scores.restore(values["scores"])
        values["gathered"] = Gathered(**values["gathered"]) if values.get("gathered") else None
        kinds = {"cursor": Cursor, "extent": Extent, "summary": Summary, "history": History}
        return cls(**values | {name: kind(**values[name]) for name, kind in kinds.items()})

    def metadata(self) -> dict[str, str]:
        return {KEY: json.dumps({"version": VERSION} | asdict(self), default=Confusion.cells)}

    @property
    def pending(self) -> bool:
        """Whether it has rows that have not reached the output."""
        return self.partial is not None and (not self.finished or Path(self.partial).exists())


def _history_from_3(history: dict[str, Any], summary: dict[str, Any]) -> dict[str, Any]:
    """Its shifts become alerts, and nothing is known of its health. A run without a report had no history."""
    frames = history["frames"] or summary["images"] + summary["unreadable"]
    alerts = [
        vars(SHIFTED)
        | {"start": each["at"], "end": each["at"], "title": each["thumbnails"][-1]["title"]}
        | {"thumbnails": each["thumbnails"]}
        for each in history["shifts"]
    ]
    kept = {name: history[name] for name in ("width", "recent")}
    bins = history["bins"] or [{"frames": frames}]
    readings = [reading(Health(), frames)]
    return kept | {
        "frames": frames,
        "bins": bins,
        "readings": readings,
        "alerts": alerts,
        "raised": len(alerts),
    }


def resume(
    earlier: Progress, command: dict[str, Any], settings: Settings, source: Source, layout: JsonLines
) -> bool:
    """Whether this run is `earlier` again. Refuses to leave an unfinished run behind unasked."""
    obstacle = next(differences(earlier.command, command), None) or _change(earlier, settings, source, layout)
    if obstacle and earlier.pending and not settings.overwrite:
        raise StateError(
            f"{settings.state} holds an unfinished run, with {earlier.cursor.rows} rows for "
            f"{earlier.command['output']} in {earlier.partial}, that this one cannot resume: {obstacle}. Run "
            "that command again, or pass --overwrite to start this one from what has been learned."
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
    """Every whole row of the output stays. A list that is sent again goes on from the checkpoint."""
    earlier.finished = False
    if settings.output == STANDARD:
        return
    reached = max(earlier.extent.size - earlier.ahead, len(layout.header()))
    earlier.extent = measure(settings.output, layout)
    if source.identity() != earlier.identity:
        earlier.cursor, earlier.ahead = Cursor(), 0
    elif source.begins_with(earlier.cursor):
        earlier.ahead = max(0, earlier.extent.size - reached)
    else:
        raise InputError(
            f"The paths begin like those in {settings.output} and then differ. Choose another --output."
        )
