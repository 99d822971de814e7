"""Lays the tables and plots out as one page that needs no network."""

import json
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from importlib.resources import files
from string import Template

from staysharp.bench.report import figures, markup
from staysharp.bench.report.embedding import feature_map
from staysharp.bench.report.figures import Json, Palette
from staysharp.bench.report.groups import Comparison
from staysharp.bench.report.tables import Table, accuracy_table, reset_table
from staysharp.bench.report.timeline import Timeline, read_timeline
from staysharp.bench.results import Run
from staysharp.errors import import_extra

_SIGNAL_TITLES = {"label_flip": "Label flip", "dss": "DSS"}
_UNFOLDED = 3  # the page draws a folded plot only when it is opened


def render(title: str, comparisons: Sequence[Comparison], warning: str, seed: int | None) -> str:
    library = import_extra("plotly.offline", "report").get_plotlyjs()
    parts = [f'<p class="warning">{escape(warning)}</p>'] if warning else []
    if len(comparisons) > 1:
        links = (f'<li><a href="#s{n}">{escape(each.title)}</a></li>' for n, each in enumerate(comparisons))
        parts.append(f"<nav><ul>{''.join(links)}</ul></nav>")
    for number, comparison in enumerate(comparisons):
        plots = "".join(_plots(comparison, comparison.usual_seed if seed is None else seed))
        parts += [
            f'<section id="s{number}"><h2>{escape(comparison.title)}</h2>',
            _table("Accuracy", accuracy_table(comparison)),
            _table("Resets and cost", reset_table(comparison)),
            plots if number < _UNFOLDED else _fold("Plots", plots, is_open=False),
            "</section>",
        ]
    template = Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.substitute(title=escape(title), body="\n".join(parts), plotly=library)


def _plots(comparison: Comparison, seed: int) -> Iterator[str]:
    experiments, palette = comparison.experiments, Palette(comparison.experiments)
    runs = {each.label: run for each in experiments for run in each.runs if run.seed == seed}
    if absent := [each.label for each in experiments if each.label not in runs]:
        yield _note(f"No complete run has seed {seed} for: {'; '.join(absent)}.")
    if runs:
        timelines = {label: read_timeline(run, set(_SIGNAL_TITLES)) for label, run in runs.items()}
        window = next(iter(timelines.values())).window
        span = "one batch" if window == 1 else f"up to {window:,} batches"
        yield _heading("Accuracy over time", f"Seed {seed}. Each point covers {span}. Bands are domains.")
        yield _plot(figures.accuracy_over_time(timelines, palette))
        yield from _signals(timelines, seed, palette)
        yield from _feature_maps(runs, seed, palette)
    yield _heading("Accuracy against cost", "Means over seeds, with the deviation in accuracy.")
    yield _plot(figures.accuracy_against_cost(experiments, palette))


def _signals(timelines: Mapping[str, Timeline], seed: int, palette: Palette) -> Iterator[str]:
    traces = [(label, name) for label, timeline in timelines.items() for name in timeline.signals]
    if traces:
        yield _heading("Trigger signals", f"Seed {seed}. Long traces are thinned, keeping their spikes.")
    for number, (label, name) in enumerate(traces):
        title = _SIGNAL_TITLES.get(name, name)
        plot = _plot(figures.signal_over_time(label, timelines[label], name, title, palette))
        yield _fold(f"{title}: {label}", plot, is_open=number < _UNFOLDED)


def _feature_maps(runs: Mapping[str, Run], seed: int, palette: Palette) -> Iterator[str]:
    """Maps for the frozen model and the most accurate method. Each takes seconds, so not for every row."""
    ranked = sorted(runs, key=lambda label: -runs[label].accuracy)
    frozen = [label for label in ranked if runs[label].method == "source"]
    maps = [
        f"<div><h4>{escape(label)}</h4>{_plot(figures.feature_scatter(*found, palette))}</div>"
        for label in frozen[:1] + [label for label in ranked if label not in frozen][:1]
        if (found := feature_map(runs[label]))
    ]
    note = f"Seed {seed}. A t-SNE map in which each point is one batch's mean input to the last layer."
    yield _heading("Features by domain", note if maps else "Too few batches have features to map.")
    yield f'<div class="pair">{"".join(maps)}</div>'


def _table(heading: str, table: Table) -> str:
    return _heading(heading, table.note) + markup.html(table)


def _heading(heading: str, note: str) -> str:
    return f"<h3>{heading}</h3>{_note(note)}"


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _fold(summary: str, content: str, *, is_open: bool) -> str:
    return f"<details{' open' * is_open}><summary>{escape(summary)}</summary>{content}</details>"


def _plot(figure: Json) -> str:
    text = json.dumps(figure, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c")
    box = f'<div class="plot" style="height:{figure["layout"]["height"]}px"></div>'
    return f'{box}<script type="application/json">{text}</script>'
