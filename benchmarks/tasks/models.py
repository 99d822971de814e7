"""The tasks' models. Those that are not published are trained from a fixed seed when first asked for, and cached."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import timm
import torch
from deployment.models import fit_once
from deployment.tasks import DEVICE
from torch import nn
from torch.nn import functional
from transformers.modeling_outputs import SemanticSegmenterOutput

from staysharp import zoo
from staysharp.model.precision import uses_bfloat16
from staysharp.streams.calibration import cache_folder
from tasks import metrics, pools

CACHE = cache_folder() / "tasks-v1"


class Pyramid(nn.Module):
    """Adds a backbone's last four stages, from coarse to fine, and gives logits at a quarter of the size."""

    def __init__(self, backbone, norm, width=96):
        super().__init__()
        self.backbone = timm.create_model(
            backbone, pretrained=True, features_only=True, out_indices=(-4, -3, -2, -1)
        )

        def block(inputs, side):
            return nn.Sequential(
                nn.Conv2d(inputs, width, side, padding="same", bias=False), norm(width), nn.ReLU()
            )

        self.lateral = nn.ModuleList(block(inputs, 1) for inputs in self.backbone.feature_info.channels())
        self.fuse, self.classifier = block(width, 3), nn.Conv2d(width, len(pools.CAMVID_CLASSES), 1)

    def logits(self, images):
        *finer, x = (
            lateral(stage) for lateral, stage in zip(self.lateral, self.backbone(images), strict=True)
        )
        for stage in reversed(finer):
            x = stage + resized(x, stage)
        return self.classifier(self.fuse(x))


class AsTorchvision(Pyramid):
    def forward(self, x):
        return {"out": resized(self.logits(x), x)}


class AsTransformers(Pyramid):
    def forward(self, pixel_values):
        return SemanticSegmenterOutput(logits=self.logits(pixel_values))


def resized(x, like):
    return functional.interpolate(x, like.shape[-2:], mode="bilinear")


def label_loss(network, images, labels):
    return functional.binary_cross_entropy_with_logits(network(images), labels)


def mask_loss(network, images, masks):
    """On a random crop, mirrored half of the time."""
    top, left, mirrored = (int(torch.randint(end, ())) for end in (97, 129, 2))
    images, masks = (
        x[..., top : top + 144, left : left + 192].flip([-1] * mirrored) for x in (images, masks.long())
    )
    return functional.cross_entropy(
        resized(network.logits(images).float(), masks), masks, ignore_index=pools.UNLABELLED
    )


def train(classifier, pool, loss, *, epochs, batch, lr):
    network, (images, truth) = classifier.module.train().to(memory_format=torch.channels_last), pool
    optimizer, steps = torch.optim.AdamW(network.parameters(), lr), len(images) // batch
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=epochs * steps)
    for _ in range(epochs):
        for rows in torch.randperm(len(images)).tensor_split(steps):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16, enabled=uses_bfloat16("auto", torch.device(DEVICE))):
                error = loss(
                    network,
                    classifier.preprocessing.normalize(images[rows].to(DEVICE)),
                    truth[rows].to(DEVICE),
                )
            error.backward()
            optimizer.step()
            schedule.step()
    network.to(memory_format=torch.contiguous_format)


def tagger(data):
    classifier = zoo.load("cifar10-resnet20", data / "models" / "cifar10_resnet20.safetensors")
    return zoo.Classifier(classifier.module, pools.MOSAIC, classifier.class_names)


def segmenter(kind, backbone, norm, _data):
    return zoo.Classifier(kind(backbone, norm), pools.DRIVE, pools.CAMVID_CLASSES)


def detr(_data):
    return zoo.load("hf:facebook/detr-resnet-50", size=pools.SCENE.size)


def siglip(data):
    return zoo.load("hf:google/siglip-base-patch16-224", class_names=[*pools.imagenet_classes(data).values()])


@dataclass(frozen=True)
class Model:
    name: str
    task: str
    pools: Callable
    score: Callable
    """From the model's outputs for a stream's batches, and the stream's truth, to a percentage."""
    build: Callable
    fit: Callable | None = None

    def load(self, data: Path) -> zoo.Classifier:
        path = CACHE / f"{self.name}.safetensors"
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.manual_seed(0)
            classifier = self.build(data)
            classifier.module.to(DEVICE)
            if self.fit:
                fit_once(classifier.module, path, lambda: self.fit(classifier, self.pools(data)["source"]))
        classifier.name = self.name
        classifier.module.eval()
        return classifier


RESNET18 = partial(segmenter, AsTorchvision, "resnet18.tv_in1k", nn.BatchNorm2d)
CONVNEXT = partial(segmenter, AsTransformers, "convnext_atto.d2_in1k", partial(nn.GroupNorm, 8))
ON_MOSAICS = partial(train, loss=label_loss, epochs=1, batch=16, lr=3e-3)
ON_DRIVES = partial(train, loss=mask_loss, epochs=7, batch=6, lr=7e-4)
MODELS = {
    model.name: model
    for model in [
        Model("mosaic-resnet20", "multilabel", pools.mosaics, metrics.mean_ap, tagger, ON_MOSAICS),
        Model("camvid-resnet18", "segmentation", pools.camvid, metrics.mean_iou, RESNET18, ON_DRIVES),
        Model("camvid-convnext", "segmentation", pools.camvid, metrics.mean_iou, CONVNEXT, ON_DRIVES),
        Model("coco-detr", "detection", pools.coco, metrics.ap50, detr),
        Model("imagenet-siglip", "classification", pools.imagenet, metrics.accuracy, siglip),
    ]
}
