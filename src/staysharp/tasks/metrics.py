"""The field's scores for labels, masks and boxes, in percent. Each is None if there is nothing to find."""

import io
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from staysharp.errors import import_extra

BoxRows = Sequence[Sequence[float]]
"""An image's boxes: class, left, top, right, bottom, and then a score or, for a true box, 1 if it is a crowd."""


def mean_average_precision(truth: ArrayLike, confidences: ArrayLike) -> float | None:
    """Over the labels that occur. Both arrays are images × labels."""
    precision = import_extra("sklearn.metrics", "metrics").average_precision_score
    labels = zip(np.transpose(truth), np.transpose(confidences), strict=True)
    found = [precision(present, scores) for present, scores in labels if present.any()]
    return 100 * float(np.mean(found)) if found else None


def pixel_pairs(truth: NDArray[Any], predicted: NDArray[Any], classes: int) -> list[list[int]]:
    """How often each true class met each predicted one. A true value that is no class marks an unlabelled pixel."""
    labelled = (truth >= 0) & (truth < classes)
    counts = np.bincount(truth[labelled].astype(np.int64) * classes + predicted[labelled])
    return [[*divmod(pair, classes), int(counts[pair])] for pair in np.flatnonzero(counts).tolist()]


def mean_iou(pairs: Sequence[Sequence[int]]) -> float | None:
    """The mean of |true ∩ predicted| / |true ∪ predicted| over the classes that occur, from `pixel_pairs`."""
    if not pairs:
        return None
    true, predicted, counts = np.transpose(pairs)
    jaccard = import_extra("sklearn.metrics", "metrics").jaccard_score
    return 100 * float(
        jaccard(true, predicted, labels=np.unique(true), average="macro", sample_weight=counts)
    )


def box_precisions(truth: Sequence[BoxRows], found: Sequence[BoxRows]) -> tuple[float, float] | None:
    """COCO's AP at an overlap of 0.5, and its mean over the overlaps from 0.5 to 0.95, for boxes of all sizes."""
    if all(any(box[5:]) for boxes in truth for box in boxes):
        return None
    with redirect_stdout(io.StringIO()):
        evaluation = import_extra("pycocotools.cocoeval", "metrics").COCOeval(
            _coco(truth, "iscrowd"), _coco(found, "score"), "bbox"
        )
        evaluation.params.areaRng, evaluation.params.maxDets = [[0, np.inf]], [100]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = np.ma.masked_less(evaluation.eval["precision"], 0)
    return 100 * float(precision[0].mean()), 100 * float(precision.mean())


def _coco(images: Sequence[BoxRows], last: str) -> Any:
    rows: Iterable[Any] = ((image, *box) for image, boxes in enumerate(images) for box in boxes)
    annotations = [
        {"id": number, "image_id": image, "category_id": int(label), "bbox": [x, y, right - x, bottom - y]}
        | {"area": (right - x) * (bottom - y), last: sum(rest)}
        for number, (image, label, x, y, right, bottom, *rest) in enumerate(rows, 1)
    ]
    coco = import_extra("pycocotools.coco", "metrics").COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": label} for label in {each["category_id"] for each in annotations}],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco
