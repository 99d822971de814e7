"""Teaching the head from a few labels."""

from dataclasses import dataclass

from torch import Tensor

from staysharp.records import record


@record("refit")
@dataclass(frozen=True)
class Refit:
    centre: Tensor

    def __call__(self, logits: Tensor, features: Tensor) -> Tensor:
        return logits
