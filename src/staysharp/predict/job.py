"""A whole run: check what can be checked, classify every frame, then store the results."""

import hashlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import staysharp
from staysharp import zoo
from staysharp.atomic import replacing
from staysharp.errors import InputError, OptionError, StateError, look_up
from staysharp.pages.shell import plotly
from staysharp.predict.frames import Frame, in_batches
from staysharp.predict.history import is_sampled
from staysharp.predict.inputs import open_source
from staysharp.predict.inputs.folder import Folder
from staysharp.predict.loop import Predictor
from staysharp.predict.output import appending, measure, publish, require_writable, sync
from staysharp.predict.progress import Progress, resume
from staysharp.predict.report import write_report
from staysharp.predict.rows import FORMATS
from staysharp.predict.settings import STANDARD, Settings
from staysharp.predict.summary import Summary
from staysharp.state import describe
from staysharp.streams.prefetch import prefetch

RECORD_FORMAT = 1
SORTED = (
    "The batches held few classes each, because class folders in natural order are sorted by class. That ruins "
    "this method's batch statistics, and so its accuracy. Pass --shuffle, or use the default method."
)


@contextmanager
def open_job(settings: Settings) -> Iterator["Job"]:
    """Load the model and refuse bad settings. The job has the state file to itself."""
    _check_destinations(
        settings, overwrite=settings.overwrite or bool(settings.state and settings.state.exists())
    )
    with ExitStack() as stack:
        if settings.state:
            state = settings.state.resolve()
            try:
                stack.enter_context(FileLock(state.with_name(f".{state.name}.lock"), timeout=0))
            except Timeout:
                raise StateError(f"Another run is using {settings.state}.") from None
        yield Job(settings)


class Job:
    """Rows are on disk before the state that counts them, and get the output's name only after both."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        layout = look_up("format", settings.format, FORMATS)
        if settings.report:
            plotly()
        self.source = open_source(settings)
        self.classifier = zoo.load(settings.model, settings.weights, **settings.overrides)
        self.classifier.check()
        if isinstance(self.source, Folder):
            self.source.find_labels(self.classifier)
        self.classifier.module.to(settings.device)
        self.adapter = settings.adapter(self.classifier)
        top_k = min(settings.top_k, self.classifier.class_count)
        self.layout = layout(self.classifier.class_names, self.source.columns, top_k)
        self.progress, self.status = self._recover()

    def run(self, advance: Callable[[int], None]) -> None:
        """Classify what is left of the input, calling `advance` with the number of rows so far."""
        settings, progress = self.settings, self.progress
        try:
            if not progress.finished:
                self._classify(advance)
                progress.finished = True
                if progress.summary.images:
                    self._save()
            self._deliver()
        except OSError as error:
            if settings.state and error.strerror:
                error.strerror += ". Mend that and run the same command again to resume."
            raise
        finally:
            if progress.partial and not settings.state:
                Path(progress.partial).unlink(missing_ok=True)
        if not progress.summary.images:
            cause = progress.summary.first_error or "the input is empty"
            raise InputError(f"No image could be classified ({cause}).")

    def lines(self) -> list[tuple[str, str]]:
        """Headings and values that say what ran, and what came of it."""
        settings, preprocessing, summary = self.settings, self.classifier.preprocessing, self.progress.summary
        mean, std = (",".join(f"{x:.4g}" for x in xs) for xs in (preprocessing.mean, preprocessing.std))
        size = "x".join(map(str, preprocessing.size))
        lines = [
            ("Model", f"{settings.model} on {settings.device} (size {size}, mean {mean}, std {std})"),
            ("Method", f"{settings.method}, reset {self.adapter.reset_name}"),
            ("Output", "standard output" if settings.output == STANDARD else str(settings.output)),
        ]
        lines += [("Report", str(settings.report))] if settings.report else []
        lines += [("State", f"{settings.state} ({self.status})")] if settings.state else []
        notes = [SORTED] if self._uses_batch_statistics() and summary.sorted_by_class() else []
        return lines + summary.lines(self.source.unscored, settings.compare_frozen, notes + self.source.notes)

    def _recover(self) -> tuple[Progress, str]:
        """The progress that the state file holds if it is this run's, or else a new one; and which it is."""
        settings, earlier = self.settings, None
        names = hashlib.sha256(ascii(self.classifier.class_names).encode()).hexdigest()[:8]
        command = describe(
            asdict(self.classifier.preprocessing) | {"class_names": names} | settings.shaping()
        )
        if settings.state and settings.state.exists():
            earlier = Progress.read(self.adapter.load(settings.state), settings.state)
        if earlier and resume(earlier, command, settings, self.source, self.layout):
            if earlier.finished:
                return earlier, "this run had finished already"
            if not settings.live:
                _check_destinations(settings, overwrite=settings.overwrite)
            return (
                earlier,
                f"resumed after {earlier.cursor.rows} rows" if earlier.cursor.rows else "continued",
            )
        _check_destinations(settings, overwrite=settings.overwrite)
        if earlier and earlier.pending and Path(earlier.partial or "").exists():
            self.source.notes.append(f"An unfinished run was given up. Its rows are in {earlier.partial}.")
        progress = Progress.begin(settings, command, earlier)
        return progress, "continued" if progress.continued else "new"

    def _classify(self, advance: Callable[[int], None]) -> None:
        """The one loop, for every kind of input."""
        settings, progress, predict = self.settings, self.progress, self._predictor()
        if settings.state and settings.output != STANDARD:
            progress.identity = self.source.identity()
        if settings.live and settings.record:  # its rows are written in place, so claim that place first
            settings.record.unlink(missing_ok=True)
            if not progress.extent.size:
                settings.output.unlink(missing_ok=True)
            self._save()
        saved = time.perf_counter()
        start = saved - progress.summary.seconds
        with appending(self._rows, self.layout, progress.extent) as writer, self._batches() as batches:
            for batch in batches:
                answer = predict(batch, progress.cursor.rows)
                writer.write(answer.rows)
                progress.cursor.advance(frame.stamp for frame in batch)
                progress.summary.add(answer)
                progress.summary.seconds = time.perf_counter() - start
                if settings.report:
                    progress.history.add(
                        answer, measures_shift=self.adapter.reset_name in ("recall", "pixels")
                    )
                advance(progress.cursor.rows)
                if progress.summary.images and time.perf_counter() - saved >= settings.save_every:
                    self._save()
                    if settings.live:
                        self._report()
                    saved = time.perf_counter()

    def _predictor(self) -> Predictor:
        settings = self.settings
        predictor = Predictor(self.adapter, self.classifier.preprocessing, settings.device, self.layout.top_k)
        if not (settings.compare_frozen or settings.report):
            return predictor
        frozen = staysharp.adapt(self.classifier.module, "source", precision=settings.precision)
        return replace(
            predictor, frozen=frozen, compares=lambda at: settings.compare_frozen or is_sampled(at)
        )

    @contextmanager
    def _batches(self) -> Iterator[Iterator[Sequence[Frame]]]:
        frames = self.source.frames(self.classifier.preprocessing, self.progress.cursor.rows)
        batches = in_batches(frames, self.settings.batch_size)
        if self.settings.live:  # a thread that waits for input could not be stopped
            yield batches
        else:
            with closing(prefetch(batches)) as ahead:
                yield ahead

    @property
    def _rows(self) -> Path:
        return Path(self.progress.partial or self.settings.output)

    def _save(self) -> None:
        if self.settings.state:
            sync(self._rows)
            self.adapter.save(self.settings.state, self.progress.metadata())

    def _deliver(self) -> None:
        """Write the report and the record, and last name the output. Any of it may have been done before."""
        settings, progress = self.settings, self.progress
        fresh = progress.pending or not progress.partial
        if (
            progress.pending
            and settings.output.exists()
            and measure(settings.output, self.layout) != progress.extent
        ):
            require_writable(
                settings.output, overwrite=settings.overwrite
            )  # another run has written it meanwhile
        if settings.report and (fresh or not settings.report.exists()):
            self._report()
        if settings.record and fresh:
            with replacing(settings.record) as scratch:
                record = json.dumps(self._record(progress.summary), indent=2, default=str)
                scratch.write_text(record, encoding="utf-8")
        if progress.pending:
            publish(self._rows, settings.output, self.layout, self.source.order)

    def _report(self) -> None:
        settings, progress = self.settings, self.progress
        if settings.report and progress.summary.images:
            more = f" and {len(settings.inputs) - 1} more" if len(settings.inputs) > 1 else ""
            title = "Standard input" if settings.live else settings.inputs[0].resolve().name + more
            write_report(
                settings.report, title, self.lines(), progress.history, running=not progress.finished
            )

    def _uses_batch_statistics(self) -> bool:
        has_any = any(hasattr(layer, "running_mean") for layer in self.classifier.module.modules())
        return has_any and self.adapter.describe()["statistics"]["part"] == "BatchStatistics"

    def _record(self, summary: Summary) -> dict[str, Any]:
        """All that is needed to tell whether two runs can be compared."""
        return {
            "format": RECORD_FORMAT,
            "settings": asdict(self.settings) | {"inputs": self.progress.command["inputs"]},
            "order": "shuffled" if self.settings.shuffle else "natural",
            "continued_from_state": self.progress.continued,
            "fingerprint": self.classifier.fingerprint(),
            "preprocessing": asdict(self.classifier.preprocessing),
            "adapter": self.adapter.describe(),
            "images": summary.images,
            "unreadable": summary.unreadable,
            "resets": summary.resets,
            "correct": None if self.source.unscored else summary.correct,
            "seconds": summary.seconds,
            "versions": {name: version(name) for name in ("staysharp", "torch", "pillow")},
        }


def _check_destinations(settings: Settings, *, overwrite: bool) -> None:
    output = None if settings.output == STANDARD else settings.output
    paths = [output, settings.record, settings.report, settings.state, settings.weights]
    named = [path.resolve() for path in paths if path]
    if len(set(named)) < len(named) or not set(named).isdisjoint(path.resolve() for path in settings.inputs):
        raise OptionError("The input, --output, --report, --state and --weights must be different files.")
    for path, option in ((output, "--output"), (settings.report, "--report")):
        if path:
            require_writable(path, overwrite=overwrite, option=option)
    for path in filter(None, (settings.record, settings.state)):
        require_writable(path, overwrite=True)
