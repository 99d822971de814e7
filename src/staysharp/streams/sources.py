"""Where a stream's domains come from: a benchmark's official files, natural domains, or the generator."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import resources
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from staysharp.errors import InputError, OptionError, import_extra, look_up
from staysharp.streams import datasets
from staysharp.streams.corruptions import EXTRA, NAMES, STANDARD
from staysharp.streams.datasets import Arrays, Corrupted, Files, ImageSet
from staysharp.streams.folders import find_images
from staysharp.streams.natural import holds_domains, open_domains
from staysharp.streams.request import Request, split_names

CLEAN = "clean"  # among corruptions, the pictures as they are
THREE_D = (
    *("near_focus", "far_focus", "bit_error", "color_quant", "flash", "fog_3d"),
    *("h265_abr", "h265_crf", "iso_noise", "low_light", "xy_motion_blur", "z_motion_blur"),
)
_GROUPS = {"standard": STANDARD, "extra": EXTRA, "3dcc": THREE_D}
_KNOWN = (*STANDARD, *EXTRA, *THREE_D)


@dataclass(frozen=True)
class Source:
    """Labelled pictures in each of several domains.

    Attributes:
        layout: What the data was recognised as.
        names: The domains asked for, in the standard order.
        domain: Opens and checks one of them at a severity.
        clean: The pictures as they are, where the data has them.
        is_shuffled: Whether the benchmark's convention takes a subset from the front.
        generates: Whether the domains are corrupted as they are read.
        is_natural: Whether they are shifts that have no severity.
        same_pictures: Whether all are made from one set of pictures.
    """

    layout: str
    names: Sequence[str]
    domain: Callable[[str, float], ImageSet]
    clean: Arrays | Files | None = None
    is_shuffled: bool = False
    class_mask: list[int] | None = None
    generates: bool = False
    is_natural: bool = False
    same_pictures: bool = True


def open_source(request: Request) -> Source:
    """Recognise the layout of the request's data."""
    path = request.path
    if request.domain_names is not None:
        return _natural_domains(request)
    if (path / "labels.npy").exists() or any((path / f"{name}.npy").exists() for name in _KNOWN):
        return _cifar_c(request)
    if found := [name for name in _KNOWN if any((path / name / level).is_dir() for level in "12345")]:
        return _imagenet_c(request, is_3dcc=set(found) <= set(THREE_D))
    if holds_domains(request):
        return _natural_domains(request)
    clean = (
        _open_listed(path, request) if request.image_list else datasets.open_clean(path, request.classifier)
    )
    if isinstance(clean, Files) and (natural := _natural_shift(clean, request)):
        return natural
    return generated_from(request, clean, "class folders" if path.is_dir() else "npz")


def generated_from(request: Request, clean: Arrays | Files, layout: str) -> Source:
    return Source(
        layout,
        _generated(request, "standard"),
        partial(_corrupted, request, clean),
        clean,
        is_shuffled=bool(request.image_list),
        generates=True,
    )


def _natural_domains(request: Request) -> Source:
    """Each domain as it is, or under each corruption that was asked for."""
    domains, corruptions = open_domains(request), _generated(request, CLEAN)
    named = [
        (name if corruption == CLEAN else f"{name}+{corruption}", (images, corruption))
        for name, images in domains
        for corruption in corruptions
    ]
    sets, generates = dict(named), set(corruptions) != {CLEAN}
    return Source(
        "domain folders",
        [name for name, _ in named],
        lambda name, severity: _corrupted(request, *sets[name], severity),
        generates=generates,
        is_natural=not generates,
        same_pictures=False,
    )


def _corrupted(request: Request, clean: Arrays | Files, name: str, severity: float) -> ImageSet:
    return clean if name == CLEAN else Corrupted(clean, [(name, severity)], request.device)


def _generated(request: Request, default: str) -> list[str]:
    names = _corruptions(request, default)
    for name in names:
        if name in THREE_D:
            raise OptionError(
                f"{name} cannot be generated from clean images. It needs ImageNet-3DCC's files."
            )
        look_up("corruption", name, dict.fromkeys((*NAMES, CLEAN)))
    return names


def _corruptions(request: Request, default: str) -> list[str]:
    asked = default if request.corruptions is None else request.corruptions
    parts = split_names("corruptions", asked, f"{', '.join(_GROUPS)} or a list of names")
    return [name for part in parts for name in _GROUPS.get(part, [part])]


def _require(folder: Path, entries: Sequence[str]) -> None:
    if missing := [entry for entry in entries if not (folder / entry).exists()]:
        raise InputError(
            f"{folder} has no {', '.join(missing)}. Unpack the rest, or name the corruptions to use."
        )


def _level(severity: float) -> int:
    if severity not in (1, 2, 3, 4, 5):
        raise OptionError(f"Official files have the severities 1, 2, 3, 4 and 5, not {severity}.")
    return int(severity)


def _cifar_c(request: Request) -> Source:
    """`labels.npy`, and one array per corruption with the five severities one after another."""
    folder, classifier, names = request.path, request.classifier, _corruptions(request, "standard")
    if request.image_list:
        raise OptionError(f"image_list names image files, but {folder} holds arrays.")
    label_file = folder / "labels.npy"
    if not label_file.exists():
        raise InputError(f"{folder} has no labels.npy.")
    _require(folder, [f"{name}.npy" for name in names])
    labels = datasets.checked_labels(label_file, _map(label_file), classifier.class_count, classifier.name)
    classes = {"CIFAR-10-C": 10, "CIFAR-100-C": 100}.get(folder.resolve().name.upper())
    if len(labels) >= 10_000:  # enough to hold every class
        classes = int(labels.max()) + 1
    if classes and classes != classifier.class_count:
        raise InputError(
            f"{label_file} has {classes} classes, but {classifier.name} has {classifier.class_count}."
        )
    rows = len(_map(folder / f"{names[0]}.npy"))

    def domain(name: str, severity: float) -> Arrays:
        file = folder / f"{name}.npy"
        images = _map(file)
        datasets.check_images(file, images)
        count = len(images) // 5
        if len(images) != rows or rows % 5 or len(labels) not in (count, rows):
            raise InputError(
                f"{file} has {len(images)} images, which are not five severities of the "
                f"{len(labels)} entries in labels.npy."
            )
        if (labels.reshape(-1, count) != labels[:count]).any():
            raise InputError(f"{label_file} does not repeat the same labels for each of five severities.")
        first = (_level(severity) - 1) * count
        return Arrays(images[first : first + count], labels[:count], classifier.preprocessing)

    return Source("CIFAR-C", names, domain, is_shuffled=True)


def _map(file: Path) -> NDArray[np.uint8]:
    try:
        return np.atleast_1d(np.lib.format.open_memmap(file, mode="r"))
    except (ValueError, EOFError) as error:
        raise InputError(f"{file} is damaged or incomplete: {error}") from error


def _imagenet_c(request: Request, is_3dcc: bool) -> Source:
    """`<corruption>/<severity>/<class>/<file>`, with the same files in every domain."""
    names = _corruptions(request, "3dcc" if is_3dcc else "standard")
    _require(request.path, names)
    first: Files | None = None

    def domain(name: str, severity: float) -> Files:
        nonlocal first
        folder = request.path / name / str(_level(severity))
        if first is None and request.image_list:
            first = _open_listed(folder, request)
        elif first is None:
            files = find_images(folder)
            labels = datasets.folder_labels(folder, files, request.classifier)
            first = Files(folder, files, labels, request.classifier.preprocessing)
        elif request.image_list:
            _require_listed(folder, first.files, request)
        elif (files := find_images(folder)) != first.files:
            raise InputError(
                f"{folder} has {len(files)} images and {first.folder} has {len(first.files)}; only one has "
                f"{min(set(files) ^ set(first.files))}. Unpack them again, or pass an image_list."
            )
        return replace(first, folder=folder)

    return Source("ImageNet-3DCC" if is_3dcc else "ImageNet-C", names, domain, None, bool(request.image_list))


def _open_listed(folder: Path, request: Request) -> Files:
    """The files named in the request's list, whose lines are `<class>/<file>`."""
    listing = Path(str(request.image_list)).expanduser()
    try:
        lines = listing.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"The image list {listing} cannot be read as UTF-8 text: {error}") from error
    files = [Path(line.strip().replace("\\", "/")) for line in lines if line.strip()]
    if not files:
        raise InputError(f"The image list {listing} is empty.")
    _require_listed(folder, files, request)
    labels = datasets.folder_labels(folder, files, request.classifier)
    return Files(folder, files, labels, request.classifier.preprocessing)


def _require_listed(folder: Path, files: Sequence[Path], request: Request) -> None:
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}.")
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise InputError(
            f"{folder} lacks {len(missing)} of the images in {request.image_list}, such as {missing[0]}."
        )


def _natural_shift(images: Files, request: Request) -> Source | None:
    """ImageNet-R or -A, known by the folder's name or by its 200 classes."""
    classes = {file.parts[0] for file in images.files}
    named = re.fullmatch(r"imagenet[-_]?([ra])", images.folder.resolve().name.lower())
    if not named and (len(classes) != 200 or not all(re.fullmatch(r"n\d{8}", name) for name in classes)):
        return None
    for letter in named[1] if named else "ra":
        listing = (
            resources.files(import_extra("timm.data", "timm")) / "_info" / f"imagenet_{letter}_synsets.txt"
        )
        wnids = listing.read_text().split()
        if classes <= set(wnids):
            name = f"imagenet-{letter}"
            mask = sorted(datasets.map_labels(images.folder, wnids, request.classifier).values())
            masked = replace(images, labels=np.searchsorted(mask, images.labels).astype(np.int64))
            return _one_domain(f"ImageNet-{letter.upper()}", name, masked, mask, bool(request.image_list))
        if named:
            stray = min(classes - set(wnids))
            raise InputError(f"{images.folder / stray} is not a class of ImageNet-{letter.upper()}.")
    return None


def _one_domain(layout: str, name: str, images: Files, mask: list[int], is_shuffled: bool) -> Source:
    return Source(layout, [name], lambda *_: images, images, is_shuffled, mask, is_natural=True)
