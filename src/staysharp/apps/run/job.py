"""A whole run: check what can be checked, classify every frame, then store the results."""

import hashlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from staysharp.apps.run import verdict
from staysharp.apps.run.delivery import Delivery, first_partial
from staysharp.apps.run.destinations import check_destinations, require_writable
from staysharp.apps.run.frames import Frame, Source, in_batches
from staysharp.apps.run.history import is_sampled
from staysharp.apps.run.inputs.files import Files
from staysharp.apps.run.inputs.folder import Folder
from staysharp.apps.run.loop import Answer, Predictor
from staysharp.apps.run.progress import Progress, resume
from staysharp.apps.run.replay import Replay
from staysharp.apps.run.report import blocks, write_report
from staysharp.apps.run.rows import FORMATS, JsonLines
from staysharp.apps.run.scores import Scores
from staysharp.apps.run.settings import STANDARD, Settings
from staysharp.atomic import replacing
from staysharp.core.state import describe
from staysharp.errors import InputError, OptionError
from staysharp.streams.prefetch import prefetch
from staysharp.zoo import Classifier

RECORD_FORMAT = 1
SORTED = (
    "The batches held few classes each, because class folders in natural order are sorted by class. That ruins "
    "this method's batch statistics, and so its accuracy. Pass --shuffle, or use the default method."
)
SHADOW = "the rows give the frozen model's answers. The figures below are those that adapting would have had"


class Job:
    """One run of the command, which may go on with what a state file holds."""

    def __init__(self, settings: Settings, source: Source, classifier: Classifier) -> None:
        self.settings, self.source, self.classifier = settings, source, classifier
        self._labels: str | None = None
        self.layout = self._prepare(FORMATS[settings.format])
        self.adapter = settings.adapter(self.classifier)
        self._reference = settings.reference_fingerprint()
        self._metadata: dict[str, str] = {}
        if settings.state and settings.state.exists():
            self._metadata = self.adapter.load(settings.state)
        self.progress, self.status = self._recover()
        self.layout = replace(self.layout, brief=self.progress.brief)
        self._owns_report = settings.overwrite or bool(settings.report and settings.report.exists())
        self._delivery = Delivery(settings, self.layout, self.progress, self._save)

    def run(self, advance: Callable[[int], None], warn: Callable[[str], None]) -> None:
        """Classify what is left of the input, calling `advance` with the number of rows so far.

        If the input is live, `warn` gets each alert as it arises.
        """
        settings, progress = self.settings, self.progress
        was_pending = progress.pending
        with self._delivery.guarding():
            if not progress.finished:
                self._classify(advance, warn)
            if not (spared := self._delivery.spares_output):
                self._finish(unpublished=was_pending and progress.partial is not None)
        if not progress.summary.images:
            cause = progress.summary.first_error or "the input is empty"
            kept = f" {settings.output} is unchanged." if spared else ""
            raise InputError(f"No image could be classified ({cause}).{kept}")

    def lines(self) -> list[tuple[str, str]]:
        """Headings and values that say what ran, and what came of it. The verdict closes them."""
        return [
            *self._facts(by_class=True),
            *verdict.lines(self.progress, self.settings),
            *verdict.alert_lines(self.progress.history),
            ("Verdict", verdict.verdict(self.progress, self.settings)),
        ]

    def _prepare(self, layout: type[JsonLines]) -> JsonLines:
        """Find the labels, and lay the rows out."""
        settings, source, classifier = self.settings, self.source, self.classifier
        if isinstance(source, Folder):
            source.find_labels(classifier)
        if settings.labels:
            if not (isinstance(source, Files) and "frame" in source.columns):
                raise OptionError(
                    "--labels needs video files or arrays. Images are scored from class folders, or see --task."
                )
            self._labels = source.read_labels(settings.labels, classifier).fingerprint()
        top_k = min(settings.top_k, classifier.class_count)
        return layout(classifier.class_names, source.columns, top_k, settings.shadow)

    def _shaping(self) -> dict[str, Any]:
        names = hashlib.sha256(ascii(self.classifier.class_names).encode()).hexdigest()[:8]
        known = {"class_names": names, "reference": self._reference, "labels": self._labels}
        return asdict(self.classifier.preprocessing) | known | self.settings.shaping()

    def _facts(self, *, by_class: bool) -> list[tuple[str, str]]:
        settings, preprocessing, summary = self.settings, self.classifier.preprocessing, self.progress.summary
        mean, std = (",".join(f"{x:.4g}" for x in xs) for xs in (preprocessing.mean, preprocessing.std))
        size = "x".join(map(str, preprocessing.size))
        reset = self.adapter.reset_name
        lines = [
            ("Model", f"{settings.model} on {settings.device} (size {size}, mean {mean}, std {std})"),
            ("Method", f"{settings.method}, reset {reset}" if settings.reset else settings.method),
            *(
                [("Reference", str(settings.reference or f"calibrated from {settings.source_data}"))]
                if self._reference
                else []
            ),
            ("Precision", self._precision),
            *([] if settings.runtime == "torch" else [("Runtime", settings.runtime)]),
            ("Output", "standard output" if settings.output == STANDARD else str(settings.output)),
        ]
        lines += [("Report", str(settings.report))] if settings.report else []
        lines += [("State", f"{settings.state} ({self.status})")] if settings.state else []
        lines += [("Shadow", SHADOW)] if settings.shadow else []
        lines += self._outcome(by_class=by_class) + (summary.live_lines() if settings.address else [])
        is_sorted = not settings.labels and summary.sorted_by_class()
        notes = [SORTED] if is_sorted and self._uses_batch_statistics() else []
        if not self.source.unscored and not self.progress.scores:
            notes.append("There are no scores by class: the version that began this run did not count them.")
        return lines + [("Note", note) for note in notes + self.source.notes]

    def _outcome(self, *, by_class: bool) -> list[tuple[str, str]]:
        summary, compared = self.progress.summary, self.settings.compares_all
        scores = summary.accuracy_lines(self.source.unscored, compared)
        if self._scores:
            scores += self._scores.lines()
            scores += self._scores.class_lines(self.classifier.class_names) if by_class else []
        return summary.lines(compared, scores)

    @property
    def _precision(self) -> str:
        return ", then ".join(self.progress.precisions)

    @property
    def _scores(self) -> Scores | None:
        scores = self.progress.scores
        return scores if scores and scores.own.counts else None

    def _recover(self) -> tuple[Progress, str]:
        """The progress that the state file holds if it is this run's, or else a new one; and which it is."""
        settings, command = self.settings, describe(self._shaping())
        earlier = Progress.read(self._metadata, settings.state) if settings.state else None
        if earlier and resume(
            earlier, command, settings, self.source, replace(self.layout, brief=earlier.brief)
        ):
            if earlier.finished:
                return earlier, "this run had finished already"
            if not settings.live:
                check_destinations(settings, overwrite=settings.overwrite)
            return (
                earlier,
                f"resumed after {earlier.cursor.rows} rows" if earlier.cursor.rows else "continued",
            )
        check_destinations(settings, overwrite=settings.overwrite)
        if earlier and earlier.partial and Path(earlier.partial).exists():
            self.source.notes.append(f"An unfinished run was given up. Its rows are in {earlier.partial}.")
        continued = bool(settings.state and settings.state.exists())
        return Progress(command, first_partial(settings), continued), "continued" if continued else "new"

    def _classify(self, advance: Callable[[int], None], warn: Callable[[str], None]) -> None:
        """The one loop, for every kind of input."""
        settings, progress, predict = self.settings, self.progress, self._predictor()
        if settings.state and settings.output != STANDARD:
            progress.identity = self.source.identity()
        replay = Replay(settings.output, self.layout, progress)
        saved, last = time.perf_counter(), Frame("the end")
        start = saved - progress.summary.seconds
        with self.source.opened(), self._delivery.writing() as writer, self._batches() as batches:
            for batch in batches:
                answer, was_behind = predict(batch, progress.cursor.rows), progress.ahead
                writer.write(replay.undelivered(answer.rows))
                self._count(answer)
                last = batch[-1]
                if progress.history.is_due(live=settings.live):
                    self._read_health(last, warn)
                progress.summary.seconds = time.perf_counter() - start
                advance(progress.cursor.rows)
                takes_over, caught_up = settings.live and progress.partial, was_behind and not progress.ahead
                due = takes_over or caught_up or time.perf_counter() - saved >= settings.save_every
                if due and progress.summary.images:
                    self._delivery.checkpoint(writer)
                    if settings.live:
                        self._report()
                    saved = time.perf_counter()
            if progress.history.unread:
                self._read_health(last, warn)
            progress.finished = True
            if progress.summary.images:
                self._delivery.checkpoint(writer)

    def _count(self, answer: Answer) -> None:
        settings, progress = self.settings, self.progress
        progress.cursor.advance(row.frame.stamp for row in answer.rows)
        progress.summary.add(answer)
        dropped, reconnections = self.source.losses()
        progress.summary.dropped += dropped
        progress.summary.reconnections += reconnections
        if progress.scores:
            progress.scores.add(answer.rows, all_compared=settings.compares_all)
        if answer.images is not None and self.adapter.precision not in progress.precisions:
            progress.precisions.append(self.adapter.precision)
        progress.history.add(answer, pictures=bool(settings.report))

    def _read_health(self, frame: Frame, warn: Callable[[str], None]) -> None:
        health, names = self.adapter.health(), self.classifier.class_names
        for alert in self.progress.history.read(health, frame, names, pictures=bool(self.settings.report)):
            if self.settings.live:
                warn(verdict.alert_text(alert))

    def _predictor(self) -> Predictor:
        settings = self.settings
        return Predictor(
            self.adapter,
            self.classifier.preprocessing,
            settings.device,
            self.layout.top_k,
            settings.frozen(self.classifier) if settings.compares_all or settings.report else None,
            lambda position: settings.compares_all or is_sampled(position),
            settings.shadow,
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

    def _save(self) -> None:
        if self.settings.state:
            self.adapter.save(self.settings.state, self._metadata | self.progress.metadata())

    def _finish(self, *, unpublished: bool) -> None:
        """Write the report and the record, and name the output. Any of it may have been done before.

        With a state file the output comes last, so that the same command finds what is left to do. Without one
        nothing could finish the job later, so the rows do not wait for the report.
        """
        settings, progress = self.settings, self.progress
        fresh = unpublished or not progress.partial
        with self._delivery.naming(self.source.order) if unpublished else nullcontext():
            if settings.state and settings.report and (fresh or not settings.report.exists()):
                self._report()
            if settings.record and fresh:
                with replacing(settings.record) as scratch:
                    scratch.write_text(json.dumps(self._record(), indent=2, default=str), encoding="utf-8")
            if unpublished:
                self._deliver()
        if not settings.state:
            self._report()

    def _deliver(self) -> None:
        """Name what goes with the output, just before that gets its own name."""

    def _report(self) -> None:
        settings, progress = self.settings, self.progress
        if not settings.report or not progress.summary.images:
            return
        more = f" and {len(settings.inputs) - 1} more" if len(settings.inputs) > 1 else ""
        title = (
            str(settings.address or "Standard input")
            if settings.live
            else settings.inputs[0].resolve().name + more
        )
        page = blocks(progress, settings, self._facts(by_class=False), self.classifier.class_names)
        require_writable(settings.report, overwrite=self._owns_report, option="--report")
        write_report(settings.report, title, page)
        self._owns_report = True

    def _uses_batch_statistics(self) -> bool:
        has_any = any(hasattr(layer, "running_mean") for layer in self.classifier.module.modules())
        return has_any and self.adapter.describe()["statistics"]["part"] == "BatchStatistics"

    def _record(self) -> dict[str, Any]:
        """All that is needed to tell whether two runs can be compared."""
        summary = self.progress.summary
        return {
            "format": RECORD_FORMAT,
            "settings": asdict(self.settings) | {"inputs": self.progress.command["inputs"]},
            "directory": Path.cwd(),
            "task": self.classifier.meaning.name,
            "order": "shuffled" if self.settings.shuffle else "natural",
            "continued_from_state": self.progress.continued,
            "fingerprint": self.classifier.fingerprint(),
            "reference": self._reference,
            "preprocessing": asdict(self.classifier.preprocessing),
            "adapter": self.adapter.describe(),
            "precision": self._precision or None,
            "images": summary.images,
            "unreadable": summary.unreadable,
            "resets": summary.resets,
            "dropped": summary.dropped,
            "reconnections": summary.reconnections,
            "labelled": summary.labelled,
            "correct": None if self.source.unscored else summary.correct,
            "scores": self._scores and self._scores.record(self.classifier.class_names),
            "adapted": summary.adapted,
            "verdict": verdict.verdict(self.progress, self.settings),
            **verdict.record(self.progress.history),
            "health": self.adapter.health().as_dict(),
            "seconds": summary.seconds,
            "versions": {name: version(name) for name in ("staysharp", "torch", "pillow")},
        }
