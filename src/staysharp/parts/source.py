"""Clean source data, for the methods that prepare on it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from staysharp.errors import InputError, OptionError
from staysharp.model.network import Inputs, Network
from staysharp.parts.batches import by_size, is_list_of_images
from staysharp.parts.step import Step
from staysharp.tasks import Detection

Labelled = tuple[Inputs, Any]


class SourceData:
    """Reads the caller's batches once, and only as far as the method needs."""

    def __init__(
        self,
        batches: Iterable[Any] | None,
        method: str,
        make_step: Callable[[Inputs], Step],
        network: Network,
    ) -> None:
        self._batches = [batches] if isinstance(batches, Tensor) else batches
        self.given, self.network = batches is not None, network
        self.reference: Any = None
        """The reference that a part has made from it, if one has."""
        self._method = method
        self._make_step = make_step
        self._parameters = list(network.parameters.values())[1:]
        self._rest: Iterator[Any] | None = None
        self._kept: list[Labelled] = []

    def steps(self, limit: int, *, labelled: bool = False) -> Iterator[tuple[Step, Tensor | None]]:
        """Up to `limit` images, a batch at a time, each with its labels."""
        for number, (inputs, labels) in enumerate(self._read(limit, labelled)):
            step = self._make_step(inputs)
            step.label = f"source {number}"
            yield step, _classes(labels, step)

    def keep(self, limit: int, max_bytes: int) -> list[Labelled]:
        """Hold the first labelled batches in memory, so that `steps` can go over them again."""
        kept = []
        for step, labels in self.steps(limit, labelled=True):
            kept.append((step.inputs.to("cpu", copy=True), labels))
            max_bytes -= step.images.nbytes
            if max_bytes < step.images.nbytes:
                break
        self._kept = kept
        return kept

    def _read(self, limit: int, labelled: bool) -> Iterator[Labelled]:
        wanted = "(images, labels)" if labelled else "clean images"
        missing = OptionError(
            f"{self._method!r} needs source data. Pass batches of {wanted} from the training distribution "
            "as source_data= (on the command line: --source-data)."
        )
        if self._batches is None:
            raise missing
        self._rest = self._rest or iter(self._batches)
        left = limit
        for batch in chain(self._kept, chain.from_iterable(map(self._by_size, self._rest))):
            pair: Any = (*batch, None) if isinstance(batch, tuple | list) else (batch, None)
            images, labels = pair[:2]
            if labelled and labels is None:
                raise missing
            if labels is not None and len(labels) != len(images):
                raise InputError(f"A batch of source_data has {len(images)} images but {len(labels)} labels.")
            if len(images):
                inputs = images if isinstance(images, Inputs) else self._with_arguments(images, pair[2:-1])
                if len(images) > left:
                    inputs = self._make_step(inputs).inputs[:left]
                yield inputs, None if labels is None else labels[:left]
            left -= len(images)
            if left <= 0:
                return
        if left == limit:
            raise missing

    def _by_size(self, batch: Any) -> Sequence[Any]:
        """A detector's images may come as a list, alone or before their targets."""
        for images in (batch, *(batch[:1] if isinstance(batch, tuple | list) else ())):
            if self.network.declared_task == Detection.name and is_list_of_images(images):
                return by_size(images)
        return [batch]

    def _with_arguments(self, images: Tensor, rest: Sequence[Any]) -> Inputs:
        """Of what follows the labels: the arguments that the model requires, and a mapping's that it names.

        Anything else there, such as an index or a path, is the dataset's own.
        """
        names = {parameter.name for parameter in self._parameters}
        mappings = [item for item in rest if isinstance(item, Mapping)]
        kwargs = {name: value for item in mappings for name, value in item.items() if name in names}
        required = sum(
            p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD and p.name not in kwargs
            for p in self._parameters
        )
        return Inputs(images, tuple(rest[:required]), kwargs)


def _classes(given: Any, step: Step) -> Tensor | None:
    """Masks, boxes and sets of labels are of no use to any method."""
    if given is None or not step.network.task.whole_images:
        return None
    labels = torch.as_tensor(given).long().flatten()
    if len(labels) != len(step.images):
        raise InputError(
            "source_data has several labels for each image. Give each its class index or, if the model has a "
            "sigmoid for each label, pass task='multilabel'."
        )
    if not (labels.min() >= 0 and labels.max() < step.classes):
        raise InputError(f"source_data has labels outside the model's 0 to {step.classes - 1}.")
    return labels.to(step.network.device)
