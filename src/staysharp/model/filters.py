"""A network's first convolutions, and the patches that they see."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from staysharp.model.norms import has_stored_statistics

MOST_WEIGHTS, PATCHES = 25_000, 1024


def first_filters(model: nn.Module) -> list[str]:
    """The paths of the spatial convolutions before the first stride and a third of the BatchNorm layers.

    These see the image's noise and blur, and little of its class. Networks for large images begin with a stride,
    and have none. A weight that is shared or computed, or would exceed `MOST_WEIGHTS`, is left out.
    """
    uses = Counter(id(tensor) for _, tensor in model.named_parameters(remove_duplicate=False))
    norms, room, paths = sum(map(has_stored_statistics, model.modules())) // 3, MOST_WEIGHTS, []
    for path, module in model.named_modules():
        norms -= has_stored_statistics(module)
        if norms <= 0 or (isinstance(module, nn.Conv2d) and max(module.stride) > 1):
            break
        spatial = isinstance(module, nn.Conv2d) and module.groups == 1 and max(module.kernel_size) > 1
        if spatial and (weight := module._parameters.get("weight")) is not None and uses[id(weight)] == 1:
            room -= weight.numel()
            paths += [path] * (room >= 0)
    return paths


@contextmanager
def sampling(convolutions: Mapping[int, nn.Conv2d]) -> Iterator[dict[int, Tensor]]:
    """Collect about `PATCHES` of the patches that each convolution sees, as rows like its flattened filters."""
    patches: dict[int, Tensor] = {}

    def note(key: int, convolution: nn.Conv2d, inputs: tuple[Any, ...]) -> None:
        height, width = convolution.kernel_size
        if inputs and inputs[0].ndim == 4 and inputs[0].shape[2] >= height and inputs[0].shape[3] >= width:
            x = inputs[0].detach()
            stride = int(math.sqrt(x[:, 0].numel() / PATCHES)) | 1  # odd, to miss no phase of a block pattern
            windows = x.unfold(2, height, stride).unfold(3, width, stride)
            patches[key] = windows.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(0, 2)

    with ExitStack() as hooks:
        for key, convolution in convolutions.items():
            hooks.enter_context(convolution.register_forward_pre_hook(partial(note, key)))
        yield patches
