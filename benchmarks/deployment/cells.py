"""The suite's cells: a model, a stream and a batch size each. The halves share no pair of model and shift."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import torch

from deployment.models import MODELS
from deployment.tasks import CACHE, DEVICE, TASKS
from staysharp import streams
from staysharp.atomic import replacing

NATURAL = ("cartoon", "sketch", "other_digits")


@dataclass(frozen=True)
class Cell:
    """`shifts` are joined by "+", and `images` counts those of each. `twin` is the cell to compare it with."""

    family: str
    model: str
    shifts: str
    images: int
    options: dict = field(default_factory=dict)
    batch_size: int = 64
    twin: Cell | None = None

    @property
    def stream_name(self) -> str:
        return " ".join([self.shifts, f"n={self.images}", *(f"{k}={v}" for k, v in self.options.items())])

    @property
    def name(self) -> str:
        return f"{self.model} {self.stream_name} batch={self.batch_size}"

    def frames(self, data: Path, classifier, seed: int):
        """The whole stream as uint8 images and labels. Every method is given the same cached copy."""
        task = TASKS[MODELS[self.model].task]
        key = hashlib.sha256(f"{task.name} {self.stream_name} {seed}".encode()).hexdigest()[:16]
        path = CACHE / "streams" / f"{key}.safetensors"
        if not path.exists():
            batches = list(self._open(data, task, classifier, seed))
            tensors = {name: torch.cat([getattr(b, name) for b in batches]) for name in ("images", "labels")}
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as scratch:
                safetensors.torch.save_file({k: t.contiguous() for k, t in tensors.items()}, scratch)
        tensors = safetensors.torch.load_file(path)
        return tensors["images"].to(DEVICE), tensors["labels"]

    def _open(self, data, task, classifier, seed):
        shifts, options = self.shifts.split("+"), dict(self.options, seed=seed, images_per_domain=self.images)
        kind = options.pop("kind", "continual")
        if shifts == ["other_digits"]:
            return streams.open_stream("clean", task.pool(data, "other"), classifier, **options)
        if shifts[0] in NATURAL:
            return streams.open_stream(kind, data / "pacs", classifier, domain_names=shifts, **options)
        return streams.open_stream(kind, task.pool(data, "clean"), classifier, corruptions=shifts, **options)


def cell(family, model, shifts, images, batch_size=64, twin=None, **options):
    return Cell(family, model, shifts, images, options, batch_size, twin)


def clean(model, images, *mixes, batch_size=64):
    return [cell("clean", model, "clean", images, batch_size, class_mix=mix) for mix in mixes]


def natural(model, domain):
    return [cell("natural", model, domain, 1024)]


def corrupted(model, shifts, severity):
    family = "corruptions" if MODELS[model].family == "batchnorm" else "transformers"
    return [
        cell(family, model, shift, 1024, class_mix="balanced", severity=severity) for shift in shifts.split()
    ]


def skewed(model, shift, images, tail, *alone, few=None):
    """A balanced stream, and beside it a long tail, classes alone, and a few classes."""
    twin = cell("corruptions", model, shift, images, class_mix="balanced")
    return [
        twin,
        cell("long tail", model, shift, images, twin=twin, class_mix=f"tail:{tail}"),
        *(cell("one class", model, shift, 512, twin=twin, class_mix=f"one:{name}") for name in alone),
        *([cell("few classes", model, shift, 512, class_mix=f"shares:{few}")] if few else []),
    ]


def few_classes(model, shift, shares, **options):
    return [cell("few classes", model, shift, 512, class_mix=f"shares:{shares}", **options)]


def changing_mix(model, shifts):
    """The mix changes with the shift, and apart from it."""
    options = {"class_mix": "balanced/tail:0.3"}
    return [cell("changing mix", model, shifts, 1024, **options, mix_every=when) for when in ("domain", 512)]


def changing_shift(model, shifts, severity):
    """It begins clean, as deployments do."""
    return [cell("changing shift", model, f"clean+{shifts}", 512, class_mix="balanced", severity=severity)]


def rare(model, shift, severity):
    """3% positives under a slow drift."""
    options = {"severity": severity, "fade_in": 3072}
    twin = cell("drift", model, shift, 3072, class_mix="balanced", **options)
    return [twin, cell("rare class", model, shift, 3072, twin=twin, class_mix="rare:0.03", **options)]


def video(model, shift, frames, batch_sizes, **options):
    twin = cell("shuffled video", model, shift, frames, **options, shuffle_frames=True)
    return [twin, *(cell("video", model, shift, frames, size, twin, **options) for size in batch_sizes)]


def long_dwells(model, shift, severity):
    options = {"severity": severity, "dwell": 64, "pan": 0, "sensor_noise": 8}
    return [cell("long dwells", model, shift, 2048, **options)]


def mixed(model, shifts, images, **options):
    return [cell("mixed domains", model, shifts, images, kind="mixed", **options)]


def small_batches(model, shift, *sizes):
    return [
        cell("small batches", model, shift, 1024, size, class_mix="balanced", severity=5) for size in sizes
    ]


C10, C100 = "cifar10-resnet20", "cifar100-resnet32"
HALVES = {
    "tune": [
        *clean(C10, 1024, "balanced", "tail:0.5", "one:frog"),
        *clean(C10, 512, "tail:0.5", batch_size=1),
        *clean("frogs-resnet20-head", 2048, "rare:0.03", "balanced"),
        *clean("usps-cnn", 1024, "balanced", "one:1", "shares:3=1:8=1"),
        *clean("pacs-resnet18-tuned", 512, "balanced", "one:dog"),
        *clean("pacs-mobilenet-head", 512, "balanced", "tail:0.5"),
        *clean("pacs-vit-tuned", 512, "tail:0.5", batch_size=8),
        *clean("imagenet-convnext", 512, "balanced"),
        *natural("pacs-resnet18-head", "sketch"),
        *natural("pacs-resnet18-tuned", "cartoon"),
        *natural("pacs-mobilenet-head", "cartoon"),
        *natural("pacs-convnext-head", "sketch"),
        *natural("pacs-vit-tuned", "cartoon"),
        *natural("usps-cnn", "other_digits"),
        *corrupted("pacs-resnet18-head", "speckle_noise", 3),
        *corrupted("pacs-mobilenet-head", "gaussian_blur", 2),
        *corrupted("imagenet-resnet18", "spatter", 4),
        *corrupted("mnist-cnn", "darkness", 3),
        *corrupted("pacs-convnext-head", "speckle_noise gaussian_blur", 3),
        *corrupted("pacs-vit-tuned", "speckle_noise darkness", 3),
        *corrupted("imagenet-convnext", "spatter", 4),
        *corrupted("imagenet-vit", "gaussian_blur", 2),
        *skewed(C10, "speckle_noise", 2048, 0.6, "frog", "ship", few="cat=1:frog=1"),
        *skewed(C10, "gaussian_blur", 2048, 0.6, "cat", "truck"),
        *skewed(C100, "saturate", 2048, 0.965, "0"),
        *few_classes("pacs-mobilenet-head", "cartoon", "dog=1:guitar=1"),
        *few_classes("pacs-resnet18-tuned", "cartoon", "horse=2:person=1:house=1"),
        *changing_mix(C10, "spatter+gaussian_blur"),
        *changing_shift("pacs-vit-tuned", "speckle_noise", 3),
        *changing_shift(C10, "speckle_noise+gaussian_blur+clean+speckle_noise+gaussian_blur", 5),
        *rare("frogs-resnet20-head", "darkness", 4),
        *rare("ships-resnet20-tuned", "gaussian_blur", 5),
        *video(C10, "darkness", 2048, (1, 4, 64), dwell=8, fade_in=512, fade_out=512),
        *video("pacs-mobilenet-head", "cartoon", 2048, (64,), dwell=8),
        *long_dwells(C10, "darkness", 2),
        *mixed(C100, "speckle_noise+gaussian_blur+spatter+saturate", 1024),
        *mixed(C10, "clean+speckle_noise+gaussian_blur", 1024),
        *small_batches(C100, "gaussian_blur", 8),
        *small_batches("usps-cnn", "gaussian_blur", 1, 8),
    ],
    "test": [
        *clean(C100, 1024, "balanced", "tail:0.9", "one:0"),
        *clean(C100, 512, "tail:0.9", batch_size=1),
        *clean("ships-resnet20-tuned", 2048, "rare:0.03", "balanced"),
        *clean("mnist-cnn", 1024, "balanced", "one:7", "shares:4=1:9=1"),
        *clean("pacs-resnet18-head", 512, "balanced", "tail:0.5", "one:horse"),
        *clean("pacs-convnext-head", 512, "tail:0.5", batch_size=8),
        *clean("imagenet-resnet18", 512, "balanced"),
        *clean("imagenet-vit", 512, "balanced"),
        *natural("pacs-resnet18-head", "cartoon"),
        *natural("pacs-resnet18-tuned", "sketch"),
        *natural("pacs-mobilenet-head", "sketch"),
        *natural("pacs-convnext-head", "cartoon"),
        *natural("pacs-vit-tuned", "sketch"),
        *natural("mnist-cnn", "other_digits"),
        *corrupted("pacs-resnet18-tuned", "gaussian_noise", 3),
        *corrupted("pacs-mobilenet-head", "contrast", 4),
        *corrupted("imagenet-resnet18", "fog", 3),
        *corrupted("usps-cnn", "impulse_noise", 5),
        *corrupted("pacs-convnext-head", "shot_noise fog", 3),
        *corrupted("pacs-vit-tuned", "motion_blur snow", 3),
        *corrupted("imagenet-convnext", "jpeg_compression", 4),
        *corrupted("imagenet-vit", "contrast", 3),
        *skewed(C10, "jpeg_compression", 2048, 0.6, "frog", "automobile", few="bird=1:deer=1"),
        *skewed(C10, "gaussian_noise", 2048, 0.6, "frog", "horse"),
        *skewed(C100, "fog", 2048, 0.965, "0"),
        *few_classes("pacs-convnext-head", "cartoon", "elephant=1:person=1"),
        *few_classes("pacs-resnet18-head", "cartoon", "dog=2:giraffe=1:guitar=1"),
        *changing_mix(C10, "frost+motion_blur"),
        *changing_shift("pacs-convnext-head", "shot_noise", 3),
        *changing_shift(C100, "snow+zoom_blur+clean+snow+zoom_blur", 5),
        *rare("ships-resnet20-tuned", "darkness", 4),
        *rare("frogs-resnet20-head", "contrast", 5),
        *video(C10, "contrast", 2048, (1, 4, 64), dwell=8, fade_in=512, fade_out=512),
        *video("pacs-mobilenet-head", "sketch", 2048, (64,), dwell=8),
        *long_dwells(C10, "fog", 5),
        *mixed(C10, "shot_noise+defocus_blur+brightness+pixelate", 1024),
        *mixed(C100, "clean+impulse_noise+contrast", 1024),
        *small_batches(C100, "defocus_blur", 8),
        *small_batches("mnist-cnn", "contrast", 1, 8),
    ],
}
