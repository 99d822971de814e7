"""Whether to adapt at all, and how deep: a comparison with the frozen model, without labels."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from staysharp.model.network import Inputs, Pass
from staysharp.model.norms import Moments
from staysharp.parts.step import Step
from staysharp.parts.tracking.blocks import BLOCK
from staysharp.parts.tracking.estimate import shallow_layers
from staysharp.parts.tracking.evidence import FILLABLE, SKEW, clarity, concentration, in_runs
from staysharp.parts.tracking.lessons import Lessons

LEAST_SHIFT, LEAST_SKEWED_SHIFT = 0.008, 0.03
"""Below these, the early layers' variances differ from the stored ones no more than on clean images."""
EVEN_SHIFT = 0.1
"""At this shift any gain in clarity justifies adapting."""
SURE = 0.9
"""On skewed classes, a frozen model this confident stays."""
LINGERING_COLLAPSE = 0.1
"""The skew that a severe shift can leave in the predictions once the early layers are mended."""
DECISIVE = 0.1
"""A gain in clarity from the first half that the second is not likely to rival, and need not be asked to."""
SLIGHT_SKEW = 0.03
"""Divided by the root of the number of classes, the skew at which late statistics begin to do harm."""


class Verdict(NamedTuple):
    adapt: bool | None
    """`None` while the evidence is too thin to tell."""
    moments: Moments
    shallow: bool = False
    winner: Pass | None = None

    @property
    def in_full(self) -> bool:
        return bool(self.adapt) and not self.shallow


@dataclass
class Comparison:
    """One block under the stored statistics, under measured ones, and under measured ones in early layers only.

    Mending the early layers undoes a shift and leaves a skew, whereas late statistics erase both. So what the
    first half gains is owed to the shift, and what only the second half gains may be owed to the classes.
    """

    step: Step
    lessons: Lessons
    inputs: Inputs
    measured: Pass
    shift: float
    in_full: bool
    """Whether every layer adapts at present."""

    def decide(self, earlier: list[Tensor]) -> tuple[Verdict, list[Tensor]]:
        """The verdict on this and the `earlier` gains in clarity, and the gains to keep for next time."""
        ordered = in_runs(self.measured.logits) or self.lessons.came_in_runs()  # one block may hide its order
        fillable = self.step.classes <= FILLABLE
        if (ordered or fillable or self.lessons.skewed(self._frozen.probabilities)) and self._skewed():
            return self._verdict(self._worth_it_on_skew(), True, self._half), []
        first = self._half if ordered or fillable else self._full
        gain = self._clarity(first) - self._clarity(self._frozen)
        last = first if ordered or gain.mean() > DECISIVE else self._full
        skew = torch.full_like(gain, self._lasting_skew(first))
        kept = [*earlier[-7:], torch.stack([gain, self._clarity(last) - self._clarity(first), skew])]
        early, late, skew = torch.cat(kept, 1)
        if not fillable or self._surely_fair(float(skew.mean()), len(kept)):
            gain, shallow = early + late, ordered
        else:  # on clean, skewed input the first half takes a part of the second's false gain
            gain = early - late.mean().clamp(min=0) / 3
            shallow = ordered or self._mildly_skewed(*(float(x.mean()) for x in (early, late, skew)))
        margin = self.step.signals["margin"] = float(gain.mean()) - self._bar()
        error = float(gain.std()) / math.sqrt(len(gain))
        # The first half alone risks little, so it needs less evidence.
        adapt = None if -2 * error < margin < (error / 2 if fillable else error) else margin > 0
        shallow = shallow or (fillable and margin < error and not self.in_full)
        return self._verdict(adapt, shallow, first if shallow else last), kept

    def _clarity(self, result: Pass) -> Tensor:
        return clarity(result.logits, self.measured.probabilities)

    def _bar(self) -> float:
        """The gain in clarity that justifies adapting. Learning will add to it: more after a larger shift,
        and with many classes.
        """
        # Plain images look shifted even when clean, so there a small shift says less.
        slope = 0.003 if self._in_views else 0.015 if self.step.classes <= FILLABLE else 0.03
        return slope * max(-2, math.log(EVEN_SHIFT / self.shift))

    def _skewed(self) -> bool:
        before, after = (self.lessons.skew(each.probabilities) for each in (self._frozen, self._half))
        mostly_mended = after < before / 2 and not self.lessons.estimate.shallow
        return after > (LINGERING_COLLAPSE if mostly_mended else SKEW)

    def _lasting_skew(self, mended: Pass) -> float:
        """The skew of `mended`, less the quarter of a collapse that mending leaves."""
        even = max(concentration(self.measured.probabilities), 1 / self.step.classes)
        return (
            concentration(mended.probabilities)
            - even
            - (concentration(self._frozen.probabilities) - even) / 4
        )

    def _surely_fair(self, skew: float, blocks: int) -> bool:
        error = math.sqrt(2 / blocks) / BLOCK
        return skew * self.step.classes**0.5 + error < SLIGHT_SKEW

    def _mildly_skewed(self, early: float, late: float, skew: float) -> bool:
        """Whether a slight skew may explain the second half's gain.

        Class mixes outlast shifts, so it takes twice the evidence where the mix was fair until now.
        """
        lessons, limit = self.lessons, SLIGHT_SKEW / self.step.classes**0.5
        looked_fair = lessons.recent is not None and lessons.skew(lessons.recent) < limit
        was_fair = lessons.estimate.warrant is not None or (looked_fair and not lessons.estimate.shallow)
        slack = 2 if was_fair else 1
        return early < DECISIVE and (slack * early < 1.5 * late or skew > slack * limit)

    def _worth_it_on_skew(self) -> bool:
        """Clarity would reward erasing the skew, so go by confidence. The prior makes up for a small loss."""
        before, after = (
            float(each.probabilities.square().sum(1).mean()) for each in (self._frozen, self._half)
        )
        in_doubt = self.shift > LEAST_SKEWED_SHIFT and before < SURE
        return in_doubt and before - after < 0.05 + 0.03 * math.log(self.shift / 0.02)

    def _verdict(self, adapt: bool | None, shallow: bool, rival: Pass) -> Verdict:
        moments = self._half.moments if shallow else self.measured.moments
        return Verdict(adapt, moments, shallow, rival if adapt else self._frozen)

    @property
    def _in_views(self) -> bool:
        return self.lessons.estimate.takes_views(self.inputs.images)

    @cached_property
    def _frozen(self) -> Pass:
        return self._run(None)

    @cached_property
    def _half(self) -> Pass:
        norms = self.step.network.norms
        early = sum(norms.sizes[: shallow_layers(self.step.network)])
        pairs = zip(self.measured.moments, norms.stored, strict=True)
        return self._run(Moments(*(torch.cat([new[:early], old[early:]]) for new, old in pairs)))

    @cached_property
    def _full(self) -> Pass:
        return self._run(self.measured.moments) if self._in_views else self.measured

    def _run(self, moments: Moments | None) -> Pass:
        self.lessons.blocks.spend(BLOCK)
        return self.step.network.run(self.inputs, moments=moments)
