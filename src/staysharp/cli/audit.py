"""`staysharp audit`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from staysharp.cli import options
from staysharp.errors import OptionError


def command(
    predictions: Annotated[
        Path, Argument(help="The output of a finished run, with its .run.json beside it.")
    ],
    pick: Annotated[
        int | None, Option(metavar="N", min=4, max=1000, help="Choose this many rows to label, such as 50.")
    ] = None,
    output: Annotated[
        Path | None,
        Option(metavar="FILE.csv", help="For --pick, with a page beside it. Default: labels.csv."),
    ] = None,
    labels: Annotated[
        Path | None, Option(metavar="FILE", help="Score the run from that file, once filled.")
    ] = None,
    state: Annotated[
        Path | None, Option(metavar="FILE", help="With --labels: a state file that learns from them.")
    ] = None,
    device: options.Device = "auto",
    seed: options.Seed = 0,
) -> None:
    """Label a few rows of a run, to measure its accuracy and whether adapting helped."""
    if (pick is None) == (labels is None):
        raise OptionError("Pass --pick N to choose rows, or --labels FILE once they are labelled.")
    if (pick and state) or (labels and output):
        raise OptionError("--output goes with --pick, and --state with --labels.")

    from rich.console import Console
    from rich.progress import Progress

    import staysharp
    from staysharp.apps.audit import picking, scoring
    from staysharp.apps.audit.past import PastRun
    from staysharp.apps.audit.sheet import read_labels

    staysharp.tune_process()
    run, console = PastRun(predictions, options.pick_device(device)), Console(stderr=True)
    if pick:
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("Comparing with the frozen model", total=None)
            lines = picking.pick(
                run,
                pick,
                output or Path("labels.csv"),
                seed,
                lambda done, total: progress.update(task, completed=done, total=total),
            )
        options.show(lines)
    if labels:
        filled = read_labels(labels, run)
        options.show(scoring.lines(filled, run.classifier))
        options.show(scoring.teach(run, filled, state) if state else ())
    if run.newer:
        options.show(
            [("Note", f"{run.newer} is newer than the run. If its pictures have changed, run again.")]
        )
