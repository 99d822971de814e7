"""The CSV file that people fill in, and the file beside the run that remembers how its rows were picked."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from staysharp.apps.audit.design import Design, Pick
from staysharp.apps.audit.past import PastRun
from staysharp.atomic import replacing
from staysharp.errors import InputError, StateError
from staysharp.streams.tables import Record, classes_in, read_table
from staysharp.zoo import Classifier

VERSION = 1
HEADER = ("id", "file", "frame", "label")
UNCLEAR = ("unclear", "?")
_ID = re.compile(r"(k[0-9a-f]{6})-([0-9]{1,9})")  # with a letter first, no spreadsheet takes it for a number


@dataclass(frozen=True)
class Sample:
    """The picks' places are rows of the run whose output has this `checksum`."""

    checksum: str
    design: Design

    @property
    def key(self) -> str:
        return "k" + hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()[:6]

    def ids(self) -> list[str]:
        key = self.key
        return [f"{key}-{pick.place + 1}" for pick in self.design.picks]

    def save(self, run: PastRun) -> None:
        with replacing(_path(run, self.key)) as scratch:
            scratch.write_text(json.dumps({"version": VERSION} | asdict(self)), encoding="utf-8")

    @classmethod
    def load(cls, run: PastRun, key: str) -> Sample:
        if not (path := _path(run, key)).is_file():
            raise InputError(f"These rows were not picked from {run.path}, or {path} has been removed.")
        try:
            values = json.loads(path.read_text("utf-8"))
            if values["version"] > VERSION:
                raise StateError(f"{path} has a newer format than this staysharp reads. Upgrade.")
            picks = [Pick(*each) for each in values["design"]["picks"]]
            sample = cls(values["checksum"], Design(**values["design"] | {"picks": picks}))
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise StateError(f"{path} is damaged ({error}).") from error
        if sample.checksum != run.checksum:
            raise InputError(f"{run.path} has changed since these rows were picked from it.")
        return sample


class Filled(NamedTuple):
    sample: Sample
    labels: list[int | None]
    """For each pick."""
    unclear: int


def label_cells(classifier: Classifier) -> list[str]:
    """What stands for each class in the file, and lastly for "unclear". A name that classes share gives way."""
    names = classifier.class_names or [str(index) for index in range(classifier.class_count)]
    counts = Counter(names)
    cells = [name if counts[name] == 1 else str(index) for index, name in enumerate(names)]
    return [*cells, _marks(classifier)[0]]


def read_labels(path: Path, run: PastRun) -> Filled:
    """Rows may be blank, missing or in any order."""
    records = read_table(path, {"id": (), "label": ("labels", "class", "true class")})
    records = [record for record in records if record["label"]]
    if not records:
        raise InputError(
            f"{path} has no labels yet. If you labelled in the page, pass the file that it saved."
        )
    if not (first := _ID.fullmatch(records[0]["id"].lower())):
        raise records[0].refusal(f"{records[0]['id']!r} is not an id that --pick wrote.")
    sample, marks = Sample.load(run, first[1]), _marks(run.classifier)
    clear = [record for record in records if record["label"].lower() not in marks]
    labels = _by_id(clear, classes_in(clear, "label", run.classifier), sample.ids())
    return Filled(sample, list(labels.values()), len(records) - len(clear))


def _by_id(records: Sequence[Record], classes: Sequence[int], ids: Sequence[str]) -> dict[str, int | None]:
    labels: dict[str, int | None] = dict.fromkeys(ids)
    for record, label in zip(records, classes, strict=True):
        if (key := record["id"].lower()) not in labels:
            raise record.refusal(f"{record['id']!r} was not picked together with the first row.")
        if labels[key] not in (None, label):
            raise record.refusal(f"{key} has another label further up.")
        labels[key] = label
    return labels


def _marks(classifier: Classifier) -> list[str]:
    taken = {name.lower() for name in classifier.class_names or ()}
    return [mark for mark in (*UNCLEAR, "(unclear)") if mark not in taken]


def _path(run: PastRun, key: str) -> Path:
    return Path(f"{run.path}.{key}.audit.json")
