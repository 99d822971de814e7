"""`--labels`: what the labels say, and an adapter that learns from them."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch

from staysharp.apps import wording
from staysharp.apps.audit.findings import Recall, findings
from staysharp.apps.audit.past import PastRun
from staysharp.apps.audit.sheet import Filled
from staysharp.apps.run.destinations import locked, require_writable
from staysharp.zoo import Classifier

LESSON = 256


def lines(filled: Filled, classifier: Classifier) -> Iterator[tuple[str, str]]:
    design, count = filled.sample.design, sum(label is not None for label in filled.labels)
    found = findings(design, filled.labels)
    unclear = f"; {filled.unclear} unclear, and left out" if filled.unclear else ""
    yield (
        "Labels",
        f"{count} of {len(design.picks)} picked rows{unclear}. Ranges are 90% intervals for the whole run",
    )
    if found.accuracy is None or found.frozen_accuracy is None:
        yield "Accuracy", "unknown until both changed and unchanged answers have labels. Go on from the top"
    else:
        yield "Accuracy", wording.percent(found.accuracy)
        yield "Frozen", wording.percent(found.frozen_accuracy)
    if found.gain is not None:
        yield "Gain", wording.points(found.gain)
    yield from (("Recall", line) for line in _recalls(found.recalls, classifier))
    if found.gain is not None:
        yield "Verdict", wording.verdict(found.gain, f"going by {count} label{'s' * (count != 1)}") + "."


def teach(run: PastRun, filled: Filled, state: Path) -> Iterator[tuple[str, str]]:
    """A new state file begins with the run's options. An existing one keeps the progress that it holds."""
    require_writable(state, overwrite=True, option="--state")
    labels = zip(filled.sample.design.picks, filled.labels, strict=True)
    known = {pick.place: label for pick, label in labels if label is not None}
    with locked(state):
        with run.at_home():
            adapter = run.settings.adapter(run.classifier)
        existed = state.exists()
        metadata = adapter.load(state) if existed else {}
        frames = ((place, run.loaded(frame)) for place, frame in run.pictures(known))
        while batch := dict(islice(frames, LESSON)):
            adapter.learn(run.batch(batch.values()), torch.tensor([known[place] for place in batch]))
        adapter.save(state, metadata)
    yield (
        "State",
        f"{state}{'' if existed else ' (new)'} has the labels. Runs with --state {state} go on from it",
    )
    if adapter.health().fallen_back:
        yield "Note", "The labels show that adapting does harm, so the frozen model answers from now on."


def _recalls(recalls: dict[int, Recall], classifier: Classifier) -> Iterator[str]:
    """The classes that are most surely weak come first."""
    ranked = sorted(recalls.items(), key=lambda item: item[1].adapted.high)
    for index, (count, adapted, frozen) in ranked:
        name, basis = wording.class_name(index, classifier.class_names), f"{count} label{'s' * (count != 1)}"
        yield f"{name}: {wording.percent(adapted)}, frozen {wording.percent(frozen)}, from {basis}"
    if 0 < len(ranked) < classifier.class_count:
        yield f"unknown for {classifier.class_count - len(ranked):,} of the classes, which no label names"
