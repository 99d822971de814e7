"""Whether to adapt at all, and how deep: a comparison with the frozen model, without labels."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from staysharp.model.network import Pass
from staysharp.model.norms import Moments
from staysharp.parts.tracking import skew
from staysharp.parts.tracking.blocks import BLOCK
from staysharp.parts.tracking.candidates import Candidates
from staysharp.parts.tracking.evidence import FILLABLE, SKEW, clarity, in_runs

LEAST_SHIFT, LEAST_SKEWED_SHIFT = 0.008, 0.03
"""Below these, the early layers' variances differ from the stored ones no more than on clean images."""
EVEN_SHIFT = 0.1
"""At this shift any gain in clarity justifies adapting."""
LANE_GAIN, LANE_FULL_GAIN = 0.04, 0.12
"""Kinds that look alike share a lane, and the mildest pays for adapting it. So a lane needs the first gain to adapt,
and goes only part of the way below the second. At halfway even the mildest kind loses nothing, as a rule.
"""
DOUBT = 2
"""Class mixes outlast shifts, and a block of one hard class can look fair. So a skew ends after this many."""
SURE = 0.9
"""On skewed classes, a frozen model this confident stays."""
DECISIVE = 0.1
"""A gain in clarity from the first half that the second is not likely to rival, and need not be asked to."""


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
class Comparison(Candidates):
    """Judges the candidates, and leaves in the estimate what later reviews need to know of the result.

    Mending the early layers undoes a shift and leaves a skew, whereas late statistics erase both. So what the
    first half gains is owed to the shift, and what only the second half gains may be owed to the classes.
    """

    shift: float

    def decide(self, earlier: list[Tensor], *, in_full: bool) -> tuple[Verdict, list[Tensor]]:
        """The verdict on this and the `earlier` gains in clarity, and the gains to keep for next time.

        `in_full` is whether every layer adapts at present.
        """
        estimate = self.lessons.estimate
        ordered = in_runs(self.measured.logits) or self.lessons.came_in_runs()  # one block may hide its order
        if not ordered and skew.still_collapsed(self, severe=self._severe()):
            verdict, kept = Verdict(True, self.measured.moments), list[Tensor]()
        elif self._skewed(ordered):
            estimate.doubt = DOUBT
            verdict, kept = self._verdict(self._worth_it_on_skew(), True, self.half), []
        else:
            estimate.doubt = max(0, estimate.doubt - (not ordered))  # runs alone may be a shift in mid-block
            verdict, kept = self._by_clarity(ordered, in_full, earlier)
        mid_block_shift = ordered and "restored" in self.step.signals and not estimate.doubt
        if verdict.in_full:
            estimate.warrant, estimate.collapse = self.shift, skew.of_frozen(self)
        elif not mid_block_shift:
            estimate.warrant, estimate.collapse = None, 0.0
        estimate.leeway = skew.leeway(self) if verdict.in_full else 0.0
        return verdict, kept

    def _severe(self) -> bool:
        if self.step.classes > FILLABLE or self.shift < LEAST_SKEWED_SHIFT or skew.leeway(self) < SKEW:
            return False
        return bool(self._clarity(self.measured).mean() > self._clarity(self.frozen).mean())

    def _skewed(self, ordered: bool) -> bool:
        possible = ordered or self.step.classes <= FILLABLE or self.lessons.skewed(self.frozen.probabilities)
        return possible and skew.is_clear(self, expected=ordered or self.lessons.estimate.doubt > 0)

    def _by_clarity(
        self, ordered: bool, in_full: bool, earlier: list[Tensor]
    ) -> tuple[Verdict, list[Tensor]]:
        fillable, shallow = self.step.classes <= FILLABLE, ordered or self.lessons.estimate.doubt > 0
        first = self.half if ordered or fillable else self.full
        gain = self._clarity(first) - self._clarity(self.frozen)
        last = first if ordered or gain.mean() > DECISIVE else self.full
        left = torch.full_like(gain, skew.lasting(self, first))
        kept = [*earlier[-7:], torch.stack([gain, self._clarity(last) - self._clarity(first), left])]
        early, late, left = torch.cat(kept, 1)
        if not fillable or skew.is_absent(float(left.mean()), self.step.classes, len(kept)):
            gain = early + late
        else:  # on clean, skewed input the first half takes a part of the second's false gain
            gain, means = early - late.mean().clamp(min=0) / 3, [float(x.mean()) for x in (early, late, left)]
            shallow = shallow or (means[0] < DECISIVE and skew.may_be_slight(self, *means))
        margin = self.step.signals["margin"] = float(gain.mean()) - self._bar()
        if self.step.in_lane:
            self.lessons.estimate.reach = float((gain.mean() / LANE_FULL_GAIN).clamp(0.5, 1))
        error = float(gain.std()) / math.sqrt(len(gain))
        # The first half alone risks little, so it needs less evidence.
        adapt = None if -2 * error < margin < (error / 2 if fillable else error) else margin > 0
        shallow = shallow or (fillable and margin < error and not in_full)
        rival = first if shallow else last
        if self.lessons.estimate.doubt > 0 and self.shift < EVEN_SHIFT:
            # Under its own statistics a block of one class gains clarity and loses the class. Later blocks do not.
            rival = self.frozen
        return self._verdict(adapt, shallow, rival), kept

    def _clarity(self, result: Pass) -> Tensor:
        return clarity(result.logits, self.measured.probabilities)

    def _bar(self) -> float:
        """The gain in clarity that justifies adapting. Learning will add to it: more after a larger shift,
        and with many classes.
        """
        if self.step.in_lane:
            return LANE_GAIN
        # Plain images look shifted even when clean, so there a small shift says less.
        slope = 0.003 if self.in_views else 0.015 if self.step.classes <= FILLABLE else 0.03
        return slope * max(-2, math.log(EVEN_SHIFT / self.shift))

    def _worth_it_on_skew(self) -> bool:
        """Clarity would reward erasing the skew, so go by confidence. The prior makes up for a small loss."""
        before, after = (
            float(each.probabilities.square().sum(1).mean()) for each in (self.frozen, self.half)
        )
        established = self.lessons.estimate.count > BLOCK  # one block of one class should not overturn it
        bearable = (0.15 if established else 0.05) + 0.03 * math.log(self.shift / 0.02)
        return self.shift > LEAST_SKEWED_SHIFT and before < SURE and before - after < bearable

    def _verdict(self, adapt: bool | None, shallow: bool, rival: Pass) -> Verdict:
        moments = self.half.moments if shallow else self.measured.moments
        return Verdict(adapt, moments, shallow, rival if adapt else self.frozen)
