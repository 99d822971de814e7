"""Repeat audits of the default method's real answers, and print their intervals' width and coverage.

cd benchmarks && python audit.py --data DATA [--half tune] [--models cifar10-resnet20 cifar100-resnet32]

The suite's shifts are severe, so its cells of one corruption also run at severities 1 to 3.
Widths are relative to 2 · 1.645 standard errors of the plain mean of as many random labels.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from deployment.cells import HALVES
from deployment.scoring import classifier, reference

import staysharp
from staysharp.apps.audit.design import Answers, draw
from staysharp.apps.audit.findings import findings

BANDS = (0.1, 0.2, 0.3, 0.5, 1)


def cells_of(half, models):
    """Without those of tiny batches, which are slow and repeat other cells' streams."""
    cells = [cell for cell in HALVES[half] if cell.model in (models or [cell.model]) and cell.batch_size >= 8]
    return cells + [
        replace(cell, images=1024, options=cell.options | {"severity": severity})
        for cell in cells
        if cell.family == "corruptions"
        for severity in (1, 2, 3)
    ]


def answers_to(cell, data):
    model = classifier(cell.model, data)
    images, labels = cell.frames(data, model, 0)
    levels = model.preprocessing.mean, model.preprocessing.std
    adapter = staysharp.adapt(model.module, reference=reference(cell.model, data), normalization=levels)
    columns = []
    for each in (adapter, staysharp.adapt(model.module, "source")):
        batches = images.split(cell.batch_size)
        best = torch.cat([each(model.preprocessing.normalize(x)) for x in batches]).softmax(1).max(1)
        columns += [best.indices.numpy(), best.values.numpy()]
    return Answers(*columns), labels.numpy()


def simulate(answers, labels, count, repeats):
    """Each measure's values. Each audit is also scored with only its first half labelled."""
    right, random, seen = answers.adapted == labels, np.random.default_rng(0), defaultdict(list)
    truths = {"gain": right.astype(int) - (answers.frozen == labels), "accuracy": right}
    for repeat in range(repeats):
        design = draw(answers, len(labels), count, random)
        given = [labels[pick.place] for pick in design.picks]
        found = findings(design, given, by_class=repeat % 10 == 0)
        half = findings(design, given[: count // 2] + [None] * (count - count // 2), by_class=False)
        for name, values in truths.items():
            plain = 2 * 1.645 * values.std(ddof=1) * np.sqrt(1 / count - 1 / len(values))
            estimate = getattr(found, name)
            seen[f"{name} width"] += [(estimate.high - estimate.low) / plain] if plain else []
            seen[f"{name} covered"].append(covers(estimate, values.mean()))
            seen["half covered"].append(covers(getattr(half, name), values.mean()))
        seen["recall covered"] += [
            covers(each.adapted, right[labels == label].mean()) for label, each in found.recalls.items()
        ]
    return {name: np.mean(values) if values else np.nan for name, values in sorted(seen.items())}


def covers(estimate, truth):
    return estimate is None or estimate.low - 1e-6 <= truth <= estimate.high + 1e-6


def show(runs, count, repeats):
    bands = defaultdict(list)
    for answers, labels in runs:
        if changed := np.mean(answers.adapted != answers.frozen):
            figures = simulate(answers, labels, count, repeats)
            bands[f"to {next(top for top in BANDS if changed <= top):4.0%}"].append(figures)
            bands["whole"].append(figures)
    print("changed  runs", *(f"{name:>17}" for name in bands["whole"][0]), " gain width at most 0.5")
    for band, rows in sorted(bands.items()):
        means = np.nanmean([list(row.values()) for row in rows], 0)
        met = sum(row["gain width"] <= 0.5 for row in rows)
        print(f"{band:7} {len(rows):5}", *(f"{mean:17.2f}" for mean in means), f"{met:5} runs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--half", choices=HALVES, default="tune")
    parser.add_argument("--models", nargs="+", help="only the cells of these")
    parser.add_argument("--labels", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=100)
    given = parser.parse_args()
    staysharp.tune_process()
    cells = cells_of(given.half, given.models)
    show((answers_to(cell, given.data) for cell in cells), given.labels, given.repeats)
