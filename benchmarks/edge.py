"""How much of the default's gain an exported folder keeps, and whether it returns to the frozen model's answers.

    cd benchmarks && python edge.py --data DATA --half tune

The default's gain comes from the deployment suite's kept scores. The folder's is over its own frozen answers, since
the precision differs, and a model that was trained again may too.
"""

import argparse
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch
from deployment.cells import C10, HALVES, cell
from deployment.models import MODELS
from deployment.scoring import Scores, classifier, reference

from staysharp import edge
from staysharp.apps.export import export
from staysharp.class_metrics import Confusion, balanced_accuracy

FAMILIES = ("corruptions", "transformers")
METHODS = ("auto", "auto+reference")
RETURNS = [(C10, "speckle_noise", 5), (C10, "gaussian_blur", 5), ("pacs-resnet18-tuned", "speckle_noise", 3)]
STRETCH = 512


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--half", choices=HALVES, default="tune")
    parser.add_argument("--scores", type=Path, default=Path(__file__).parent / "measured/deployment")
    parser.add_argument(
        "--only", nargs="+", default=[""], help='cells with any of these in their name, or "return"'
    )
    arguments = parser.parse_args()
    data, kept = arguments.data, {name: Scores(name, arguments.scores, None) for name in ("source", *METHODS)}

    @cache
    def folder(name, method):
        path, given = Path(scratch) / f"{name}-{method}", reference(name, data) if "+" in method else None
        if given is None and MODELS[name].family != "batchnorm":
            return None
        export(classifier(name, data), path, given)
        return path

    def load(name, method):
        return folder(name, method) and edge.load(folder(name, method), threads=torch.get_num_threads())

    def chosen(text):
        return any(word in text for word in arguments.only)

    with tempfile.TemporaryDirectory() as scratch:
        cells = [c for c in HALVES[arguments.half] if c.family in FAMILIES and chosen(f"{c.family} {c.name}")]
        show_gains(cells, kept, load, data)
        show_returns([each for each in RETURNS if chosen(f"return {each[0]}")], load, data)


def answers(predict, images, batch_size):
    return np.concatenate([predict(batch.numpy()).argmax(1) for batch in images.split(batch_size)])


def accuracy(predict, images, labels, batch_size):
    confusion = Confusion()
    confusion.add(labels, torch.from_numpy(answers(predict, images, batch_size)))
    return balanced_accuracy(confusion.classes().values())


def show_gains(cells, kept, load, data):
    """A model that cannot be exported without a reference gains nothing."""
    print("Frozen balanced accuracy: kept, folder. Gain: default, folder; then both with a reference")
    gains = {}
    for each in cells:
        images, labels = each.frames(data, classifier(each.model, data), 0)
        source, gains[each.name] = kept["source"].accuracy(each, 0), []
        frozen = accuracy(load(each.model, METHODS[1]).frozen, images, labels, 64)
        for method in METHODS:
            adapter = load(each.model, method)
            own = accuracy(adapter, images, labels, each.batch_size) if adapter else frozen
            gains[each.name] += [kept[method].accuracy(each, 0) - source, own - frozen]
        figures = (f"{gain:+7.1f}" for gain in gains[each.name])
        print(f"{source:5.1f} {frozen:5.1f}", *figures, each.name, flush=True)
    for family in FAMILIES:
        if rows := [gains[each.name] for each in cells if each.family == family]:
            means = np.mean(rows, 0)
            pairs = means.reshape(2, 2)
            shares = " and ".join(f"{own / default:.0%}" if default > 0 else "-" for default, own in pairs)
            print(" " * 11, *(f"{mean:+7.1f}" for mean in means), f"{family}: keeps {shares}")


def show_returns(returns, load, data):
    for name, shift, severity in returns:
        print(f"{name}, {STRETCH} images each of clean, {shift}, clean: answers that differ from the frozen")
        stream = cell(
            "return", name, f"clean+{shift}+clean", STRETCH, class_mix="balanced", severity=severity
        )
        images = stream.frames(data, classifier(name, data), 0)[0]
        frozen = answers(load(name, METHODS[0]).frozen, images, 64)
        for method, batch_size in [(METHODS[0], 1), (METHODS[0], 64), (METHODS[1], 16)]:
            differs = (answers(load(name, method), images, batch_size) != frozen).reshape(3, STRETCH)
            last = differs[2].nonzero()[0].max(initial=-1) + 1
            print(
                differs.sum(1),
                f"none after image {last}: {method} batch={batch_size}",
                flush=True,
            )


if __name__ == "__main__":
    main()
