"""What each rule of the default recipe is worth: the change in balanced accuracy without it, on tuning cells.

cd benchmarks && python -m deployment.ablation --data DATA
"""

import argparse
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import staysharp
from deployment.cells import C10, C100, HALVES, cell
from deployment.scoring import Scores
from staysharp.domains.bank import Domain
from staysharp.domains.judge import Evidence

EXTRA = "speckle_noise+gaussian_blur+spatter+saturate"
VERDICT, RESTORED = Evidence.verdict, Domain.restored


def tuning(*names):
    """For each name, the first cell of the tuning half whose family and name hold all of its words."""
    labelled = {f"{each.family} {each.name}": each for each in HALVES["tune"]}
    return [next(c for text, c in labelled.items() if all(w in text for w in name.split())) for name in names]


def constant(path, value):
    return patch(f"staysharp.{path}", value)


def verdict(change):
    return patch.object(Evidence, "verdict", change)


def no_collapse_test(evidence, gap, **options):
    """Fixes the effect of spreading where it leaves a plain threshold on the label shift."""
    moments = evidence.moments.copy()
    moments[:, 2] = -0.25, 1 + 0.25**2
    return VERDICT(replace(evidence, moments=moments), gap, **options)


def fully_restored(domain, share, start=None):
    """With the same budget."""
    return replace(RESTORED(domain, 1, start), novelty=share)


def no_early_candidate(evidence, gap, **options):
    found = VERDICT(evidence, gap, **options)
    return found._replace(choice="frozen") if found.choice == "early" else found


LAPS = [cell("", C100, EXTRA, 1024, kind="recurring", laps=2)]
LEARNING = [cell("", C10, EXTRA, 2048), *tuning("transformers convnext speckle")]
SKEWED = tuning("one:frog speckle", "one:truck", "few mobilenet")
RULES = {
    # By rule: the options or the patch that remove it, and the cells where it acts.
    "The judge": (",gate=false", None, tuning("clean one:frog", "clean mobilenet tail", "one:frog speckle")),
    "The least gap": (
        "",
        constant("domains.judge.LEAST_GAP", 1e-9),
        tuning("clean resnet18-tuned", "clean usps", "clean frogs"),
    ),
    "The label shift test": ("", constant("domains.judge.LABEL_SHIFT", 1e9), SKEWED),
    "The collapse test": ("", verdict(no_collapse_test), tuning("natural mobilenet", "natural convnext")),
    "Early alignment": ("", verdict(no_early_candidate), tuning("one:truck", "rare frogs darkness")),
    "Targets by class mix": (
        "",
        constant("monitor.reference.LEAST_EFFECTIVE", 1e9),
        tuning("tail speckle", "tail:0.6 blur"),
    ),
    "Holding while the mix changes": (
        "",
        constant("domains.bank.Domain.mix_changed", lambda _: False),
        tuning("mix_every=512"),
    ),
    "Partial strength": (
        "",
        constant("model.measuring.PARTIAL", 1.0),
        tuning("transformers convnext speckle", "transformers imagenet-vit"),
    ),
    "Shift detection": (
        "",
        constant("domains.detection.NOISE_MULTIPLE", 1e9),
        tuning("changing shift cifar10", "drift frogs"),
    ),
    "The balanced restore": (
        "",
        patch.object(Domain, "restored", fully_restored),
        [cell("", C10, "speckle_noise+gaussian_blur", 256, kind="gradual"), *tuning("drift frogs")],
    ),
    "Replacing an outdated correction": (
        "",
        constant("domains.review.OUTDATED", 1e9),
        tuning("darkness fade_out=512 batch=4"),
    ),
    "Recall": (",domains=0", None, LAPS),
    "The start from earlier domains": ("", constant("domains.bank.COMMON_SHARE", 0), LAPS),
    "Lanes": (",lanes=1", None, tuning("mixed cifar100", "mixed cifar10-")),
    "Thinning video": (
        "",
        constant("domains.signatures.SAME_SCENE", 0),
        [cell("", model, "gaussian_blur", 4096, dwell=32, pan=0.5) for model in (C10, C100)],
    ),
    "Updates": (",budget=0", None, LEARNING),
    "The alignment loss": (",alignment=0", None, LEARNING),
    "The nuclear loss": (",clarity=0", None, LEARNING),
    "First filters": ("", constant("methods.auto.basis.FILTER_GAIN", 0), LEARNING[:1]),
    "The limit on a step": ("", constant("methods.auto.learner.LARGEST_FALL", 1e9), LEARNING),
    "Shrinking what is learned": ("", constant("methods.auto.learner.RETAINED", 1), LEARNING),
}
WITHOUT_A_REFERENCE = {
    "Padded crops": (",views=false", None, tuning("corruptions cifar10- speckle", "corruptions cifar100")),
    "A stand-in from the stream": (
        "",
        constant("domains.judge.LEAST_GAP", 1e9),
        tuning("changing shift vit"),
    ),
    "Learning when in doubt": (
        "",
        constant("domains.review.DOUBTFUL_MARGIN", 0),
        tuning("transformers imagenet-vit", "transformers imagenet-convnext"),
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    staysharp.tune_process()
    for method, rules in [("auto+reference", RULES), ("auto", WITHOUT_A_REFERENCE)]:
        with tempfile.TemporaryDirectory() as folder:
            whole = Scores(method, Path(folder), data)
            for name, (options, change, cells) in rules.items():
                before = [whole.accuracy(each, 0) for each in cells]
                with change or nullcontext():
                    changed = Scores(method + options, Path(folder) / name, data)
                    gaps = [
                        changed.accuracy(each, 0) - level for each, level in zip(cells, before, strict=True)
                    ]
                by_cell = ", ".join(f"{each.model} {gap:+.1f}" for each, gap in zip(cells, gaps, strict=True))
                print(f"{name:32}{fmean(gaps):+6.1f}  ({by_cell})", flush=True)


if __name__ == "__main__":
    main()
