"""A whole run: check what can be checked, classify every frame, then store the results."""

import json
import os
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import staysharp
from staysharp import zoo
from staysharp.adapter import Adapter
from staysharp.atomic import replacing
from staysharp.errors import InputError, OptionError
from staysharp.predict.frames import Folder, in_batches
from staysharp.predict.loop import classify
from staysharp.predict.rows import require_writable, writing_rows
from staysharp.predict.settings import Settings
from staysharp.predict.summary import Summary
from staysharp.streams.prefetch import prefetch

RECORD_FORMAT = 1
GPU_DECODE_THREADS = 8  # on a CPU the model needs the cores, and one thread keeps ahead of it


class Job:
    """Making one loads the model and refuses bad settings. Nothing is written before `run`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.record_path = Path(f"{settings.output}.run.json")
        self._check_destinations()
        self.folder = Folder(settings.folder)
        self.classifier = zoo.load(settings.model, settings.weights, **settings.overrides)
        self.classifier.check()
        module = self.classifier.module.to(settings.device)
        self.adapter = settings.adapter(self.classifier)
        self.continued = bool(settings.state and settings.state.exists())
        if settings.state and self.continued:
            self.adapter.load(settings.state)
        self.frozen: Adapter | None = None
        if settings.compare_frozen:
            self.frozen = staysharp.adapt(module, "source", precision=settings.precision)

    def run(self, advance: Callable[[int], None]) -> Summary:
        """Classify the folder, calling `advance` with the number of files in each finished batch."""
        settings, preprocessing = self.settings, self.classifier.preprocessing
        summary = self._empty_summary()
        threads = 1 if settings.device.type == "cpu" else min(GPU_DECODE_THREADS, os.cpu_count() or 1)
        frames = self.folder.frames(preprocessing, settings.seed if settings.shuffle else None, threads)
        start = time.perf_counter()
        with (
            writing_rows(settings.output, self.classifier.class_names) as writer,
            closing(prefetch(in_batches(frames, settings.batch_size))) as batches,
        ):
            for batch in batches:
                for row in classify(batch, preprocessing, settings.device, self.adapter, self.frozen):
                    writer.add(row)
                    summary.add(row)
                advance(len(batch))
            summary.seconds = time.perf_counter() - start
            self._check_destinations()  # another run may have finished meanwhile
        with replacing(self.record_path) as scratch:
            scratch.write_text(json.dumps(self._record(summary), indent=2, default=str), encoding="utf-8")
        if not summary.images:
            raise InputError(f"No image could be classified ({summary.first_error}). See {settings.output}.")
        if settings.state:  # last, so that a run that is stopped and repeated never learns twice
            self.adapter.save(settings.state)
        return summary

    def description(self) -> list[tuple[str, str]]:
        """Headings and values that say what ran."""
        settings, preprocessing = self.settings, self.classifier.preprocessing
        mean, std = (",".join(f"{x:.4g}" for x in xs) for xs in (preprocessing.mean, preprocessing.std))
        size = "x".join(map(str, preprocessing.size))
        lines = [
            ("Model", f"{settings.model} on {settings.device} (size {size}, mean {mean}, std {std})"),
            ("Method", f"{settings.method}, reset {self.adapter.reset_name}"),
            ("Output", str(settings.output)),
        ]
        if settings.state:
            lines.append(("State", f"{settings.state} ({'continued' if self.continued else 'new'})"))
        return lines

    def _check_destinations(self) -> None:
        settings = self.settings
        require_writable(settings.output, overwrite=settings.overwrite)
        require_writable(self.record_path, overwrite=True)
        if settings.state:
            require_writable(settings.state, overwrite=True)
        paths = [settings.output, self.record_path, settings.state, settings.weights]
        named = [path.resolve() for path in paths if path]
        if len(set(named)) < len(named):
            raise OptionError("--output, --state and --weights must be different files.")

    def _empty_summary(self) -> Summary:
        summary = Summary(*self.folder.labels(self.classifier))
        if summary.labels and not self.settings.shuffle and self.settings.method != "source":
            summary.notes.append(
                "Class folders in natural order are sorted by class, which ruins batch statistics "
                "and so accuracy. Pass --shuffle."
            )
        if others := self.folder.other_files:
            summary.notes.append(f"Files left out as not images: {len(others)}, such as {str(others[0])!r}.")
        return summary

    def _record(self, summary: Summary) -> dict[str, Any]:
        """All that is needed to tell whether two runs can be compared."""
        return {
            "format": RECORD_FORMAT,
            "settings": asdict(self.settings) | {"folder": self.settings.folder.resolve()},
            "order": "shuffled" if self.settings.shuffle else "natural",
            "continued_from_state": self.continued,
            "fingerprint": self.classifier.fingerprint(),
            "preprocessing": asdict(self.classifier.preprocessing),
            "adapter": self.adapter.describe(),
            "images": summary.images,
            "unreadable": summary.unreadable,
            "resets": summary.resets,
            "correct": summary.correct if summary.labels else None,
            "seconds": summary.seconds,
            "versions": {name: version(name) for name in ("staysharp", "torch", "pillow")},
        }
