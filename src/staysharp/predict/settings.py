"""What a run is asked to do, and the adapter that follows from it."""

import inspect
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import staysharp
from staysharp import plugins, streams
from staysharp.adapter import Adapter
from staysharp.errors import OptionError, look_up
from staysharp.zoo import Classifier

RESET_PREFIX = "reset."
NOT_OPTIONS = {"model", "method", "reset", "optimizer", "source_data", "seed", "precision", "normalization"}


@dataclass(frozen=True)
class Settings:
    """The options of `staysharp run`. In `options`, keys that begin with `reset.` go to the reset policy."""

    folder: Path
    output: Path
    model: str
    weights: Path | None
    overrides: dict[str, Any]
    method: str
    reset: str | None
    batch_size: int
    state: Path | None
    source_data: Path | None
    device: torch.device
    precision: str
    seed: int
    shuffle: bool
    compare_frozen: bool
    overwrite: bool
    options: dict[str, Any]

    def adapter(self, classifier: Classifier) -> Adapter:
        options = {key: value for key, value in self.options.items() if not key.startswith(RESET_PREFIX)}
        if taken := sorted(options.keys() & NOT_OPTIONS):
            raise OptionError(f"{taken[0]} is not an option of a method. See `staysharp run --help`.")
        source_data = None
        if self.source_data:
            if not self.source_data.exists():
                raise OptionError(f"There is no source data at {self.source_data}.")
            batches = streams.source_batches(self.source_data, classifier, self.batch_size)
            source_data = ((images.to(self.device), labels.to(self.device)) for images, labels in batches)
        return staysharp.adapt(
            classifier.module,
            plugins.load_reference(self.method) if plugins.is_reference(self.method) else self.method,
            reset=self._policy(),
            source_data=source_data,
            seed=self.seed,
            precision=self.precision,
            normalization=(classifier.preprocessing.mean, classifier.preprocessing.std),
            **options,
        )

    def _policy(self) -> Any:
        options = {
            key.removeprefix(RESET_PREFIX): value
            for key, value in self.options.items()
            if key.startswith(RESET_PREFIX)
        }
        policy: Any = self.reset
        if self.reset and plugins.is_reference(self.reset):
            policy = plugins.load_reference(self.reset)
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
