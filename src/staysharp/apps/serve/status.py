"""The status page. It has no script, and reloads itself."""

import re
from collections.abc import Sequence
from html import escape
from importlib.resources import files

from staysharp.apps import wording
from staysharp.apps.pages import shell, tables
from staysharp.apps.pages.tables import ABSENT, Cell, Table
from staysharp.apps.serve.settings import Settings
from staysharp.apps.serve.worker import Json
from staysharp.monitor.health import Estimate

POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
COLUMNS = ["Stream", "Alerts", "Frames", "Observed", "Adapted", "Accuracy", "Frozen", "Labels", "Last used"]
NOTE = (
    "Frames count from when the stream was last loaded. Observed is the share that learning has seen. The other "
    "figures cover about the last 1,000 of those. Accuracy needs a labelled reference, or labels."
)
_STYLE = re.findall(
    r"<style>.*</style>", files(shell.__package__).joinpath("page.html").read_text("utf-8"), re.S
)[0]


def page(settings: Settings, streams: Sequence[Json], down: int) -> str:
    streams = sorted(streams, key=lambda each: (not (each["alerts"] or each["state_error"]), each["name"]))
    saved = "States are saved." if settings.state_dir else "States are lost when the server stops."
    blocks = [shell.note(f"{settings.model}, adapted by {settings.method} on {settings.runtime}. {saved}")]
    if down:
        blocks.append(shell.warning(f"Workers that do not answer: {down}. Their streams are not shown."))
    blocks += [
        shell.warning(f"{each['name']}: {each['state_error']}") for each in streams if each["state_error"]
    ]
    if streams:
        blocks.append(
            tables.html(Table(f"Streams in memory: {len(streams)}", NOTE, COLUMNS, [*map(_row, streams)]))
        )
    else:
        blocks.append(shell.heading("No stream is in memory", "Post an image file to /streams/NAME/predict."))
    alerts = "".join(
        f"<dt>{escape(each['name'])}</dt><dd>{escape(alert['message'])} {escape(alert['next_step'])}</dd>"
        for each in streams
        for alert in each["alerts"]
    )
    return (
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8"><title>staysharp server</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f'<meta http-equiv="refresh" content="10">{_STYLE}<style>td {{ white-space: nowrap; }}</style></head>'
        "<body><h1>staysharp <span>server</span></h1>"
        f"{''.join(blocks)}{alerts and f'<h3>Alerts</h3><dl>{alerts}</dl>'}</body></html>"
    )


def _row(stream: Json) -> list[Cell]:
    kinds = ", ".join(dict.fromkeys(alert["kind"].replace("_", " ") for alert in stream["alerts"]))
    return [
        Cell(stream["name"]),
        Cell(kinds, best=True) if kinds else ABSENT,
        Cell(f"{stream['frames']:,}"),
        Cell(f"{stream['observed'] / stream['frames']:.0%}") if stream["frames"] else ABSENT,
        Cell(f"{stream['adapted']:.0%}"),
        *map(_estimate, (stream["accuracy"], stream["frozen_accuracy"])),
        Cell(str(stream["labels"])),
        Cell(f"{stream['idle_seconds']:,.0f} s ago") if stream["frames"] else ABSENT,
    ]


def _estimate(estimate: Json | None) -> Cell:
    return Cell(wording.percent(Estimate(**estimate))) if estimate else ABSENT
