"""One run's settings, and the name under which its results are kept."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from staysharp.bench.results import IMPLIED_RESET, RUNS, pairing
from staysharp.plugins import is_reference

SOURCE_FROM_STREAM = "stream"  # as `source_data`: the stream's first images, without their labels
FILE_OPTIONS = (("method", "reference"), ("stream", "labels"), ("model", "class_names"))
STORED_RESET = "recall"  # what results of format 1 call the reset of `auto`


@dataclass(frozen=True)
class Job:
    """One method with one reset on one stream with one seed. Paths are absolute."""

    method: str
    reset: str
    stream: str
    data: str
    model: str
    weights: str | None = None
    source_data: str | None = None
    optimizer: str | None = None
    seed: int = 0
    batch_size: int = 64  # 0 until it is planned, for the model's default
    precision: str = "auto"
    device: str = "cpu"
    options: dict[str, dict[str, Any]] = field(default_factory=dict)  # by part, such as "method"

    def of(self, part: str) -> dict[str, Any]:
        """The options given to the "method", "reset", "optimizer", "stream" or "model"."""
        return self.options.get(part, {})

    def label(self, part: str) -> str:
        """The name of the "method", "reset" or "model", without a plugin's folder."""
        name: str = getattr(self, part)
        return Path(name).name if is_reference(name) else name

    @property
    def title(self) -> str:
        return pairing(self.label("method"), self.label("reset"))

    @property
    def reference(self) -> str | None:
        return self.of("method").get("reference")

    def method_side(self) -> dict[str, Any]:
        """What sets this run apart from others of its method and reset."""
        given: dict[str, Any] = {
            "optimizer": self.optimizer,
            "precision": None if self.precision == "auto" else self.precision,
            "device": None if self.device == "cpu" else self.device.partition(":")[0],
            "source_data": self.source_data and Path(self.source_data).name,
        }
        given = {name: value for name, value in given.items() if value is not None}
        for part in ("method", "reset", "optimizer"):
            for name, value in self.of(part).items():
                clashes = name in self.of("stream") or given.get(name, value) != value
                given[f"{self.label(part)}.{name}" if clashes else name] = value
        return given | ({"reference": Path(self.reference).name} if self.reference else {})

    def stream_side(self) -> dict[str, Any]:
        """What sets this run's images apart from others of its stream."""
        files = {name: Path(path).name for (_, name), path in self.files().items() if name != "reference"}
        return {"batch_size": self.batch_size, **self.of("stream"), **self.of("model"), **files}

    def files(self) -> dict[tuple[str, str], str]:
        """The options that count by their files' contents, by part and name."""
        return {(part, name): self.of(part)[name] for part, name in FILE_OPTIONS if name in self.of(part)}

    def __str__(self) -> str:
        options = ", ".join(f"{k}={v}" for k, v in (self.method_side() | self.stream_side()).items())
        return f"{self.title} on {self.stream}, seed {self.seed} ({options})"


@dataclass(frozen=True)
class Task:
    """A job that has been checked, with hashes of the weights, data and code that it will use."""

    job: Job
    fingerprints: dict[str, str]
    guide: Task | None = None  # the run whose resets this one replays

    @property
    def name(self) -> str:
        """Follows from the settings and the files' contents, and not from where the files lie."""
        job = self.job
        labels = {part: job.label(part) for part in ("method", "reset", "model")}
        places = dict.fromkeys(("data", "weights", "source_data"))
        settings: dict[str, Any] = asdict(job) | labels | places | {"device": job.device.partition(":")[0]}
        for part, name in job.files():
            settings["options"][part][name] = None
        digest = hashlib.sha256(json.dumps([settings, self.fingerprints], sort_keys=True).encode())
        readable = re.sub(r"[^\w+-]", "_", f"{job.title}-{job.stream}", flags=re.ASCII)
        return f"{readable[:80]}-{job.seed}-{digest.hexdigest()[:12]}"

    def folder(self, directory: Path) -> Path:
        if self.job.reset == IMPLIED_RESET:
            stored = replace(self, job=replace(self.job, reset=STORED_RESET)).folder(directory)
            if stored.exists():
                return stored
        return directory / RUNS / self.name
