"""A model of images and texts, such as CLIP or SigLIP, as an ordinary classifier."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from staysharp.errors import import_extra

TEXTS_AT_ONCE, MOST_PROMPTS = 64, 16


def is_zero_shot(model: nn.Module) -> bool:
    return all(hasattr(model, name) for name in ("vision_model", "text_model", "logit_scale"))


class ImageTower(nn.Module):
    """Gives unit embeddings, and names its own points of correction, each with its strength.

    A few tokens of a large transformer carry huge activations, so aligning every layer does harm. What it bears is
    its first layer, a little of what each block adds, and a recentring of the embedding, for which `centre` is there.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.vision_model = model.vision_model
        self.visual_projection = getattr(model, "visual_projection", nn.Identity())
        width = getattr(self.visual_projection, "out_features", self.vision_model.config.hidden_size)
        self.centre = nn.Linear(width, width, bias=False, device="meta")
        self.centre.weight = nn.Parameter(torch.eye(width).to(model.logit_scale))
        strengths = {r".*patch_embedding": 1.0, r".*encoder.*\.(out_proj|fc2)": 0.2, "centre": 0.75}
        self.correction_points = {
            path: strength
            for path, _ in self.named_modules()
            for pattern, strength in strengths.items()
            if re.fullmatch(pattern, path)
        }

    def embedded(self, pixel_values: Tensor) -> Tensor:
        resized = pixel_values.shape[2:] != (self.vision_model.config.image_size,) * 2
        pooled = self.vision_model(pixel_values=pixel_values, interpolate_pos_encoding=resized).pooler_output
        return functional.normalize(self.centre(functional.normalize(self.visual_projection(pooled))))


class ZeroShot(ImageTower):
    """The model's own image tower, and a linear head that holds a text for each class.

    For the unit embeddings v of an image and t_c of a text, the logit is exp(`logit_scale`)·⟨v, t_c⟩ + `logit_bias`.

    Args:
        model: The whole Transformers model. Its text tower runs once, here, and is not kept.
        text: The tokenizer's output, with a row for each class: `input_ids`, and `attention_mask` if it gives one.
    """

    def __init__(self, model: Any, **text: Tensor) -> None:
        super().__init__(model)
        with torch.inference_mode(False), torch.no_grad():
            weight = model.logit_scale.exp() * _read(model, text)
            self.head = nn.Linear(weight.shape[1], len(weight), device="meta")
            self.head.weight = nn.Parameter(weight)
            self.head.bias = nn.Parameter(weight.new_zeros(len(weight)) + getattr(model, "logit_bias", 0))

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.head(self.embedded(pixel_values))


class Prompted(ImageTower):
    """Is called as the whole model is, but holds only its image tower, and encodes the same texts only once."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._texts = _Texts(model)

    def forward(self, input_ids: Tensor, pixel_values: Tensor, attention_mask: Tensor | None = None) -> Any:
        embeddings = self.embedded(pixel_values).float()
        with torch.autocast(embeddings.device.type, enabled=False):
            head = self._texts(input_ids, attention_mask)
            weight = head.weight.detach().to(embeddings)
            logits = functional.linear(embeddings, weight, head.bias.detach().to(embeddings))
        return import_extra("transformers.models.clip.modeling_clip", "hf").CLIPOutput(
            logits_per_image=logits,
            logits_per_text=logits.T,
            text_embeds=functional.normalize(weight),
            image_embeds=embeddings,
        )


class _Texts:
    """Keeps the text tower out of the tree of modules, where it would be corrected as if it saw images."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._heads: dict[str, nn.Linear] = {}

    def __call__(self, input_ids: Tensor, attention_mask: Tensor | None) -> nn.Linear:
        text = {"input_ids": input_ids} | (
            {} if attention_mask is None else {"attention_mask": attention_mask}
        )
        key = repr([values.tolist() for values in text.values()])
        head = self._heads.get(key) or ZeroShot(self._model, **text).head
        self._heads = {key: head} if len(self._heads) > MOST_PROMPTS else self._heads | {key: head}
        return head


def _read(model: Any, text: dict[str, Tensor]) -> Tensor:
    projection, pooled = getattr(model, "text_projection", nn.Identity()), []
    for rows in zip(*(values.split(TEXTS_AT_ONCE) for values in text.values()), strict=True):
        given = {name: values.to(model.logit_scale.device) for name, values in zip(text, rows, strict=True)}
        pooled.append(model.text_model(**given).pooler_output)
    return functional.normalize(projection(torch.cat(pooled)))
