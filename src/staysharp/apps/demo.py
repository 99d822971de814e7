"""A whole experiment in seconds: train on scikit-learn's digits, drift them, and adapt."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from staysharp.core.factory import adapt
from staysharp.errors import import_extra

BATCH_SIZE, BATCHES_PER_SHIFT, LAPS = 64, 30, 6
LEARNING_RATE = 0.2
"""200 times Tent's default, so that a collapse that takes hours of video shows in seconds."""

SHIFTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "dim light": lambda x, noise: 0.25 * x + 0.05 * noise,
    "sensor noise": lambda x, noise: x + 0.35 * noise,
    "glare": lambda x, noise: 0.5 * x + 0.5 + 0.12 * noise,
    "blur": lambda x, noise: functional.avg_pool2d(x, 3, 1, 1) + 0.08 * noise,
}
CONTENDERS = {
    "Frozen": ("source", None),
    "The default: adapt(model)": ("auto", None),
    "Adapting without resets (Tent)": ("tent", "none"),
    "Adapting with resets (Tent + DSS)": ("tent", "dss"),
}


@dataclass(frozen=True)
class Outcome:
    laps: list[float]
    """Accuracy in percent on each lap through the shifts."""
    resets: int


def load_digits() -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Images from 0 to 1 with their labels: one half to train on, and one to drift."""
    digits = import_extra("sklearn.datasets", "demo").load_digits()
    images, labels = torch.tensor(digits.images / 16).float()[:, None], torch.tensor(digits.target)
    return (images[::2], labels[::2]), (images[1::2], labels[1::2])


def train(images: Tensor, labels: Tensor, seed: int) -> nn.Module:
    def block(inputs: int, outputs: int, stride: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = nn.Sequential(
            block(1, 16, 1), block(16, 32, 2), block(32, 32, 2), nn.Flatten(), nn.Linear(128, 10)
        )
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for _ in range(300):
            rows = torch.randint(len(images), (BATCH_SIZE,))
            optimizer.zero_grad()
            functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
    return model.eval()


def drifting(images: Tensor, labels: Tensor, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    """One lap through the shifts."""
    for shift in SHIFTS.values():
        for _ in range(BATCHES_PER_SHIFT):
            rows = torch.randperm(len(images), generator=generator)[:BATCH_SIZE]
            noise = torch.randn(images[rows].shape, generator=generator)
            yield shift(images[rows], noise).clamp(0, 1), labels[rows]


def compete(
    model: nn.Module, method: str, reset: str | None, images: Tensor, labels: Tensor, seed: int
) -> Outcome:
    options = {"lr": LEARNING_RATE} if method == "tent" else {}
    adapter = adapt(model, method, reset=reset, precision="float32", **options)  # type: ignore[arg-type]
    generator, laps, resets = torch.Generator().manual_seed(seed), [], 0
    for _ in range(LAPS):
        hits = []
        for batch, truth in drifting(images, labels, generator):
            hits.append(adapter(batch).argmax(1) == truth)
            resets += adapter.last_step.reset
        laps.append(100 * float(torch.cat(hits).float().mean()))
    return Outcome(laps, resets)
