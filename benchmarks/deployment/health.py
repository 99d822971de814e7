"""Print how far `health()` lies from the truth beside ATC and COT, and how often its intervals cover it.

cd benchmarks && python -m deployment.health --half tune --data DATA
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment, minimize_scalar

import staysharp
from deployment.cells import HALVES
from deployment.scoring import classifier, reference, source_batches
from staysharp.monitor.logbook import WINDOW


class Rivals:
    """ATC (Garg et al., 2022) and COT (Lu et al., 2023), fitted to the reference's images."""

    def __init__(self, frozen, batches):
        logits = torch.cat([frozen(images) for images, _ in batches]).cpu()
        self.labels = torch.cat([labels for _, labels in batches])
        loss = torch.nn.functional.cross_entropy
        fit = minimize_scalar(
            lambda t: loss(logits / t, self.labels).item(), bounds=(0.5, 10), method="bounded"
        )
        self.temperature, error = fit.x, (logits.argmax(1) != self.labels).float().mean()
        self.threshold = logits.softmax(1).amax(1).quantile(error)

    def __call__(self, logits):
        atc = (logits.softmax(1).amax(1) >= self.threshold).float().mean()
        targets = self.labels.sort().values[torch.arange(len(logits)) * len(self.labels) // len(logits)]
        worth = (logits / self.temperature).softmax(1)[:, targets].numpy()
        return float(atc), worth[linear_sum_assignment(worth, maximize=True)].mean()


def measure(cell, data):
    """Errors at the stream's end: of the two estimates, ATC and COT; then whether the two intervals cover."""
    model = classifier(cell.model, data)
    images, labels = cell.frames(data, model, 0)
    options = {"normalization": (model.preprocessing.mean, model.preprocessing.std)}
    adapter = staysharp.adapt(model.module, reference=reference(cell.model, data), **options)
    frozen, outputs, fresh = staysharp.adapt(model.module, "source", **options), [], []
    for batch in images.split(cell.batch_size):
        outputs.append(adapter(model.preprocessing.normalize(batch)))
        fresh += [row not in adapter.last_step.skipped for row in range(len(batch))]
    rows, health = torch.tensor(fresh).nonzero()[-WINDOW:, 0], adapter.health()
    logits = torch.cat(outputs).cpu()[rows]
    before = torch.cat([frozen(model.preprocessing.normalize(batch)) for batch in images[rows].split(64)])
    truths = [float((each.argmax(1).cpu() == labels[rows]).float().mean()) for each in (logits, before)]
    pairs = list(zip((health.accuracy, health.frozen_accuracy), truths, strict=True))
    rivals = Rivals(frozen, source_batches(cell.model, data))(logits)
    errors = [estimate - truth for estimate, truth in pairs] + [each - truths[0] for each in rivals]
    return 100 * np.array(errors + [each.low <= truth <= each.high for each, truth in pairs]), health


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--half", choices=HALVES, default="tune")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=[""], help="cells with any of these in family or name")
    arguments = parser.parse_args()
    staysharp.tune_process()
    families = {"all cells": []}
    print("  health  frozen     ATC     COT  covers  covers")
    for cell in HALVES[arguments.half]:
        if any(word in f"{cell.family} {cell.name}" for word in arguments.only):
            figures, health = measure(cell, arguments.data)
            kinds = " ".join(dict.fromkeys(alert.kind for alert in health.alerts))
            print(*(f"{figure:7.1f}" for figure in figures), f" {cell.name} [{kinds}]", flush=True)
            for family in (cell.family, "all cells"):
                families.setdefault(family, []).append(abs(figures))
    print()
    for family, figures in families.items():
        print(*(f"{figure:7.1f}" for figure in np.mean(figures, 0)), f" {family}: mean of {len(figures)}")


if __name__ == "__main__":
    main()
