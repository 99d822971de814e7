"""From a batch of frames to its rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from staysharp.apps.run.frames import Frame
from staysharp.apps.run.rows import Guess, Row
from staysharp.core.adapter import Adapter
from staysharp.core.step_report import StepReport
from staysharp.errors import OptionError
from staysharp.zoo import Preprocessing


@dataclass(frozen=True)
class Answer:
    """A row for each frame. `images` are the readable ones as the model saw them, if there were any."""

    rows: list[Row]
    images: Tensor | None = None
    step: StepReport = StepReport()


@dataclass(frozen=True)
class Predictor:
    """The `frozen` model, if there is one, also sees each adapted frame whose position passes `compares`."""

    NOT_FINITE: ClassVar[str] = "the model's output is not finite"

    adapter: Adapter
    preprocessing: Preprocessing
    device: torch.device
    top_k: int = 1
    frozen: Adapter | None = None
    compares: Callable[[int], bool] = lambda position: True
    shadow: bool = False

    def __call__(self, batch: Sequence[Frame], position: int = 0) -> Answer:
        """Predict the batch, which begins at `position`, and let the adapter learn from it.

        A reset marks one row: the batch's first if it came before the prediction, and otherwise its last.
        """
        rows = [Row(frame, error=frame.error) for frame in batch]
        pixels = {index: frame.pixels for index, frame in enumerate(batch) if frame.pixels is not None}
        if not pixels:
            return Answer(rows)
        readable = list(pixels)
        sampled = [self.frozen is not None and self.compares(position + index) for index in readable]
        try:
            images = self.preprocessing.normalize(torch.stack(list(pixels.values())).to(self.device))
            guesses, step = self._read(self.adapter, images), self.adapter.last_step
            frozen = {place: top for place, top in enumerate(guesses) if not step.adapted[place]}
            wanted = [place for place, chosen in enumerate(sampled) if chosen and place not in frozen]
            if self.frozen and wanted:
                frozen |= zip(wanted, self._read(self.frozen, images[wanted]), strict=True)
        except torch.OutOfMemoryError as error:
            raise OptionError(f"{self.device} ran out of memory. Lower --batch-size.") from error
        marked = None if not step.reset else 0 if step.reset_before else len(readable) - 1
        for place, (index, top) in enumerate(zip(readable, guesses, strict=True)):
            row = Row(
                batch[index],
                reset=place == marked,
                adapted=step.adapted[place],
                skipped=place in step.skipped,
                sampled=sampled[place],
            )
            rows[index] = self._row(row, position + index, top, frozen.get(place))
        return Answer(rows, images, step)

    def _read(self, adapter: Adapter, images: Tensor) -> list[Any]:
        return likeliest(adapter, images, self.top_k)

    def _row(self, row: Row, position: int, own: Any, frozen: Any) -> Row:
        """With what `_read` gave for each model."""
        error, shadowing = (
            "" if (frozen if self.shadow else own) else self.NOT_FINITE,
            frozen if self.shadow else None,
        )
        return replace(
            row, guesses=own, error=error, frozen=frozen[0] if frozen else None, shadowing=shadowing
        )


def likeliest(adapter: Adapter, images: Tensor, count: int) -> list[list[Guess]]:
    """Each image's likeliest classes, or none if its output is not finite."""
    adapter(images)
    probabilities = adapter.last_step.probabilities
    assert probabilities is not None  # set by every call
    confidences, classes = probabilities.topk(count)
    return [
        list(map(Guess, indices, values, strict=True)) if math.isfinite(values[0]) else []
        for indices, values in zip(classes.tolist(), confidences.tolist(), strict=True)
    ]
