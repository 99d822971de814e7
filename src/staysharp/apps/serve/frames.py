"""From an upload to pixels, and from a pass to JSON."""

import io
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from staysharp.apps.run.frames import Frame
from staysharp.apps.run.rows import GUESS, Guess, JsonLines, Row
from staysharp.apps.serve.settings import MEGA, RefusalError, Settings
from staysharp.core.fleet import Answer
from staysharp.streams.images import TOO_LARGE, UnreadableImageError, _identify, full_size, read_image
from staysharp.tasks.findings import Findings, View
from staysharp.zoo import Preprocessing

NOT_FINITE = "The model's output for this picture is not finite."


def decoded(upload: bytes, preprocessing: Preprocessing, settings: Settings) -> tuple[Tensor, View]:
    """As uint8 CHW. A picture with too many pixels is refused by its header."""
    too_large = RefusalError(413, f"The picture has over {settings.max_pixels / MEGA:g} million pixels.")
    pixels = 0
    with suppress(Exception):  # `read_image` names the cause
        pixels = math.prod(_identify(io.BytesIO(upload)).size)
    if pixels > settings.max_pixels:
        raise too_large
    try:
        picture = read_image(io.BytesIO(upload), max(preprocessing.resized), settings.bit_depth)
    except UnreadableImageError as error:
        unreadable = RefusalError(400, f"The body must be an image file, and is not: {error.cause}.")
        raise too_large if error.cause == TOO_LARGE else unreadable from None
    return preprocessing.prepare(picture).contiguous(), View.of(full_size(picture))


def found_as_json(answer: Answer, findings: Findings[Any], view: View) -> dict[str, Any]:
    [found] = findings.of(answer.result.output, answer.confidences)
    if found is None:
        raise RefusalError(422, NOT_FINITE)
    return {findings.field: findings.given(found, view), "adapted": answer.adapted}


def as_json(answer: Answer, class_names: Sequence[str] | None, top_k: int) -> dict[str, Any]:
    """The fields of a row of `staysharp run`, as far as they apply."""
    probabilities = answer.confidences[0]
    confidences, classes = probabilities.topk(min(top_k, len(probabilities)))
    guesses = list(map(Guess, classes.tolist(), confidences.tolist(), strict=True))
    if not math.isfinite(guesses[0].confidence):
        raise RefusalError(422, NOT_FINITE)
    row = json.loads(JsonLines(class_names, (), top_k).record(Row(Frame(""), guesses)))
    return {name: row[name] for name in (*GUESS, "top") if name in row} | {"adapted": answer.adapted}
