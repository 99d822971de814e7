"""The streams that visit whole domains: continual, gradual, mixed, correlated, recurring and clean."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch

from staysharp.errors import InputError, OptionError
from staysharp.sizes import is_imagenet_size
from staysharp.streams import orders
from staysharp.streams.datasets import ImageSet, Integers
from staysharp.streams.request import Request
from staysharp.streams.sources import Source
from staysharp.streams.stream import Chunk, Stream, chunk_size, seeded

_GRADUAL = (1, 2, 3, 4, 5, 4, 3, 2, 1)


@dataclass(frozen=True)
class Visit:
    """One pass over the chosen pictures of one domain, or of several domains pooled."""

    domains: Sequence[tuple[str, ImageSet]]
    severity: float | None
    chosen: Integers
    order: orders.Order
    step: int
    key: tuple[int, int]

    @property
    def count(self) -> int:
        return len(self.domains) * len(self.chosen)

    def chunks(self, offset: int) -> Iterator[Chunk]:
        labels = np.concatenate([images.labels[self.chosen] for _, images in self.domains])
        order = self.order(labels, seeded(*self.key, "order"))
        for first in range(offset - offset % self.step, self.count, self.step):
            shown = order[first : first + self.step]
            domains, pictures = np.divmod(shown, len(self.chosen))
            random = seeded(*self.key, "images", first)
            grouped = torch.cat(
                [
                    self.domains[domain][1].load(self.chosen[pictures[domains == domain]], random)
                    for domain in np.unique(domains)
                ]
            )
            images = grouped[torch.from_numpy(np.argsort(np.argsort(domains, kind="stable")))]
            names = [self.domains[domain][0] for domain in domains]
            yield Chunk(images, torch.from_numpy(labels[shown]), names).part(max(0, offset - first))


def open_protocol(request: Request, source: Source) -> Stream:
    """Plan the visits of the stream that `request` names, and check every domain that they need."""
    is_mixed = request.name == "mixed" or request.pooled
    names = list(source.names)
    if request.order == "permuted":
        names = [names[index] for index in seeded(request.seed, "domains").permutation(len(names))]
    severities = _severities(request, source)
    if request.name == "clean":
        names = ["clean"]
        plan = [([("clean", clean_images(request, source))], severities[0])]
    else:
        domain = cache(source.domain)
        plan = [([(name, domain(name, level or 0))], level) for name in names for level in severities]
    if is_mixed:
        plan = [([domains[0] for domains, _ in plan], severities[0])]
    laps = request.laps if request.name == "recurring" else 1

    chosen = _choose(request, source, available=len(plan[0][0][0][1].labels))
    order, order_name = _image_order(request)
    step = chunk_size(request.classifier.preprocessing.size) * (4 if is_mixed else 1)
    visits = [
        Visit(domains, severity, chosen, order, step, (request.seed, number))
        for number, (domains, severity) in enumerate(plan * laps)
    ]
    facts = {
        "layout": source.layout,
        "generated": source.generates and request.name != "clean",
        "order": names,
        "severities": [level for level in severities if level is not None],
        "laps": laps,
        "mixed": is_mixed,
        "images_per_domain": len(chosen),
        "image_order": order_name,
        "image_list": request.image_list and str(request.image_list),
    }
    return request.stream(visits, facts, class_mask=source.class_mask, is_mixed=is_mixed)


def clean_images(request: Request, source: Source) -> ImageSet:
    if source.clean is None:
        raise InputError(f"{request.name} needs clean images, but {request.data} is {source.layout}.")
    return source.clean


def _severities(request: Request, source: Source) -> Sequence[float | None]:
    if source.class_mask is not None:
        if request.name == "gradual" or request.severity is not None or request.corruptions is not None:
            raise OptionError(f"{source.layout} is one natural shift, with no corruptions or severities.")
        return [None]
    if request.name == "clean":
        return [None]
    if request.name == "gradual":
        return _GRADUAL
    return [5 if request.severity is None else request.severity]


def _choose(request: Request, source: Source, available: int) -> Integers:
    """The pictures that every domain shows."""
    count = request.images_per_domain or min(available, _usual_count(request, source) or available)
    if count > available:
        raise InputError(
            f"images_per_domain is {count}, but {request.image_list or request.data} holds only {available}."
        )
    if source.is_shuffled:
        return np.arange(count)
    return np.sort(seeded(request.seed, "subset").choice(available, count, replace=False))


def _usual_count(request: Request, source: Source) -> int | None:
    if source.class_mask is not None or request.image_list:
        return None
    if source.layout == "CIFAR-C" or not is_imagenet_size(request.classifier.preprocessing.size):
        return 10_000
    return 50_000 if request.name == "correlated" else 5_000


def _image_order(request: Request) -> tuple[orders.Order, str]:
    if request.delta is not None:
        return partial(orders.dirichlet, delta=request.delta), f"dirichlet({request.delta})"
    if request.name == "correlated" or request.sort:
        return orders.by_class, "by class"
    return orders.shuffled, "shuffled"
