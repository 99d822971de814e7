"""What an adapter tells about its latest call."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class StepReport:
    """What happened during a call of the adapter."""

    updated: bool = False
    reset: bool = False
    reset_before: bool = False
    """Whether the reset came before the batch was predicted, rather than after it was learned from."""
    signals: dict[str, float] = field(default_factory=dict)
    skipped: tuple[int, ...] = ()
    """The images that nothing was learned from because they are blank, repeats, or not finite."""
    adapted: tuple[bool, ...] = ()
    """For each image, whether anything but the frozen model answered."""
    probabilities: Tensor | None = field(default=None, repr=False, compare=False)
    """Confidences for each image and class, meaningful for every method."""
    mean_features: Tensor | None = field(default=None, repr=False, compare=False)
