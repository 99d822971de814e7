"""What one watched forward pass tells about a model, whatever Python it is written in."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from staysharp.model.norms import BatchNorms
from staysharp.model.outputs import ByImage, logits_of
from staysharp.tasks import Task, recognized


@dataclass(frozen=True)
class Anatomy:
    task: Task
    classes: int
    head: nn.Module | None
    """The layer whose input is the features: the one that makes the logits, else the last with weights."""
    convolutions: dict[int, nn.Conv2d]
    """By BatchNorm layer, the convolution whose output it reads unchanged."""
    growth: float
    """Elements of the largest activation, per element of the input."""


def examine(
    model: nn.Module, norms: BatchNorms, images: Tensor, run: Callable[[], Any], task_name: str | None
) -> Anatomy:
    calls: list[tuple[nn.Module, Tensor, int]] = []
    reads: list[tuple[int, Tensor, int]] = []
    weighted = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd)]
    plain = {layer for layer in weighted if type(layer) is nn.Conv2d and not layer._forward_hooks}
    hooks = [
        layer.register_forward_hook(lambda layer, _, y: calls.append((layer, y, y._version)))
        for layer in weighted
    ] + [
        norms.layers[i].register_forward_pre_hook(
            lambda _, x, i=i: reads.extend((i, t, t._version) for t in x[:1])
        )
        for i in norms.foldable
    ]
    try:
        output = run()
    finally:
        for hook in hooks:
            hook.remove()
    task = recognized(output, len(images), task_name, calls[-1][1] if calls else None)
    classes = task.logits(output).shape[1]

    makers = {(id(y), version): layer for layer, y, version in calls}
    uses = Counter([layer for layer, _, _ in calls] + [index for index, _, _ in reads])
    pairs = [(index, makers.get((id(x), version))) for index, x, version in reads]
    candidates = []
    if not isinstance(output, ByImage):
        scores = logits_of(output)
        candidates = (
            [layer for layer, y, _ in calls if y.data_ptr() == scores.data_ptr()]
            or [layer for layer, y, _ in calls if y.shape[1:2] == (scores.shape[1:2] or (1,))]
            or [layer for layer, _, _ in calls]
        )
    return Anatomy(
        task=task,
        classes=classes,
        head=candidates[-1] if candidates else None,
        convolutions={
            index: layer
            for index, layer in pairs
            if isinstance(layer, nn.Conv2d) and layer in plain and uses[layer] == uses[index] == 1
        },
        growth=max([images.numel(), *(y.numel() for _, y, _ in calls)]) / images.numel(),
    )


def noise_like(images: Tensor, count: int) -> Tensor:
    """Synthetic images of the same size, which are always the same."""
    noise = torch.rand(count, *images.shape[1:], generator=torch.Generator().manual_seed(0))
    return noise.to(images.device)


def features_at(head: nn.Module | None, x: Tensor) -> Tensor:
    """One vector for each image from what the head takes: the mean over its places."""
    channels_first = x.movedim(-1, 1) if x.ndim > 2 and isinstance(head, nn.Linear) else x
    return x if x.ndim <= 2 else channels_first.flatten(2).mean(2)


def alike(expected: list[Tensor], actual: list[Tensor], share: float = 1e-4) -> bool:
    """Whether two outputs differ by no more than rounding, which is coarse in a GPU's TF32 convolutions."""
    return len(expected) == len(actual) and all(
        a.shape == b.shape
        and torch.allclose(
            a.float(), b.float(), 0, (1e-2 if a.is_cuda else share) * float(a.float().abs().max())
        )
        for a, b in zip(expected, actual, strict=True)
        if a.numel()
    )
