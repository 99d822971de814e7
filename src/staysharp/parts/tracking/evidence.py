"""What a block tells without labels: how clear its predictions are, how skewed, and how far it has shifted."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from staysharp.model.network import Network
from staysharp.model.norms import Moments
from staysharp.parts.tracking.blocks import BLOCK

SKEW = 0.04
"""Classes are skewed if two images agree in class this much more often than they would in a fair mix."""
FILLABLE = 4 * BLOCK
"""With up to this many classes, a block can gain clarity by inventing the classes that are absent."""
TEMPERATURE = 2.0
"""Softens predictions, so that confident images still count."""


def concentration(probabilities: Tensor) -> float:
    """The chance that two different images of the batch have the same class."""
    count = len(probabilities)
    return float(probabilities.sum(0).square().sum() - probabilities.square().sum()) / (count * (count - 1))


def clarity(logits: Tensor, fair: Tensor) -> Tensor:
    """Each image's part of Σ_c √π_c·‖q_c‖, where q_c holds all images' softened probabilities for class c.

    Its mean is near 1 when predictions are both sure and spread over the classes as π is. Unlike confidence, it
    falls when a model collapses onto few classes. π is uniform, unless the `fair` probabilities clearly are not.
    """
    count, classes = logits.shape
    squares = (logits / TEMPERATURE).softmax(1).square()
    shares = squares / (squares.sum(0) + 1e-12).sqrt()
    if concentration(fair.detach()) > 1 / classes + SKEW:
        shares = shares * (classes * fair.detach().mean(0)).sqrt()
    return shares.sum(1) * math.sqrt(count / min(count, classes))


def in_runs(logits: Tensor) -> bool:
    """Whether neighbours are more alike than any two images, by four standard errors, as in sorted folders."""
    unit = functional.normalize(logits - logits.mean(0))
    alike = unit @ unit.T
    rows, columns = torch.triu_indices(len(unit), len(unit), 1, device=unit.device)
    deviation, mean = torch.std_mean(alike[rows, columns])
    return bool(alike.diagonal(1).mean() - mean > 4 * deviation / math.sqrt(len(unit) - 1))


def gaps(moments: Moments, network: Network) -> tuple[Tensor, Tensor]:
    """Per layer, the squared distance from the stored statistics: of the mean, and of the log variance."""
    stored, sizes = network.norms.stored, network.norms.sizes
    variance = stored.variance + 1e-5
    means, variances = (
        (moments.mean - stored.mean).square() / variance,
        ((moments.variance + 1e-5) / variance).log(),
    )
    return _layer_means(means, sizes), _layer_means(variances.square(), sizes)


def fading(moments: Moments, network: Network) -> float:
    """How much variance the layers past the middle lack, as a log ratio, though all before them are mended.

    A shift that destroys detail leaves them little to respond to. Skewed classes fade only the last layers.
    """
    ratios = (network.norms.stored.variance + 1e-5) / (moments.variance + 1e-5)
    layers = _layer_means(ratios.log(), network.norms.sizes)
    middle = layers[(len(layers) + 1) // 2 : len(layers) * 5 // 6]
    return float(middle.sum()) / max(1, len(middle))


def _layer_means(values: Tensor, sizes: list[int]) -> Tensor:
    return torch.stack([piece.mean() for piece in values.split(sizes)])
