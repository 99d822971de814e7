"""From earlier versions of the state file to the present one. See `docs/state-format.md`."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from staysharp.domains import BLOCK, Array, judge
from staysharp.domains.alignment import EPSILON
from staysharp.domains.bank import LONGEST_REVIEW_GAP, Bank, Domain
from staysharp.domains.detection import Detector
from staysharp.domains.mixture import Mixture
from staysharp.model.clone import clone
from staysharp.model.corrections import Corrections
from staysharp.model.network import Network
from staysharp.model.norms import BatchNorms, Moments, install
from staysharp.model.weights import Weights
from staysharp.parts.batches import glance_at

Content = dict[str, Any]
_STATISTICS, _LESSONS, _RESET = "recipe.statistics.", "recipe.readout.lessons.", "recipe.reset."


def upgrade(content: Content, network: Network) -> None:
    """Bring the content of a file up to date."""
    if content["version"] <= 3:
        _to_version_4(content, network)
    if content["version"] <= 4:
        for fields in (content["now"], content["initial"]):
            if fields.get("screen.last") is not None:
                fields["screen.last"] = fields["screen.last"].float().cpu().numpy()
            if (scenes := fields.pop("recipe.readout.domains.scenes", None)) is not None:
                fields["screen.scenes"] = scenes


def _to_version_4(content: Content, network: Network) -> None:
    """Versions 1 to 3 differ only in fields that no longer exist."""
    recipe, now = content["recipe"], content["now"]
    if recipe["trains"] == "lower norms":
        recipe["trains"] = "lower norms by name"
    if recipe["method"] == "deyo":
        recipe["update"]["part"] = "BatchScaled"
    if recipe["selection"]["part"] == "BalancedMemory":
        key = "recipe.selection.entries"
        now[key] = [(image[None], *rest) for image, *rest in now[key]]
    if recipe["reset"]["part"] == "Pixels":
        detector = _detector(now[_RESET + "domain"], now[_RESET + "length"])
        pending = [detector.pending, *(glance_at(x).signatures for x in now[_RESET + "blocks.waiting"])]
        now[_RESET + "detector"] = replace(detector, pending=np.vstack(pending))
    if recipe["readout"]["part"] == "Gate":
        _to_domains(content, network)


def _to_domains(content: Content, network: Network) -> None:
    """`auto` held weights and statistics, now in a domain bank as corrections."""
    recipe, now = content["recipe"], content["now"]
    convert, own_policy = _Converter(network, recipe["trains"]), recipe["reset"]["part"] == "Recall"
    whole = convert.playing(now)
    remembered = [
        replace(convert(entry["estimate"], entry["student"]), spread=_array(entry["domain"]))
        for entry in now.get(_RESET + "bank", [])
    ]
    detector = _detector(now[_RESET + "domain"], now[_RESET + "length"]) if own_policy else Detector()
    bank = Bank((whole,), tuple(remembered), detector)
    if lanes := now.get("recipe.lanes.states"):
        components, owners = now["recipe.lanes.components"], np.eye(len(lanes))[now["recipe.lanes.lane_of"]]
        mixture, age = Mixture(*map(_array, components), owners), now["recipe.lanes.age"]  # type: ignore[call-arg]
        window = _array(now["recipe.lanes.window"][-age:])
        playing = [
            replace(convert.playing(lane) if lane else Domain(), spread=spread)
            for lane, (spread, _) in zip(lanes, mixture.spreads(window), strict=True)
        ]
        detector, look_at = _detector(*now["recipe.lanes.whole"][:2]), now["recipe.lanes.due"]
        bank = Bank(
            tuple(playing), bank.remembered, detector, mixture, window, age, look_at, whole.correction
        )

    # Another policy keeps its history, but for what it held in the layout of the old weights.
    vectors = tuple(_RESET + name for name in ("earlier", "sums", "averages", "age", "flips"))
    kept = ("screen.", "student.batches", "student.seed", "student.small", *([] if own_policy else [_RESET]))
    for name in ("now", "initial"):
        content[name] = {
            key: v for key, v in content[name].items() if key.startswith(kept) and key not in vectors
        }
    content["now"] |= {
        "student.weights": whole.deployed(convert.corrections.source),
        "recipe.readout.domains.bank": bank,
        "recipe.readout.review.views.votes": now[_STATISTICS + "votes"],
    }
    reset = {"part": "Domains"} if own_policy else recipe["reset"]
    content["recipe"] = {
        "method": recipe["method"],
        "trains": "corrections",
        "reset": reset,
        "screen": recipe["screen"],
    }


class _Converter:
    """Finds the correction that computes what a model does with given weights and statistics."""

    def __init__(self, network: Network, trains: str) -> None:
        self._network, self._trains, self._like = network, trains, network.weights.source.new_empty(0)
        self.corrections = Corrections(self._copy(), self._like)

    def playing(self, fields: Content) -> Domain:
        estimate = {key.removeprefix(_STATISTICS): value for key, value in fields.items()}
        domain, fair = self(estimate, fields["student.weights"]), fields[_LESSONS + "fair"]
        return replace(
            domain,
            shares=None if fair is None else judge.class_mix(_array(fair.mean(0)), len(fair)),
            sample=tuple(fields[_LESSONS + "blocks.waiting"]),
            review_at=0 if domain.choice == "frozen" else LONGEST_REVIEW_GAP,
        )

    def __call__(self, estimate: Content, student: Tensor) -> Domain:
        if estimate["count"] < 1:
            return Domain()
        corrections = self.corrections
        scale, shift, weights = corrections.split(corrections.source)
        scaled, shifted, moved = corrections.split(self._correction(student, None))
        gain, (mean, variance) = scaled / scale - 1, corrections.stored
        offset = ((shifted - shift) / scale + gain * mean) / (variance + EPSILON).sqrt()
        return Domain(
            correction=self._correction(estimate["weights"], estimate["moments"], estimate.get("reach", 1.0)),
            choice="early" if estimate["shallow"] else "full",
            gap=estimate.get("warrant") or judge.LARGE_GAP,
            learned=torch.cat([gain, offset, moved - weights]).nan_to_num(0, 0, 0).clamp(-10, 10),
            measured=float(estimate["count"]),
            novelty=0.0,
        )

    def _correction(self, vector: Tensor, moments: Moments | None, reach: float = 1.0) -> Tensor:
        model = self._copy()
        weights, norms = Weights(model, self._trains, self._like), BatchNorms(model)
        weights.use(weights.source.lerp(vector.to(self._like), reach))
        if moments is not None and norms.layers:
            for name, stored, own in zip(("running_mean", "running_var"), norms.stored, moments, strict=True):
                pieces = stored.lerp(own.to(stored), reach).split(norms.sizes)
                for layer, piece in zip(norms.layers, pieces, strict=True):
                    install(layer, name, piece)
        return Corrections(model, self._like).source

    def _copy(self) -> torch.nn.Module:
        return clone(self._network.model).to(self._network.dtype)


def _detector(spread: Tensor | None, blocks: int) -> Detector:
    return Detector() if spread is None else Detector(_array(spread), blocks * BLOCK)


def _array(tensor: Tensor) -> Array:
    return tensor.cpu().double().numpy()
