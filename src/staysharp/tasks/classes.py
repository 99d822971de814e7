"""One class for each image."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor

from staysharp.errors import ModelError
from staysharp.model.outputs import logits_of, with_logits


@dataclass(frozen=True)
class Task:
    """Softmax classification, and the base of all other tasks.

    Each task reads its output as logits of images × classes, followed by any *places*, such as pixels or labels.
    """

    name: ClassVar[str] = "classification"
    shape: ClassVar[str] = "batch × classes"
    whole_images: ClassVar[bool] = True
    """Whether each image has one class, rather than each place."""
    rounds: ClassVar[bool] = True
    """Whether bfloat16 is precise enough for it."""

    squashed: bool = False
    """Whether the model returns probabilities."""

    @classmethod
    def fitted(cls, output: Any, images: int, last: Any) -> Self:
        scores = logits_of(output)
        if not (scores.is_floating_point() and scores.shape[:1] == (images,) and cls.takes(scores)):
            raise ModelError(
                f"The model returned {scores.dtype} of shape {tuple(scores.shape)} for {images} images, not the "
                f"{cls.shape} scores of task={cls.name!r}. Reshape its output, or name another task=."
            )
        return cls(cls.is_squashed(scores, last))

    @classmethod
    def takes(cls, scores: Tensor) -> bool:
        return scores.ndim == 2 and scores.shape[1] > 1

    @classmethod
    def is_squashed(cls, scores: Tensor, last: Any) -> bool:
        return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-4).all())

    def logits(self, output: Any) -> Tensor:
        scores = logits_of(output)
        return scores.clamp(min=1e-30).log() if self.squashed else scores

    def returned(self, output: Any, logits: Tensor, probabilities: Tensor) -> Any:
        """The model's output, with these in the place of its own."""
        return with_logits(output, probabilities if self.squashed else logits)

    def confidences(self, probabilities: Tensor) -> Tensor:
        """As `last_step.probabilities` gives them."""
        return probabilities

    def places(self, values: Tensor) -> Tensor:
        """Logits or probabilities as images × places × classes, for enough places to stand for all."""
        return values.reshape(*values.shape[:2], -1).transpose(1, 2)

    def loses(self, frozen: Tensor, adapted: Tensor) -> bool:
        """Whether these logits of the same images show by themselves that adapting does harm."""
        return False

    def summary(self, probabilities: Tensor) -> Tensor:
        """Their mean over the places."""
        return probabilities if self.whole_images else self.places(probabilities).mean(1)
