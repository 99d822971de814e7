"""From a command's options to an adapter."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

import staysharp
from staysharp import streams, zoo
from staysharp.bench.fingerprints import fingerprint
from staysharp.core.adapter import Adapter
from staysharp.errors import OptionError, look_up
from staysharp.methods import METHODS, Method
from staysharp.parameters import parameters_of
from staysharp.plugins import is_reference, load_reference
from staysharp.tasks import Detection, Multilabel
from staysharp.tasks.findings import THRESHOLD, Findings
from staysharp.zoo import Classifier

Labelled = tuple[Tensor, Tensor | None]
REFERENCE_IMAGES = 2000
"""Of the source data, for a method that calibrates from it."""
RESET_PREFIX = "reset."
NOT_OPTIONS = {
    *("model", "method", "reset", "optimizer", "source_data"),
    *("seed", "precision", "runtime", "normalization", "task"),
}


@dataclass(frozen=True, kw_only=True)
class AdapterSettings:
    """What a command builds its classifier and its adapters from. It can be sent to another process.

    Attributes:
        overrides: Keywords of `zoo.load`.
        options: The method's, `reference` included. Keys that begin with `reset.` go to the reset policy.
    """

    model: str
    weights: Path | None = None
    overrides: dict[str, Any] = field(default_factory=dict)
    method: str = "auto"
    reset: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    source_data: Path | None = None
    batch_size: int = 64
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: str = "auto"
    runtime: str = "torch"
    seed: int = 0

    @property
    def reference(self) -> Path | None:
        given = self.options.get("reference")
        return None if given is None else Path(str(given))

    def reference_fingerprint(self) -> str | None:
        """Of the reference, or of the source data that one is made from, wherever either lies."""
        if self.reference:
            return fingerprint_reference(self.reference)
        return fingerprint(str(self.source_data)) if self.source_data and calibrates(self.method) else None

    def classifier(self) -> Classifier:
        """Loaded, checked, and on the device."""
        overrides = self.overrides
        if self.reference and staysharp.Reference.load(self.reference).task == Multilabel.name:
            overrides = {"task": Multilabel.name} | overrides
        classifier = zoo.load(self.model, self.weights, **overrides)
        classifier.check()
        classifier.module.to(self.device)
        return classifier

    def adapter(self, classifier: Classifier) -> Adapter:
        options = {key: value for key, value in self.options.items() if not key.startswith(RESET_PREFIX)}
        if taken := sorted(options.keys() & NOT_OPTIONS):
            raise OptionError(f"{taken[0]} is not an option of a method. See --help.")
        source_data = None
        if self.source_data:
            if not self.source_data.exists():
                raise OptionError(f"There is no source data at {self.source_data}.")
            source_data = clean_batches(self.source_data, classifier, self.batch_size, self.device)
        options |= {"reset": self._policy(), "seed": self.seed, **self._execution}
        if self.reference:
            options["reference"] = self.reference
        return build_adapter(classifier, classifier.module, self.method, source_data, options)

    def frozen(self, classifier: Classifier) -> Adapter:
        """The model as it is, in the same runtime and precision."""
        return staysharp.adapt(classifier.module, "source", task=classifier.task, **self._execution)

    @property
    def _execution(self) -> dict[str, Any]:
        return {"precision": self.precision} | ({} if self.runtime == "torch" else {"runtime": self.runtime})

    def _policy(self) -> Any:
        options = {
            key.removeprefix(RESET_PREFIX): value
            for key, value in self.options.items()
            if key.startswith(RESET_PREFIX)
        }
        policy: Any = self.reset
        if self.reset and is_reference(self.reset):
            policy = load_reference(self.reset)
        elif self.reset:
            policy = look_up("reset policy", self.reset, staysharp.RESETS)
        if inspect.isclass(policy) or inspect.isfunction(policy) or isinstance(policy, partial):
            try:
                return policy(**options)
            except TypeError as error:
                raise OptionError(f"The options do not fit --reset {self.reset}: {error}") from error
        if options:
            raise OptionError(
                f"{RESET_PREFIX}{min(options)} needs --reset to name a policy that takes options."
            )
        return policy


def findings_for(classifier: Classifier, top_k: int, threshold: float | None) -> Findings[Any] | None:
    """None if it gives each image one class. Refuses whichever of the two options does not suit it."""
    task = classifier.meaning
    if top_k > 1 and not task.whole_images:
        raise OptionError(f"--top-k cannot serve task={task.name!r}. Labels and boxes take --threshold.")
    if threshold is not None and task.name not in (Multilabel.name, Detection.name):
        raise OptionError(f"--threshold is for labels and boxes, so it cannot serve task={task.name!r}.")
    return None if task.whole_images else classifier.findings(THRESHOLD if threshold is None else threshold)


def find_method(name: str) -> Method:
    method = load_reference(name) if is_reference(name) else look_up("method", name, METHODS)
    if not callable(method):
        raise OptionError(f"{name} must be a function that returns a Recipe.")
    return method


def calibrates(method: str) -> bool:
    """Whether it takes a reference, which it makes from source data if it is given none."""
    return "reference" in parameters_of(find_method(method))


def build_adapter(
    classifier: Classifier,
    module: nn.Module,
    method: str,
    source_data: Iterable[Any] | None,
    options: Mapping[str, Any],
) -> Adapter:
    """Adapt `module`, which is the classifier's or a wrapper of it. `options` are keywords of `adapt`."""
    if source_data is not None and calibrates(method):
        source_data = first_images(source_data, REFERENCE_IMAGES)
    return staysharp.adapt(
        module,
        find_method(method) if is_reference(method) else method,
        task=classifier.task,
        source_data=source_data,
        normalization=(classifier.preprocessing.mean, classifier.preprocessing.std),
        **options,
    )


def clean_batches(
    path: str | Path,
    classifier: Classifier,
    batch_size: int,
    device: str | torch.device,
    mask: Sequence[int] | None = None,
) -> Iterator[Labelled]:
    """Shuffled source data, which is not read until a method asks for it."""
    for images, labels in streams.source_batches(path, classifier, batch_size):
        if mask is not None:  # keep the images of the masked classes, labelled by position in the mask
            rows, labels = (labels[:, None] == torch.tensor(mask)).nonzero(as_tuple=True)
            images = images[rows]
        if len(images):
            yield images.to(device), labels.to(device) if classifier.meaning.whole_images else None


def first_images(batches: Iterable[Labelled], count: int) -> Iterator[Labelled]:
    for images, labels in batches:
        yield images[:count], None if labels is None else labels[:count]
        if (count := count - len(images)) <= 0:
            return


def fingerprint_reference(path: str | Path) -> str:
    """Its own checksum. The file's bytes would not do, as safetensors writes a header in any order."""
    staysharp.Reference.load(path)
    with safetensors.safe_open(path, "numpy") as file:
        return str(file.metadata()["sha256"][:16])
