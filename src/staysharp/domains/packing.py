"""Images in a byte a value, as cameras make them, for the time that they wait to be learned from."""

from dataclasses import dataclass
from types import ModuleType

import numpy as np

from staysharp.domains import Values
from staysharp.records import record


@record("packed")
@dataclass(frozen=True)
class Packed:
    """x ≈ low + step·code, where each channel of each image has its own range."""

    codes: Values
    low: Values
    step: Values

    @classmethod
    def of(cls, images: Values, xp: ModuleType = np) -> Packed:
        low = xp.amin(images, (2, 3))[:, :, None, None]
        step = (xp.amax(images, (2, 3))[:, :, None, None] - low) / 255 + 1e-12
        codes = images - (low - step / 2)
        codes /= step
        return cls(xp.asarray(codes, dtype=xp.uint8), low, step)

    def unpacked(self) -> Values:
        return self.codes * self.step + self.low
