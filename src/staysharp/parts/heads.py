"""Readouts that correct the last layer of a frozen model."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from staysharp.domains.judge import temperature_for
from staysharp.errors import ModelError
from staysharp.model.edits import Head, head_at, linear_head, run_edited, write_head
from staysharp.model.network import Inputs, Network, Pass
from staysharp.model.norms import Moments
from staysharp.parts.base import require_number, state
from staysharp.parts.losses import entropy
from staysharp.parts.readouts import Prediction, Readout
from staysharp.parts.step import Step


@dataclass(eq=False)
class HeadCorrection(Readout):
    path: str = state("", on_reset="keep")
    """Where the head is. It is state so that an adapter which was only loaded can be exported."""
    learns = True


@dataclass(eq=False)
class Recentring(HeadCorrection):
    """NEO's: head(z − m) = head(z) − Wm, where m follows the mean feature and starts at zero."""

    rate: float = 0.1
    cumulative: bool = False
    offset: Tensor | None = state()
    """Wm."""
    seen: int = state(0)
    edits_layers = True

    def __post_init__(self) -> None:
        require_number("rate", self.rate, 0, 1)

    def predict(self, step: Step) -> Prediction:
        head = linear_head(step.network, "neo")
        self.path = head.site.path
        before = torch.zeros_like(head.bias) if self.offset is None else self.offset
        self.seen += len(step.images)
        rate = len(step.images) / self.seen if self.cumulative else self.rate

        def centre(scores: Tensor) -> Tensor:
            self.offset = before.lerp(scores.flatten(0, -2).mean(0) - head.bias, rate)
            return scores - self.offset

        result = run_edited(step.network, step.inputs, {head.site: centre})
        return Prediction.of(result)

    def steady(self, network: Network, inputs: Inputs, weights: Tensor, moments: Moments | None) -> Pass:
        offset = 0.0 if self.offset is None else self.offset
        return run_edited(network, inputs, {linear_head(network, "neo").site: lambda scores: scores - offset})

    def write(self, network: Network, model: nn.Module) -> None:
        if self.offset is not None:
            head = head_at(network.working, self.path)
            write_head(model, head._replace(bias=head.bias - self.offset))


def scale_for(scores: Tensor, confidence: float) -> float:
    """The factor s at which mean max softmax(s·scores) = `confidence`."""
    return 1 / temperature_for(scores.cpu().double().numpy(), confidence)


@dataclass(eq=False)
class Templates(HeadCorrection):
    """T3A's: z·c_k/‖c_k‖, where c_k sums the `supports` surest unit features that were predicted as k."""

    supports: int = 20
    kept: dict[int, Tensor] = state({})
    """By class, rows of an entropy and then a unit feature."""
    templates: Tensor | None = state()
    scale: float = state(1.0)

    def __post_init__(self) -> None:
        require_number("supports", self.supports, 1, whole=True)

    def predict(self, step: Step) -> Prediction:
        head = self._head(step.network)
        self.path = head.site.path
        if self.templates is None:
            for rows in head.weight.split(1024):
                self._admit(rows, functional.linear(rows, head.weight, head.bias))
        self._admit(step.live.features, step.live.logits)
        scores = self._scores(step.live.features)
        self.scale = scale_for(scores, float(step.live.probabilities.amax(1).mean()))
        return Prediction(step.live, self.scale * scores, (self.scale * scores).softmax(1))

    def steady(self, network: Network, inputs: Inputs, weights: Tensor, moments: Moments | None) -> Pass:
        frozen = network.run(inputs)
        if self.templates is None:
            return frozen
        return replace(frozen, logits=self.scale * self._scores(frozen.features))

    def write(self, network: Network, model: nn.Module) -> None:
        if self.templates is not None:
            head = head_at(network.working, self.path)
            weight = self.scale * (self.templates - self.templates.mean(0))
            write_head(model, Head(head.site, weight, torch.zeros_like(head.bias)))

    def _admit(self, features: Tensor, logits: Tensor) -> None:
        rows = torch.cat([entropy(logits)[:, None], functional.normalize(features)], 1)
        labels = logits.argmax(1)
        present = labels.unique()
        sums = []
        for label in present.tolist():
            rivals = torch.cat([self.kept.get(label, rows[:0]), rows[labels == label]])
            self.kept[label] = rivals[rivals[:, 0].argsort(stable=True)[: self.supports]]
            sums.append(self.kept[label][:, 1:].sum(0))
        before = (
            rows.new_zeros(logits.shape[1], features.shape[1]) if self.templates is None else self.templates
        )
        self.templates = before.index_copy(0, present, functional.normalize(torch.stack(sums)))

    def _scores(self, features: Tensor) -> Tensor:
        assert self.templates is not None
        scores = features @ self.templates.T
        return scores - scores.mean(1, keepdim=True)

    @staticmethod
    def _head(network: Network) -> Head:
        head = linear_head(network, "t3a")
        if len(head.weight) != network.anatomy.classes:
            raise ModelError(
                f"'t3a' starts from one row of the last layer for each class, but {type(network.model).__name__} "
                f"has {len(head.weight)} rows there and {network.anatomy.classes} classes."
            )
        return head
