"""What answers a stream for the time being, apart from all that learns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from staysharp.domains.glance import Glance
from staysharp.domains.mixture import Mixture
from staysharp.model.network import Inputs, Network, Pass
from staysharp.model.outputs import take_rows
from staysharp.parts.batches import glance_at
from staysharp.parts.refit import Refit


@dataclass(frozen=True, eq=False)
class Lane:
    """The weights for one domain, and the head that labels have taught it."""

    weights: Tensor
    refit: Refit | None = None
    adapted: bool = False

    def same(self, other: Lane) -> bool:
        return self.weights is other.weights and self.refit is other.refit


@dataclass(frozen=True)
class Deployment:
    """It never changes, so one thread may predict with it while another learns the next."""

    lanes: tuple[Lane, ...]
    mixture: Mixture | None = None
    complete: bool = True
    """Whether its pass is the answer, with nothing done to it afterwards."""

    def by_row(self, images: Tensor, glance: Glance | None = None) -> list[Lane]:
        if self.mixture is None:
            return [self.lanes[0]] * len(images)
        with np.errstate(all="ignore"):  # a broken frame may go to any lane
            routes = self.mixture.route((glance or glance_at(images)).signatures)
        return [self.lanes[route] for route in routes]


class Ahead(NamedTuple):
    """A pass that was made before its step."""

    result: Pass
    lane: Lane | None = None
    """With which it was made. Without one it is the answer, whatever the step decides."""


def answer(network: Network, inputs: Inputs, rows: Sequence[Lane]) -> Pass:
    """One pass, in which each row gets its own lane. Several need `network.corrects_by_row`."""
    lanes = list(dict.fromkeys(rows))
    weights = [lane.weights for lane in lanes]
    alike = all(each is weights[0] for each in weights)
    result = (
        network.run(inputs, weights[0])
        if alike
        else network.predict(inputs, weights, [*map(lanes.index, rows)])
    )
    for lane in lanes:
        if lane.refit is not None:
            own = torch.tensor([row is lane for row in rows], device=result.logits.device)
            refitted = lane.refit(result.logits, result.features)
            result = replace(result, logits=refitted.where(own[:, None], result.logits))
    return result


def rows_of(result: Pass, rows: Tensor | slice) -> Pass:
    output, logits, features = take_rows(
        (result.output, result.logits, result.features), rows, len(result.logits)
    )
    return replace(result, output=output, logits=logits, features=features)
