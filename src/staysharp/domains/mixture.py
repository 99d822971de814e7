"""Telling whether a stream interleaves several domains, from a Gaussian mixture over its signatures."""

from dataclasses import dataclass

import numpy as np

from staysharp.domains import BLOCK, Array
from staysharp.domains.signatures import regularized, spread
from staysharp.records import record

MOST_COMPONENTS, COMPONENT_IMAGES, ROUNDS = 16, 48, 30
APART, DISTINCT = 0.008, 0.07
"""Overlaps. A stream is mixed if `LEAST_SHARE` of it is `APART` from the rest. Then each `DISTINCT` part counts."""
LEAST_SHARE = 0.09
"""Ordinary photos hold small, distinct groups too, such as those on white. They alone divide no stream."""


@record("mixture")
@dataclass(frozen=True)
class Mixture:
    """Gaussians as means, whitening matrices and logarithms of their peaks, and which domain each is part of."""

    means: Array
    whitening: Array
    peaks: Array
    domains: Array
    """Components × domains, with a single 1 in each row."""

    def memberships(self, values: Array) -> Array:
        """For each signature, the probability of each domain."""
        white = (values - self.means[:, None]) @ self.whitening.swapaxes(1, 2)
        logarithms = self.peaks - (white * white).sum(2).T / 2
        densities = np.exp(logarithms - logarithms.max(1, keepdims=True))
        return densities / densities.sum(1, keepdims=True) @ self.domains

    def route(self, values: Array) -> list[int]:
        """Each signature's likeliest domain."""
        return self.memberships(values).argmax(1).tolist()

    def spreads(self, values: Array) -> list[tuple[Array, int]]:
        """Each domain's spread among these signatures, and how many it has."""
        labels = self.memberships(values).argmax(1)
        members = (values[labels == domain] for domain in range(self.domains.shape[1]))
        return [(spread(own if len(own) else values), len(own)) for own in members]


def fit(values: Array, most: int) -> Mixture:
    """At most `most` domains in whole blocks of consecutive signatures.

    It is expectation maximization, with each covariance pulled towards the common one: fully in the first half of
    the rounds, then as by 30 images.
    """
    count = min(MOST_COMPONENTS, len(values) // COMPONENT_IMAGES)
    starts = np.random.default_rng(0).permutation(values)[:count]
    mixture = _gaussians(starts, np.stack([spread(values)[1:]] * count), np.ones(count))
    for done in range(ROUNDS):
        shares = mixture.memberships(values).T
        sizes = shares.sum(1) + 1e-3
        means = shares @ values / sizes[:, None]
        centred = values - means[:, None]
        scatter = (centred * shares[:, :, None]).swapaxes(1, 2) @ centred
        pull = 30 if 2 * done >= ROUNDS else 1e4
        covariances = (scatter + pull * scatter.sum(0) / len(values)) / (sizes + pull)[:, None, None]
        mixture = _gaussians(means, covariances, sizes)
    return Mixture(
        mixture.means, mixture.whitening, mixture.peaks, _joined(mixture.memberships(values), most)
    )


def _gaussians(means: Array, covariances: Array, sizes: Array) -> Mixture:
    roots = np.linalg.cholesky(regularized(covariances)).astype(float)
    peaks = np.log(sizes) - np.log(roots.diagonal(axis1=1, axis2=2)).sum(1)
    return Mixture(means, np.linalg.inv(roots).astype(float), peaks, np.eye(len(means)))


def _joined(shares: Array, most: int) -> Array:
    """Components that slice one domain share many members, so the one that overlaps most joins its neighbour
    until all stand apart. So does one that most blocks lack, which is a passing scene or class.
    """
    joined: Array = np.eye(shares.shape[1])
    best = whole = np.ones((len(joined), 1))
    apart = False
    while joined.shape[1] > 1:
        members = shares @ joined
        common, sizes = members.T @ members, members.sum(0) + 1e-3
        np.fill_diagonal(common, 0)
        lasting = np.median(members.reshape(-1, BLOCK, len(sizes)).sum(1), 0) > 1.5
        overlaps = np.where(lasting, common.sum(1) / sizes, np.inf)
        if best is whole and len(sizes) <= most and overlaps.max() < DISTINCT:
            best = joined
        others = (overlaps < APART) & (np.arange(len(sizes)) != sizes.argmax())
        apart = apart or sizes[others].sum() > LEAST_SHARE * len(shares)
        worst = int(overlaps.argmax())
        joined, leaving = np.delete(joined, worst, 1), joined[:, worst]
        joined[:, np.delete(common[worst] / np.sqrt(sizes), worst).argmax()] += leaving
    return best if apart else whole
