"""Running a method on cells, and keeping its scores in a CSV file."""

import csv
import json
import sys
from functools import cache
from pathlib import Path

import torch

import staysharp
from deployment.models import MODELS
from deployment.tasks import CACHE, DEVICE, TASKS, arrays
from staysharp.class_metrics import Confusion, balanced_accuracy
from staysharp.monitor.reference import VERSION

REFERENCE_IMAGES = 500
COLUMNS = ["cell", "seed", "precision", "balanced_accuracy", "recalls"]


@cache
def classifier(name, data):
    return MODELS[name].load(data)


def source_batches(name, data):
    """The first source images with their labels. No stream holds any of them."""
    pool = arrays(TASKS[MODELS[name].task].pool(data, "source"))
    images, labels = (torch.from_numpy(values[:REFERENCE_IMAGES]) for values in pool)
    images = classifier(name, data).preprocessing.normalize(images.permute(0, 3, 1, 2).to(DEVICE))
    return list(zip(images.split(50), labels.split(50), strict=True))


def reference(name, data):
    """Kept on disk, and refused by `adapt` should the model ever change."""
    path = CACHE / f"references-v{VERSION}" / f"{name}.reference"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        staysharp.calibrate(classifier(name, data).module, source_batches(name, data)).save(path)
    return path


class Scores:
    """One method's scores by cell and seed. What its file lacks is measured and added.

    Args:
        method: A name, with `+reference` for `auto` with one, and any options: `auto+reference,budget=0`.
    """

    def __init__(self, method: str, folder: Path, data: Path | None) -> None:
        self.method, self._path, self._data, self._adapters = method, folder / f"{method}.csv", data, {}
        rows = csv.DictReader(self._path.read_text().splitlines()) if self._path.exists() else []
        self._rows = {(row["cell"], int(row["seed"])): row for row in rows}

    def accuracy(self, cell, seed):
        return float(self._row(cell, seed)["balanced_accuracy"])

    def recall(self, cell, seed, label):
        return float(dict(pair.split(":") for pair in self._row(cell, seed)["recalls"].split())[str(label)])

    def labels(self, cell, seed):
        return [int(pair.split(":")[0]) for pair in self._row(cell, seed)["recalls"].split()]

    def _row(self, cell, seed):
        if (cell.name, seed) not in self._rows:
            if self._data is None:
                raise SystemExit(f"{self._path} has no score for {cell.name}, seed {seed}. Pass --data.")
            row = self._rows[cell.name, seed] = self._measure(cell, seed)
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", newline="") as file:
                lines = [COLUMNS] * (file.tell() == 0) + [[row[column] for column in COLUMNS]]
                csv.writer(file, lineterminator="\n").writerows(lines)
        return self._rows[cell.name, seed]

    def _measure(self, cell, seed):
        model, adapter, confusion = classifier(cell.model, self._data), self._adapter(cell.model), Confusion()
        images, labels = cell.frames(self._data, model, seed)
        adapter.reset()
        answers = [adapter(model.preprocessing.normalize(x)).argmax(1) for x in images.split(cell.batch_size)]
        confusion.add(labels, torch.cat(answers).cpu())
        recalls = {label: score.recall for label, score in confusion.classes().items() if score.images}
        listed = dict(list(recalls.items())[:10])  # enough for the cells that are compared class by class
        return {
            "cell": cell.name,
            "seed": seed,
            "precision": adapter.precision,
            "balanced_accuracy": f"{balanced_accuracy(confusion.classes().values()):.2f}",
            "recalls": " ".join(f"{label}:{recall:.1f}" for label, recall in listed.items()),
        }

    def _adapter(self, name):
        if name not in self._adapters:
            method, *pairs = self.method.split(",")
            options = {key: json.loads(value) for key, value in (pair.split("=") for pair in pairs)}
            model = classifier(name, self._data)
            if method == "auto+reference":
                options["reference"] = reference(name, self._data)
            try:
                self._adapters[name] = staysharp.adapt(
                    model.module,
                    method.removesuffix("+reference"),
                    source_data=None if method.startswith("auto") else source_batches(name, self._data),
                    normalization=(model.preprocessing.mean, model.preprocessing.std),
                    **options,
                )
            except staysharp.errors.ModelError as refusal:
                print(f"{self.method} refuses {name}, which stays frozen: {refusal}", file=sys.stderr)
                self._adapters[name] = staysharp.adapt(model.module, "source")
        return self._adapters[name]
