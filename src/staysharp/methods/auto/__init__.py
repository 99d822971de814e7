"""The default recipe."""

import os
from collections.abc import Sequence
from functools import partial

from torch.optim import Adam

from staysharp.domains.bank import DOMAINS, LANES
from staysharp.domains.budget import RATE
from staysharp.methods.auto.budget import Budget
from staysharp.methods.auto.domains import Domains
from staysharp.methods.auto.learner import Learner
from staysharp.methods.auto.review import Review
from staysharp.methods.auto.targets import Targets
from staysharp.methods.auto.tracker import Tracker
from staysharp.methods.auto.views import Views
from staysharp.methods.recipe import Recipe, register
from staysharp.monitor.reference import Reference, as_reference
from staysharp.parts.statistics import Statistics
from staysharp.parts.updates import Update


@register
def auto(
    *,
    reference: Reference | str | os.PathLike[str] | None = None,
    class_shares: Sequence[float] | None = None,
    lr: float | None = None,
    budget: float = RATE,
    gate: bool = True,
    views: bool = True,
    prior_correction: bool = False,
    alignment: float = 50.0,
    clarity: float = 8.0,
    domains: int = DOMAINS,
    lanes: int = LANES,
) -> Recipe:
    """Keep a small correction for each domain, and use it where a test without labels favours it.

    Every image gets one forward pass. A correction aligns each channel's mean and variance with those of clean
    input, and learns from L = `alignment`·(what is left of the gaps) − `clarity`·Σ_c √π_c·‖q_c‖, where q_c holds
    softened probabilities for class c. `docs/auto.md` has every equation.

    Args:
        reference: What `staysharp.calibrate` made with this model, or its file. It gains more, and on more models.
        class_shares: Each class's share of the stream, if that is known and lasting.
        lr: Adam's rate, in place of 0.03: about how many deviations a step moves each channel.
        budget: The most extra work per image, in forward passes. Reviews may overdraw it.
        gate: Adapt only where the test favours it.
        views: Measure small images cropped as in training, if those match the stored statistics better.
        prior_correction: On shifted input with a label shift, favour the recently predicted classes.
        alignment: The weight of the loss's first term.
        clarity: The weight of the second.
        domains: How many earlier domains to remember.
        lanes: How many interleaved domains may each have their own correction.
    """
    quick = partial(Adam, lr=0.03, betas=(0.5, 0.99))  # steps are few, so momentum must be short
    bank, update = Domains(domains, lanes), Update(quick, quick, lr)
    targets, crops, funds = Targets(as_reference(reference), class_shares), Views(views), Budget(budget)
    review = Review(targets, crops, funds, gate)
    learner = Learner(targets, crops, update, funds, alignment, clarity)
    tracker = Tracker(bank, review, learner, prior_correction)
    return Recipe(statistics=Statistics(), readout=tracker, update=update, trains="corrections", reset=bank)
