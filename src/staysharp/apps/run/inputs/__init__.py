"""One reader for each kind of input."""

import os
import sys
from pathlib import Path

from staysharp.apps.run.frames import Region, Source
from staysharp.apps.run.inputs.camera import Camera
from staysharp.apps.run.inputs.files import Files, reader_of
from staysharp.apps.run.inputs.folder import Folder
from staysharp.apps.run.inputs.lines import Lines
from staysharp.apps.run.settings import STANDARD, Settings
from staysharp.errors import InputError, OptionError
from staysharp.streams.folders import natural_key, scan_folder

MOST_DECODE_THREADS = 8


def open_input(settings: Settings) -> Source:
    """What a run reads, if its options fit that."""
    source: Source
    if settings.address:
        source = Camera(settings.address, settings.bit_depth, settings.duration, settings.max_frames)
    else:
        source = open_source(settings.inputs, settings.bit_depth, settings.seed if settings.shuffle else None)
    if settings.shuffle and not isinstance(source, Folder):
        raise OptionError("--shuffle needs a folder of images.")
    if settings.stride > 1 and "frame" not in source.columns:
        raise OptionError("--stride needs video or arrays.")
    source.region, source.stride = Region(*settings.roi) if settings.roi else None, settings.stride
    return source


def open_source(paths: list[Path], bit_depth: int | None, shuffle_seed: int | None = None) -> Source:
    if missing := [path for path in paths if path != STANDARD and not path.exists()]:
        raise InputError(f"There is no file or folder {missing[0]}.")
    source: Source
    if paths == [STANDARD]:
        source = Lines(sys.stdin.buffer, bit_depth)
    elif len(paths) == 1 and paths[0].is_dir():
        source = _open_folder(paths[0], bit_depth, shuffle_seed)
    elif odd := [path for path in paths if not path.is_file()]:
        raise InputError(f"{odd[0]} is not a regular file. Pass one folder, or files, or - alone.")
    else:
        source = Files(Path(), paths, bit_depth)
    return source


def _open_folder(path: Path, bit_depth: int | None, shuffle_seed: int | None) -> Source:
    """Its images or, if it has none, its videos, archives and arrays."""
    images, others = scan_folder(path, is_other=reader_of)
    containers = [file for file in others if reader_of(file)]
    source: Source
    if containers and not any(os.path.isfile(path / file) for file in images):  # noqa: PTH113 (Path's may raise)
        files = sorted(containers + images, key=lambda file: list(map(natural_key, file.parts)))
        source, others = (
            Files(path, files, bit_depth),
            [file for file in others if not reader_of(file)],
        )
    elif images:
        threads = min(MOST_DECODE_THREADS, os.cpu_count() or 1)
        source = Folder(path, images, shuffle_seed, threads, bit_depth)
    else:
        raise InputError(f"There are no images in {path}.")
    if others:
        source.notes.append(f"Files left out as not images: {len(others)}, such as {str(others[0])!r}.")
    return source
