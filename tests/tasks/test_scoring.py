"""The metrics against hand-worked values, and the label formats."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import task_kit
import torch
from PIL import Image

from staysharp.errors import InputError, OptionError
from staysharp.streams.annotations import read_annotations
from staysharp.tasks import findings, metrics
from staysharp.tasks.detection import Boxes
from staysharp.tasks.findings import View


def test_mean_iou_passes_over_unlabelled_pixels_and_absent_classes():
    truth, predicted = np.array([0, 0, 0, 1, 255, 3]), np.array([0, 1, 2, 1, 0, 1])
    assert metrics.mean_iou(metrics.pixel_pairs(truth, predicted, 3)) == pytest.approx(
        100 * (1 / 3 + 1 / 2) / 2
    )
    assert metrics.mean_iou(metrics.pixel_pairs(truth[4:], predicted[4:], 3)) is None


def test_mean_average_precision_is_over_the_labels_that_occur():
    truth, confidences = [[1, 0, 0], [0, 1, 0], [1, 0, 0]], [[0.9, 0, 1], [0.8, 1, 1], [0.7, 0, 1]]
    assert metrics.mean_average_precision(truth, confidences) == pytest.approx(
        100 * ((1 + 2 / 3) / 2 + 1) / 2
    )


def test_box_precisions():
    truth, loose = [[[0, 0, 0, 10, 10, 0]], []], [0, 0, 0, 10, 7.2, 0.5]  # right at 5 of the 10 overlaps
    assert metrics.box_precisions(truth, [[loose], []]) == pytest.approx((100, 50))
    assert metrics.box_precisions(truth, [[loose], [[0, 0, 0, 1, 1, 0.9]]]) == pytest.approx((50, 25))
    assert metrics.box_precisions(truth, [[], []]) == (0, 0)
    assert metrics.box_precisions([[[0, 0, 0, 10, 10, 1]], []], [[loose], []]) is None


def test_boxes_are_cut_to_the_region_and_compared_by_overlap():
    objects, view = findings.Objects(2, None, (8, 8)), View.of((100, 100), (0, 0, 50, 100))
    found = Boxes(
        torch.tensor([[0, 0, 1, 0.5], [0, 0.5, 1, 1]]), torch.tensor([0, 1]), torch.tensor([0.9, 0.8])
    )
    truth = [[0, 0.2, 0, 0.6, 1, False], [0, 0.4, 0, 1, 1, False], [0, 0.6, 0, 1, 1, False]]
    assert objects.evidence(found, truth, view)[0] == [[0, 20, 0, 50, 100, 0], [0, 40, 0, 50, 100, 1]]
    assert objects.change(found, found) == 0
    assert objects.change(found, found._replace(labels=torch.tensor([0, 0]))) == 0.5


def test_a_huge_mask_is_made_from_smaller_maps(monkeypatch):
    monkeypatch.setattr(findings, "LARGEST_MAPS", 32)
    truth = np.repeat([[0] * 20 + [1] * 20], 40, 0)
    pairs = findings.Masks(2, None, (1, 2)).evidence(torch.eye(2)[:, None], truth, View.of((40, 40)))
    assert pairs == [[0, 0, 800], [1, 1, 800]]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task_kit.write_scenes(2)
    return lambda path, model, images=("s0.png", "s1.png"): read_annotations(Path(path), images, model)


def test_yolos_numbers_are_never_silently_mismatched(read):
    def labels(names):
        model = replace(task_kit.listed(), class_names=names)
        return [row[0] for row in read("yolo", model).truth("s0.png", (64, 32))]

    Path("yolo/s0.txt").write_text("\ufeff0 .5 .5 1 1\r\n\r\n11 .5 .5 1 1\r\n79 .5 .5 1 1")
    assert labels(["N/A", "person", *map(str, range(88)), "toothbrush"]) == [1, 13, 90]
    for unclear in (None, ["__background__", *map(str, range(80))]):
        with pytest.raises(InputError, match=r"classes\.txt"):
            labels(unclear)
    with pytest.raises(InputError, match="line 3: class 11"):
        labels(task_kit.NAMES)
    Path("yolo/s0.txt").write_text("0 .5 .5 1 1\n1 .5 .5 1 1")
    Path("classes.txt").write_text("Blue\nred\ngreen\n")
    assert labels(task_kit.NAMES) == [2, 0]
    with pytest.raises(InputError, match="'Blue' is not a class"):
        labels(["red", "green"])


@pytest.mark.parametrize(
    ("path", "file", "content", "model", "cause"),
    [
        ("yolo", "yolo/s0.txt", "0 10 10 20 20", "boxes", "line 1: a box is"),
        ("yolo", "yolo/s0.txt", "0 .1 .1 .2 .2 .3 .1", "boxes", "line 1: a box is"),
        ("coco.json", "coco.json", "[]", "boxes", "not COCO JSON"),
        ("coco.json", "coco.json", json.dumps({"images": []}), "boxes", "labels none of the images"),
        ("masks", "masks/s0.png", "", "masks", "not a whole PNG"),
        ("coco.json", "other", "", "masks", "a folder of PNG masks"),
        ("tags.csv", "tags.csv", "file,labels\ns0.png,pink", "squashed", "line 2: 'pink'"),
    ],
)
def test_bad_labels_name_the_cause(read, path, file, content, model, cause):
    Path(file).write_text(content)
    with pytest.raises(InputError, match=cause):
        read(path, getattr(task_kit, model)())


def test_masks_hold_numbers_and_fit_one_image(read):
    with pytest.raises(InputError, match="fits both"):
        read("masks", task_kit.masks(), ["a/s0.png", "b/s0.png"])
    Image.fromarray(task_kit.painted(task_kit.scene(0))).save("masks/s0.png")
    with pytest.raises(InputError, match="holds colours"):
        read("masks", task_kit.masks())


def test_a_white_foreground_is_not_silently_ignored(read):
    model = task_kit.masks()
    model.module.reading = lambda maps: maps[:, :1]
    assert not read("masks", model).notes
    for name in ("s0", "s1"):
        Image.fromarray(task_kit.scene(0) * 255).save(f"masks/{name}.png")
    assert "save that as 1" in read("masks", model).notes[0]


def test_too_few_names_for_a_detector_that_lists_its_boxes_are_refused():
    from torchvision.models import detection

    backbone = torch.nn.Conv2d(3, 8, 8, 8)
    backbone.out_channels = 8
    anchors = detection.anchor_utils.AnchorGenerator(((8,),), ((1.0,),))
    sized = {"min_size": 16, "max_size": 16}
    for module in (
        detection.RetinaNet(backbone, 4, anchor_generator=anchors, **sized),
        detection.FasterRCNN(backbone, 4, rpn_anchor_generator=anchors, **sized),
    ):
        with pytest.raises(OptionError, match="3 class names for the 4 classes"):
            replace(task_kit.listed(), module=module.eval()).check()


def test_a_table_may_list_labels_in_a_cell_or_in_rows(read):
    Path("tags.csv").write_text('Image;Tags\nC:\\data\\S0.PNG;"red, Blue"\nC:\\data\\S0.PNG;1\ns1;\n')
    assert read("tags.csv", task_kit.squashed()).entries == {"s0.png": {0, 1, 2}, "s1.png": set()}
