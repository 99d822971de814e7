"""Each task's metric in percent, from a model's own outputs for the batches of a stream."""

import torch
from sklearn.metrics import accuracy_score

from staysharp.model.outputs import logits_of
from staysharp.tasks import metrics
from staysharp.tasks.detection import boxes
from staysharp.tasks.segmentation import masks
from tasks.pools import UNLABELLED


def accuracy(outputs, truth):
    return 100 * accuracy_score(truth, torch.cat(outputs).argmax(1).cpu())


def mean_ap(outputs, truth):
    return metrics.mean_average_precision(truth.numpy(), torch.cat(outputs).float().cpu().numpy())


def mean_iou(outputs, truth):
    """With the logits enlarged to the masks' size."""
    found = torch.cat([masks(logits_of(output).float(), truth.shape[1:]).cpu() for output in outputs])
    return metrics.mean_iou(metrics.pixel_pairs(truth.numpy(), found.numpy(), UNLABELLED))


def ap50(outputs, truth):
    """Each of DETR's queries is a detection of its likeliest class but "no object"."""
    found = [
        torch.column_stack([each.labels, each.corners, each.scores]).tolist()
        for output in outputs
        for each in boxes(output, (1, 1))
    ]
    return metrics.box_precisions([each.tolist() for each in truth], found)[0]
