"""The default recipe."""

from staysharp.methods.recipe import Recipe, register
from staysharp.methods.selective import abr


@register
def auto(*, lr: float | None = None, redundancy_margin: float | None = None) -> Recipe:
    """The default: `abr`."""
    return abr(lr=lr, redundancy_margin=redundancy_margin)
