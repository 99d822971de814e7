"""torchvision's models."""

from typing import Any

from PIL import Image
from torch import nn

from staysharp.errors import look_up
from staysharp.zoo import dense
from staysharp.zoo.checkpoints import AUXILIARY_HEAD, Checkpoint
from staysharp.zoo.classifier import Classifier
from staysharp.zoo.preprocessing import Preprocessing
from staysharp.zoo.variants import Variant, fit_stem, fitted


def from_torchvision(name: str, checkpoint: Checkpoint | None) -> Classifier:
    """`resnet50` has the first ImageNet weights, as in the papers; `resnet50.IMAGENET1K_V2` names others."""
    from torchvision import models

    name, _, tag = name.partition(".")
    families = {None: models, "segmentation": models.segmentation, "detection": models.detection}
    tasks = {known: task for task, family in families.items() for known in models.list_models(family)}
    task, builder = look_up("torchvision model", name, tasks), models.get_model_builder(name)
    published = models.get_model_weights(name).__members__
    default = "IMAGENET1K_V1" if "IMAGENET1K_V1" in published else "DEFAULT"
    weights = look_up(f"set of weights for {name}", tag.upper() or default, published)
    if task:
        return _dense(task, builder, weights, checkpoint)
    stated = weights.transforms()
    side = stated.crop_size[0]

    def build(variant: Variant) -> nn.Module:
        if checkpoint is None:
            return builder(weights=weights)
        options: dict[str, Any] = {"num_classes": variant.classes} if variant.classes else {}
        if name.startswith("vit_"):
            options["image_size"] = variant.size[0] if variant.size else side
        if name in ("googlenet", "inception_v3"):  # what their builders set for published weights
            options |= {"transform_input": not variant.channels, "init_weights": False}
            module = builder(**options, aux_logits=True)
            if _fills_auxiliary_heads(checkpoint, module):
                return module
            options["aux_logits"] = False
        return builder(**options)

    module, variant = fitted(build, checkpoint, side)
    if checkpoint:
        fit_stem(module, checkpoint)
    preprocessing = Preprocessing(
        size=variant.size or (side, side),
        mean=tuple(stated.mean),
        std=tuple(stated.std),
        crop=side / stated.resize_size[0],
        resample=Image.Resampling[stated.interpolation.name],
    )
    return Classifier(module, preprocessing, None if variant.classes else list(weights.meta["categories"]))


def _dense(task: str, builder: Any, weights: Any, checkpoint: Checkpoint | None) -> Classifier:
    names = list(weights.meta["categories"])

    def build(variant: Variant) -> nn.Module:
        if checkpoint is None:
            return builder(weights=weights)
        return builder(weights_backbone=None, num_classes=variant.classes or len(names))

    module, variant = fitted(build, checkpoint, 0, len(names))
    if task == "detection":
        preprocessing = dense.for_torchvision_detector(module)
    else:
        stated, module.aux_classifier = weights.transforms(), None
        levels = Preprocessing(mean=tuple(stated.mean), std=tuple(stated.std))
        preprocessing = dense.uncropped(levels, dense.landscape(stated.resize_size[0]))
    return Classifier(module, preprocessing, None if variant.classes else names, task=task)


def _fills_auxiliary_heads(checkpoint: Checkpoint, module: nn.Module) -> bool:
    """Fine-tuning often drops these heads, or leaves them with ImageNet's classes."""
    fitting = checkpoint.named_as(module).keys() - checkpoint.other_shapes(module).keys()
    return all(key in fitting for key, _ in module.named_parameters() if AUXILIARY_HEAD.match(key))
