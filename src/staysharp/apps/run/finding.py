"""A run of a model that finds labels, masks or boxes. It adds the files beside the rows, and their scores."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from PIL import Image
from torch import Tensor

from staysharp.apps.pages.pictures import jpeg
from staysharp.apps.run.frames import Frame, Source
from staysharp.apps.run.inputs.folder import Folder
from staysharp.apps.run.job import Job
from staysharp.apps.run.loop import Predictor
from staysharp.apps.run.progress import Gathered
from staysharp.apps.run.rows import Finding, JsonLines, Row
from staysharp.apps.run.settings import Settings
from staysharp.apps.run.sidecars import Sidecars
from staysharp.bench.fingerprints import fingerprint
from staysharp.core.adapter import Adapter
from staysharp.errors import InputError, OptionError
from staysharp.streams.annotations import Annotations, CocoFile, read_annotations, wanted
from staysharp.tasks.findings import Findings, Json, Masks, Objects, View
from staysharp.zoo import Classifier

SIDE = 320
"""Of a picture in the report."""
COCO = "coco.json"


@dataclass(frozen=True, kw_only=True)
class _Finder(Predictor):
    findings: Findings[Any]
    find: Callable[[Frame, int, Json], Finding]

    def _read(self, adapter: Adapter, images: Tensor) -> list[Any]:
        output, probabilities = adapter(images), adapter.last_step.probabilities
        assert probabilities is not None  # set by every call
        return self.findings.of(output, probabilities)

    def _row(self, row: Row, position: int, own: Any, frozen: Any) -> Row:
        if (frozen if self.shadow else own) is None:
            return replace(row, error=self.NOT_FINITE)
        answers = {"adapted": own, "frozen": frozen}
        known = {model: found for model, found in answers.items() if found is not None}
        return replace(row, finding=self.find(row.frame, position, known))


class FindingJob(Job):
    """What scoring and COCO's results need of each image goes into a journal, which the state file measures."""

    def __init__(
        self, settings: Settings, source: Source, classifier: Classifier, findings: Findings[Any]
    ) -> None:
        self._findings = findings
        super().__init__(settings, source, classifier)

    def run(self, advance: Callable[[int], None], warn: Callable[[str], None]) -> None:
        progress, journal = self.progress, self._gathered.journal
        if not progress.finished:
            self._sidecars.open(journal if progress.cursor.rows else None)
        try:
            with closing(self._sidecars):
                super().run(advance, warn)
        finally:
            if not (progress.pending and self._delivery.rows.exists()):
                self._sidecars.discard()

    def _prepare(self, layout: type[JsonLines]) -> JsonLines:
        settings, source, classifier = self.settings, self.source, self.classifier
        names = [frame.name for frame in source.unloaded()] if isinstance(source, Folder) else []
        self._annotations: Annotations | None = None
        source.unscored = f"that takes {wanted(classifier)}."
        if settings.labels:
            if not names:
                raise OptionError(f"--labels needs a folder of images for a {classifier.meaning.name} model.")
            self._findings.require_scoring()
            self._annotations = read_annotations(settings.labels, names, classifier)
            self._labels, source.unscored = fingerprint(str(settings.labels)), ""
            source.notes += self._annotations.notes
        given, other = ("frozen", "adapted") if settings.shadow else ("adapted", "frozen")
        self._models = {given: ""} | ({other: other} if settings.compares_all else {})
        """Those whose answers are given, each with the word that sets its column and its files apart."""
        field = self._findings.field
        self._columns = {model: f"{word}_{field}".lstrip("_") for model, word in self._models.items()}
        self._saves_masks = isinstance(self._findings, Masks) and bool(settings.record)
        self._saves_boxes = (
            isinstance(self._findings, Objects) and bool(settings.record) and not settings.live
        )
        kinds = ["masks"] * self._saves_masks + [COCO] * self._saves_boxes
        files = [self._file(model, kind) for model in self._models for kind in kinds]
        self._sidecars = Sidecars(settings, files, names)
        stems = [PurePosixPath(name).stem for name in names]
        numbers = {int(stem) for stem in stems if stem.isdecimal()}
        self._numbered = bool(names) and len(numbers) == len(names)
        columns = list(self._columns.values())
        return layout(classifier.class_names, source.columns, 1, settings.shadow, columns=columns)

    def _shaping(self) -> Json:
        return super()._shaping() | {"task": self._findings.field, "threshold": self._findings.threshold}

    @property
    def _gathered(self) -> Gathered:
        self.progress.gathered = self.progress.gathered or Gathered(self._findings.units)
        return self.progress.gathered

    def _file(self, model: str, kind: str) -> str:
        return f"{self._models[model]}.{kind}".lstrip(".")

    def _predictor(self) -> Predictor:
        return _Finder(**vars(super()._predictor()), findings=self._findings, find=self._find)

    def _find(self, frame: Frame, position: int, answers: Json) -> Finding:
        findings, view = self._findings, frame.view
        assert view is not None
        given = {model: found for model, found in answers.items() if model in self._models}
        cells, entry = {}, dict[str, Any]()
        for model, found in given.items():
            if self._saves_masks and isinstance(findings, Masks):
                mask = findings.png(found, view)
                cell = self._sidecars.add_mask(self._file(model, "masks"), frame.name, position, mask)
            else:
                cell = findings.given(found, view)
            cells[self._columns[model]] = cell
        if self._saves_boxes and isinstance(findings, Objects):
            rows = {model: findings.rows(found, view) for model, found in given.items()}
            entry |= {"file": frame.name, "position": position, "boxes": rows}
        if len(given) == len(self._models) and (truth := self._truth(frame.name, view)) is not None:
            entry["evidence"] = {model: findings.evidence(each, truth, view) for model, each in given.items()}
            self._gathered.scored += 1
        self._gathered.journal += self._sidecars.note(entry) if entry else 0
        change = findings.change(*answers.values()) if len(answers) > 1 else None
        return Finding(cells, change, partial(self._drawn, frame, view, answers))

    def _truth(self, name: str, view: View) -> Any:
        if self._annotations and name in self._annotations.entries:
            try:
                return self._annotations.truth(name, view.size)
            except InputError as error:
                self._gathered.misfits += 1
                self._gathered.first_misfit = self._gathered.first_misfit or str(error)
        return None

    def _drawn(self, frame: Frame, view: View, answers: Json) -> Json:
        assert frame.pixels is not None
        scale, drawn = SIDE / max(view.width, view.height), {}
        size = max(1, round(scale * view.width)), max(1, round(scale * view.height))
        for model, found in answers.items():
            image = Image.fromarray(frame.pixels.permute(1, 2, 0).numpy()).resize(size)
            drawn[model] = {"caption": self._findings.draw(found, image), "jpeg": jpeg(image, SIDE)}
        return drawn

    def _save(self) -> None:
        self._sidecars.sync()
        super()._save()

    def _finish(self, *, unpublished: bool) -> None:
        if self._sidecars.has_journal:
            for model in self._models:
                evidence = (each["evidence"][model] for each in self._sidecars.notes() if "evidence" in each)
                if self._annotations and (scores := self._findings.scores(evidence)):
                    self._gathered.scores[model] = scores
                if self._saves_boxes:
                    self._sidecars.add_list(self._file(model, COCO), self._results(model))
            self._save()
            self._sidecars.drop_journal()
        super()._finish(unpublished=unpublished)

    def _deliver(self) -> None:
        self._sidecars.publish()

    def _results(self, model: str) -> Iterator[Json]:
        """With COCO labels, in their numbers, and only for the images and categories that they have."""
        coco = self._annotations if isinstance(self._annotations, CocoFile) else None
        for entry in self._sidecars.notes():
            name = entry["file"]
            number = int(PurePosixPath(name).stem) if self._numbered else entry["position"]
            image = coco.image_ids.get(name) if coco else number
            for label, x, y, right, bottom, score in entry["boxes"].get(model, ()):
                category = coco.category_ids.get(label) if coco else label
                if image is not None and category is not None:
                    box = [x, y, round(right - x, 2), round(bottom - y, 2)]
                    yield {"image_id": image, "file_name": name, "category_id": category} | {
                        "bbox": box,
                        "score": score,
                    }

    def _outcome(self, *, by_class: bool) -> list[tuple[str, str]]:
        gathered, summary = self._gathered, self.progress.summary
        lines = [("Beside it", str(path)) for path in self._sidecars.paths]
        frozen = gathered.scores.get("frozen", {})
        scores = [
            (name, f"{value:.2f}%" + (f" (frozen {frozen[name]:.2f}%)" if frozen else ""))
            for name, value in gathered.scores.get("adapted", {}).items()
        ]
        if scores:
            scores.append(("Scored", f"{gathered.scored} of the images"))
        else:
            cause = self.source.unscored or "the labels hold nothing to find in the images that were read."
            scores.append((self._findings.metrics[0], f"cannot score: {cause}"))
        if self.settings.compares_all:
            scores.append(("Frozen", f"gives other {gathered.units} for {summary.changed} images"))
        if gathered.misfits:
            scores.append(("Unscored", f"{gathered.misfits} images, such as: {gathered.first_misfit}"))
        return lines + summary.lines(self.settings.compares_all, scores)

    def _record(self) -> Json:
        own = {"labelled": self._gathered.scored, "correct": None, "scores": self._gathered.scores or None}
        return super()._record() | own
