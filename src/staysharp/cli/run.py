"""`staysharp run`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from staysharp.cli import options


def command(
    folder: Annotated[Path, Argument(metavar="INPUT", help="A folder of images, which may have subfolders.")],
    model: options.Model,
    weights: options.Weights = None,
    method: Annotated[str, Option(metavar="NAME", help="A method's name, or file.py:name.")] = "auto",
    reset: Annotated[
        str | None,
        Option(metavar="NAME", help="A reset policy's name, or file.py:name. Default: the method's."),
    ] = None,
    option: options.Settings = None,
    batch_size: options.BatchSize = 64,
    output: Annotated[Path, Option(metavar="FILE", help="The CSV to write.")] = Path("predictions.csv"),
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")] = False,
    state: Annotated[
        Path | None, Option(metavar="FILE", help="What was learned: loaded if it exists, saved at the end.")
    ] = None,
    shuffle: Annotated[
        bool, Option("--shuffle", help="Process in a seeded random order. Use it with class folders.")
    ] = False,
    compare_frozen: Annotated[bool, Option("--compare-frozen", help="Also run the frozen model.")] = False,
    source_data: options.SourceData = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    seed: options.Seed = 0,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    crop: options.Crop = None,
    class_names: options.ClassNames = None,
) -> None:
    """Classify a folder of images, adapting to them on the way."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    import staysharp
    from staysharp.predict.job import Job
    from staysharp.predict.settings import Settings

    staysharp.tune_process()
    job = Job(
        Settings(
            folder=folder,
            output=output,
            model=model,
            weights=weights,
            overrides=options.model_overrides(size, mean, std, crop, class_names),
            method=method,
            reset=reset,
            options=options.parse_settings(option),
            batch_size=batch_size,
            state=state,
            source_data=source_data,
            device=options.pick_device(device),
            precision=precision,
            seed=seed,
            shuffle=shuffle,
            compare_frozen=compare_frozen,
            overwrite=overwrite,
        )
    )
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        task = progress.add_task("Classifying", total=len(job.folder.files))
        summary = job.run(lambda count: progress.advance(task, count))
    for heading, value in job.description() + summary.lines():
        echo(f"{heading + ':':<12}{value}")
