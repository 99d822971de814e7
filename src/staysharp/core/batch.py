"""The caller's batch around its step: what is read of it first, and the rows that the step leaves out."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from staysharp.domains import Array
from staysharp.domains.glance import Glance
from staysharp.model.network import Inputs, Network, Pass
from staysharp.model.outputs import join_rows, map_tensors
from staysharp.parts.batches import glance_with
from staysharp.parts.deployment import Ahead
from staysharp.parts.readouts import Prediction, Readout
from staysharp.tasks import Task


@dataclass
class Batch:
    """What is known of a batch before its step."""

    inputs: Inputs
    glance: Glance
    ahead: Ahead | None = None
    fetched: list[tuple[Tensor, Array]] = field(default_factory=list)

    def completed(
        self,
        network: Network,
        readout: Readout,
        steady: Callable[[Inputs], Pass],
        sound: list[bool],
        fresh: list[int],
        known: Prediction | None,
    ) -> Prediction:
        """Predict the skipped images too. Those that are not sound get NaN."""
        inputs, ahead, rest = self.inputs, self.ahead, sorted(set(range(len(sound))) - set(fresh))
        broken = None if all(sound) else ~torch.tensor(sound, device=network.device)
        if broken is not None:
            blanked = inputs.images.masked_fill(broken.view(-1, *[1] * (inputs.images.ndim - 1)), 0)
            inputs = inputs.showing(blanked)
        if ahead and (ahead.lane is None or (known is None and broken is None)):
            basis = ahead.result
        elif known is not None and network.separable(inputs):
            others = steady(inputs[torch.tensor(rest)])
            pairs = [(each.output, each.logits) for each in (known.basis, others)]
            output, logits = join_rows(pairs, [fresh, rest])
            basis = replace(others, output=output, logits=logits.detach())
        else:
            basis = steady(inputs)
        logits = basis.logits.clone()
        if broken is not None:
            logits[broken] = torch.nan
        probabilities = logits.softmax(1)
        scores = probabilities.clone() if readout.gives_probabilities else logits
        if known is not None:
            scores[fresh], probabilities[fresh] = known.scores, known.probabilities
        return Prediction(basis, scores, probabilities)


def fetched(
    task: Task, inputs: Inputs, probabilities: Tensor, *others: Tensor
) -> tuple[Glance, list[tuple[Tensor, Array]]]:
    """A glance, and these tensors as arrays, in one wait for the device. Probabilities come as their summary."""
    read = (each.detach() for each in (task.summary(probabilities), *others))
    glance, arrays = glance_with(inputs.images, *read)
    return glance, list(zip((probabilities, *others), arrays, strict=True))


def stand_in(empty: Inputs) -> Inputs:
    """Two blank images for an empty batch, which many models cannot run."""

    def filled(place: str, column: Any) -> Any:
        blank = place in empty.per_image and isinstance(column, Tensor)
        return column.new_zeros(2, *column.shape[1:]) if blank else column

    return replace(empty.mapped(filled), images=empty.images.new_zeros(2, *empty.images.shape[1:]))


def returned(output: Any, inputs: Inputs) -> Any:
    dtype = inputs.images.dtype
    return map_tensors(lambda t: t.detach().to(dtype) if t.is_floating_point() else t, output)
