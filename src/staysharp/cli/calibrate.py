"""`staysharp calibrate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from staysharp.cli import options
from staysharp.errors import OptionError


def command(
    data: Annotated[
        list[str],
        Argument(
            metavar="DATA...",
            help="Clean images, in any files that run reads. Labels let runs estimate accuracy.",
        ),
    ],
    model: options.Model,
    output: Annotated[Path, Option(metavar="FILE", help="The reference to write, such as model.reference.")],
    weights: options.Weights = None,
    task: options.Task = None,
    images: Annotated[int, Option(help="The most to use, from all over the data: 32 to 10,000.")] = 2000,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the output.")] = False,
    batch_size: options.BatchSize = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    seed: options.Seed = 0,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    crop: options.Crop = None,
    class_names: options.ClassNames = None,
    bit_depth: options.BitDepth = None,
    roi: options.Roi = None,
) -> None:
    """Record what clean images look like to a model, for --reference in run and bench."""
    from rich.console import Console
    from rich.progress import Progress

    import staysharp
    from staysharp import zoo
    from staysharp.apps import calibrate
    from staysharp.apps.run.address import parse_inputs
    from staysharp.apps.run.destinations import code_files, require_distinct, require_writable
    from staysharp.apps.run.frames import Region
    from staysharp.apps.run.inputs import open_source
    from staysharp.apps.run.settings import STANDARD
    from staysharp.monitor.calibration import LEAST_IMAGES, MOST_IMAGES

    if not LEAST_IMAGES <= images <= MOST_IMAGES:
        raise OptionError(f"--images takes a number from {LEAST_IMAGES} to {MOST_IMAGES:,}, not {images}.")
    if output == STANDARD:
        raise OptionError("A reference cannot be printed. Name a file as --output.")
    (paths, address), region = parse_inputs(data), options.parse_roi(roi)
    if address:
        raise OptionError(f"calibrate reads files. Record a video of {address} in good conditions first.")
    require_distinct([*paths, *code_files(model), weights, class_names], [output])
    require_writable(output, overwrite=overwrite)
    staysharp.tune_process()
    chosen_device, source = options.pick_device(device), open_source(paths, bit_depth)
    source.region = Region(*region) if region else None
    classifier = zoo.load(model, weights, **options.model_overrides(size, mean, std, crop, class_names, task))
    classifier.check()
    if classifier.meaning.whole_images:
        source.find_labels(classifier)
    batch_size = batch_size or classifier.batch_size
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Calibrating", total=None)
        sample = calibrate.Sample(source, images, seed)
        progress.update(bar, total=min(images, sample.total))
        reference = calibrate.calibrate(
            sample, classifier, chosen_device, precision, batch_size, lambda n: progress.advance(bar, n)
        )
    require_writable(output, overwrite=overwrite)  # it may have appeared meanwhile
    reference.save(output)
    options.show([("Reference", str(output)), *calibrate.lines(reference, sample, classifier)])
