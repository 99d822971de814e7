"""The work that may be spent on a domain, in forward passes of one image with a fixed correction."""

import math

from staysharp.domains import BLOCK
from staysharp.domains.bank import LONGEST_REVIEW_GAP, Domain

RATE = 0.45
MEASURING_COST, LEARNING_COST = 1.3, 3.2
ADVANCE = 28 * BLOCK


def left(domain: Domain, rate: float, later: int = 0) -> float:
    """At the age of n images, a domain that began with λ may have spent `rate`·max(λ·`ADVANCE`, min(n, √(4096·n))).

    So its first updates, which count most, come at once, and a lasting domain costs ever less.
    """
    age = domain.age + later
    return rate * max(ADVANCE * domain.novelty, min(age, math.sqrt(age * LONGEST_REVIEW_GAP))) - domain.work
