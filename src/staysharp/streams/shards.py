"""The official CCC streams: numbered tar files of JPEGs, labels and notes, on disk or at a URL."""

import io
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import torch

from staysharp.errors import InputError, OptionError
from staysharp.streams.archives import ArchiveError, tar_members
from staysharp.streams.datasets import decode
from staysharp.streams.labels import class_indices
from staysharp.streams.remote import RemoteFile, is_url, remote_size
from staysharp.streams.request import CCC_IMAGES, DIFFICULTIES, Request
from staysharp.streams.stream import Chunk, Stream
from staysharp.zoo import Classifier

_SPELLINGS = {"elastic": "elastic_transform", "jpeg": "jpeg_compression"}
_FOLDER = re.compile(r"baseline_(\d+)(?:\.0)?_transition\+speed_(\d+)_seed_\d+")
_MEMBER = re.compile(r"(?:.*/)?sample_(\d+)\.(input\.jpg|output\.cls|info)")
_TAIL_BYTES = 2**17  # holds a shard's last header
_LARGEST_MEMBER = 2**24


@dataclass(frozen=True)
class Shard:
    location: str
    size: int

    def open(self, start: int = 0) -> BinaryIO:
        if is_url(self.location):
            return io.BufferedReader(RemoteFile(self.location, self.size, start), 2**16)
        file = Path(self.location).open("rb")  # noqa: SIM115
        file.seek(start)
        return file

    def damaged(self, cause: object) -> InputError:
        return InputError(f"The shard {self.location} is damaged: {cause}")

    def count_samples(self) -> int:
        """Read the last sample's number from the file's end, which also shows whether it was cut short."""
        with self.open(max(0, self.size - _TAIL_BYTES)) as file:
            tail = file.read()
        if self.size % tarfile.BLOCKSIZE or not tail.endswith(bytes(2 * tarfile.BLOCKSIZE)):
            raise self.damaged("it does not end as a tar file does, so it may have been cut short.")
        for start in reversed(range(0, len(tail), tarfile.BLOCKSIZE)):
            name = tail[start : start + 100].rstrip(b"\0").decode("latin-1")
            if match := _MEMBER.fullmatch(name):
                return int(match[1]) + 1
        raise self.damaged("it does not end with a sample_<n> member.")

    def samples(self, count: int) -> Iterator[dict[str, bytes]]:
        """Each sample's three members, by their suffix."""
        found = 0
        sample: dict[str, bytes] = {}
        try:
            for number, suffix, content in self._members():
                if number != found:
                    break
                sample[suffix] = content
                if len(sample) == 3:
                    yield sample
                    found, sample = found + 1, {}
        except ArchiveError as error:
            raise self.damaged(f"sample_{found}: {error}") from error
        if found != count:
            raise self.damaged(f"sample_{found} of its {count} is missing or incomplete.")

    def _members(self) -> Iterator[tuple[int, str, bytes]]:
        with self.open() as file:
            for member in tar_members(file, _LARGEST_MEMBER):
                if match := _MEMBER.fullmatch(member.name):
                    yield int(match[1]), match[2], member.read()


class Shards:
    """The one segment of an official CCC stream."""

    severity = None

    def __init__(self, shards: list[tuple[Shard, int]], count: int, classifier: Classifier) -> None:
        self.count = count
        self._shards, self._classifier = shards, classifier
        self._wnids: dict[str, int] = {}

    def chunks(self, offset: int) -> Iterator[Chunk]:
        first = 0
        for shard, count in self._shards:
            if first + count > offset:
                samples = enumerate(shard.samples(count))
                for number, sample in islice(samples, max(0, offset - first), self.count - first):
                    try:
                        chunk = self._decode(sample)
                    except InputError as error:
                        raise InputError(f"{shard.location}, sample_{number}: {error}") from error
                    yield chunk
            first += count

    def _decode(self, sample: dict[str, bytes]) -> Chunk:
        fields = sample["info"].decode(errors="replace").strip().removeprefix("++").split("++")
        info = dict(zip(fields[::2], fields[1::2], strict=False))
        try:
            label, wnid = int(sample["output.cls"]), info["dir"]
            name = info["n1"] if float(info["s1"]) >= float(info["s2"]) else info["n2"]
        except (KeyError, ValueError) as error:
            raise InputError("its label or its info is not in CCC's form.") from error
        if wnid not in self._wnids:
            self._wnids |= class_indices([wnid], self._classifier)
        if label != self._wnids[wnid]:
            raise InputError(
                f"its label is {label}, but {wnid} is class {self._wnids[wnid]}. Shards generated before "
                "25 August 2023 may have wrong labels."
            )
        image = decode([io.BytesIO(sample["input.jpg"])], self._classifier.preprocessing)
        return Chunk(image, torch.tensor([label]), [_SPELLINGS.get(name, name)])


def holds_shards(request: Request) -> bool:
    """Whether the data is a URL, one CCC stream's folder, or a folder of those."""
    patterns = ("serial_*.tar", "baseline_*_transition+speed_*")
    return is_url(request.data) or any(any(request.path.glob(pattern)) for pattern in patterns)


def open_shards(request: Request) -> Stream:
    """Check the end of every shard that the stream needs, and its first sample."""
    folder, wanted = _find_folder(request), request.ccc_length
    shards: list[tuple[Shard, int]] = []
    total = 0
    while total < (wanted or CCC_IMAGES):
        location = _shard_name(folder, len(shards))
        size = _size(location)
        if size is None:
            if not shards or _has_later_shard(folder, len(shards)):
                raise InputError(f"The shard {location} is missing.")
            if wanted:
                raise InputError(f"{wanted} images were asked for, but the shards in {folder} hold {total}.")
            break
        shard = Shard(location, size)
        shards.append((shard, shard.count_samples()))
        total += shards[-1][1]
    segment = Shards(shards, min(total, wanted or CCC_IMAGES), request.classifier)
    next(segment.chunks(0))
    facts = {"layout": "CCC", "generated": False, "order": "as stored", "folder": folder}
    return request.stream([segment], facts, has_boundaries=False)


def _find_folder(request: Request) -> str:
    """The data itself if it is one stream's folder, or else the one that the options name inside it."""
    data = request.data.rstrip("/") if is_url(request.data) else str(request.path.resolve())
    baseline = DIFFICULTIES[request.difficulty or "medium"]
    if named := _FOLDER.fullmatch(Path(data).name):
        if (request.difficulty and baseline != int(named[1])) or request.speed not in (None, int(named[2])):
            raise OptionError(f"{data} is not the difficulty and speed asked for. Pass the folder above it.")
        return data
    if _size(_shard_name(data, 0), patient=False) is not None or _has_later_shard(data, 0):
        if request.difficulty or request.speed:
            raise OptionError(f"{data} holds one finished stream, so difficulty and speed do not apply.")
        return data
    seed = request.seed + 43 if request.seed < 3 else request.seed
    ending = f"_transition+speed_{request.speed or 1000}_seed_{seed}"
    folders = [f"{data}/baseline_{spelling}{ending}" for spelling in (baseline, float(baseline))]
    for folder in folders:
        if _size(_shard_name(folder, 0)) is not None:
            return folder
    raise InputError(f"There is no {_shard_name(folders[0], 0)}, and no serial_00000.tar in {data}.")


def _shard_name(folder: str, number: int) -> str:
    return f"{folder}/serial_{number:05d}.tar"


def _size(location: str, *, patient: bool = True) -> int | None:
    if is_url(location):
        return remote_size(location, patient=patient)
    return Path(location).stat().st_size if Path(location).is_file() else None


def _has_later_shard(folder: str, number: int) -> bool:
    if is_url(folder):  # a server cannot be listed
        return _size(_shard_name(folder, number + 1)) is not None
    return sum(1 for _ in Path(folder).glob("serial_?????.tar")) > number
