"""The papers' losses as plain functions of logits and features. Each gives one value per image unless noted."""

import torch
from torch import Tensor
from torch.nn import functional


def entropy(logits: Tensor) -> Tensor:
    """H = −Σ p log p."""
    return cross_entropy(logits, logits)


def cross_entropy(target: Tensor, logits: Tensor) -> Tensor:
    """CE(a→b) = −Σ a log b, where a and b are the softmax of `target` and `logits`."""
    return -(target.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def symmetric_cross_entropy(first: Tensor, second: Tensor) -> Tensor:
    """SCE(a, b) = ½CE(a→b) + ½CE(b→a)."""
    return (cross_entropy(first, second) + cross_entropy(second, first)) / 2


def robust_pseudo_label(logits: Tensor, q: float) -> Tensor:
    """(1 − p_ŷ^q) / q."""
    return (1 - logits.softmax(1).amax(1).pow(q)) / q


def soft_likelihood_ratio(logits: Tensor) -> Tensor:
    """−Σ p̃ log(p̃ / (1 − p̃) + 1e-5), with p̃ = min(p, 0.99)."""
    clipped = logits.softmax(1).clamp(max=0.99)
    return -(clipped * (clipped / (1 - clipped) + 1e-5).log()).sum(1)


def divergence_from_uniform(probabilities: Tensor) -> Tensor:
    """KL(p ‖ uniform) of one distribution."""
    return (probabilities * (probabilities * len(probabilities)).clamp(min=1e-30).log()).sum()


def conjugate_pseudo_label(logits: Tensor, epsilon: float) -> Tensor:
    """logsumexp(z) − y·z + ε y·(1 − p), where y ∝ p / (1 + εp) solves (I + ε diag p − ε ppᵀ) y = p."""
    p = logits.softmax(1)
    label = functional.normalize(p / (1 + epsilon * p), p=1)
    return (label * (epsilon * (1 - p) - logits.log_softmax(1))).sum(1)


def attract_and_disperse(logits: Tensor, features: Tensor, neighbours: int, dispersion: float) -> Tensor:
    """−Σ_{j near i} pᵢ·sg(p_j) + λ Σ_{m≠i} pᵢ·p_m, with neighbours by cosine within the batch."""
    p, unit = logits.softmax(1), functional.normalize(features.detach())
    similarity = (unit @ unit.T).fill_diagonal_(-torch.inf)
    nearest = similarity.topk(min(neighbours, len(p) - 1)).indices
    return (p * (dispersion * (p.sum(0) - p) - p.detach()[nearest].sum(1))).sum(1)


def contrastive(views: Tensor, temperature: float = 0.1) -> Tensor:
    """The mean supervised contrastive loss of views × images × D vectors; an image's views are positives."""
    count, images, _ = views.shape
    unit = functional.normalize(views.flatten(0, 1))
    itself = torch.eye(len(unit), dtype=torch.bool, device=unit.device)
    log_share = (unit @ unit.T / temperature).masked_fill(itself, -torch.inf).log_softmax(1)
    positive = torch.eye(images, dtype=torch.bool, device=unit.device).repeat(count, count) & ~itself
    return -log_share.where(positive, 0).sum() / (len(unit) * (count - 1))


def log_mean_kernel(points: Tensor, pair_weights: Tensor | None = None) -> Tensor:
    """log of the mean over pairs k < l of W_kl·exp(−2‖x_k − x_l‖²), for two points or more."""
    squares = points.square().sum(1)
    exponent = -2 * (squares[:, None] + squares - 2 * points @ points.T)
    if pair_weights is not None:
        exponent = exponent + pair_weights.log()
    rows, columns = torch.triu_indices(len(points), len(points), 1, device=points.device)
    return exponent[rows, columns].logsumexp(0) - exponent.new_tensor(len(rows)).log()
