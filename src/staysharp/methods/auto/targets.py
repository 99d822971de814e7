"""The statistics that a domain is aligned to, and how far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from staysharp.domains import BLOCK, Array, judge
from staysharp.domains.alignment import EPSILON, Statistics
from staysharp.domains.review import in_doubt
from staysharp.errors import ModelError, OptionError
from staysharp.model.network import Inputs, Network
from staysharp.monitor.calibration import by_image, calibrated
from staysharp.monitor.reference import Reference
from staysharp.parts.base import Part, state
from staysharp.parts.source import SourceData

STAND_IN_IMAGES = 8 * BLOCK


@dataclass(eq=False)
class Targets(Part):
    """A reference's statistics, or else those that BatchNorm layers have stored.

    A model with neither gets a stand-in from its stream: the domain on which its margins have been widest. One that
    it doubts is likely shifted itself, and would lead other domains astray, so it serves only its own.
    """

    reference: Reference | None = None
    class_shares: Sequence[float] | None = None
    stand_in: Tensor | None = state(on_reset="keep")
    """The mean and the mean square of each channel."""
    stand_in_margin: float = state(0.0, on_reset="keep")
    stand_in_images: int = state(0, on_reset="keep")
    stand_in_doubted: bool = state(False, on_reset="keep")

    def __post_init__(self) -> None:
        if self.class_shares is not None:
            self.class_shares = _checked(self.class_shares).tolist()

    def start(self, network: Network) -> None:
        if not network.corrections.paths:
            raise ModelError(
                f"{type(network.model).__name__} has no BatchNorm, convolution or linear layer to correct."
            )
        if self.reference is None:
            return
        self.reference.require_model(network.fingerprint, network.corrections.widths)
        self.require_classes(len(self.reference.counts) if len(self.reference.counts) > 1 else None)

    def prepare(self, source: SourceData) -> None:
        if self.reference is None and source.given:
            self.reference = source.reference = calibrated(source)

    def are_stored(self, network: Network) -> bool:
        return self.reference is None and network.corrections.batch_norms

    def are_stand_ins(self, network: Network) -> bool:
        return self.reference is None and not network.corrections.batch_norms

    def require_classes(self, classes: int | None) -> None:
        if self.class_shares is not None and classes is None:
            raise OptionError("class_shares needs one class for each image. Leave it out for this task.")
        if self.class_shares is not None and len(self.class_shares) != classes:
            raise OptionError(
                f"class_shares has {len(self.class_shares)} numbers, but the model has {classes} classes."
            )

    def shares(self) -> Array | None:
        """The class mix that is expected, if it is known."""
        if self.class_shares is not None:
            return np.array(self.class_shares)
        return None if self.reference is None else self.reference.shares()

    def expected(self, network: Network) -> Statistics:
        """Clean statistics for the expected class mix."""
        if self.reference is not None:
            known = None if self.class_shares is None else self.for_mix(network, np.array(self.class_shares))
            return known or _tensors(network, self.reference.mean, self.reference.variance)
        if self.stand_in is None:
            return Statistics(*network.corrections.stored)
        return _from_squares(self.stand_in)

    def for_mix(self, network: Network, shares: Array) -> Statistics | None:
        known = self.reference and self.reference.for_mix(shares)
        return _tensors(network, *known) if known else None

    def offer(self, network: Network, inputs: Inputs) -> None:
        """Add a sample to the stand-in if it is of the same domain, or put it in its place if it is clearly easier."""
        result, moments = by_image(network, inputs)
        logits = result.logits
        margins, moments = judge.margin(logits.cpu().numpy()), moments.mean(0).to(network.weights.source)
        images = self.stand_in_images
        if not (moments.isfinite().all() and logits.isfinite().all()):
            return
        if self.stand_in is not None:
            early = network.corrections.spans[(len(network.corrections.spans) - 1) // 3].stop
            variances = _from_squares(moments).variance, self.expected(network).variance
            gap = ((variances[0] + EPSILON) / (variances[1] + EPSILON))[:early].log().square().mean()
            if gap > judge.LEAST_GAP * (BLOCK / images + BLOCK / len(inputs)):
                error = margins.std() * math.sqrt(1 / images + 1 / len(inputs))
                if margins.mean() < self.stand_in_margin + 2 * error and not self.stand_in_doubted:
                    return
                images = 0
        if images < STAND_IN_IMAGES:
            share = len(inputs) / (images + len(inputs))
            self.stand_in = moments if self.stand_in is None else self.stand_in.lerp(moments, share)
            self.stand_in_margin += share * (float(margins.mean()) - self.stand_in_margin)
            self.stand_in_images, self.stand_in_doubted = images + len(inputs), in_doubt(margins)


def _from_squares(moments: Tensor) -> Statistics:
    mean, square = moments
    return Statistics(mean, (square - mean.square()).clamp(min=0))


def _tensors(network: Network, *arrays: Any) -> Statistics:
    return Statistics(*(torch.as_tensor(array).to(network.weights.source) for array in arrays))


def _checked(given: Any) -> Array:
    """As shares that add up to 1. None is 0, since even an absent class may be predicted."""
    try:
        shares = np.array(torch.as_tensor(given, dtype=torch.float64).tolist())
        if shares.ndim == 1 and np.isfinite(shares).all() and shares.min() >= 0 and shares.sum() > 0:
            shares = np.maximum(shares / shares.sum(), 1e-3 / len(shares))
            return shares / shares.sum()
    except TypeError, ValueError, RuntimeError:
        pass
    raise OptionError(
        f"class_shares must hold a number of at least 0 for each class, such as [0.97, 0.03], not {given!r}."
    )
