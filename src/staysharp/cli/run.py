"""`staysharp run`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from staysharp.cli import options


def command(
    inputs: Annotated[
        list[str],
        Argument(
            metavar="INPUT...",
            help="A folder; or videos, tar, npy, npz or image files; or a camera's rtsp or http address; "
            "or - for paths on standard input.",
        ),
    ],
    model: options.Model,
    weights: options.Weights = None,
    task: options.Task = None,
    method: Annotated[str, Option(metavar="NAME", help="A method's name, or file.py:name.")] = "auto",
    reset: Annotated[
        str | None,
        Option(metavar="NAME", help="A reset policy's name, or file.py:name. Default: the method's."),
    ] = None,
    option: options.Settings = None,
    batch_size: options.BatchSize = None,
    output: Annotated[
        Path | None,
        Option(metavar="FILE", help="- is standard output. Default: predictions.csv, or - if INPUT is."),
    ] = None,
    format: Annotated[
        str | None, Option(metavar="NAME", help="csv or jsonl. Default: by the output's extension.")
    ] = None,
    top_k: Annotated[int, Option(min=1, help="How many of the likeliest classes each row gives.")] = 1,
    threshold: options.Threshold = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Also write a page that shows whether adapting helped.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the output and the report.")] = False,
    state: Annotated[
        Path | None, Option(metavar="FILE", help="Keeps progress and learning, to resume or go on from.")
    ] = None,
    save_every: Annotated[
        float, Option(metavar="SECONDS", min=0, help="Time between saves of --state.")
    ] = 30,
    shuffle: Annotated[
        bool, Option("--shuffle", help="Process in a seeded random order. Use it with class folders.")
    ] = False,
    compare_frozen: Annotated[bool, Option("--compare-frozen", help="Also run the frozen model.")] = False,
    shadow: Annotated[
        bool,
        Option(
            "--shadow", help="A trial: give the frozen model's answers, with the adapted ones beside them."
        ),
    ] = False,
    labels: Annotated[
        Path | None,
        Option(
            metavar="PATH",
            help="Score from PNG masks, COCO JSON, YOLO files or a table of labels; or video from frame ranges.",
        ),
    ] = None,
    stride: Annotated[int, Option(metavar="N", min=1, help="Classify every Nth frame of video.")] = 1,
    roi: options.Roi = None,
    duration: Annotated[
        float | None, Option(metavar="SECONDS", min=0.001, help="Stop reading a camera after this time.")
    ] = None,
    max_frames: Annotated[
        int | None, Option(metavar="N", min=1, help="Stop reading a camera after this many rows.")
    ] = None,
    reference: options.Reference = None,
    class_shares: options.ClassShares = None,
    source_data: options.SourceData = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    runtime: options.Runtime = "torch",
    seed: options.Seed = 0,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    crop: options.Crop = None,
    class_names: options.ClassNames = None,
    bit_depth: options.BitDepth = None,
) -> None:
    """Run a model on images or video, adapting to them on the way."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    import staysharp
    from staysharp.apps.run.address import parse_inputs
    from staysharp.apps.run.opening import open_job
    from staysharp.apps.run.settings import STANDARD, Settings

    staysharp.tune_process()
    paths, address = parse_inputs(inputs)
    output = output or (STANDARD if paths == [STANDARD] else Path(f"predictions.{format or 'csv'}"))
    settings = Settings(
        inputs=paths,
        address=address,
        stride=stride,
        roi=options.parse_roi(roi),
        duration=duration,
        max_frames=max_frames,
        labels=labels,
        output=output,
        format=format or ("jsonl" if output.suffix.lower() in {".jsonl", ".ndjson", ".json"} else "csv"),
        top_k=top_k,
        threshold=threshold,
        report=report,
        save_every=save_every,
        model=model,
        weights=weights,
        overrides=options.model_overrides(size, mean, std, crop, class_names, task),
        bit_depth=bit_depth,
        method=method,
        reset=reset,
        options=options.with_expectations(options.parse_settings(option), reference, class_shares),
        batch_size=batch_size or 0,
        state=state,
        source_data=source_data,
        device=options.pick_device(device, runtime),
        runtime=runtime,
        precision=precision,
        seed=seed,
        shuffle=shuffle,
        compare_frozen=compare_frozen,
        shadow=shadow,
        overwrite=overwrite,
    )
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    printing = output == STANDARD
    quiet = printing or not console.is_terminal
    with open_job(settings) as job, Progress(*columns, console=console, disable=quiet) as progress:
        bar = progress.add_task(
            "Classifying", total=job.source.total or max_frames, completed=job.progress.cursor.rows
        )
        job.run(
            lambda rows: progress.update(bar, completed=rows),
            lambda alert: options.show([("Alert", alert)], err=True),
        )
    options.show(job.lines(), err=printing)
