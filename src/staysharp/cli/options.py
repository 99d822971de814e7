"""Options that several commands share, and their translation into library values."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option, echo

from staysharp.errors import OptionError, look_up

if TYPE_CHECKING:
    import torch


MODEL_HELP = (
    "timm:NAME, torchvision:NAME, hf:NAME, file.py:factory, or with --weights one of cifar10-resnet20, "
    "cifar100-resnet32, cifar10-wrn28, cifar100-resnext29."
)
Model = Annotated[str, Option(metavar="NAME", help=MODEL_HELP)]
Weights = Annotated[Path | None, Option(metavar="FILE", help="A .safetensors file or a saved state_dict.")]
Size = Annotated[str | None, Option(metavar="N|HxW", help="Input size, in place of the model's own.")]
Mean = Annotated[
    str | None, Option(metavar="R,G,B", help="Mean for pixels from 0 to 1, in place of the model's.")
]
Std = Annotated[str | None, Option(metavar="R,G,B", help="Standard deviation, likewise.")]
Crop = Annotated[
    float | None, Option(help="Share of each side kept by the centre crop, in place of the model's.")
]
ClassNames = Annotated[Path | None, Option(metavar="FILE", help="One class name per line, in output order.")]
Task = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="multilabel, segmentation, detection, binary or classification. Default: what the output shows.",
    ),
]
Threshold = Annotated[
    float | None,
    Option(min=0, max=1, help="The least confidence of a label or box that is given. Default: 0.5."),
]
Device = Annotated[str, Option(metavar="NAME", help="cpu, cuda or cuda:N. auto is cuda where there is one.")]
Precision = Annotated[str, Option(metavar="NAME", help="auto, float32 or bfloat16.")]
Runtime = Annotated[
    str, Option(metavar="NAME", help="What runs the model: torch, or on the CPU openvino or onnxruntime.")
]
BatchSize = Annotated[
    int | None, Option(min=1, help="Images per batch. Default: 64, or fewer for masks and boxes.")
]
Seed = Annotated[int, Option(min=0, max=2**63 - 1, help="Seeds every random choice.")]
SourceData = Annotated[
    Path | None,
    Option(
        metavar="PATH",
        help="Clean images (npz or class folders), for methods that need them. auto calibrates from them.",
    ),
]
Reference = Annotated[
    Path | None, Option(metavar="FILE", help="What staysharp calibrate wrote for this model.")
]
ClassShares = Annotated[
    str | None, Option(metavar="X,Y,...", help="Each class's expected share, in output order, for auto.")
]
BitDepth = Annotated[
    int | None,
    Option(
        min=8,
        max=16,
        help="Bits that the camera fills, from the lowest, in 16-bit pixels that do not declare it, such as 12.",
    ),
]
Roi = Annotated[
    str | None,
    Option(metavar="X,Y,W,H", help="Use only this rectangle of each picture, in pixels from its top left."),
]
Settings = Annotated[
    list[str] | None,
    Option("--option", metavar="KEY=VALUE", help="An option of the method. May be repeated."),
]


def show(lines: Iterable[tuple[str, str]], *, err: bool = False) -> None:
    for heading, value in lines:
        echo(f"{heading + ':':<12}{value}", err=err)


def model_overrides(
    size: str | None = None,
    mean: str | None = None,
    std: str | None = None,
    crop: float | None = None,
    class_names: Path | None = None,
    task: str | None = None,
) -> dict[str, Any]:
    """The keywords of `zoo.load` for the options that were given."""
    overrides = {
        "size": _numbers("--size", size, int, "224 or 240x320"),
        "mean": _numbers("--mean", mean, float, "0.485,0.456,0.406"),
        "std": _numbers("--std", std, float, "0.229,0.224,0.225"),
        "crop": crop,
        "class_names": class_names,
        "task": task,
    }
    return {key: value for key, value in overrides.items() if value is not None}


def with_expectations(settings: dict[str, Any], reference: Path | None, shares: str | None) -> dict[str, Any]:
    """Add `--reference` and `--class-shares`, which are options of the method, to those of `--option`."""
    flags = {
        "reference": reference and str(reference),
        "class_shares": _numbers("--class-shares", shares, float, "0.97,0.03"),
    }
    given = {key: value for key, value in flags.items() if value is not None}
    if twice := given.keys() & settings.keys():
        raise OptionError(f"{min(twice)} is given twice.")
    return settings | given


def parse_roi(text: str | None) -> list[int] | None:
    roi = _numbers("--roi", text, int, "100,50,640,480")
    if roi is not None and (len(roi) != 4 or min(roi) < 0 or 0 in roi[2:]):
        raise OptionError(f"--roi takes left, top, width and height, such as 100,50,640,480, not {text!r}.")
    return roi


def pick_device(name: str, runtime: str = "torch") -> torch.device:
    """The device called `name`, if this machine has it and the runtime can use it."""
    import torch

    from staysharp.runtimes import RUNTIMES

    look_up("runtime", runtime, RUNTIMES)
    if runtime != "torch":
        if name not in ("auto", "cpu"):
            raise OptionError(f"--runtime {runtime} runs on the CPU, not on --device {name}.")
        return torch.device("cpu")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    present = ["cpu", *(f"cuda:{index}" for index in range(gpus)), *(["cuda"] if gpus else [])]
    if name != "auto" and name not in present:
        raise OptionError(f"There is no device {name!r} on this machine. Use one of: {', '.join(present)}.")
    return torch.device(present[-1] if name == "auto" else name)


def parse_settings(pairs: Iterable[str] | None) -> dict[str, Any]:
    """Read `key=value` pairs. A value is a number, true, false, none, a JSON list, or else text."""
    settings = {}
    for pair in pairs or ():
        key, _, text = (part.strip() for part in pair.partition("="))
        key = key.replace("-", "_")
        if not key or not text:
            raise OptionError(f"--option takes KEY=VALUE, such as lr=0.001, not {pair!r}.")
        if key in settings:
            raise OptionError(f"--option {key} is given twice.")
        settings[key] = _value(text)
    return settings


def _value(text: str) -> Any:
    words = {"true": True, "false": False, "none": None}
    for parse in (int, float, json.loads):
        with suppress(ValueError):
            return parse(text)
    return words.get(text.lower(), text)


def _numbers[T](option: str, text: str | None, kind: Callable[[str], T], example: str) -> list[T] | None:
    if text is None:
        return None
    try:
        return [kind(part) for part in re.split(r"[\s,x]+", text.strip(" ()[]").lower())]
    except ValueError:
        raise OptionError(f"{option} takes numbers such as {example}, not {text!r}.") from None
