"""Lays the tables and plots out as one page that needs no network."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape

from staysharp.apps.pages import shell, tables
from staysharp.bench.report import figures
from staysharp.bench.report.classes import balance_table, by_class
from staysharp.bench.report.embedding import feature_map
from staysharp.bench.report.figures import Palette
from staysharp.bench.report.groups import Comparison
from staysharp.bench.report.tables import accuracy_table, reset_table
from staysharp.bench.report.timeline import Timeline, read_timeline
from staysharp.bench.results import Run

_SIGNAL_TITLES = {"label_flip": "Label flip", "dss": "DSS"}
_UNFOLDED = 3  # the page draws a folded plot only when it is opened


def render(title: str, comparisons: Sequence[Comparison], warning: str, seed: int | None) -> str:
    parts = [shell.warning(warning)] if warning else []
    if len(comparisons) > 1:
        links = (f'<li><a href="#s{n}">{escape(each.title)}</a></li>' for n, each in enumerate(comparisons))
        parts.append(f"<nav><ul>{''.join(links)}</ul></nav>")
    for number, comparison in enumerate(comparisons):
        plots = "".join(_plots(comparison, comparison.usual_seed if seed is None else seed))
        parts += [
            f'<section id="s{number}"><h2>{escape(comparison.title)}</h2>',
            shell.warning(caveat) if (caveat := comparison.caveat) else "",
            *(tables.html(table, heading) for heading, table in tables_of(comparison).items()),
            plots if number < _UNFOLDED else shell.fold("Plots", plots, is_open=False),
            "</section>",
        ]
    return shell.page(title, parts)


def tables_of(comparison: Comparison) -> dict[str, tables.Table]:
    """By heading."""
    balance = {"Class balance": balance_table(comparison)} if comparison.has_classes else {}
    return {
        comparison.metric: accuracy_table(comparison),
        **balance,
        "Resets and cost": reset_table(comparison),
    }


def _plots(comparison: Comparison, seed: int) -> Iterator[str]:
    experiments, palette = comparison.experiments, Palette(comparison.experiments)
    metric = comparison.metric
    runs = {each.label: run for each in experiments for run in each.runs if run.seed == seed}
    if absent := [each.label for each in experiments if each.label not in runs]:
        yield shell.note(f"No complete run has seed {seed} for: {'; '.join(absent)}.")
    if runs:
        timelines = {label: read_timeline(run, set(_SIGNAL_TITLES)) for label, run in runs.items()}
        window = next(iter(timelines.values())).window
        span = "one batch" if window == 1 else f"up to {window:,} batches"
        span = span if comparison.has_classes else "its whole domain"
        yield shell.heading(
            f"{metric} over time", f"Seed {seed}. Each point covers {span}. Bands are domains."
        )
        yield shell.plot(figures.accuracy_over_time(timelines, palette, metric))
        yield from by_class(comparison, runs, seed)
        yield from _signals(timelines, seed, palette)
        yield from _feature_maps(runs, seed, palette)
    yield shell.heading(f"{metric} against cost", "Means over seeds, with their deviation.")
    yield shell.plot(figures.accuracy_against_cost(experiments, palette))


def _signals(timelines: Mapping[str, Timeline], seed: int, palette: Palette) -> Iterator[str]:
    traces = [(label, name) for label, timeline in timelines.items() for name in timeline.signals]
    if traces:
        yield shell.heading("Trigger signals", f"Seed {seed}. Long traces are thinned, keeping their spikes.")
    for number, (label, name) in enumerate(traces):
        title = _SIGNAL_TITLES.get(name, name)
        plot = shell.plot(figures.signal_over_time(label, timelines[label], name, title, palette))
        yield shell.fold(f"{title}: {label}", plot, is_open=number < _UNFOLDED)


def _feature_maps(runs: Mapping[str, Run], seed: int, palette: Palette) -> Iterator[str]:
    """Maps for the frozen model and the most accurate method. Each takes seconds, so not for every row."""
    ranked = sorted(runs, key=lambda label: -runs[label].accuracy)
    frozen = [label for label in ranked if runs[label].frozen]
    maps = [
        f"<div><h4>{escape(label)}</h4>{shell.plot(figures.feature_scatter(*found, palette))}</div>"
        for label in frozen[:1] + [label for label in ranked if label not in frozen][:1]
        if (found := feature_map(runs[label]))
    ]
    note = f"Seed {seed}. A t-SNE map in which each point is one batch's mean input to the last layer."
    yield shell.heading("Features by domain", note if maps else "Too few batches have features to map.")
    yield f'<div class="pair">{"".join(maps)}</div>'
