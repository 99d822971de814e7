"""Methods without gradients."""

from staysharp.methods.recipe import Recipe, register
from staysharp.parts.readouts import LaplacianSmoothing
from staysharp.parts.statistics import Statistics


@register
def source() -> Recipe:
    """The frozen model, with its stored statistics."""
    return Recipe(statistics=Statistics())


@register
def bn() -> Recipe:
    """Normalize each batch by its own statistics: y = γ(x − μ_batch)/√(σ²_batch + ε) + β.

    Schneider et al., "Improving robustness against common corruptions by covariate shift adaptation",
    NeurIPS 2020. Departure: a layer that sees one value per channel uses its stored statistics.
    """
    return Recipe()


@register
def lame(*, neighbours: int = 5) -> Recipe:
    """Keep the model frozen, and make the outputs of similar images agree. Returns probabilities.

    Iterate Y ← softmax(log p + WY) to a fixed point, where W = exp(−D²/2σ²), D holds the distances between
    unit features, and σ is the mean distance to the `neighbours`-th nearest image, counting itself.

    Boudiaf et al., "Parameter-free online test-time adaptation", CVPR 2022. Departure: where σ = 0 the result
    is p rather than NaN.
    """
    return Recipe(statistics=Statistics(), readout=LaplacianSmoothing(neighbours))
