"""Methods that take one step on one loss over the whole batch, with batch statistics."""

from staysharp.methods.recipe import Recipe, register
from staysharp.parts import objectives
from staysharp.parts.selection import Selection
from staysharp.parts.updates import Update, adam, sgd


@register
def tent(*, lr: float | None = None) -> Recipe:
    """Minimize the entropy of the predictions: L = mean H.

    Wang et al., "Tent: Fully test-time adaptation by entropy minimization", ICLR 2021. Adam at 1e-3 on small
    tasks, else SGD at 2.5e-4. Departure: plain momentum, where the reference code uses Nesterov's.
    """
    return Recipe(objectives=[objectives.Entropy()], update=Update(lr=lr))


@register
def rpl(*, lr: float | None = None, q: float = 0.8) -> Recipe:
    """Robust pseudo-labelling: L = mean (1 − p_ŷ^q)/q.

    Rusak et al., "If your data distribution shifts, use self-learning", TMLR 2022. Adam at 1e-3 on small tasks,
    else SGD at 5e-4. Departure: plain momentum, where the reference code uses Nesterov's.
    """
    return Recipe(objectives=[objectives.RobustPseudoLabel(q)], update=Update(large=sgd(5e-4), lr=lr))


@register
def slr(*, lr: float | None = None) -> Recipe:
    """Soft likelihood ratio: L = KL(p̄ ‖ uniform) − 0.025·mean Σ p̃ log(p̃/(1 − p̃) + 1e-5).

    p̃ = min(p, 0.99), and p̄ is a running mean of p. Adam at 6e-4.

    Mummadi et al., "Test-time adaptation to distribution shift by confidence maximization and input
    transformation", arXiv 2106.14999. A reconstruction: the per-image loss is the reference code's, but the
    balance term, the 0.025 and the optimizer are unconfirmed. Departures: no input network, and every
    normalization layer trains.
    """
    return Recipe(
        objectives=[objectives.SoftLikelihoodRatio(0.025), objectives.ClassBalance()],
        update=Update(adam(6e-4), adam(6e-4), lr),
    )


@register
def cpl(*, lr: float | None = None, epsilon: float | None = None) -> Recipe:
    """Conjugate pseudo-labels of PolyLoss: L = mean [logsumexp z − y·z + ε y·(1 − p)], y ∝ p/(1 + εp).

    y is not detached. ε is 6 on small tasks, else 8; ε = 0 is Tent. SGD at 1e-3.

    Goyal et al., "Test time adaptation via conjugate pseudo-labels", NeurIPS 2022. Departures from the authors'
    code: y is in closed form rather than solved for; and as in oripress/CCC, whose protocol ABR adopts, there
    is no temperature and the output precedes the update.
    """
    return Recipe(
        objectives=[objectives.ConjugatePseudoLabel(epsilon)], update=Update(sgd(1e-3), sgd(1e-3), lr)
    )


@register
def aad(*, lr: float | None = None, neighbours: int = 5, dispersion: float = 1.0) -> Recipe:
    """Attract and disperse: L = mean [−Σ_{j near i} pᵢ·sg(p_j) + λ Σ_{m≠i} pᵢ·p_m].

    Yang et al., "Attracting and dispersing", NeurIPS 2022, in the online form and at the rates of the DSS paper:
    Adam at 1e-4 on small tasks, else SGD at 1e-7. A reconstruction, since that paper gives no neighbour count,
    λ, bank or optimizer. Departures from the offline original: neighbours come from the batch, λ is constant,
    only normalization layers train, and a single image teaches nothing.
    """
    return Recipe(
        selection=Selection(least=2),
        objectives=[objectives.AttractAndDisperse(neighbours, dispersion)],
        update=Update(adam(1e-4), sgd(1e-7), lr),
    )
