"""Print what 50 labels add to the balanced accuracy of the default, without and with a reference.

They are drawn from a stream's first 256 images, and the rest is scored. On clean streams five of them are wrong.

cd benchmarks && python -m deployment.labels --half tune --data DATA
"""

import argparse
import copy
from pathlib import Path

import numpy as np
import torch

import staysharp
from deployment.cells import HALVES
from deployment.scoring import classifier, reference
from staysharp.class_metrics import Confusion, balanced_accuracy

FIRST, LABELS, SCORED = 256, 50, 512


def score(adapter, images, labels):
    confusion = Confusion()
    confusion.add(labels, torch.cat([adapter(batch).argmax(1) for batch in images.split(64)]).cpu())
    return balanced_accuracy(confusion.classes().values())


def added(cell, data, with_reference, draws):
    model, generator = classifier(cell.model, data), torch.Generator().manual_seed(0)
    images, labels = (each[: FIRST + SCORED] for each in cell.frames(data, model, 0))
    images, known = (
        model.preprocessing.normalize(images),
        reference(cell.model, data) if with_reference else None,
    )
    adapter, scores = staysharp.adapt(model.module, reference=known), []
    score(adapter, images[:FIRST], labels[:FIRST])
    for _ in range(draws):
        taught, rows = copy.deepcopy(adapter), torch.randperm(FIRST, generator=generator)[:LABELS]
        given, classes = labels[rows], adapter.last_step.probabilities.shape[1]
        if cell.family == "clean":
            given[:5] = (given[:5] + torch.randint(1, classes, (5,), generator=generator)) % classes
        taught.learn(images[rows], given)
        scores.append(score(taught, images[FIRST:], labels[FIRST:]))
    return np.mean(scores) - score(adapter, images[FIRST:], labels[FIRST:])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--half", choices=HALVES, default="tune")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--families", nargs="+", default=["natural", "clean"])
    parser.add_argument("--only", nargs="+", default=[""], help="cells with any of these in their name")
    parser.add_argument("--draws", type=int, default=1, help="how many sets of labels to average over")
    arguments = parser.parse_args()
    staysharp.tune_process()
    for family in arguments.families:
        gains = []
        cells = [cell for cell in HALVES[arguments.half] if cell.family == family and cell.batch_size > 1]
        for cell in (cell for cell in cells if any(word in cell.name for word in arguments.only)):
            gains.append([added(cell, arguments.data, known, arguments.draws) for known in (False, True)])
            print(*(f"{gain:+6.1f}" for gain in gains[-1]), f" {cell.name}", flush=True)
        for name, figures in [("mean", np.mean(gains, 0)), ("worst", np.min(gains, 0))] if gains else ():
            print(*(f"{gain:+6.1f}" for gain in figures), f" {family}: {name}")


if __name__ == "__main__":
    main()
