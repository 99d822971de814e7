"""Teaching the head from a few labels: kernel ridge regression of what its probabilities get wrong."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from staysharp.records import record

RIDGE, KEPT, SOFTENING = 0.15, 0.6, 0.7


@record("refit")
@dataclass(frozen=True)
class Refit:
    """s = 0.6·p + Σ_i α_i·exp(cos(z − m, z_i − m) − 1), for the features z, and the softened probabilities p."""

    centre: Tensor
    directions: Tensor
    coefficients: Tensor
    temperature: float
    covered: Tensor
    """The classes with 3 labels, or a fifth of the answers to the labelled images. Any other answer stays, since a
    rare class would be learned away."""

    def __call__(self, logits: Tensor, features: Tensor) -> Tensor:
        prior = (logits / self.temperature).softmax(1)
        kernel = _kernel(functional.normalize(features - self.centre), self.directions)
        refitted = _as_logits(KEPT * prior + kernel @ self.coefficients, prior)
        return refitted.where(self.covered[logits.argmax(1), None], logits)


def fit(logits: Tensor, features: Tensor, labels: Tensor) -> tuple[Refit, Tensor]:
    """The refit, and its logits for each image had its label been left out. Each class counts equally."""
    centre, temperature = features.mean(0), SOFTENING * float(logits.std(1).mean()) + 1e-6
    directions, prior = functional.normalize(features - centre), (logits / temperature).softmax(1)
    truth = functional.one_hot(labels, logits.shape[1]).to(logits)
    inverse = torch.linalg.inv(_kernel(directions, directions) + RIDGE * commonness(labels).to(logits).diag())
    coefficients = inverse @ (truth - KEPT * prior)
    answers, classes = logits.argmax(1), logits.shape[1]
    covered = (labels.bincount(minlength=classes) >= 3) | (
        5 * answers.bincount(minlength=classes) >= len(labels)
    )
    left_out = _as_logits(truth - coefficients / inverse.diag()[:, None], prior).where(
        covered[answers, None], logits
    )
    return Refit(centre, directions, coefficients, temperature, covered), left_out


def commonness(labels: Tensor) -> Tensor:
    """For each label, the count of its class, scaled to a mean of 1."""
    counts = labels.bincount()[labels].float()
    return counts / counts.mean()


def _kernel(first: Tensor, second: Tensor) -> Tensor:
    return (first @ second.T - 1).exp()


def _as_logits(scores: Tensor, prior: Tensor) -> Tensor:
    return 2 * (scores.relu() + 0.05 * prior + 1e-12).log()
