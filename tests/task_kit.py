"""Tiny models that go by colour, so that what they find in a painted picture is known."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from staysharp.zoo import Classifier, Preprocessing

NAMES = ["red", "green", "blue"]
MODELS = __file__


class Colours(nn.Module):
    """Its maps are 8 times each channel, from −4 to 4, and `reading` makes its output of them."""

    def __init__(self, reading):
        super().__init__()
        self.norm, self.head, self.reading = nn.BatchNorm2d(3), nn.Conv2d(3, 3, 1), reading
        self.head.weight.data, self.head.bias.data = 8 * torch.eye(3)[..., None, None], torch.full((3,), -4.0)

    def forward(self, images):
        return self.reading(self.head(self.norm(images)))


def _model(reading, names=NAMES):
    """It asks for a crop, which a dense model must not get."""
    return Classifier(Colours(reading), Preprocessing((16, 16), (0,) * 3, (1,) * 3), names)


def _queries(maps):
    """One for each colour, around its pixels."""
    found, scores = (maps > 0).float(), maps.amax((2, 3))
    columns, rows = found.amax(2), found.amax(3)
    sides = torch.stack([columns.sum(2), rows.sum(2)], 2) / 16
    starts = torch.stack([columns.argmax(2), rows.argmax(2)], 2) / 16
    logits = nn.functional.pad(torch.diag_embed(scores + 20) - 20, (0, 1))
    return {"logits": logits, "pred_boxes": torch.cat([starts + sides / 2, sides], 2)}


def _listed(maps):
    output = _queries(maps)
    centres, sides = (16 * output["pred_boxes"]).split(2, 2)
    corners, scores = torch.cat([centres - sides / 2, centres + sides / 2], 2), maps.amax((2, 3)).sigmoid()
    return [
        {"boxes": boxes[sure > 0.1], "labels": torch.arange(3)[sure > 0.1], "scores": sure[sure > 0.1]}
        for boxes, sure in zip(corners, scores, strict=True)
    ]


def masks():
    return _model(lambda maps: {"out": maps})


def boxes():
    return _model(_queries)


def listed():
    return _model(_listed)


def tags():
    return _model(lambda maps: maps.amax((2, 3)))


def one_logit():
    """Whether it is greener than red."""
    head = nn.Linear(3, 1, bias=False)
    head.weight.data = torch.tensor([[-8.0, 8, 0]])
    module = nn.Sequential(nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    return Classifier(module, Preprocessing((16, 16), (0,) * 3, (1,) * 3), NAMES[:2])


def squashed():
    """Three labels, with the sigmoid inside."""
    head = nn.Linear(3, 3)
    head.weight.data, head.bias.data = 8 * torch.eye(3), torch.full((3,), -4.0)
    module = nn.Sequential(nn.BatchNorm2d(3), nn.AdaptiveMaxPool2d(1), nn.Flatten(), head, nn.Sigmoid())
    return Classifier(module, Preprocessing((16, 16), (0,) * 3, (1,) * 3), NAMES)


def scene(index):
    """The classes of a picture 64 wide and 32 high: red, with a green or a blue box."""
    mask = np.zeros((32, 64), np.uint8)
    mask[8:24, 16:32] = 1 + index % 2
    return mask


def painted(mask, seed=0):
    noise = np.random.default_rng(seed).integers(0, 12, (*mask.shape, 3))
    return (240 * np.eye(3)[mask] + noise).astype(np.uint8)


def write_scenes(count):
    """Into `scenes`, with their truth in `masks`, `yolo`, `coco.json` and `tags.csv`."""
    coco = {"images": [], "annotations": [], "categories": []}
    coco["categories"] = [{"id": 30 - 10 * at, "name": name.title()} for at, name in enumerate(NAMES)]
    for folder in ("scenes", "masks", "yolo"):
        Path(folder).mkdir()
    for index in range(count):
        name, label = f"s{index}", 1 + index % 2
        Image.fromarray(painted(scene(index), index)).save(f"scenes/{name}.png")
        Image.fromarray(scene(index)).save(f"masks/{name}.png")
        Path(f"yolo/{name}.txt").write_text(f"0 .5 .5 1 1\n{label} .375 .5 .25 .5\n")
        coco["images"].append({"id": 100 + index, "file_name": f"{name}.png", "width": 64, "height": 32})
        for category, box in ((30, [0, 0, 64, 32]), (30 - 10 * label, [16, 8, 16, 16])):
            number = len(coco["annotations"]) + 1
            known = {"id": number, "image_id": 100 + index, "area": box[2] * box[3], "iscrowd": 0}
            coco["annotations"].append(known | {"category_id": category, "bbox": box})
    Path("coco.json").write_text(json.dumps(coco))
    rows = [f"s{index}.png,red;{NAMES[1 + index % 2]}" for index in range(count)]
    Path("tags.csv").write_text("\n".join(["file,labels", *rows]))
