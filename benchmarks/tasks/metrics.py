"""Each task's metric in percent, from a model's own outputs for the batches of a stream."""

import io
from contextlib import redirect_stdout

import numpy as np
import torch
from sklearn.metrics import accuracy_score, average_precision_score, jaccard_score
from torch.nn import functional
from torchvision.ops import box_convert

from tasks.pools import UNLABELLED


def accuracy(outputs, truth):
    return 100 * accuracy_score(truth, torch.cat(outputs).argmax(1).cpu())


def mean_ap(outputs, truth):
    """Over the labels that occur."""
    present = truth.any(0).bool()
    return 100 * average_precision_score(truth[:, present], torch.cat(outputs).float().cpu()[:, present])


def mean_iou(outputs, truth):
    """Over the labelled pixels and the classes that occur, with the logits enlarged to the masks' size."""
    logits = (output["out" if "out" in output else "logits"].float() for output in outputs)
    masks = [functional.interpolate(x, truth.shape[1:], mode="bilinear").max(1).indices.cpu() for x in logits]
    labelled = truth != UNLABELLED
    counts = (truth[labelled].long() * UNLABELLED + torch.cat(masks)[labelled]).bincount()
    true, predicted = np.divmod(np.arange(len(counts)), UNLABELLED)  # each pair once, as pixels are millions
    occurring = np.unique(true[counts > 0])
    return 100 * jaccard_score(true, predicted, labels=occurring, average="macro", sample_weight=counts)


def ap50(outputs, truth):
    """COCO's, where each of DETR's queries is a detection of its likeliest class but "no object"."""
    from pycocotools.cocoeval import COCOeval

    logits, boxes = (
        torch.cat([each[key] for each in outputs]).float().cpu() for key in ("logits", "pred_boxes")
    )
    scores, classes = logits.softmax(2)[..., :-1].max(2)
    found = torch.cat([classes[..., None], box_convert(boxes, "cxcywh", "xyxy"), scores[..., None]], 2)
    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(_coco(truth), _coco(found), "bbox")
        evaluation.params.iouThrs, evaluation.params.areaRng = np.array([0.5]), [[0, np.inf]]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"][..., -1]
    return 100 * float(precision[precision >= 0].mean())


def _coco(images):
    """From each image's rows of (class, x₁, y₁, x₂, y₂), which may end with a score."""
    from pycocotools.coco import COCO

    rows = [(image, *row) for image, boxes in enumerate(images) for row in boxes.tolist()]
    annotations = [
        {"id": number, "image_id": image, "category_id": int(label), "bbox": [x, y, right - x, bottom - y]}
        | {"area": (right - x) * (bottom - y), "iscrowd": 0, "score": sum(score)}
        for number, (image, label, x, y, right, bottom, *score) in enumerate(rows, 1)
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": label} for label in {each["category_id"] for each in annotations}],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco
