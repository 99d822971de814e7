"""Models from timm, torchvision and Hugging Face, with the preprocessing that their publishers state."""

from collections.abc import Callable, Mapping
from typing import Any

from PIL import Image
from torch import nn

from staysharp.errors import ModelError, import_extra, look_up
from staysharp.zoo.checkpoints import Checkpoint
from staysharp.zoo.classifier import Classifier
from staysharp.zoo.preprocessing import Preprocessing


def from_timm(name: str, checkpoint: Checkpoint | None) -> Classifier:
    timm = import_extra("timm", "timm")
    if ":" not in name:  # timm's own prefixes, such as hf-hub:, are not in its list
        look_up("timm model", name.partition(".")[0], dict.fromkeys(timm.list_models()))
    module = _fitted(lambda **head: timm.create_model(name, pretrained=not checkpoint, **head), checkpoint)
    if not module.num_classes:
        raise ModelError(f"timm:{name} is a backbone without a classifier.")
    return described_by_timm(module)


def described_by_timm(module: Any) -> Classifier:
    """Read the `pretrained_cfg` that timm attaches to its models."""
    data = import_extra("timm.data", "timm")
    config = data.resolve_model_data_config(module)
    preprocessing = Preprocessing(
        size=tuple(config["input_size"][1:]),
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        crop=config["crop_pct"],
        resample=Image.Resampling[config["interpolation"].upper()],
        squash=config["crop_mode"] == "squash",
    )
    names = module.pretrained_cfg.get("label_names")
    if not names and (subset := data.infer_imagenet_subset(module)):
        names = data.ImageNetInfo(subset).label_descriptions()
    return Classifier(module, preprocessing, names if names and len(names) == module.num_classes else None)


def from_torchvision(name: str, checkpoint: Checkpoint | None) -> Classifier:
    """`resnet50` has the first ImageNet weights, as in the papers; `resnet50.IMAGENET1K_V2` names others."""
    from torchvision import models

    name, _, tag = name.partition(".")
    build = look_up(
        "torchvision classifier", name, {n: models.get_model_builder(n) for n in models.list_models(models)}
    )
    published = models.get_model_weights(name).__members__
    default = "IMAGENET1K_V1" if "IMAGENET1K_V1" in published else "DEFAULT"
    weights = look_up(f"set of weights for {name}", tag.upper() or default, published)
    options: dict[str, Any] = {"weights": None if checkpoint else weights}
    if checkpoint and name in ("googlenet", "inception_v3"):  # what their builders set for published weights
        auxiliary = any("aux" in key.lower() for key in checkpoint.tensors)
        options |= {"transform_input": True, "init_weights": False, "aux_logits": auxiliary}
    module = _fitted(lambda **head: build(**options, **head), checkpoint)
    stated = weights.transforms()
    side = stated.crop_size[0]
    preprocessing = Preprocessing(
        size=(side, side),
        mean=tuple(stated.mean),
        std=tuple(stated.std),
        crop=side / stated.resize_size[0],
        resample=Image.Resampling[stated.interpolation.name],
    )
    classifier = Classifier(module.eval(), preprocessing, name=f"torchvision:{name}")
    if classifier.class_count == len(weights.meta["categories"]):
        classifier.class_names = list(weights.meta["categories"])
    return classifier


def from_hugging_face(name: str, checkpoint: Checkpoint | None) -> Classifier:
    transformers = import_extra("transformers", "hf")
    auto = transformers.AutoModelForImageClassification
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    published_count = config.num_labels

    def build(num_classes: int = published_count) -> nn.Module:
        config.num_labels = num_classes
        return auto.from_config(config, trust_remote_code=False)

    if checkpoint:
        module = _fitted(build, checkpoint)
    else:
        module, loading = auto.from_pretrained(name, output_loading_info=True, trust_remote_code=False)
        if missing := sorted(key for key in loading["missing_keys"] if "num_batches_tracked" not in key):
            raise ModelError(f"hf:{name} is not a trained classifier: it has no weights for {missing[0]}.")
    names = [config.id2label[index] for index in range(config.num_labels)]
    named = config.num_labels == published_count
    return Classifier(module, _processed_as(processor.to_dict()), names if named else None)


def _processed_as(processor: Mapping[str, Any]) -> Preprocessing:
    """Translate the settings of a Hugging Face image processor."""
    shortest = processor["size"].get("shortest_edge")
    size = (shortest, shortest) if shortest else (processor["size"]["height"], processor["size"]["width"])
    crop, squash = 1.0, not shortest
    if processor.get("do_center_crop"):
        kept = (processor["crop_size"]["height"], processor["crop_size"]["width"])
        size, crop = kept, processor.get("crop_pct") or kept[0] / size[0]
    elif shortest and processor.get("crop_pct"):  # ConvNeXt's processor, which ResNets use too
        crop, squash = (processor["crop_pct"], False) if shortest < 384 else (1.0, True)
    normalizes = processor.get("do_normalize")
    return Preprocessing(
        size=size,
        mean=tuple(processor["image_mean"]) if normalizes else (0.0, 0.0, 0.0),
        std=tuple(processor["image_std"]) if normalizes else (1.0, 1.0, 1.0),
        crop=crop,
        resample=Image.Resampling(processor["resample"]),
        squash=squash,
    )


def _fitted(build: Callable[..., nn.Module], checkpoint: Checkpoint | None) -> Any:
    """Build a network with as many classes as the checkpoint, which may be fine-tuned."""
    module = build()
    count = checkpoint.class_count(module) if checkpoint else None
    return build(num_classes=count) if count else module


HUBS = {"timm": from_timm, "torchvision": from_torchvision, "hf": from_hugging_face}
