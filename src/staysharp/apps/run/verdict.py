"""Whether adapting helped in a run, on the best evidence that the run has."""

import shlex
from collections.abc import Iterator
from typing import Any

from staysharp.apps import wording
from staysharp.apps.run.history import ESTIMATES, History
from staysharp.apps.run.progress import Progress
from staysharp.apps.run.settings import Settings
from staysharp.monitor.health import Estimate

MOST_LISTED = 5


def verdict(progress: Progress, settings: Settings) -> str:
    """One sentence. Labels come before estimates."""
    summary, history = progress.summary, progress.history
    gain, changed = history.estimate("gain"), history.changed()
    units, scores = (
        (progress.gathered.units, progress.gathered.scores) if progress.gathered else ("answers", {})
    )
    if summary.adapted == 0:
        finding = "Nothing was adapted: every answer is the frozen model's"
    elif settings.compares_all and not summary.changed:
        finding = "Adapting changed no answer"
    elif settings.compares_all and summary.labelled:
        exact = (summary.correct - summary.frozen_correct) / summary.labelled
        finding = wording.verdict(Estimate(exact, exact, exact), f"on {summary.labelled:,} labelled images")
    elif progress.gathered and len(scores) > 1:
        metric = next(iter(scores["adapted"]))
        exact = (scores["adapted"][metric] - scores["frozen"][metric]) / 100
        evidence = f"on {progress.gathered.scored:,} labelled images"
        finding = wording.verdict(Estimate(exact, exact, exact), evidence, metric=metric)
    elif gain is not None:
        finding = wording.verdict(gain, "by the model's own estimate", measured=False)
    else:
        did = f"changed about {changed:.0%} of the {units}" if changed and changed >= 0.01 else "was at work"
        lack = "--compare-frozen" if summary.labelled or scores else "labels"
        finding = f"Adapting {did}, and it takes {lack} to tell whether that helped"
    alerts = {0: "", 1: "; one alert needs a look"}.get(
        history.raised, f"; {history.raised:,} alerts need a look"
    )
    return f"{finding}{alerts}."


def wanting(settings: Settings) -> str:
    """What would give an estimate."""
    need = "It takes a --reference that staysharp calibrate made from labelled images"
    if settings.reference:
        need += ", and a few dozen distinct images"
    if settings.live or not settings.record:
        return need
    return f"{need}. Or label a few rows: staysharp audit {shlex.quote(str(settings.output))} --pick 50"


def lines(progress: Progress, settings: Settings) -> Iterator[tuple[str, str]]:
    """Headings and values for the estimates."""
    accuracy, frozen, _ = map(progress.history.estimate, ESTIMATES)
    if accuracy is not None:
        beside = "" if frozen is None else f"; the frozen model's {wording.percent(frozen)}"
        yield "Estimate", f"accuracy {wording.percent(accuracy)}{beside}. Ranges are 90% intervals"
    elif not (progress.summary.labelled or progress.gathered):
        yield "Estimate", f"none. {wanting(settings)}"


def alert_lines(history: History) -> Iterator[tuple[str, str]]:
    """The latest few."""
    if history.raised > MOST_LISTED:
        yield "Alerts", f"{history.raised:,} in all, of which these are the last {MOST_LISTED}"
    yield from (("Alert", alert_text(each)) for each in history.alerts[-MOST_LISTED:])


def alert_text(alert: dict[str, Any]) -> str:
    return f"{alert['message']} {alert['next_step']} (First seen at {alert['title']!r}.)"


def record(history: History) -> dict[str, Any]:
    """The whole run's estimates and alerts, as JSON values."""
    estimates = {name: history.estimate(name) for name in ESTIMATES}
    return {
        "estimates": {name: None if each is None else each.as_dict() for name, each in estimates.items()},
        "alerts": [{k: v for k, v in each.items() if k != "thumbnails"} for each in history.alerts],
    }
