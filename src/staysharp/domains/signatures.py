"""What an image's pixels say of its domain, and whether a frame is a new sample of it."""

import math
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from staysharp.domains import Array, Values
from staysharp.records import record

SIZE, CROP = 13, 96
SAME_SCENE, FORGETTING = 0.3, 0.995


def signatures(images: Values, xp: ModuleType = np) -> Values:
    """Per image: its brightness, and the logarithms of its contrast, colour and detail at several scales."""
    x = images if images.ndim == 4 else images.reshape(len(images), 1, 1, -1)
    top, left = (max(0, (side - CROP) // 16 * 8) for side in x.shape[2:])
    x = x[:, :, top : top + CROP, left : left + CROP]
    grey = x.mean(1)[:, None]
    even = grey[:, :, : grey.shape[2] // 2 * 2, : grey.shape[3] // 2 * 2]
    pairs = even[:, :, ::2] + even[:, :, 1::2]
    colour, coarse = x - grey, (pairs[..., ::2] + pairs[..., 1::2]) / 4
    across, down, brightness = _across(grey), _down(grey), _mean(grey)
    bands = [grey - brightness.reshape(-1, 1, 1, 1), colour, _across(colour), across, down]
    bands += [across * across, abs(across) ** 0.5, _across(across), _down(down), _down(across)]
    bands += [_across(coarse), _down(coarse)]
    energies = xp.stack([_mean(abs(band)) for band in bands], 1)
    values = xp.concatenate([brightness[:, None], xp.log(energies + 1e-3)], 1)
    return values.astype(float) if xp is np else values


def _across(x: Values) -> Values:
    return x[..., 1:] - x[..., :-1]


def _down(x: Values) -> Values:
    return x[:, :, 1:] - x[:, :, :-1]


def _mean(x: Values) -> Values:
    return x.sum((1, 2, 3)) / max(1, math.prod(x.shape[1:]))


def spread(values: Array) -> Array:
    """The mean signature in the first row, and the covariance below it."""
    centred = values - values.mean(0)
    return np.vstack([values.mean(0), centred.T @ centred / max(1, len(values) - 1)])


def distance(one: Array, other: Array) -> float:
    """The squared Mahalanobis distance between two spreads, under the mean of their covariances."""
    difference = one[0] - other[0]
    return float(difference @ np.linalg.solve(regularized((one[1:] + other[1:]) / 2), difference))


def log_density(values: Array, of: Array) -> Array:
    """Under a Gaussian with this spread, up to a constant."""
    centred, covariance = values - of[0], regularized(of[1:])
    return (
        -((centred * np.linalg.solve(covariance, centred.T).T).sum(1) + np.linalg.slogdet(covariance)[1]) / 2
    )


def regularized(covariance: Array) -> Array:
    return covariance + 1e-4 * np.eye(covariance.shape[-1])


@record("scenes")
@dataclass(frozen=True)
class Scenes:
    """Thins video to about one frame a scene, since every threshold assumes independent images.

    With d = 1 − the correlation of a frame's thumbnail with the last sample's, the frame is a sample if
    d ≥ `SAME_SCENE`·u, where u ← max(min(d, 1), `FORGETTING`·u) is how much this stream's scenes differ.
    """

    last: Array | None = None
    usual: float = 0.0

    def thin(self, thumbnails: Array) -> tuple[Scenes, list[int]]:
        """The rows that are samples, given images × channels × cells."""
        units = (thumbnails - thumbnails.mean(2, keepdims=True)).reshape(len(thumbnails), -1)
        units /= np.linalg.norm(units, axis=1, keepdims=True) + 1e-12
        last, usual, rows = self.last, self.usual, []
        for row, unit in enumerate(units):
            change = usual if last is None or last.shape != unit.shape else 1 - float(unit @ last)
            usual = max(min(change, 1), FORGETTING * usual)
            if change >= SAME_SCENE * usual:
                last = unit.copy()
                rows.append(row)
        return Scenes(last, usual), rows
