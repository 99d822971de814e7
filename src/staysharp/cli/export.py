"""`staysharp export`."""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

from staysharp.cli import options


def command(
    model: options.Model,
    output: Annotated[Path, Option(metavar="FOLDER", help="The folder to write. It must be new or empty.")],
    weights: options.Weights = None,
    reference: options.Reference = None,
    class_shares: options.ClassShares = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export.")] = False,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    crop: options.Crop = None,
    class_names: options.ClassNames = None,
    task: options.Task = None,
) -> None:
    """Write a folder that adapts with NumPy and ONNX Runtime alone, for a device without PyTorch."""
    from staysharp.apps.adapters import AdapterSettings
    from staysharp.apps.export import export, require_free

    require_free(output, overwrite=overwrite)
    shares = options.with_expectations({}, None, class_shares).get("class_shares")
    overrides = options.model_overrides(size, mean, std, crop, class_names, task)
    classifier = AdapterSettings(model=model, weights=weights, overrides=overrides).classifier()
    export(classifier, output, reference, shares, overwrite=overwrite)
    megabytes = sum(file.stat().st_size for file in output.rglob("*") if file.is_file()) / 1e6
    echo(f"{'Folder:':<12}{output} ({megabytes:.1f} MB)")
    echo(f"{'Aligns to:':<12}{reference or 'the stored BatchNorm statistics. A reference gains more.'}")
    echo(f"{'Next:':<12}copy it to the device, and follow its README.md")
