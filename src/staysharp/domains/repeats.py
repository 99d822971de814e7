"""Whether a frame shows anything that an earlier one did not, beyond the sensor's noise."""

import numpy as np

from staysharp.domains import Array

NOISE_MARGIN = 2.0
"""Noise alone stays under this multiple of its estimate, even in one channel or after a resize."""
LEAST_CELLS = 36
"""In frames under 12 pixels a side, shapes are as fine as noise, so none is allowed for."""
SAME_SCENE = 0.5
"""Frames that differ by more than this share of their variance have no scene in common: unrelated ones differ by 2."""
AHEAD = 16
"""How many frames of a still stretch are compared with its first at once."""


def differ(frames: Array, earlier: Array, tolerance: float) -> list[bool]:
    """Which thumbnails are news beside their `earlier` ones.

    With d their difference and D its means over 2 × 2 cells, white noise gives D the variance
    n = (mean d² − D²) / 3 in each cell. The median n is the estimate, since a change of scene is seldom everywhere.
    A frame is news if mean d² − 4·margin·n, or mean D² − margin·n, exceeds tolerance² times its variance.
    """
    change = frames - earlier
    squares, means, coarse, frame_squares = _halved(np.stack([change**2, change, frames, frames**2]))
    fine, broad, level = squares.mean(1), (means**2).mean(1), coarse.mean(2, keepdims=True)
    margin = NOISE_MARGIN if fine.shape[1] >= LEAST_CELLS else 0
    noise = np.sort(fine - broad)[:, (fine.shape[1] - 1) // 2].clip(0) * (margin / 3)
    variance, scene = (np.stack([frame_squares, coarse**2]) - level**2).mean((2, 3))
    fine, broad = fine.mean(1), broad.mean(1)
    excess = np.maximum(fine - 4 * noise, broad - noise)
    return ((excess > tolerance**2 * variance) | (broad > SAME_SCENE * scene)).tolist()


def _halved(cells: Array) -> Array:
    """Means over 2 × 2 cells, in one row. A thumbnail's sides are even, or 1."""
    if cells.shape[-2] > 1:
        cells = (cells[..., ::2, :] + cells[..., 1::2, :]) / 2
    if cells.shape[-1] > 1:
        cells = (cells[..., ::2] + cells[..., 1::2]) / 2
    return cells.reshape(*cells.shape[:-2], -1)


def accepted(frames: Array, last: Array | None, tolerance: float) -> list[int]:
    """The thumbnails that differ from the last one accepted, which is `last` at first."""
    frames = frames.astype(float)  # a faint scene's variance is the difference of two large numbers
    earlier = np.concatenate([frames[:1] if last is None else last[None], frames[:-1]])
    after_neighbour = differ(frames, earlier, tolerance)
    after_neighbour[0] |= last is None
    rows: list[int] = []
    at = 0
    while at < len(frames):
        latest = rows[-1] if rows else -1
        if latest == at - 1:
            news = after_neighbour[at : at + 1]
        else:
            news = differ(frames[at : at + AHEAD], earlier[latest + 1], tolerance)
        if True in news:
            rows.append(at + news.index(True))
        at = rows[-1] + 1 if True in news else at + len(news)
    return rows
