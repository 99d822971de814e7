"""The page that says whether adapting helped in a run, and shows the evidence."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from itertools import accumulate
from pathlib import Path
from typing import Any

from staysharp.apps.pages import classes, plots, shell, tables
from staysharp.apps.pages.plots import GREY, RED, Json
from staysharp.apps.run.history import SAMPLE, Bin, History, merged
from staysharp.apps.run.progress import Gathered, Progress
from staysharp.apps.run.scores import Scores
from staysharp.apps.run.settings import Settings
from staysharp.apps.run.verdict import lines, verdict, wanting
from staysharp.apps.wording import class_name
from staysharp.atomic import replacing

BLUE, ORANGE = "#0072b2", "#e69f00"
COLOURS = (BLUE, ORANGE, "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#332288", "#999933", "#882255", GREY)
STEADY, FEWEST_POINTS = 128, 8  # a share of fewer images is mostly noise, but a short run needs a line too
Names = Sequence[str] | None


def blocks(
    progress: Progress, settings: Settings, facts: Sequence[tuple[str, str]], names: Names
) -> Iterator[str]:
    history, scores = progress.history, progress.scores
    yield f'<p class="verdict">{escape(verdict(progress, settings))}</p>'
    yield shell.note("The frozen model is yours as it was trained. The adapted one follows the input.")
    if not progress.finished:
        yield shell.warning("This run has not ended. The page shows it so far.")
    if settings.shadow:
        yield shell.note(
            "This was a trial: the rows give the frozen model's answers, with the adapted ones beside them."
        )
    if gathered := progress.gathered:
        yield from _metrics(gathered)
    else:
        yield from _accuracy(progress, settings)
        yield from _class_rates(history, names)
    yield from _alerts(history)
    yield from _changes(history, gathered.units if gathered else None, sampled=not settings.compares_all)
    if gathered:
        yield from _side_by_side(history)
    elif history.examples:
        yield from _disagreements(history, names)
    if scores and scores.own.counts:
        yield _scores(scores, names)
    listed = "".join(
        f"<dt>{escape(name)}</dt><dd>{escape(value)}</dd>"
        for name, value in facts
        if progress.summary.labelled or name != "Accuracy"
    )
    yield f"<h3>The run</h3><dl>{listed}</dl>"


def write_report(path: Path, title: str, page: Iterable[str]) -> None:
    with replacing(path) as scratch:
        scratch.write_text(shell.page(title, page), encoding="utf-8", errors="backslashreplace")


def _accuracy(progress: Progress, settings: Settings) -> Iterator[str]:
    history, summary, data, remarks = progress.history, progress.summary, [], []
    if summary.labelled:
        remarks.append(
            f"By the labels, {summary.correct / summary.labelled:.1%} of the adapted answers are right."
        )
    for name, title, colour in (("accuracy", "Adapted", BLUE), ("frozen_accuracy", "Frozen", ORANGE)):
        if readings := [each for each in history.readings if each[name]]:
            at = [each["at"] for each in readings]
            value, low, high = ([100 * each[name][part] for each in readings] for part in range(3))
            band = {"mode": "none", "fill": "toself", "fillcolor": f"{colour}26", "hoverinfo": "skip"}
            group = {"legendgroup": name}
            data.append(plots.line(at + at[::-1], low + high[::-1]) | band | group | {"showlegend": False})
            data.append(
                plots.line(at, value)
                | _look(f"{title}, estimated", colour)
                | group
                | {"zorder": int(colour == BLUE)}
            )
    if data:
        remarks += [
            f"Estimated over the run: {value}."
            for _, value in lines(progress, settings)
            if history.estimate("accuracy")
        ]
        remarks.append("Each estimate is of the last 1,000 or so images, so it lags behind a sudden change.")
        remarks.append("It rests on confidence, and can miss a model that is sure and wrong.")
    elif not summary.labelled:
        remarks.append(f"There is no estimate. {wanting(settings)}.")
    for prefix, title, colour in (("", "Adapted", BLUE), ("frozen_", "Frozen", ORANGE)):
        if merged(history.bins).get(f"{prefix}labelled"):
            real = _share(history.bins, f"{prefix}right", f"{prefix}labelled")
            data.append(real | _look(f"{title}, by the labels", colour, "dot"))
    yield shell.heading("Accuracy", " ".join(remarks))
    if data:
        yield _plot(data, history, "Accuracy, %", 300, range=[-2, 102], dtick=20)


def _class_rates(history: History, names: Names) -> Iterator[str]:
    alerted = [str(each["class_index"]) for each in history.alerts if each["class_index"] is not None]
    ranked = dict.fromkeys([*alerted[::-1], *dict(Counter(history.classes).most_common())])
    shown, total = list(ranked)[: len(COLOURS)], max(1, sum(history.classes.values()))
    remark = "Each class's share of the last 1,000 or so answers. The legend gives its share of the run."
    if len(ranked) > len(shown):
        remark += f" Of {len(ranked):,} classes, these are the commonest, and those with an alert."
    yield shell.heading("Class rates", remark)
    data = []
    for index, colour in zip(shown, COLOURS, strict=False):
        rates = [100 * each["rates"].get(index, math.nan) for each in history.readings]
        name = f"{class_name(int(index), names)[:22]} {history.classes.get(index, 0) / total:.1%}"
        data.append(
            plots.line([each["at"] for each in history.readings], rates) | _look(plots.text(name), colour)
        )
    yield _plot(data, history, "Share of answers, %", 300, rangemode="tozero")


def _alerts(history: History) -> Iterator[str]:
    remark = "Dashed lines mark them in the plots. The pictures lead up to each, as the model saw them."
    if history.raised > len(history.alerts):
        remark += f" These are the first and the last of {history.raised:,}."
    yield shell.heading("Alerts", remark if history.alerts else "None.")
    yield '<div class="cards">'
    for alert in history.alerts:
        until = "the end" if alert["end"] == history.frames else f"{alert['end']:,}"
        when = f"From image {alert['start']:,} to {until}"
        when = when if alert["end"] > alert["start"] else f"At image {alert['start']:,}"
        strip = "".join(map(_figure, alert["thumbnails"]))
        yield (
            f"<div><h4>{escape(alert['message'])}</h4>{shell.note(f'{when}. ' + alert['next_step'])}"
            f'<div class="strip">{strip}</div></div>'
        )
    yield "</div>"


def _metrics(gathered: Gathered) -> Iterator[str]:
    if scores := gathered.scores:
        rows = [
            [tables.Cell(model.title()), *(tables.Cell(f"{value:.1f}") for value in scores[model].values())]
            for model in ("frozen", "adapted")
            if model in scores
        ]
        note = f"In percent, on {gathered.scored:,} labelled images."
        yield tables.html(tables.Table("Scores", note, ["Model", *scores["adapted"]], rows))


def _side_by_side(history: History) -> Iterator[str]:
    remark = "Drawn at random from the images that both models saw, and first from those where they differ."
    yield shell.heading("Frozen beside adapted", remark if history.examples else "No image has both answers.")
    yield '<div class="pair">'
    for example in sorted(history.examples, key=lambda each: each["at"]):
        sides = (
            _figure({"jpeg": each["jpeg"], "title": each["caption"]}, f"<b>{model.title()}</b>: ")
            for model in ("frozen", "adapted")
            for each in [example[model]]
        )
        yield f'<div><h4>{escape(example["title"])}</h4><div class="sides">{"".join(sides)}</div></div>'
    yield "</div>"


def _changes(history: History, units: str | None, *, sampled: bool) -> Iterator[str]:
    """`units` are what a finding consists of."""
    bins, total = history.bins, merged(history.bins)
    if not (total.get("adapted") or (history.examples and not units)):
        yield shell.heading("Changed answers", "None: the frozen model gave every answer.")
        return
    remark = "An answer has changed if the frozen model gives another class."
    remark = "That is the mean over the images." if units else remark
    kinds = [("Adapting was on", "adapted", BLUE)]
    if total.get("skipped"):
        remark += " Skipped images were blank or repeated, so they were answered but not learned from."
        kinds.append(("Skipped", "skipped", GREY))
    data = [_share(bins, part, "images") | _look(name, colour) for name, part, colour in kinds]
    if total.get("compared"):
        basis = f", going by a sample of one image in {SAMPLE}" if sampled else ""
        remark = f"Adapting changed {history.changed():.1%} of the {units or 'answers'}{basis}. {remark}"
        differing = [each | {"changed": each.get("compared", 0) - each.get("agreed", 0)} for each in bins]
        data.append(
            _share(differing, "changed", "compared") | _look(f"{(units or 'answer').title()} changed", RED)
        )
    yield shell.heading("Changed answers", remark)
    yield _plot(data, history, "Share, %" if units else "Share of images, %", 220, range=[-4, 104], dtick=25)


def _disagreements(history: History, names: Names) -> Iterator[str]:
    remark = "Drawn at random. To count which is right more often, use staysharp audit."
    yield shell.heading("Where the models disagree", remark)
    figures = (_example(each, names) for each in sorted(history.examples, key=lambda each: each["at"]))
    yield f'<div class="gallery">{"".join(figures)}</div>'


def _example(example: Json, names: Names) -> str:
    said = [
        (model.title(), f"{class_name(example[model][0], names)}, {example[model][1]:.0%}")
        for model in ("adapted", "frozen")
    ]
    said += [] if example["label"] is None else [("Label", class_name(example["label"], names))]
    return _figure(example, "".join(f"<div>{who}: <b>{escape(what)}</b></div>" for who, what in said))


def _figure(thumbnail: Json, content: str = "") -> str:
    return (
        f'<figure><img alt="" src="data:image/jpeg;base64,{escape(thumbnail["jpeg"])}">'
        f"<figcaption>{content}{escape(thumbnail['title'])}</figcaption></figure>"
    )


def _scores(scores: Scores, names: Names) -> str:
    frozen = "frozen" if scores.frozen.counts else None
    confusions = {"adapted": scores.own} | ({frozen: scores.frozen} if frozen else {})
    table = tables.html(classes.class_table(confusions, names, frozen))
    matrix = f"<h3>Confusion</h3>{classes.confusion_matrix(scores.own, names)}"
    return f'<div class="pair"><div>{table}</div><div>{matrix}</div></div>'


def _share(bins: Sequence[Bin], part: str, whole: str) -> Json:
    """Over stretches that are long enough to be steady."""
    least, pooled = min(STEADY, merged(bins)[whole] / FEWEST_POINTS), list[Bin]()
    for each in bins:
        pooled.append(merged([pooled.pop(), each]) if pooled and pooled[-1].get(whole, 0) < least else each)
    if pooled[-1].get(whole, 0) < least:
        pooled = [*pooled[:-2], merged(pooled[-2:])]
    ends = accumulate(each["frames"] for each in pooled)
    middles = [end - each["frames"] / 2 for end, each in zip(ends, pooled, strict=True)]
    return plots.line(middles, [100 * each.get(part, math.nan) / each[whole] for each in pooled])


def _look(name: str, colour: str, dash: str = "solid") -> Json:
    line = {"color": colour, "dash": dash, "width": 2}
    return {
        "name": name,
        "line": line,
        "cliponaxis": False,
        "hovertemplate": "%{y:.1f}% near image %{x:,.0f}",
    }


def _plot(data: list[Json], history: History, title: str, height: int, **axis: Any) -> str:
    rule = {"type": "line", "y0": 0, "y1": 1, "yref": "paper", "layer": "below", "opacity": 0.45}
    rule |= {"line": {"color": RED, "width": 1, "dash": "dash"}}
    figure = plots.figure(
        data,
        height,
        margin={"l": 70, "r": 230, "t": 24, "b": 44},
        xaxis=plots.axis("Images processed", range=[0, history.frames], showgrid=False),
        yaxis=plots.axis(title, **axis),
        shapes=[rule | {"x0": alert["start"], "x1": alert["start"]} for alert in history.alerts],
    )
    return shell.plot(figure)
