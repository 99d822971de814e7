"""`staysharp report`: tables and plots of a benchmark's results."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option


def command(
    directory: Annotated[Path, Argument(metavar="DIR", help="The output of staysharp bench.")],
    output: Annotated[
        Path | None,
        Option(metavar="FILE.html", help="Default: DIR/report.html. The .md and .tex tables go beside it."),
    ] = None,
    seed: Annotated[
        int | None, Option(help="The seed to plot over time. Default: the lowest that most methods have.")
    ] = None,
) -> None:
    """Write one HTML page of tables and plots that opens offline, and the tables as Markdown and LaTeX."""
    from staysharp.bench.report import write_report

    for path in write_report(directory, output, seed):
        typer.echo(f"Wrote {path}")
