"""A benchmark's plots, as Plotly's JSON."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from staysharp.apps.pages import plots
from staysharp.apps.pages.plots import GREY, RED, RULE, Json
from staysharp.bench.report.groups import Experiment
from staysharp.bench.report.tables import spread
from staysharp.bench.report.timeline import MOST_DISTINCT_BANDS, Band, Timeline
from staysharp.bench.results import Row

_METHOD_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#5b3a9e", "#8c6d31")
_DASHES = ("solid", "dash", "dashdot", "longdash")
_SYMBOLS = ("circle", "square", "diamond", "triangle-up")
_DOMAIN_COLOURS = (
    *("#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#b07aa1", "#b6992d", "#499894", "#d37295", "#9d7660"),
    *("#79706e", "#a0cbe8", "#ffbe7d", "#8cd17d", "#ff9d9a", "#d4a6c8", "#f1ce63", "#86bcb6", "#1f3a5f"),
    "#bab0ac",
)
_MOST_NAMED_BANDS = 32
_MOST_NAMED_POINTS = 8
_TALL, _SHORT = 340, 190  # pixels; only a tall plot has room to list the domains


class Palette:
    """Gives each experiment and each domain one look across a comparison's plots."""

    def __init__(self, experiments: Sequence[Experiment]) -> None:
        self._methods = {each.label: n for n, each in enumerate(e for e in experiments if not e.frozen)}
        self._domains: dict[str, int] = {}

    def line(self, label: str) -> Json:
        if label not in self._methods:
            return {"color": GREY, "dash": "dot", "width": 2}
        lap, index = divmod(self._methods[label], len(_METHOD_COLOURS))
        return {"color": _METHOD_COLOURS[index], "dash": _DASHES[lap % len(_DASHES)], "width": 2}

    def marker(self, label: str) -> Json:
        line = self.line(label)
        return {
            "color": line["color"],
            "symbol": dict(zip(_DASHES, _SYMBOLS, strict=True)).get(line["dash"], "x"),
        }

    def domain(self, name: str) -> Json:
        index = self._domains.setdefault(name, len(self._domains))
        return {
            "color": _DOMAIN_COLOURS[index % len(_DOMAIN_COLOURS)],
            "symbol": _SYMBOLS[index % len(_SYMBOLS)],
        }


def accuracy_over_time(timelines: Mapping[str, Timeline], palette: Palette, metric: str) -> Json:
    """A line for each experiment, above a lane of reset marks for each that has any."""
    data, lanes = [], 0
    for label, timeline in timelines.items():
        named = {"name": plots.text(label), "legendgroup": plots.text(label)}
        hover = {"hovertemplate": "%{y:.1f}% near batch %{x:,.0f}", "line": palette.line(label)}
        data.append(plots.line(timeline.accuracy[:, 0], timeline.accuracy[:, 1]) | named | hover)
        if len(timeline.resets):
            lanes += 1
            marks = _reset_marks(timeline, -lanes, palette.line(label)["color"])
            data.append(marks | named | {"showlegend": False})
    return _over_time(data, next(iter(timelines.values())), palette, f"{metric} (%)", _TALL, lanes)


def signal_over_time(label: str, timeline: Timeline, name: str, title: str, palette: Palette) -> Json:
    """A trigger's signal, its threshold and its resets."""
    batches, values, thresholds = timeline.signals[name].T
    hover = {"hovertemplate": "%{y:.3g} at batch %{x:,}"}
    line = {"color": palette.line(label)["color"], "width": 1.3}
    data = [plots.line(batches, values) | hover | {"name": plots.text(title), "line": line}]
    if not np.isnan(thresholds).all():
        dashed = {"color": "#111827", "width": 1, "dash": "dot"}
        data.append(plots.line(batches, thresholds) | hover | {"name": "Threshold", "line": dashed})
    if len(timeline.resets):
        data.append(_reset_marks(timeline, -1, RED) | {"name": "Reset"})
    return _over_time(data, timeline, palette, plots.text(title), _SHORT, lanes=min(1, len(timeline.resets)))


def feature_scatter(rows: Sequence[Row], places: NDArray[np.float32], palette: Palette) -> Json:
    data = []
    for domain in dict.fromkeys(row.domain for row in rows):
        members = [index for index, row in enumerate(rows) if row.domain == domain]
        data.append(
            plots.line(places[members, 0], places[members, 1])
            | {"mode": "markers", "name": plots.text(domain), "marker": palette.domain(domain) | {"size": 6}}
            | {"customdata": [rows[index].batch for index in members], "hovertemplate": "batch %{customdata}"}
        )
    bare = {"showticklabels": False, "showgrid": False, "zeroline": False, "linecolor": RULE, "mirror": True}
    return plots.figure(data, 420, xaxis=bare, yaxis=bare, margin={"l": 2, "r": 10, "t": 30, "b": 10})


def accuracy_against_cost(experiments: Sequence[Experiment], palette: Palette) -> Json:
    data = []
    mode = "markers+text" if len(experiments) <= _MOST_NAMED_POINTS else "markers"
    for each in experiments:
        accuracy, deviation = spread([run.accuracy for run in each.runs])
        cost, _ = spread([1000 / run.images_per_s for run in each.runs])
        marker = palette.marker(each.label)
        data.append(
            plots.line([cost], [accuracy])
            | {"mode": mode, "name": plots.text(each.label), "marker": marker | {"size": 11}}
            | {"text": [plots.text(each.label)], "textposition": "top right", "cliponaxis": False}
            | {"hovertemplate": "%{y:.1f}% at %{x:.3g} ms an image"}
            | (
                {"error_y": {"array": plots.short([deviation]), "color": marker["color"]}}
                if deviation
                else {}
            )
        )
    xaxis = plots.axis("Milliseconds for each image", rangemode="tozero")
    yaxis = plots.axis(f"{experiments[0].runs[0].metric} (%)")
    return plots.figure(data, 360, xaxis=xaxis, yaxis=yaxis, legend={"x": 1.08})


def _over_time(
    data: list[Json], timeline: Timeline, palette: Palette, title: str, tall: int, lanes: int
) -> Json:
    """Stack a strip of domains, the plot (`tall` pixels) and lanes of reset marks on one axis."""
    bands, named = timeline.bands, len(timeline.bands) <= _MOST_NAMED_BANDS
    below, strip, top = 16 * lanes + 8 if lanes else 0, 12, 80 if named else 30
    height = below + tall + strip
    figure = plots.figure(
        data + _domain_strip(bands, palette, in_legend=not named and tall == _TALL),
        height + top + 50,
        margin={"l": 70, "r": 190, "t": top, "b": 50},
        xaxis=plots.axis(
            "Batch", range=[-0.5, timeline.batches - 0.5], showgrid=False, anchor="free", position=0
        ),
        yaxis=plots.axis(title, domain=[below / height, (below + tall - 4) / height]),
        yaxis3={"domain": [1 - strip / height, 1], "visible": False, "fixedrange": True, "range": [0, 1]},
        barmode="overlay",
        shapes=[_shade(band) for band in bands[1::2]] if len(bands) <= MOST_DISTINCT_BANDS else [],
        annotations=[_band_name(band) for band in bands] if named else [],
    )
    if lanes:
        ticks = {
            "tickvals": [-(lanes + 1) / 2],
            "ticktext": ["Resets "],
            "showgrid": False,
            "zeroline": False,
        }
        extent = {"domain": [0, (below - 8) / height], "range": [-lanes - 0.5, -0.5], "fixedrange": True}
        figure["layout"]["yaxis2"] = ticks | extent
    return figure


def _domain_strip(bands: Sequence[Band], palette: Palette, in_legend: bool) -> list[Json]:
    by_domain: dict[str, list[Band]] = {}
    for band in bands:
        by_domain.setdefault(band.domain, []).append(band)
    return [
        {
            "type": "bar",
            "name": plots.text(domain),
            "x": [(band.start + band.stop - 1) / 2 for band in own],
            "width": [band.stop - band.start for band in own],
            "y": [1] * len(own),
            "yaxis": "y3",
            "marker": {"color": palette.domain(domain)["color"], "line": {"width": 0}},
            "hoverinfo": "name",
            "showlegend": in_legend and len(by_domain) <= len(_DOMAIN_COLOURS),
        }
        for domain, own in by_domain.items()
    ]


def _shade(band: Band) -> Json:
    across = {"x0": band.start - 0.5, "x1": band.stop - 0.5, "y0": 0, "y1": 1, "yref": "paper"}
    return across | {"type": "rect", "fillcolor": "#f3f4f6", "line": {"width": 0}, "layer": "below"}


def _band_name(band: Band) -> Json:
    name = band.domain if len(band.domain) <= 20 else f"{band.domain[:19]}…"
    place = {"x": (band.start + band.stop - 1) / 2, "y": 1, "yref": "paper", "showarrow": False}
    slant = {"textangle": -35, "xanchor": "left", "yanchor": "bottom", "xshift": -8, "font": {"size": 11}}
    return place | slant | {"text": plots.text(name)}


def _reset_marks(timeline: Timeline, lane: int, colour: str) -> Json:
    batches, counts = timeline.resets.T
    return plots.line(batches, [lane] * len(batches)) | {
        "mode": "markers",
        "yaxis": "y2",
        "marker": {"symbol": "line-ns-open", "size": 8, "color": colour, "line": {"width": 1.5}},
        "customdata": counts.tolist(),
        "hovertemplate": "%{customdata} reset(s) from batch %{x:,}",
    }
