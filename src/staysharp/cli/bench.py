"""`staysharp bench`: score methods, resets and streams against each other."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from staysharp.cli import options
from staysharp.errors import OptionError, StaysharpError

if TYPE_CHECKING:
    from staysharp.bench.job import Task
    from staysharp.bench.results import Run
    from staysharp.bench.sweep import Sweep


def _listed(metavar: str, text: str) -> Any:
    return Option(metavar=f"{metavar},...", help=text)


def command(
    sweep: Annotated[Path | None, Argument(metavar="[SWEEP.toml]", help="These options in a file.")] = None,
    preset: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="A paper's experiment: abr-table1, abr-figure2 to 4, dss-table2 and 3, dss-figure1 to 3.",
        ),
    ] = None,
    data: Annotated[
        str | None, Option(metavar="PATH", help="Official files, or a clean labelled set to corrupt.")
    ] = None,
    model: Annotated[str | None, Option(metavar="NAME", help=options.MODEL_HELP)] = None,
    weights: options.Weights = None,
    task: options.Task = None,
    labels: Annotated[
        Path | None,
        Option(metavar="PATH", help="For a folder as --data: PNG masks, COCO JSON, YOLO files or a table."),
    ] = None,
    output: Annotated[Path | None, Option(metavar="DIR", help="Runs are added to those it holds.")] = None,
    method: Annotated[str | None, _listed("NAME", "Such as source,abr,tent+dss or file.py:name.")] = None,
    reset: Annotated[str | None, _listed("NAME", "Crossed with each method that has no +reset.")] = None,
    stream: Annotated[str | None, _listed("NAME", "The order of images. Default: continual.")] = None,
    seeds: Annotated[str | None, _listed("N", "Default: 0.")] = None,
    images_per_domain: Annotated[str | None, _listed("N", "The length of each domain.")] = None,
    batch_size: Annotated[str | None, _listed("N", "Default: 64, or fewer for masks and boxes.")] = None,
    corruptions: Annotated[str | None, _listed("NAME", "standard, extra, 3dcc, or their names.")] = None,
    severity: Annotated[str | None, _listed("X", "Default: 5.")] = None,
    lr: Annotated[str | None, _listed("X", "Learning rate.")] = None,
    optimizer: Annotated[str | None, _listed("NAME", "From torch.optim, such as sgd or adam.")] = None,
    precision: Annotated[str | None, _listed("NAME", "auto, float32 or bfloat16.")] = None,
    option: Annotated[
        list[str] | None,
        _listed("KEY=VALUE", "Any option of a method, reset, optimizer or stream. May be repeated."),
    ] = None,
    reference: options.Reference = None,
    class_shares: options.ClassShares = None,
    source_data: options.SourceData = None,
    scale: Annotated[float | None, Option(help="Multiplies lengths, reset periods and timings.")] = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    crop: options.Crop = None,
    class_names: options.ClassNames = None,
    device: Annotated[str | None, Option(metavar="NAME", help="auto, cpu, cuda or cuda:N.")] = None,
    workers: Annotated[int | None, Option(help="Run this many jobs at once, on a local Ray.")] = None,
    address: Annotated[str | None, Option(metavar="HOST:PORT", help="Run on this Ray cluster.")] = None,
    cpus_per_job: Annotated[int | None, Option(help="What a job asks of Ray.")] = None,
    gpus_per_job: Annotated[float | None, Option(help="Likewise, with --device cuda. Default: 1.")] = None,
    checkpoint_seconds: Annotated[float | None, Option(help="Time between checkpoints. Default: 60.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the jobs and list them; run none.")] = False,
) -> None:
    """Score methods x resets x streams x seeds. Lists are swept. The same command resumes a stopped run."""
    from staysharp.bench import sweep as sweeps

    if sweep and preset:
        raise OptionError("Give a sweep file or --preset, not both.")
    lists = {
        "seeds": seeds,
        "images_per_domain": images_per_domain,
        "batch_size": batch_size,
        "corruptions": corruptions,
        "severity": severity,
        "lr": lr,
        "optimizer": optimizer,
        "precision": precision,
    }
    pairs = [f"{key}={text}" for key, text in lists.items() if text is not None] + (option or [])
    single = {
        "data": data,
        "model": model,
        "weights": weights and str(weights),
        "output": output and str(output),
        "source_data": source_data and str(source_data),
        "method": method,
        "reset": reset,
        "stream": stream,
        "scale": scale,
        "device": device,
        "workers": workers,
        "address": address,
        "cpus_per_job": cpus_per_job,
        "gpus_per_job": gpus_per_job,
        "checkpoint_seconds": checkpoint_seconds,
        "labels": labels and str(labels),
        "class_names": class_names and str(class_names),
    } | options.model_overrides(size, mean, std, crop, task=task)
    given = {key: value for key, value in single.items() if value is not None}
    swept = {key: _split(value) for key, value in options.parse_settings(pairs).items()}
    swept = options.with_expectations(swept, reference, class_shares)
    if twice := given.keys() & swept.keys():
        raise OptionError(f"{min(twice)} is given twice.")
    _run(sweeps.read_sweep(sweeps.preset(preset) if preset else sweep, given | swept), dry_run)


def _split(value: Any) -> Any:
    if not isinstance(value, str) or "," not in value:
        return value
    return [options.parse_settings([f"x={part}"])["x"] for part in value.split(",") if part.strip()]


def _run(sweep: Sweep, dry_run: bool) -> None:
    if sweep.output is None and not dry_run:
        raise OptionError("Give --output DIR, or set output in the sweep file.")

    import staysharp
    from staysharp.bench.grid import expand
    from staysharp.bench.plan import plan

    staysharp.tune_process()
    jobs = expand(sweep)
    for device in {job.device for job in jobs}:
        if (sweep.workers or sweep.address) and device not in ("cpu", "cuda"):
            raise OptionError(f"Ray chooses each job's GPU, so the device is cpu or cuda, not {device!r}.")
        if sweep.address is None:
            options.pick_device(device)
    tasks = plan(jobs)
    if dry_run or sweep.output is None:
        typer.echo("\n".join(str(task.job) for task in tasks))
    else:
        _run_tasks(sweep, tasks, Path(sweep.output))


def _run_tasks(sweep: Sweep, tasks: list[Task], directory: Path) -> None:
    from rich.console import Console
    from rich.progress import Progress

    from staysharp.bench.launch import run_sweep
    from staysharp.bench.results import read_run

    console, failures = Console(stderr=True), 0
    on_ray = bool(sweep.workers or sweep.address)
    bar = Progress(console=console, transient=True, disable=on_ray or not console.is_terminal)
    line = bar.add_task("Batches of this job", total=None)

    def watch(done: int, total: int) -> None:
        if not bar.disable:
            bar.start()
            bar.update(line, completed=done, total=total)

    typer.echo(f"Running {len(tasks)} job{'s' * (len(tasks) != 1)} into {directory}", err=True)
    try:
        for count, outcome in enumerate(run_sweep(sweep, tasks, directory, watch), 1):
            bar.live.stop()
            bar.reset(line)
            heading = f"[{count}/{len(tasks)}] {outcome.task.job}:"
            if outcome.status == "failed":
                failures += 1
                typer.echo(f"{heading} FAILED. {' '.join(outcome.error.split())}", err=True)
                continue
            run = read_run(outcome.task.folder(directory))
            typer.echo(f"{heading} {_scores(run, reused=outcome.status == 'reused')}")
    finally:
        bar.live.stop()
    if failures:
        raise StaysharpError(f"{failures} of {len(tasks)} jobs failed. The others are in {directory}.")
    typer.echo(f"Wrote {directory / 'summary.csv'}. For plots, run: staysharp report {directory}", err=True)


def _scores(run: Run, *, reused: bool) -> str:
    speed = "reused" if reused else f"{run.images_per_s:,.1f} images/s"
    has_classes = "accuracy" in run.score.figures
    figures = ", ".join(f"{name} {value:.2f}%" for name, value in run.score.figures.items())
    line = (
        f"{figures.removeprefix('accuracy ')} of {run.score.images:,} images, resets: {run.resets}, {speed}"
    )
    line += f", {run.precision}" if run.precision else ""
    if run.classes:
        line += f"; balanced accuracy {run.balanced_accuracy:.2f}%, macro F1 {run.macro_f1:.2f}%"
        line += f", lowest recall {run.lowest_recall:.2f}%"
    elif has_classes:
        line += f"; stored without scores by class (to get them, delete {run.folder})"
    line += "".join(f". {note.rstrip('.')}" for note in run.config.get("stream", {}).get("notes", ()))
    if run.too_short:
        line += ". The stream was too short to adapt to: it ended before the method had learned anything."
    return line
