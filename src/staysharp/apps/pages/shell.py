"""The page and its blocks. Plain text is escaped here; `content` and `blocks` are HTML already."""

import json
from collections.abc import Iterable
from html import escape
from importlib.resources import files
from string import Template
from types import ModuleType

from staysharp.apps.pages.plots import Json
from staysharp.errors import import_extra


def plotly() -> ModuleType:
    return import_extra("plotly.offline", "report")


def page(title: str, blocks: Iterable[str]) -> str:
    return filled("page.html", title=escape(title), body="\n".join(blocks), plotly=plotly().get_plotlyjs())


def filled(template: str, **content: str) -> str:
    return Template(files(__package__).joinpath(template).read_text(encoding="utf-8")).substitute(content)


def as_json(values: Json) -> str:
    """Safe inside a script element."""
    return json.dumps(values, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c")


def warning(text: str) -> str:
    return f'<p class="warning">{escape(text)}</p>'


def heading(title: str, remark: str) -> str:
    return f"<h3>{escape(title)}</h3>{note(remark)}"


def note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def fold(summary: str, content: str, *, is_open: bool) -> str:
    return f"<details{' open' * is_open}><summary>{escape(summary)}</summary>{content}</details>"


def plot(figure: Json) -> str:
    box = f'<div class="plot" style="height:{figure["layout"]["height"]}px"></div>'
    return f'{box}<script type="application/json">{as_json(figure)}</script>'
