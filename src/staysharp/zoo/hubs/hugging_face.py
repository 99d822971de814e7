"""The image models of Transformers."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from staysharp.errors import ModelError, OptionError, import_extra
from staysharp.tasks.zero_shot import ZeroShot
from staysharp.zoo import dense
from staysharp.zoo.checkpoints import Checkpoint
from staysharp.zoo.classifier import Classifier
from staysharp.zoo.hubs.timm_models import described_by_timm, fitted_by_timm
from staysharp.zoo.preprocessing import Preprocessing
from staysharp.zoo.processors import matched
from staysharp.zoo.variants import Variant, fitted

DENSE = {"ForSemanticSegmentation": "segmentation", "ForObjectDetection": "detection"}
ZERO_SHOT = ("CLIPModel", "SiglipModel", "Siglip2Model")
PROMPT = "a photo of a {}."


def from_hugging_face(name: str, checkpoint: Checkpoint | None) -> Classifier:
    transformers = import_extra("transformers", "hf")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type == "timm_wrapper":
        return _wrapped_timm(name, config, checkpoint)
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    module, variant = (
        _with_own_weights(config, checkpoint) if checkpoint else (_published(name, config), Variant())
    )
    preprocessing = _preprocessing(processor, getattr(module.config, "num_channels", 3))
    task, names = DENSE.get(_kind(config)), None if variant.classes else _names(config)
    if task:
        size = preprocessing.size
        varies = not preprocessing.squash and not processor.to_dict().get("do_center_crop")
        preprocessing = dense.uncropped(preprocessing, dense.landscape(size[0]) if varies else size)
    return Classifier(module, preprocessing.reframed(variant.size), names, task=task)


def with_classes(name: str, classifier: Classifier, names: Sequence[str] | None) -> Classifier:
    """Make a zero-shot model a classifier. A name that ends with a full stop is a whole prompt."""
    if not names:
        raise OptionError(
            f"hf:{name} is a zero-shot model, so it needs your classes. Pass --class-names FILE with one name "
            "on each line, or class_names= in Python."
        )
    model: Any = classifier.module
    tokenizer = import_extra("transformers", "hf").AutoTokenizer.from_pretrained(
        name, trust_remote_code=False
    )
    prompts = [each if each.endswith(".") else PROMPT.format(each.replace("_", " ")) for each in names]
    text = tokenizer(
        [
            prompt.lower() for prompt in prompts
        ],  # as all were trained, though SigLIP 2's tokenizer keeps the case
        padding="max_length" if hasattr(model, "logit_bias") else "longest",  # SigLIP reads the last position
        max_length=model.config.text_config.max_position_embeddings,
        truncation=True,
        return_tensors="pt",
    )
    return replace(classifier, module=ZeroShot(model, **text).eval())


def _kind(config: Any) -> str:
    """How the name of the `AutoModel` class that builds it ends."""
    architecture = (config.architectures or [""])[0]
    if architecture in ZERO_SHOT:
        return ""
    return next((kind for kind in DENSE if architecture.endswith(kind)), "ForImageClassification")


def _auto(config: Any) -> Any:
    return getattr(import_extra("transformers", "hf"), f"AutoModel{_kind(config)}")


def _wrapped_timm(name: str, config: Any, checkpoint: Checkpoint | None) -> Classifier:
    """The timm model itself, since Transformers only passes images on to it."""
    timm = import_extra("timm", "timm")
    if checkpoint:
        options = {"num_classes": config.num_labels} | (getattr(config, "model_args", None) or {})
        create = partial(
            timm.create_model, config.architecture, pretrained_cfg=config.pretrained_cfg, **options
        )
        classifier = fitted_by_timm(create, checkpoint)
    else:
        module = _published(name, config).timm_model
        module.pretrained_cfg = config.pretrained_cfg
        classifier = described_by_timm(module)
    classifier.class_names = _names(config) if classifier.module.num_classes == config.num_labels else None
    return classifier


def _names(config: Any) -> list[str]:
    return [config.id2label[index] for index in range(config.num_labels)]


def _published(name: str, config: Any) -> Any:
    module, loading = _auto(config).from_pretrained(name, output_loading_info=True, trust_remote_code=False)
    if missing := sorted(key for key in loading["missing_keys"] if "num_batches_tracked" not in key):
        raise ModelError(f"hf:{name} is not a trained classifier: it has no weights for {missing[0]}.")
    return module


def _with_own_weights(config: Any, checkpoint: Checkpoint) -> tuple[Any, Variant]:
    def build(variant: Variant) -> nn.Module:
        changed, size = copy.deepcopy(config), variant.size
        settings = {
            "num_labels": variant.classes,
            "num_channels": variant.channels,
            "image_size": size[0] if size and size[0] == size[1] else size,
        }
        changed.update({name: value for name, value in settings.items() if value})
        return _auto(config).from_config(changed, trust_remote_code=False)

    side = int(np.min(getattr(config, "image_size", None) or 224))
    module, variant = fitted(build, checkpoint, side, config.num_labels if _kind(config) in DENSE else None)
    stored = checkpoint.named_as(module)
    if any(key not in stored for key, _ in module.named_parameters()):
        # Files keep the names that the layers had when they were published. Only Transformers knows today's.
        renamed, loading = type(module).from_pretrained(
            None,
            config=module.config,
            state_dict=stored,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        checkpoint.refuse_if_any(
            sorted(loading["missing_keys"]),
            sorted(loading["unexpected_keys"]),
            sorted(key if isinstance(key, str) else key[0] for key in loading["mismatched_keys"]),
        )
        checkpoint.tensors = renamed.state_dict()
    return module, variant


def _preprocessing(processor: Any, channels: int) -> Preprocessing:
    settings = processor.to_dict()
    # A grey model may come with a processor that was never told so.
    is_grey = (
        channels == 1 and np.size(settings.get("image_mean")) == 1 and not settings.get("do_convert_rgb")
    )
    return matched(_stated(settings, 1 if is_grey else 3), partial(_processed, processor, is_grey))


def _processed(processor: Any, is_grey: bool, image: Image.Image) -> Tensor:
    pixels = np.atleast_3d(np.array(image.convert("L") if is_grey else image))
    output = processor(pixels, return_tensors="pt", input_data_format="channels_last").get("pixel_values")
    if output is None or output.ndim != 4:
        raise ModelError(f"{type(processor).__name__} makes tokens or patches, not images.")
    return output[0].float()


def _stated(settings: Mapping[str, Any], channels: int) -> Preprocessing:
    """What the settings mean to most processors."""
    stated = settings.get("size") or {}
    shortest = stated.get("shortest_edge")
    size = (shortest, shortest) if shortest else (stated.get("height") or 224, stated.get("width") or 224)
    crop, squash = 1.0, not shortest
    if settings.get("do_center_crop"):
        kept = (settings["crop_size"]["height"], settings["crop_size"]["width"])
        size, crop = kept, min(settings.get("crop_pct") or kept[0] / size[0], 2)
    elif shortest and settings.get("crop_pct"):  # ConvNeXt's processor, which ResNets use too
        crop, squash = (settings["crop_pct"], False) if shortest < 384 else (1.0, True)
    levels = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else (0.0, 1.0)
    mean, std = (tuple(np.broadcast_to(values, channels).tolist()) for values in levels)
    if not 0 <= min(*mean, *std) <= max(*mean, *std) <= 1:  # for pixels up to 255; `matched` measures those
        mean, std = (0.0,) * channels, (1.0,) * channels
    resample = Image.Resampling(settings.get("resample", Image.Resampling.BILINEAR))
    return Preprocessing(size, mean, std, crop, resample, squash)
