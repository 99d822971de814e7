"""Telling whether images are of several kinds, from a Gaussian mixture over their signatures."""

import math

import torch
from torch import Tensor

from staysharp.parts.tracking.blocks import BLOCK

MOST_COMPONENTS, COMPONENT_IMAGES, ROUNDS = 16, 48, 30
SHRINKAGE = 30
"""Each component's covariance is pulled to the common one as by this many images."""
APART, DISTINCT = 0.008, 0.07
"""Overlaps. Images are of several kinds if `LEAST_SHARE` of them are `APART` from the rest.
Then each kind counts that is `DISTINCT`.
"""

LEAST_SHARE = 0.09
"""Ordinary photos hold small, distinct groups too, such as those on white. They alone divide no stream."""

Components = tuple[Tensor, Tensor, Tensor]
"""Means, whitening matrices, and the logarithms of the densities' peaks."""


def memberships(values: Tensor, components: Components) -> Tensor:
    """For each row of `values`, the probability of each component."""
    means, whitening, peaks = components
    white = (values - means[:, None]) @ whitening.mT
    return (peaks - white.square().sum(2).T / 2).softmax(1)


def fit(values: Tensor) -> Components:
    """Expectation maximization, with one covariance for all components in the first half of the rounds."""
    count = min(MOST_COMPONENTS, len(values) // COMPONENT_IMAGES)
    rows = torch.randperm(len(values), generator=torch.Generator().manual_seed(0))[:count]
    components = _components(values[rows], values.T.cov().expand(count, -1, -1), values.new_ones(count))
    for done in range(ROUNDS):
        shares = memberships(values, components).T
        sizes = shares.sum(1) + 1e-3
        means = shares @ values / sizes[:, None]
        centred = values - means[:, None]
        scatter = (centred * shares[:, :, None]).mT @ centred
        pull = SHRINKAGE if 2 * done >= ROUNDS else 1e4
        covariances = (scatter + pull * scatter.sum(0) / len(values)) / (sizes + pull)[:, None, None]
        components = _components(means, covariances, sizes)
    return components


def kinds(shares: Tensor, most: int) -> list[int]:
    """The kind of each component, given the `memberships` of whole blocks of consecutive images.

    Components that slice one kind of image share many members, so the one that overlaps most joins its neighbour
    until all stand apart. So does one that most blocks lack, which is a passing scene or class.
    """
    shares, apart = shares.cpu(), False
    joined = torch.eye(shares.shape[1], dtype=shares.dtype)
    best = joined.sum(1, keepdim=True)
    while joined.shape[1] > 1:
        members = shares @ joined
        common, sizes = (members.T @ members).fill_diagonal_(0), members.sum(0) + 1e-3
        lasting = members.unflatten(0, (-1, BLOCK)).sum(1).median(0).values > 1.5
        overlaps = (common.sum(1) / sizes).where(lasting, math.inf)
        if best.shape[1] == 1 and len(sizes) <= most and overlaps.max() < DISTINCT:
            best = joined
        others = (overlaps < APART) & (torch.arange(len(sizes)) != sizes.argmax())
        apart = apart or bool(sizes[others].sum() > LEAST_SHARE * len(shares))
        worst = int(overlaps.argmax())
        rest = torch.arange(len(sizes)) != worst
        joined, leaving = joined[:, rest], joined[:, worst]
        joined[:, (common[worst] / sizes.sqrt())[rest].argmax()] += leaving
    return best.argmax(1).tolist() if apart else [0] * len(best)


def _components(means: Tensor, covariances: Tensor, sizes: Tensor) -> Components:
    identity = torch.eye(means.shape[1], dtype=means.dtype, device=means.device)
    roots = torch.linalg.cholesky_ex(covariances + 1e-4 * identity).L
    peaks = sizes.log() - roots.diagonal(dim1=1, dim2=2).log().sum(1)
    return means, torch.linalg.solve_triangular(roots, identity, upper=False), peaks
