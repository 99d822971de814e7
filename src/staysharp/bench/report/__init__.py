"""Turns a directory of results into one offline page, with its tables in Markdown and LaTeX too."""

from pathlib import Path

from staysharp.atomic import replacing
from staysharp.bench.report import markup, page
from staysharp.bench.report.groups import compare
from staysharp.bench.results import read_runs, unfinished_runs
from staysharp.errors import OptionError, StateError

__all__ = ["write_report"]

_SIGNATURE = "Written by staysharp report, which replaces this file when run again."


def write_report(directory: Path, output: Path | None = None, seed: int | None = None) -> list[Path]:
    """Write the page, and `.md` and `.tex` files of the same name beside it. Return the three paths.

    Args:
        directory: The output of `staysharp bench`.
        output: The page. By default `report.html` in `directory`.
        seed: Whose batches the plots follow. By default the lowest seed that most methods have finished.
    """
    runs, unfinished = read_runs(directory), unfinished_runs(directory)
    if not runs:
        raise StateError(f"No run in {directory} is complete. Run staysharp bench again to finish them.")
    if seed is not None and seed not in (seeds := sorted({run.seed for run in runs})):
        raise OptionError(f"No complete run has seed {seed}. There are: {', '.join(map(str, seeds))}.")
    paths = _claim(output or directory / "report.html")

    comparisons = compare(runs)
    tables = [table for each in comparisons for table in page.tables_of(each).values()]
    warning = f"Unfinished runs are left out: {', '.join(unfinished)}." if unfinished else ""
    texts = [
        f"<!-- {_SIGNATURE} -->\n{page.render(directory.resolve().name, comparisons, warning, seed)}",
        f"<!-- {_SIGNATURE} -->\n\n{markup.markdown(tables, warning)}",
        f"% {_SIGNATURE}\n{markup.latex(tables, warning)}",
    ]
    for path, text in zip(paths, texts, strict=True):
        with replacing(path) as scratch:
            scratch.write_text(text, encoding="utf-8", errors="backslashreplace")
    return paths


def _claim(output: Path) -> list[Path]:
    """The files to write, none of which holds anything but an earlier report."""
    if output.suffix.lower() not in {".html", ".htm"}:
        raise OptionError(f"The report's name must end in .html, and {output} does not.")
    paths = [output, output.with_suffix(".md"), output.with_suffix(".tex")]
    for path in filter(Path.exists, paths):
        with path.open("rb") as file:
            if _SIGNATURE.encode() not in file.readline(200):
                raise StateError(f"{path} was not written by staysharp report. Choose another --output.")
    output.parent.mkdir(parents=True, exist_ok=True)
    return paths
