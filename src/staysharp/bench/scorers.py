"""From a batch's output to what is kept of it, and from all that to a run's scores."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

from torch import Tensor

from staysharp.bench.assembly import class_names
from staysharp.bench.metrics import Tally, top_classes
from staysharp.bench.predictions import confusion, read_predictions
from staysharp.bench.results import EVIDENCE, PREDICTIONS, Measured, Run, Score, TraceWriter
from staysharp.errors import InputError, ModelError
from staysharp.streams import Batch, Stream
from staysharp.zoo import Classifier


@dataclass
class Scorer:
    """For one class for each image."""

    file: ClassVar[str] = PREDICTIONS

    classifier: Classifier
    stream: Stream
    folder: Path

    def add(self, output: Any, probabilities: Tensor, batch: Batch, tally: Tally, trace: TraceWriter) -> int:
        """Return how many images were right."""
        predictions = top_classes(probabilities.cpu(), batch.labels)
        trace.append_predictions(predictions)
        return tally.add(predictions, _domains(batch))

    def completed(self, run: Run, trace: TraceWriter) -> Run:
        if not trace.keeps_predictions:
            return run
        names = class_names(self.classifier, self.stream)
        predictions = read_predictions(self.folder / self.file, len(names), run.score.images)
        return replace(run, class_names=names, classes=confusion(predictions).classes())


class FindingScorer(Scorer):
    """For labels, masks and boxes. Each domain is scored as a whole, and the run gets the mean over them."""

    file = EVIDENCE

    def add(self, output: Any, probabilities: Tensor, batch: Batch, tally: Tally, trace: TraceWriter) -> int:
        assert self.stream.truth is not None
        findings = self.classifier.findings()
        each = zip(findings.of(output, probabilities), batch.labels.tolist(), _domains(batch), strict=True)
        for found, number, domain in each:
            if found is None:
                raise ModelError(
                    f"The output for an image of {domain} is not finite, so it cannot be scored."
                )
            trace.append_evidence(domain, findings.evidence(found, *self.stream.truth(number)))
            tally.counts.setdefault(domain, [0, 0])[0] += 1
        return 0

    def completed(self, run: Run, trace: TraceWriter) -> Run:
        findings, domains = self.classifier.findings(), dict[str, Score]()
        for domain, score in run.domains.items():
            if not (metrics := findings.scores(self._evidence(domain))):
                raise InputError(f"The labels hold nothing to find in the images of {domain}.")
            domains[domain] = Measured(score.images, 0, metrics)
        means = {name: fmean(each.figures[name] for each in domains.values()) for name in findings.metrics}
        return replace(
            run, score=Measured(run.score.images, 0, means), domains=domains, calibration_error=None
        )

    def _evidence(self, domain: str) -> Iterator[Any]:
        opening = f"[{json.dumps(domain)},"
        with (self.folder / self.file).open(encoding="utf-8") as lines:
            yield from (json.loads(line)[1] for line in lines if line.startswith(opening))


def _domains(batch: Batch) -> list[str]:
    return batch.sample_domains or [batch.domain] * len(batch.labels)
