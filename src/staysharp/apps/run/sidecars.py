"""The masks and COCO results beside a run's output. Like its rows, they appear when they are complete."""

import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from PIL import Image

from staysharp.apps.run.destinations import require_distinct, require_writable
from staysharp.apps.run.settings import Settings
from staysharp.atomic import replacing
from staysharp.errors import OptionError, StateError
from staysharp.streams.labels import caseless
from staysharp.tasks.findings import SOFTWARE

JOURNAL = "journal.jsonl"


class Sidecars:
    """Each of `kinds` ends as OUTPUT.KIND, and waits in a hidden folder. A live run's masks are written in place.

    `images` are the names in the input, if that is a folder.
    """

    def __init__(self, settings: Settings, kinds: Sequence[str], images: Sequence[str]) -> None:
        self._settings, self._by_name, output = settings, bool(images), settings.output
        self._paths = {kind: Path(f"{output}.{kind}") for kind in kinds}
        waits = settings.record and not settings.live
        self._waiting = output.resolve().with_name(f".{output.name}.partial") if waits else None
        self._keeps_suffix = len({caseless(name).rpartition(".")[0] for name in images}) < len(images)
        self._journal: BinaryIO | None = None

    @property
    def paths(self) -> list[Path]:
        return list(self._paths.values())

    @property
    def has_journal(self) -> bool:
        return bool(self._waiting and (self._waiting / JOURNAL).exists())

    def open(self, journal: int | None) -> None:
        """Begin anew, or go on after so many bytes of the journal."""
        settings = self._settings
        require_distinct([*settings.inputs, settings.labels, settings.state, settings.report], self.paths)
        for path in self.paths:
            self._require_free(path)
        if settings.live:
            return
        self._waiting = self._waiting or Path(tempfile.mkdtemp())
        file = self._waiting / JOURNAL
        if journal is None:
            self.discard()
            self._waiting.mkdir()
        elif not file.exists() or file.stat().st_size < journal:
            raise StateError(
                f"Cannot resume, as {file} is missing or damaged. To start again, delete --state."
            )
        self._journal = file.open("ab")
        self._journal.truncate(journal or 0)

    def note(self, entry: Any) -> int:
        """Add to the journal, and return the bytes that took."""
        assert self._journal is not None
        return self._journal.write(json.dumps(entry, separators=(",", ":")).encode() + b"\n")

    def notes(self) -> Iterator[Any]:
        self.close()
        with self._staged(JOURNAL).open("rb") as file:
            yield from map(json.loads, file)

    def add_mask(self, kind: str, image: str, position: int, png: bytes) -> str:
        """Return its path from the output's folder. A live one's checksum keeps it from replacing another."""
        if self._by_name:
            name = f"{image if self._keeps_suffix else PurePosixPath(image).with_suffix('')}.png"
        else:
            name = f"{position:06}-{zlib.crc32(png):08x}.png" if self._settings.live else f"{position:06}.png"
        path = (self._paths[kind] if self._settings.live else self._staged(kind)) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            scratch.write_bytes(png)
        return f"{self._paths[kind].name}/{name}"

    def add_list(self, kind: str, items: Iterable[Any]) -> None:
        with replacing(self._staged(kind)) as scratch, scratch.open("w", encoding="utf-8") as file:
            file.write("[")
            file.writelines(f"{',' * bool(count)}\n{json.dumps(item)}" for count, item in enumerate(items))
            file.write("\n]\n")

    def sync(self) -> None:
        if self._journal:
            self._journal.flush()
            os.fsync(self._journal.fileno())

    def close(self) -> None:
        if self._journal:
            self._journal.close()
            self._journal = None

    def drop_journal(self) -> None:
        self.close()
        self._staged(JOURNAL).unlink()

    def publish(self) -> None:
        for kind, path in self._paths.items():
            if self._waiting and self._staged(kind).exists():
                self._require_free(path)
                if path.is_dir():
                    shutil.rmtree(path)
                self._staged(kind).replace(path)

    def discard(self) -> None:
        if self._waiting and self._waiting.exists():
            shutil.rmtree(self._waiting)

    def _staged(self, name: str) -> Path:
        assert self._waiting is not None
        return self._waiting / name

    def _require_free(self, path: Path) -> None:
        """Even --overwrite replaces a folder only if a run wrote all that it holds."""
        settings = self._settings
        if path.suffix == ".json":
            require_writable(path, overwrite=settings.overwrite)
        elif any(path.resolve().is_relative_to(each.resolve()) for each in settings.inputs):
            raise OptionError(f"The masks in {path} would be taken for input. Choose an --output elsewhere.")
        elif path.is_symlink() or path.is_file():
            raise OptionError(f"{path} is in the way of the masks. Choose another --output.")
        elif path.exists() and not settings.live:
            if not settings.overwrite:
                raise OptionError(f"{path} exists already. Choose another --output, or pass --overwrite.")
            if other := next((each for each in path.rglob("*") if not _may_go(each)), None):
                raise OptionError(
                    f"{other} is not a mask of an earlier run. Move it, or choose another --output."
                )


def _may_go(path: Path) -> bool:
    if path.is_dir() or path.name.lower() in (".ds_store", "thumbs.db"):
        return True
    with suppress(OSError, Image.DecompressionBombError), Image.open(path, formats=["PNG"]) as mask:
        return mask.info.get("Software") == SOFTWARE
    return False
