"""What a model finds in a picture that has no one class: how that is given, compared, drawn and scored."""

import base64
import colorsys
import io
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from staysharp.class_metrics import Confusion
from staysharp.errors import ModelError, import_extra
from staysharp.tasks import Detection, Multilabel, Segmentation, metrics
from staysharp.tasks.detection import Boxes, boxes
from staysharp.tasks.segmentation import masks

THRESHOLD, UNLABELLED, MOST_BOXES, MOST_NAMED = 0.5, 255, 100, 6
LARGEST_MAPS = 2**26
"""Numbers in one image's enlarged probabilities. Beyond that, the mask itself is enlarged."""
SOFTWARE = "staysharp"
"""Signs each mask."""
Json = dict[str, Any]


class View(NamedTuple):
    """An upright picture's width and height, and the rectangle of it that the model saw."""

    size: tuple[int, int]
    x: int
    y: int
    width: int
    height: int

    @classmethod
    def of(cls, size: tuple[int, int], region: Sequence[int] | None = None) -> View:
        return cls(size, *(region or (0, 0, *size)))


@dataclass(frozen=True)
class Findings[Found](ABC):
    """`size` is the height and width of the model's input. What is less sure than `threshold` is only scored."""

    field: ClassVar[str]
    """What a row calls them."""
    units: ClassVar[str]
    """What a share of `change` counts."""
    metrics: ClassVar[tuple[str, ...]]
    scoring_module: ClassVar[str] = "sklearn.metrics"

    classes: int
    names: Sequence[str] | None
    size: tuple[int, int]
    threshold: float = THRESHOLD

    def of(self, output: Any, probabilities: Tensor) -> list[Found | None]:
        """For each image of a call, or None if its output is not finite."""
        finite = probabilities.flatten(1).sum(1).isfinite().tolist()
        found = self._each(output, probabilities)
        return [each if ok else None for each, ok in zip(found, finite, strict=True)]

    def scores(self, evidence: Iterable[Any]) -> dict[str, float]:
        """Each of `metrics` from all images' `evidence`. Empty if the truth holds nothing to find."""
        values = self._scores(evidence) or ()
        return {name: value for name, value in zip(self.metrics, values, strict=False) if value is not None}

    def require_scoring(self) -> None:
        import_extra(self.scoring_module, "metrics")

    @abstractmethod
    def given(self, found: Found, view: View) -> Any:
        """As a JSON value, in the picture's own pixels."""

    @abstractmethod
    def change(self, found: Found, other: Found) -> float:
        """The share in which two answers differ."""

    @abstractmethod
    def evidence(self, found: Found, truth: Any, view: View) -> Any:
        """All that scoring needs of one image, as a JSON value."""

    @abstractmethod
    def draw(self, found: Found, image: Image.Image) -> str:
        """Mark it on an image of what the model saw, and return a caption."""

    @abstractmethod
    def _scores(self, evidence: Iterable[Any]) -> Sequence[float | None] | None: ...

    def _each(self, output: Any, probabilities: Tensor) -> Sequence[Any]:
        return probabilities.unbind()

    def _name(self, index: int) -> str:
        return self._guess(index, 0)["class_name"] or f"class {index}"

    def _guess(self, index: int, confidence: float) -> Json:
        name = self.names[index] if self.names and index < len(self.names) else None
        return {"class_index": index, "class_name": name, "confidence": round(confidence, 6)}


class Labels(Findings[Tensor]):
    """The truth is the labels that are present."""

    field, units, metrics = "labels", "labels", ("mAP",)

    def given(self, found: Tensor, view: View) -> list[Json]:
        return [self._guess(*each) for each in self._sure(found).items()]

    def change(self, found: Tensor, other: Tensor) -> float:
        own, others = (self._sure(each).keys() for each in (found, other))
        return len(own ^ others) / max(1, len(own | others))

    def evidence(self, found: Tensor, truth: Iterable[int], view: View) -> Any:
        return sorted(truth), found.tolist()

    def draw(self, found: Tensor, image: Image.Image) -> str:
        return _listed([f"{self._name(index)} {sure:.0%}" for index, sure in self._sure(found).items()])

    def _scores(self, evidence: Iterable[Any]) -> Sequence[float | None]:
        rows = [(np.isin(range(self.classes), true), np.array(found)) for true, found in evidence]
        return [metrics.mean_average_precision(*zip(*rows, strict=True))] if rows else []

    def _sure(self, found: Tensor) -> dict[int, float]:
        ranked = sorted(enumerate(found.tolist()), key=lambda each: -each[1])
        return {index: confidence for index, confidence in ranked if confidence >= self.threshold}


class Masks(Findings[Tensor]):
    """The truth is an array of the picture's size. The answer is a palette PNG, in Base64."""

    field, units, metrics = "mask", "pixels", ("mIoU",)

    def png(self, found: Tensor, view: View) -> bytes:
        """Each pixel is its class, or `UNLABELLED` where the model did not look."""
        whole, file, signature = Image.new("P", view.size, UNLABELLED), io.BytesIO(), PngInfo()
        whole.paste(self._mask(found, view.width, view.height), (view.x, view.y))
        whole.putpalette(PALETTE)
        signature.add_text("Software", SOFTWARE)
        whole.save(file, "PNG", pnginfo=signature)
        return file.getvalue()

    def given(self, found: Tensor, view: View) -> str:
        return base64.b64encode(self.png(found, view)).decode()

    def change(self, found: Tensor, other: Tensor) -> float:
        return float((found.max(0).indices != other.max(0).indices).float().mean())

    def evidence(self, found: Tensor, truth: NDArray[Any], view: View) -> Any:
        seen = truth[view.y : view.y + view.height, view.x : view.x + view.width]
        return metrics.pixel_pairs(seen, np.array(self._mask(found, view.width, view.height)), self.classes)

    def draw(self, found: Tensor, image: Image.Image) -> str:
        mask = self._mask(found, *image.size)
        mask.putpalette(PALETTE)
        image.paste(Image.blend(image, mask.convert("RGB"), 0.5))
        ranked = Counter(dict(enumerate(mask.histogram()))).most_common()
        shares = {at: n / math.prod(mask.size) for at, n in ranked if 100 * n >= math.prod(mask.size)}
        for place, index in enumerate(list(shares)[:MOST_NAMED]):
            _tag(image, (3, 2 + 13 * place), self._name(index), index)
        return _listed([f"{self._name(index)} {share:.0%}" for index, share in shares.items()])

    def _scores(self, evidence: Iterable[Any]) -> Sequence[float | None]:
        return [metrics.mean_iou(Confusion(pair for pairs in evidence for pair in pairs).cells())]

    def _mask(self, found: Tensor, width: int, height: int) -> Image.Image:
        if len(found) > UNLABELLED:
            raise ModelError(f"A PNG mask holds {UNLABELLED} classes, and this model has {len(found)}.")
        scale = min(1, math.sqrt(LARGEST_MAPS / (len(found) * width * height)))
        mask = masks(found[None], (math.ceil(scale * height), math.ceil(scale * width)))[0]
        return Image.fromarray(mask.byte().cpu().numpy()).resize((width, height), Image.Resampling.NEAREST)


class Objects(Findings[Boxes]):
    """The truth is `metrics.BoxRows` with corners from 0 to 1 over the whole picture."""

    field, units, metrics, scoring_module = "boxes", "boxes", ("AP50", "AP"), "pycocotools.coco"

    def rows(self, found: Boxes, view: View, least: float = 0) -> list[list[Any]]:
        """As `metrics.BoxRows` in the picture's pixels."""
        corners = found.corners.double().numpy() * ((view.width, view.height) * 2) + (view.x, view.y) * 2
        each = zip(found.labels.tolist(), corners.round(2).tolist(), found.scores.tolist(), strict=True)
        return [[label, *box, round(score, 6)] for label, box, score in each if score >= least]

    def given(self, found: Boxes, view: View) -> list[Json]:
        rows = self.rows(found, view, self.threshold)
        return [self._guess(label, score) | {"box": box} for label, *box, score in rows]

    def change(self, found: Boxes, other: Boxes) -> float:
        """Of both answers' boxes, those that none of their class in the other overlaps by half."""
        from torchvision.ops import box_iou

        own, others = (Boxes(*(x[each.scores >= self.threshold] for x in each)) for each in (found, other))
        same = (box_iou(own.corners, others.corners) >= 0.5) | (own.corners[:, None] == others.corners).all(2)
        same &= own.labels[:, None] == others.labels
        return int((~same.any(0)).sum() + (~same.any(1)).sum()) / max(1, sum(same.shape))

    def evidence(self, found: Boxes, truth: Iterable[Sequence[float]], view: View) -> Any:
        """A box that lies mostly outside the view counts as a crowd, which need not be found."""
        seen, low, high = [], (view.x, view.y) * 2, (view.x + view.width, view.y + view.height) * 2
        for label, *corners, crowd in truth:
            whole = np.multiply(corners, view.size * 2)
            cut = whole.clip(low, high)
            if (area := np.prod(cut[2:] - cut[:2])) > 0:
                ignored = crowd or 2 * area < np.prod(whole[2:] - whole[:2])
                seen.append([label, *cut.tolist(), int(ignored)])
        return seen, self.rows(found, view)

    def draw(self, found: Boxes, image: Image.Image) -> str:
        rows, pen = self.rows(found, View.of(image.size), self.threshold), ImageDraw.Draw(image)
        for label, left, top, right, bottom, score in reversed(rows):
            pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=_colour(label), width=2)
            _tag(image, (left + 2, top + 1), f"{self._name(label)} {score:.0%}", label)
        counts = Counter(self._name(row[0]) for row in rows)
        return _listed([f"{count} × {name}" for name, count in counts.items()])

    def _each(self, output: Any, probabilities: Tensor) -> Sequence[Boxes]:
        """The surest first."""
        found = boxes(output, self.size, self.classes)
        orders = (torch.argsort(each.scores, descending=True, stable=True)[:MOST_BOXES] for each in found)
        return [Boxes(*(x[order].cpu() for x in each)) for each, order in zip(found, orders, strict=True)]

    def _scores(self, evidence: Iterable[Any]) -> Sequence[float | None] | None:
        pairs = list(evidence)
        return metrics.box_precisions([true for true, _ in pairs], [found for _, found in pairs])


FINDINGS: dict[str, type[Labels | Masks | Objects]] = {
    Multilabel.name: Labels,
    Segmentation.name: Masks,
    Detection.name: Objects,
}


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items[:MOST_NAMED]) + ", …" * (len(items) > MOST_NAMED) or "nothing"


def _tag(image: Image.Image, place: tuple[float, float], text: str, index: int) -> None:
    pen = ImageDraw.Draw(image)
    left, top, right, bottom = pen.textbbox(place, text)
    pen.rectangle((left - 2, top - 2, right + 1, bottom + 1), fill=_colour(index))
    pen.text(place, text, fill="black")


def _colour(index: int) -> tuple[int, ...]:
    """Hues a golden angle apart, so that neighbours differ."""
    rgb = colorsys.hsv_to_rgb((0.58 + 0.382 * index) % 1, (0.85, 0.55, 0.7)[index % 3], (1, 0.85)[index % 2])
    return tuple(round(255 * value) for value in rgb)


PALETTE = [value for index in range(UNLABELLED) for value in _colour(index)] + [0, 0, 0]
