"""An anytime-valid test of whether the model that answers is worse than the other one."""

from dataclasses import dataclass

import numpy as np

from staysharp.records import record

ERROR_RATE = 0.05
BETS = np.array([0.2, 0.4, 0.6, 0.8])
FIRST_STAKE = 0.75


@record("contest")
@dataclass(frozen=True)
class Contest:
    """A bet on the challenger, over the labelled images on which exactly one of the two models is right.

    For each λ in `BETS`, wealth is multiplied by 1 + λ where the challenger is right, and by 1 − λ where it is
    wrong. While its chance is at most ½, that is a supermartingale. Stakes that add up to 1 are put in round by
    round, so that a good past cannot hide a bad present for long. By Ville's inequality the mean wealth then ever
    reaches 1/α with a probability of at most α, and only then do the two change places.
    """

    frozen_answers: bool = False
    rounds: int = 0
    log_wealth: tuple[float, ...] = (-1e9,) * len(BETS)

    def after(self, adapted_right: int, frozen_right: int) -> Contest:
        """With a round of labels, on which only the adapted model was right so often, and only the frozen one."""
        if not adapted_right + frozen_right:
            return self
        lost, won = (frozen_right, adapted_right) if self.frozen_answers else (adapted_right, frozen_right)
        stake = (1 - FIRST_STAKE) / (self.rounds * (self.rounds + 1)) if self.rounds else FIRST_STAKE
        wealth = np.logaddexp(self.log_wealth, np.log(stake)) + won * np.log1p(BETS) + lost * np.log1p(-BETS)
        if np.logaddexp.reduce(wealth) >= np.log(len(BETS) / ERROR_RATE):
            return Contest(not self.frozen_answers)
        return Contest(self.frozen_answers, self.rounds + 1, tuple(wealth.tolist()))
