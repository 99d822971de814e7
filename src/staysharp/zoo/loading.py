"""From the name of a model to a `Classifier`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from staysharp import plugins
from staysharp.errors import ModelError, OptionError, StaysharpError, look_up
from staysharp.tasks import TASKS
from staysharp.tasks.zero_shot import is_zero_shot
from staysharp.zoo.built_in import BUILT_IN
from staysharp.zoo.checkpoints import Checkpoint
from staysharp.zoo.classifier import Classifier
from staysharp.zoo.dense import described_by_output, seeing_all
from staysharp.zoo.hubs import HUBS
from staysharp.zoo.hubs.hugging_face import with_classes
from staysharp.zoo.hubs.timm_models import described_by_timm
from staysharp.zoo.preprocessing import Preprocessing, check_levels
from staysharp.zoo.variants import fit_stem


def load(
    name: str,
    weights: str | Path | None = None,
    *,
    size: int | Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    crop: float | None = None,
    class_names: str | Path | Sequence[str] | None = None,
    task: str | None = None,
) -> Classifier:
    """Load a model in eval mode on the CPU. The keywords override what comes with it.

    Args:
        name: `timm:NAME`, `torchvision:NAME`, `hf:NAME`, a built-in architecture, or `file.py:factory`.
        weights: A safetensors file or a saved `state_dict`, in place of the published weights.
        size: The input's side, or its height and width.
        mean: One value, or one per channel, for pixels from 0 to 1.
        std: Likewise.
        crop: The share of each side of the resized picture that is kept.
        class_names: The names in the order of the outputs, or a text file with one on each line. A
            zero-shot model needs them.
        task: A name in `tasks.TASKS`, where the model's output does not tell.
    """
    sides = None if size is None else _sides(size)
    check_levels(() if mean is None else mean, () if std is None else std)
    task = None if task is None else look_up("task", task, TASKS).name
    names = read_names(Path(class_names)) if isinstance(class_names, str | Path) else class_names
    names = None if names is None else list(names)
    checkpoint = Checkpoint(Path(weights), sides) if weights else None
    try:
        with torch.random.fork_rng(devices=[]):  # layers draw their first weights from the global generator
            classifier = replace(_build(name, checkpoint), name=name)
        if checkpoint:
            checkpoint.load_into(classifier)
        classifier.module.cpu().eval()
        if name.startswith("hf:") and is_zero_shot(classifier.module):
            classifier = with_classes(name.removeprefix("hf:"), classifier, names)
    except StaysharpError:
        raise
    except Exception as error:  # the user's code, a download or a library
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(f"Cannot load {name}: {type(error).__name__}: {cause}") from error
    classifier.preprocessing = classifier.preprocessing.reframed(sides, crop)
    is_described, classifier.task = bool(classifier.task), task or classifier.task
    classifier = classifier if is_described else _grey_if_needed(classifier)
    with suppress(ModelError):  # `check` says why it does not run
        classifier.preprocessing = seeing_all(classifier, crop)
    given = classifier.preprocessing
    classifier.preprocessing = replace(
        given,
        mean=given.mean if mean is None else _per_channel(mean, given.channels),
        std=given.std if std is None else _per_channel(std, given.channels),
    )
    if names is not None:
        classifier.class_names = names
        classifier.check()
    return classifier


def _build(name: str, checkpoint: Checkpoint | None) -> Classifier:
    hub, _, hub_name = name.partition(":")
    if plugins.is_reference(name):
        return _from_factory(name)
    if hub in HUBS and hub_name:
        return HUBS[hub](hub_name, checkpoint)
    if name not in BUILT_IN:
        raise OptionError(
            f"There is no model called {name!r}. Use timm:NAME, torchvision:NAME, hf:NAME, file.py:factory, "
            f"or one of {', '.join(BUILT_IN)} with --weights."
        )
    if checkpoint is None:
        raise OptionError(f"{name} is an architecture without weights. Pass --weights FILE.")
    classifier = BUILT_IN[name].untrained()
    fit_stem(classifier.module, checkpoint)
    return classifier


def _from_factory(reference: str) -> Classifier:
    factory = plugins.load_reference(reference)
    made = factory if isinstance(factory, nn.Module | Classifier) else factory()
    if isinstance(made, Classifier):
        return made
    if not isinstance(made, nn.Module):
        raise ModelError(f"{reference} returned a {type(made).__name__}, not a torch.nn.Module.")
    return described_by_timm(made) if hasattr(made, "pretrained_cfg") else described_by_output(made)


def _grey_if_needed(classifier: Classifier) -> Classifier:
    """Find by trial whether the model takes one channel only. If it takes neither, `check` says why."""
    for candidate in (classifier, replace(classifier, preprocessing=classifier.preprocessing.in_grey())):
        with suppress(ModelError), torch.random.fork_rng(devices=[]):
            if candidate.class_count:
                return candidate
    return classifier


def _sides(size: int | Sequence[int]) -> tuple[int, int]:
    sides = (size,) if isinstance(size, int) else tuple(size)
    return Preprocessing(sides * 2 if len(sides) == 1 else sides).size  # type: ignore[arg-type]  # it checks


def _per_channel(values: Sequence[float], channels: int) -> tuple[float, ...]:
    if len(values) in (1, 3) and len(set(values)) == 1:
        return (values[0],) * channels
    if len(values) != channels:
        wanted = "one number, as the model is grey" if channels == 1 else "one number or three"
        raise OptionError(f"mean and std must each be {wanted}, not {tuple(values)}.")
    return tuple(values)


def read_names(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise OptionError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise OptionError(f"{path} holds NUL bytes, as UTF-16 does. Save it as UTF-8.")
    return [_unquoted(line.strip()) for line in text.splitlines() if line.strip()]


def _unquoted(name: str) -> str:
    """Spreadsheets put a cell that holds a comma or a quote in quotes, and double its own."""
    quoted = re.fullmatch(r'"((?:[^"]|"")+)"', name)
    return quoted[1].replace('""', '"').strip() if quoted else name
