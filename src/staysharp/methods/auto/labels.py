"""What labels do for a domain: they choose between its candidates, and teach its head."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from staysharp.domains import BLOCK
from staysharp.domains.bank import Domain
from staysharp.domains.judge import Choice, Verdict
from staysharp.model.network import Inputs
from staysharp.parts import held, refit
from staysharp.parts.step import Step

LEAST_LABELS, MOST_LABELS, MOST_BYTES = 8, 4 * BLOCK, 48_000_000
OVERRULING, CLEAR = 1.3, 2.5
"""Leads, in standard errors."""


def with_labels(domain: Domain, inputs: Inputs, labels: list[int]) -> Domain:
    most = min(MOST_LABELS, max(BLOCK, MOST_BYTES // held.image_bytes(inputs.images)))
    if not all(held.fits(each, inputs) for each in domain.labelled):
        domain = replace(domain, labelled=(), labels=())
    images = held.kept((*domain.labelled, held.lend(inputs[-most:])), most)
    return replace(
        domain,
        labelled=images,
        labels=(*domain.labels, *labels)[-most:],
        untaught=domain.untaught + len(labels),
    )


def labelled(step: Step, domain: Domain) -> tuple[Inputs, Tensor] | None:
    if len(domain.labels) < LEAST_LABELS or not all(held.fits(each, step.inputs) for each in domain.labelled):
        return None
    return held.recall(domain.labelled, step.inputs), torch.tensor(domain.labels, device=step.network.device)


def overruled(
    step: Step, domain: Domain, verdict: Verdict, corrections: Mapping[Choice, Tensor | None]
) -> Verdict:
    """The candidate that is right more often than the judge's choice, by a lead of `OVERRULING`."""
    if (known := labelled(step, domain)) is None:
        return verdict
    inputs, labels = known[0][-2 * BLOCK :], known[1][-2 * BLOCK :]
    right = {
        name: step.network.run(inputs, each).logits.argmax(1) == labels for name, each in corrections.items()
    }
    leads = {name: _lead(each, right[verdict.choice], labels) for name, each in right.items()}
    best = max(leads, key=leads.__getitem__)
    return Verdict(best, settled=True) if leads[best] > OVERRULING else verdict


def refitted(step: Step, domain: Domain) -> tuple[Domain, Tensor | None]:
    """The domain with a refit head if that leads, and its logits for the labelled images, each left out in turn.

    Wrong labels look like mistakes of the model, so the lead must be `CLEAR`, unless the share a of labels that the
    model agrees with is low: it is times (a − 0.68)/0.15 for a corrected domain and (a − 0.45)/0.15 for a frozen one,
    from −0.6 to 1.
    """
    if (known := labelled(step, domain)) is None:
        return domain, None
    (inputs, labels), domain = known, replace(domain, refit=None, refit_at=domain.measured, untaught=0)
    result = step.network.run(inputs, domain.deployed(step.network.weights.source))
    if not (result.logits.isfinite().all() and result.features.isfinite().all()):
        return domain, None
    head, left_out = refit.fit(result.logits, result.features, labels)
    before, after = (logits.argmax(1) == labels for logits in (result.logits, left_out))
    agreement = float(before.float().mean()) - (0.45 if domain.choice == "frozen" else 0.68)
    needed = CLEAR * min(1, max(-0.6, agreement / 0.15))
    return (
        (replace(domain, refit=head), left_out) if _lead(after, before, labels) > needed else (domain, None)
    )


def _lead(right: Tensor, rival: Tensor, labels: Tensor) -> float:
    """Σd / √(Σd² + 1), where d is ±1 if only one of the two is right, and more for a rare class."""
    differences = (right.float() - rival.float()) / refit.commonness(labels).sqrt()
    return float(differences.sum()) / math.sqrt(float(differences @ differences) + 1)
