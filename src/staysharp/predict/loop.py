"""From batches of frames to rows."""

import math
from collections.abc import Iterator, Sequence

import torch

from staysharp.adapter import Adapter
from staysharp.errors import OptionError
from staysharp.predict.frames import Frame
from staysharp.predict.rows import Row
from staysharp.zoo import Preprocessing


def classify(
    batch: Sequence[Frame],
    preprocessing: Preprocessing,
    device: torch.device,
    adapter: Adapter,
    frozen: Adapter | None = None,
) -> Iterator[Row]:
    """Yield a row for each frame, and let the adapter learn from the batch.

    A reset marks one row: the batch's first if it came before the prediction, and otherwise its last.
    """
    yield from (Row(frame.position, frame.name, error=frame.error) for frame in batch if frame.pixels is None)
    readable = [(frame, frame.pixels) for frame in batch if frame.pixels is not None]
    if not readable:
        return
    try:
        images = preprocessing.normalize(torch.stack([pixels for _, pixels in readable]).to(device))
        best = _best(adapter, images)
        frozen_best = _best(frozen, images) if frozen else None
    except torch.OutOfMemoryError as error:
        raise OptionError(f"{device} ran out of memory. Lower --batch-size.") from error
    step = adapter.last_step
    marked = None if not step.reset else 0 if step.reset_before else len(readable) - 1
    for index, ((frame, _), (class_index, confidence)) in enumerate(zip(readable, best, strict=True)):
        reset = index == marked
        if math.isfinite(confidence):
            frozen_index = frozen_best[index][0] if frozen_best else None
            yield Row(frame.position, frame.name, class_index, confidence, reset, frozen_index=frozen_index)
        else:
            yield Row(frame.position, frame.name, reset=reset, error="the model's output is not finite")


def _best(adapter: Adapter, images: torch.Tensor) -> list[tuple[int, float]]:
    adapter(images)
    probabilities = adapter.last_step.probabilities
    assert probabilities is not None  # set by every call
    confidences, classes = probabilities.max(dim=1)
    return list(zip(classes.tolist(), confidences.tolist(), strict=True))
