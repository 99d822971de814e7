"""One step: check, reset?, predict, select, learn, reset?"""

import logging
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from staysharp.core.batch import Batch, fetched, returned, stand_in
from staysharp.core.state import State
from staysharp.core.step_report import StepReport
from staysharp.errors import InputError, OptionError
from staysharp.methods import Recipe
from staysharp.model.network import Inputs, Network, Pass
from staysharp.model.norms import Moments
from staysharp.model.outputs import map_tensors, take_rows
from staysharp.monitor.health import Health
from staysharp.monitor.monitor import Monitor
from staysharp.parts.batches import as_batch, as_labels, glance_at
from staysharp.parts.deployment import Ahead, Deployment, Lane, answer, rows_of
from staysharp.parts.readouts import Prediction, Readout, Taught
from staysharp.parts.screen import Normalization, Screen, Screening
from staysharp.parts.source import SourceData
from staysharp.parts.step import Step, Student
from staysharp.tasks import TASKS, Detection, Task

logger = logging.getLogger("staysharp")
STALL = 20
"""Warn when this many batches in a row have had no image selected."""


class _OverflowError(Exception):
    """An output or a gradient is not finite, though the input was."""


class Engine:
    """Runs a recipe on a network. The caller sets the autograd mode and rolls back after errors."""

    def __init__(
        self,
        method: str,
        network: Network,
        recipe: Recipe,
        screen: Screen,
        monitor: Monitor,
        normalization: Normalization | None,
    ) -> None:
        self.network, self.recipe, self.screen, self.normalization = network, recipe, screen, normalization
        self.student, self.monitor = Student(), monitor
        self.state = State({"student": self.student, "screen": screen, "recipe": recipe, "monitor": monitor})
        self._method, self._idle, self._all_fresh = method, 0, True

    def source(self, batches: Iterable[Any] | None) -> SourceData:
        def make_step(batch: Inputs) -> Step:
            return self._sound_step(batch.to(self.network.device), "source_data", learning=True)

        return SourceData(batches, self._method, make_step, self.network)

    def prepare(self, seed: int, source_data: Iterable[Any] | None) -> None:
        self._require_served(TASKS[self.network.declared_task or Task.name])
        self.student.seed = seed
        for part in self.state.parts:
            part.start(self.network)
        self.monitor.expect(judges=self.deployment() is not None)
        source = self.source(source_data)
        for part in self.state.parts:
            part.prepare(source)
        self.state.initial = self.state.snapshot()

    def step(self, given: Inputs, learn: bool, answered: Pass | None = None) -> tuple[Any, StepReport]:
        """`answered` is the pass of an earlier `deployment` on this batch, which then is not predicted again."""
        inputs = self._met(given)
        if not len(inputs):
            blank = self._steady(stand_in(inputs))
            output, probabilities = take_rows((blank.output, blank.probabilities), slice(0), 2)
            return returned(output, inputs), StepReport(
                probabilities=self.network.task.confidences(probabilities)
            )
        if learn and answered is None and self._goes_on_trust and (done := self._on_trust(inputs)):
            return done
        batch = self._glanced(inputs, answered)
        screening = self.screen(inputs.images, batch.glance, self.normalization)
        output, report = self._guarded(batch, screening, learn)
        self._all_fresh = not report.skipped
        self.student.batches += any(screening.sound)
        if learn:
            self.monitor.see(batch.glance)
        return output, report

    def teach(self, given: Inputs, labels: Any) -> None:
        """Score both models on the labels first, so that the test sees answers that owe nothing to them."""
        empty, task = not len(self._met(given)), self.network.task
        if not task.whole_images:
            raise OptionError(f"learn takes one class for each image, so it cannot serve task={task.name!r}.")
        if empty:
            as_labels(labels, 0, self.network.anatomy.classes)
            return
        step = self._sound_step(given, "The labelled batch", learning=False)
        labels = as_labels(labels, len(step.images), step.classes).to(self.network.device)
        if not (rows := self.monitor.unknown(step.images, labels)):
            return
        step, labels = self._step(step.inputs[torch.tensor(rows)], learning=False), labels[rows]
        if rows := self.recipe.readout.current(step):
            inputs = step.inputs[torch.tensor(rows)]
            own, frozen = self._steady(inputs).probabilities, self.network.run(inputs).probabilities
            self.monitor.scored(Taught(own.nan_to_num(), frozen.nan_to_num(), labels[rows]))
        left_out = self.recipe.readout.teach(step, labels)
        self.monitor.refitted(self._refitted(), left_out)

    def health(self) -> Health:
        return self.monitor.health(judges=self.deployment() is not None)

    def settled(self) -> tuple[Tensor, Moments | None]:
        return self.student.weights, self.recipe.statistics.settled()

    def deployment(self) -> Deployment | None:
        if self.monitor.fallen_back or self._is_frozen:
            return Deployment((Lane(self.network.weights.source),))
        return self.recipe.readout.deployment(self.network, self.student.weights)

    @property
    def _is_frozen(self) -> bool:
        return not self.recipe.adapts and type(self.recipe.readout) is Readout

    @property
    def _waits(self) -> bool:
        """Whether each value that is read from the device is a wait for it."""
        return self.network.device.type != "cpu"

    @property
    def _goes_on_trust(self) -> bool:
        trains = bool(self.recipe.objectives) and not self.monitor.fallen_back
        return trains and self._all_fresh and self._waits

    def _require_served(self, task: Task | type[Task]) -> None:
        if not self.recipe.serves(task):
            others = "'auto' or 'bn'" if task.name == Detection.name else "'auto', 'bn' or 'tent'"
            raise OptionError(
                f"{self._method!r}, with the reset policy {self.recipe.reset.name!r}, needs one class for each image, "
                f"so it cannot serve task={task.name!r}. Use {others}, with any policy but 'asr'."
            )

    def _refitted(self) -> bool:
        deployment = self.deployment()
        return deployment is not None and any(lane.refit for lane in deployment.lanes)

    def _sound_step(self, given: Inputs, what: str, *, learning: bool) -> Step:
        step = self._step(self._met(given), learning=learning)
        if not all(Screen(None)(step.images, step.glance, self.normalization).sound):
            raise InputError(f"{what} has an image with NaN, infinite or outlandish values.")
        return step

    def _glanced(self, inputs: Inputs, answered: Pass | None) -> Batch:
        """A GPU predicts ahead, so that one wait brings all that the step reads. Only a review wastes that pass."""
        if answered is None and self.monitor.fallen_back:
            answered = self.network.run(inputs)
        deployment = self.deployment() if self._waits and not answered else None
        if deployment is None or deployment.mixture:
            return Batch(inputs, glance_at(inputs.images), Ahead(answered) if answered else None)
        [lane] = deployment.lanes
        result = answer(self.network, inputs, [lane] * len(inputs))
        glance, arrays = fetched(self.network.task, inputs, result.probabilities, result.features)
        return Batch(inputs, glance, Ahead(result, lane), arrays)

    def _on_trust(self, inputs: Inputs) -> tuple[Any, StepReport] | None:
        """A GPU takes the step as if each image were fresh and all stayed finite, and waits once to learn if so."""
        before, flags = self.state.snapshot(), list[Tensor]()
        step, early = self._look_ahead(self._step(inputs, learning=True, unchecked=flags))
        prediction = self.recipe.readout.predict(step)
        late = self._learn(step)
        names = [name for name, value in step.signals.items() if isinstance(value, Tensor)]
        figures = [*(step.signals[name] for name in names), *flags, prediction.probabilities.isfinite().all()]
        figures_by_row = torch.stack(
            [torch.as_tensor(each, device=self.network.device).float().reshape(()) for each in figures]
        ).expand(len(inputs), -1)
        step.seen, step.fetched = fetched(
            self.network.task, inputs, prediction.probabilities, prediction.basis.features, figures_by_row
        )
        screening, values = (
            self.screen(inputs.images, step.seen, self.normalization),
            step.fetched[-1][1][0].tolist(),
        )
        if not (all(screening.fresh) and all(values[len(names) :])):
            self.state.restore(before)
            return None
        step.samples = [row for row, ok in enumerate(screening.samples) if ok]
        step.signals.update(zip(names, values, strict=False))
        self.student.batches += 1
        self.monitor.see(step.seen)
        report = StepReport(reset=early or late, reset_before=early, adapted=(True,) * len(inputs))
        return self._concluded(inputs, prediction, self._logged(step, prediction, report))

    def _guarded(self, batch: Batch, screening: Screening, learn: bool) -> tuple[Any, StepReport]:
        before = self.state.snapshot()
        try:
            return self._answer(batch, screening, learn)
        except _OverflowError:
            # With fixed statistics an overflow stays in its own image, which tells the others from it.
            self.state.restore(before)
            screening = screening.without(
                self._steady(batch.inputs).logits.isfinite().flatten(1).all(1).tolist()
            )
        try:
            return self._answer(batch, screening, learn)
        except _OverflowError:
            self.state.restore(before)
            return self._answer(batch, screening.without([False] * len(batch.inputs)), learn)

    def _answer(self, batch: Batch, screening: Screening, learn: bool) -> tuple[Any, StepReport]:
        inputs, (sound, fresh, samples) = batch.inputs, screening
        report = StepReport(skipped=tuple(row for row, ok in enumerate(fresh) if not ok))
        rows = [row for row, ok in enumerate(fresh) if ok]
        lone = len(rows) == 1 < sum(sound) and self.recipe.statistics.of_the_batch
        if lone and self.network.norms.layers:  # the repeats beside it must not turn it into a batch of one
            rows = []
        step = known = None
        fallen_back = self.monitor.fallen_back
        if rows:
            step = self._step_on(batch, rows, [at for at, row in enumerate(rows) if samples[row]], learn)
            step, early = self._look_ahead(step) if learn else (step, False)
            known = self._predicted(step, fallen_back)
            report = replace(report, reset=early, reset_before=early)
        prediction = known
        if prediction is None or len(rows) < len(inputs):
            logger.info("Batch %d: not learning from images %s", self.student.batches, report.skipped)
            prediction = batch.completed(self.network, self.recipe.readout, self._steady, sound, rows, known)
        report = replace(report, adapted=(False,) * len(inputs) if fallen_back else self._adapted(batch))
        if learn and step and known:
            late = self._learn(step)
            report = self._logged(step, known, replace(report, reset=report.reset or late))
        return self._concluded(inputs, prediction, report)

    def _logged(self, step: Step, prediction: Prediction, report: StepReport) -> StepReport:
        """Give the monitor a step that has been learned from, and complete its report."""
        skipped = set(report.skipped)
        adapted = [each for row, each in enumerate(report.adapted) if row not in skipped]
        self.monitor.answered(step, prediction, adapted, refitted=self._refitted())
        signals = {name: float(value) for name, value in step.signals.items()}
        if "selected" in signals:
            self._idle = 0 if signals["selected"] else self._idle + 1
        if self._idle == STALL and "selected" in signals:
            warnings.warn(
                f"No image has passed the method's filter for {STALL} batches: it is not learning.",
                stacklevel=2,
            )
        features = prediction.basis.features.detach().mean(0)
        return replace(report, updated=step.updated, signals=signals, mean_features=features)

    def _concluded(
        self, inputs: Inputs, prediction: Prediction, report: StepReport
    ) -> tuple[Any, StepReport]:
        task, (basis, scores, probabilities) = self.network.task, prediction
        confidences = task.confidences(probabilities).to(
            torch.float32, copy=task.whole_images or task.squashed
        )
        output = task.returned(basis.output, scores, probabilities)
        return returned(output, inputs), replace(report, probabilities=confidences)

    def _predicted(self, step: Step, fallen_back: bool) -> Prediction:
        """After a fallback the method goes on learning, so that labels can bring it back."""
        prediction = None if step.ahead and self._is_frozen else self.recipe.readout.predict(step)
        if prediction is None or fallen_back:
            assert step.ahead is not None
            prediction = Prediction.of(step.ahead.result)
        if not np.isfinite(step.summary(prediction.probabilities)).all():
            raise _OverflowError
        return prediction

    def _adapted(self, batch: Batch) -> tuple[bool, ...]:
        deployment = self.deployment()
        if deployment is None:
            return (True,) * len(batch.inputs)
        return tuple(lane.adapted for lane in deployment.by_row(batch.inputs.images, batch.glance))

    def _step_on(self, batch: Batch, rows: list[int], samples: list[int], learn: bool) -> Step:
        inputs, ahead = batch.inputs, batch.ahead
        if len(rows) < len(inputs):
            chosen = torch.tensor(rows)
            inputs, ahead = inputs[chosen], ahead and ahead._replace(result=rows_of(ahead.result, chosen))
        known = {"seen": batch.glance[rows], "samples": samples, "ahead": ahead, "fetched": batch.fetched}
        return self._step(inputs, learning=learn, **known)

    def _look_ahead(self, step: Step) -> tuple[Step, bool]:
        if not self.recipe.reset.before(step):
            return step, False
        self._reinitialize(step)
        return replace(step), True  # without the passes made before the reset

    def _learn(self, step: Step) -> bool:
        """Returns whether a reset followed."""
        recipe = self.recipe
        step.weights  # noqa: B018 (fixes the weights that predicted, before any update)
        for lesson in recipe.selection.lessons(step) if recipe.objectives else ():
            step.gradient, step.updated = self._update(lesson), True
        for part in self.state.parts:
            part.finish(step)
        late = recipe.reset.after(step)
        if late:
            self._reinitialize(step)
        return late

    def _update(self, lesson: Step) -> Tensor:
        lesson.weights  # noqa: B018 (comes first among the trained tensors)
        terms = [objective.loss(lesson) for objective in self.recipe.objectives]
        loss = torch.stack([(term * lesson.importance).sum() if term.ndim else term for term in terms]).sum()
        lesson.signals["loss"] = loss.detach()
        own, *others = self.recipe.update.gradients(lesson, loss)
        pulls = [pull for part in self.state.parts if (pull := part.pull(lesson)) is not None]
        if not self.recipe.update.apply(lesson, [sum(pulls, own), *others]):
            raise _OverflowError
        for part in self.state.parts:
            part.updated(lesson)
        return own

    def _reinitialize(self, step: Step) -> None:
        share = self.recipe.reset.source_share(step)
        if isinstance(share, float):
            step.signals["restored"] = share
        self.state.reinitialize(share)
        for part in self.state.parts:
            part.restored(step, float(share.mean() if isinstance(share, Tensor) else share))
        self.recipe.reset.restarted(step)
        logger.info("Batch %d: reset by %s", self.student.batches, self.recipe.reset.name)

    def _steady(self, inputs: Inputs) -> Pass:
        """The student with fixed, recent statistics, under which no image affects another."""
        return self.recipe.readout.steady(self.network, inputs, *self.settled())

    def _step(self, inputs: Inputs, *, learning: bool, **known: Any) -> Step:
        learning = learning and bool(self.recipe.objectives) and self.recipe.selection.uses_the_batch
        return Step(
            self.network, self.student, self.recipe.statistics, inputs, self.normalization, learning, **known
        )

    def _met(self, given: Inputs) -> Inputs:
        """The caller's batch, checked, with copies of its arguments, and known to the network."""
        args, kwargs = map_tensors(lambda tensor: tensor.detach().clone(), (given.args, dict(given.kwargs)))
        inputs = replace(given, images=as_batch(given.images, self.network.device), args=args, kwargs=kwargs)
        inputs = self.network.paired(inputs)
        self.network.meet(inputs if len(inputs) else stand_in(inputs))
        self._require_served(self.network.task)
        return inputs
