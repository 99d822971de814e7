"""What an adapter tells about its latest call."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch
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


def merged(reports: Sequence[StepReport]) -> StepReport:
    """Those of consecutive parts of a batch, as one."""
    starts = accumulate((len(each.adapted) for each in reports), initial=0)
    return replace(
        reports[-1],
        updated=any(each.updated for each in reports),
        reset=any(each.reset for each in reports),
        reset_before=reports[0].reset_before,
        skipped=tuple(
            start + row for start, each in zip(starts, reports, strict=False) for row in each.skipped
        ),
        adapted=tuple(row for each in reports for row in each.adapted),
        probabilities=torch.cat([each.probabilities for each in reports if each.probabilities is not None]),
    )
