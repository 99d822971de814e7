"""Why predictions favour few classes: a skew of the classes themselves, or a collapse under a severe shift.

Mending the early layers undoes most of a collapse and leaves a skew. The rules here deal with the rest.
"""

import math

from torch.nn.functional import cosine_similarity

from staysharp.model.network import Pass
from staysharp.parts.tracking.blocks import BLOCK
from staysharp.parts.tracking.candidates import Candidates
from staysharp.parts.tracking.evidence import SKEW, concentration, fading

LINGERING_COLLAPSE, DEEPEST_COLLAPSE = 0.1, 0.2
"""What a collapse can leave once the early layers are mended: as a rule, and at most."""
SLIGHT_FADING, FADED_COLLAPSE = 0.05, 1.5
"""Fading beyond the first can leave this multiple of itself as a collapse too."""
NEW_SCENE = 20
"""After a jump this far in the pixels, the earlier classes say too little."""
SLIGHT_SKEW = 0.03
"""Divided by the root of the number of classes, the skew at which late statistics begin to do harm."""


def of_frozen(block: Candidates) -> float:
    return block.lessons.skew(block.frozen.probabilities)


def leeway(block: Candidates) -> float:
    """The skew that this shift may leave in predictions, however fair the classes."""
    return FADED_COLLAPSE * max(0, fading(block.measured.moments, block.step.network) - SLIGHT_FADING)


def still_collapsed(block: Candidates, *, severe: bool) -> bool:
    """Whether classes that were known to be fair now only look skewed, as they do when a shift deepens.

    Either the frozen model goes on with the collapse that it showed then, or the shift is so `severe` that a
    block cannot tell, and the frozen model has little to lose.
    """
    estimate = block.lessons.estimate
    if estimate.doubt or block.step.signals.get("shift", 0) > NEW_SCENE:
        return False
    if severe and estimate.warrant is not None:
        limit = DEEPEST_COLLAPSE
    elif estimate.collapse >= 2 * SKEW and (now := of_frozen(block)) >= estimate.collapse / 2:
        limit = min(DEEPEST_COLLAPSE, 0.7 * now)
    else:
        return False
    return block.lessons.skew(block.half.probabilities) < limit


def is_clear(block: Candidates, *, expected: bool) -> bool:
    """Whether the classes are skewed. Unless that is `expected`, it must exceed what a collapse could leave."""
    before, after = of_frozen(block), block.lessons.skew(block.half.probabilities)
    return after > (
        SKEW if expected else max(SKEW + leeway(block), LINGERING_COLLAPSE * (after < before / 2))
    )


def is_confirmed(block: Candidates) -> bool:
    """Whether the source model, with its early layers mended, favours the classes that recent predictions did."""
    recent, fair = block.lessons.recent, block.measured.probabilities.mean(0)
    if recent is None or not block.lessons.skewed(block.half.probabilities):
        return False
    return bool(cosine_similarity(recent.mean(0) - fair, block.half.probabilities.mean(0) - fair, 0) > 0.5)


def lasting(block: Candidates, mended: Pass) -> float:
    """The skew of `mended`, less the quarter of a collapse that mending leaves."""
    even = max(concentration(block.measured.probabilities), 1 / block.step.classes)
    return concentration(mended.probabilities) - even - (concentration(block.frozen.probabilities) - even) / 4


def is_absent(skew: float, classes: int, blocks: int) -> bool:
    """Whether a `lasting` skew, as the mean over several blocks, is surely harmless."""
    return skew * classes**0.5 + math.sqrt(2 / blocks) / BLOCK < SLIGHT_SKEW


def may_be_slight(block: Candidates, early: float, late: float, skew: float) -> bool:
    """Whether a slight skew may explain the second half's gain.

    Class mixes outlast shifts, so it takes twice the evidence where the mix was fair until now.
    """
    lessons, limit = block.lessons, SLIGHT_SKEW / block.step.classes**0.5
    looked_fair = lessons.recent is not None and lessons.skew(lessons.recent) < limit
    was_fair = lessons.estimate.warrant is not None or (looked_fair and not lessons.estimate.shallow)
    slack = 2 if was_fair else 1
    return slack * early < 1.5 * late or skew > slack * limit
