"""Making a reference, in one pass over clean images."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from staysharp.domains import BLOCK, judge
from staysharp.domains.alignment import Statistics
from staysharp.errors import InputError
from staysharp.model.corrections import affine
from staysharp.model.measuring import measure, strengths
from staysharp.model.network import Inputs, Network, Pass
from staysharp.monitor.alerts import Baseline, stretches
from staysharp.monitor.degrading import DEGRADATIONS
from staysharp.monitor.estimates import Confidence
from staysharp.monitor.reference import Reference
from staysharp.parts import held
from staysharp.parts.source import SourceData

LEAST_IMAGES, MOST_IMAGES = 32, 10_000
MOST_CLASSES = 128
"""Beyond this, a reference has too few images of each class to describe it."""
PIECE = 32
KEPT_IMAGES, KEPT_BYTES = 8 * BLOCK, 100_000_000
"""How many images are kept at random, to be degraded."""


def calibrated(source: SourceData) -> Reference:
    """An image without a label counts for the class that the model predicts."""
    network = source.network
    counts = sums = None
    labelled, signatures, answers, sample = True, [], [], _Sample()
    for step, labels in source.steps(MOST_IMAGES):
        if counts is None:
            counts = torch.zeros(step.classes if network.task.whole_images else 1, dtype=torch.int64)
            groups = len(counts) if len(counts) <= MOST_CLASSES else 1
            sums = torch.zeros(groups, 2, sum(network.corrections.widths), dtype=torch.float64)
        assert sums is not None
        labelled &= labels is not None
        for at in range(0, len(step.inputs), PIECE):
            result, moments = by_image(network, step.inputs[at : at + PIECE])
            classes = (result.logits.argmax(1) if labels is None else labels[at : at + PIECE]).cpu()
            classes = classes if network.task.whole_images else torch.zeros(len(classes), dtype=torch.int64)
            counts += classes.bincount(minlength=len(counts))
            sums.index_add_(0, classes % len(sums), moments)
            answers.append(classes.numpy())
            if labelled and step.images.ndim == 4:
                sample.offer(step.inputs[at : at + PIECE], result, classes)
        signatures.append(step.glance.signatures)
    images = 0 if counts is None else int(counts.sum())
    if counts is None or sums is None or images < LEAST_IMAGES:
        raise InputError(
            f"A reference needs at least {LEAST_IMAGES} clean images, and is best with 200 to 2,000, not {images}."
        )
    if not sums.isfinite().all():
        raise InputError(
            "The model's activations overflow on the clean images. Check how they are normalized."
        )
    pooled = sums.sum(0) / images
    by_class = (
        (sums / counts[:, None, None]).where(counts[:, None, None] > 0, pooled) if len(sums) > 1 else sums[:0]
    )
    points = dict(zip(network.corrections.paths, network.corrections.widths, strict=True))
    mean, variance, class_means, class_variances = [
        values.float().numpy()
        for first, second in (pooled.unbind(-2), by_class.unbind(-2))
        for values in (first, (second - first**2).clamp(min=0))
    ]
    baseline = Baseline.of(
        np.vstack(signatures), np.concatenate(answers) if network.task.whole_images else stretches(images)
    )
    reference = Reference(
        network.fingerprint, points, labelled, counts.numpy(), mean, variance, class_means, class_variances
    )
    reference = replace(reference, signatures=baseline.spread, limit=baseline.limit, task=network.task.name)
    return (
        sample.with_confidence(network, reference, step.inputs) if labelled and sample.entries else reference
    )


class _Sample:
    """A seeded random choice of labelled images, each with its logits and features."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self.entries: list[tuple[float, held.Held, int, Tensor, Tensor]] = []

    def offer(self, inputs: Inputs, result: Pass, labels: Tensor) -> None:
        most = min(KEPT_IMAGES, max(LEAST_IMAGES, KEPT_BYTES // held.image_bytes(inputs.images)))
        for row, key in enumerate(torch.rand(len(inputs), generator=self._generator).tolist()):
            [image] = held.kept([held.lend(inputs[row : row + 1])], 1)
            self.entries.append(
                (key, image, int(labels[row]), result.logits[row].clone(), result.features[row].clone())
            )
        self.entries = sorted(self.entries, key=lambda entry: entry[0])[:most]

    def with_confidence(self, network: Network, reference: Reference, present: Inputs) -> Reference:
        """The temperature is fitted to four clean blocks, and an aligned one under each degradation."""
        _, images, labels, *rows = zip(*(e for e in self.entries if held.fits(e[1], present)), strict=True)
        clean, features = (torch.stack(each).cpu().double().numpy() for each in rows)
        source, size = network.weights.source, min(BLOCK, len(images))
        target = Statistics(
            *(torch.as_tensor(each).to(source) for each in (reference.mean, reference.variance))
        )
        places = np.arange(size * (len(DEGRADATIONS) + 4)) % len(images)
        logits = clean[places]
        for number, (degrade, strength) in enumerate(DEGRADATIONS):
            block = slice(number * size, (number + 1) * size)
            inputs = held.recall([images[place] for place in places[block]], present)
            inputs = inputs.showing(degrade(inputs.images.to(source), strength, self._generator))
            logits[block] = measure(network, inputs, target, strengths(network)).result.logits.cpu().numpy()
        logits, centre = np.nan_to_num(logits), features.mean(0)
        accuracy = ((logits.argmax(1) == np.array(labels)[places]).sum() + 1) / (len(places) + 2)
        confidence = Confidence(
            judge.temperature_for(logits, accuracy),
            float(judge.margin(clean).mean()) + 1e-9,
            float(np.linalg.norm(features - centre, axis=1).mean()) + 1e-9,
        )
        return replace(reference, features=centre.astype(np.float32), confidence=confidence)


def by_image(network: Network, inputs: Inputs) -> tuple[Pass, Tensor]:
    """The frozen model's pass, and each image's mean and mean square in each channel, as images × 2 × channels."""
    corrections = network.corrections
    scale, shift, _ = corrections.split(corrections.source)
    moments = torch.zeros(len(inputs), 2, len(scale), dtype=torch.float64)

    def note(index: int, x: Tensor) -> Tensor:
        span, groups = (
            corrections.spans[index],
            1 if len(x) % len(inputs) else len(inputs),
        )  # it may see no image
        values = x.movedim(1, -1).reshape(groups, -1, x.shape[1]).float()
        mean = values.mean(1, keepdim=True)
        mean, variance = torch.stack([mean[:, 0], (values - mean).square_().mean(1)]).cpu().double()
        moments[:, 0, span], moments[:, 1, span] = mean, variance + mean**2
        return affine(x, scale[span], shift[span])

    return network.run(inputs, at_points=note), moments
