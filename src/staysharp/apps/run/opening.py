"""From a run's settings to the job that suits its model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from staysharp.apps.adapters import findings_for
from staysharp.apps.pages.shell import plotly
from staysharp.apps.run.destinations import check_destinations, holding_destinations
from staysharp.apps.run.finding import FindingJob
from staysharp.apps.run.inputs import open_input
from staysharp.apps.run.job import Job
from staysharp.apps.run.rows import FORMATS
from staysharp.apps.run.settings import Settings
from staysharp.errors import look_up


@contextmanager
def open_job(settings: Settings) -> Iterator[Job]:
    """Load the model and refuse bad settings. The job has its output and its state file to itself."""
    check_destinations(
        settings, overwrite=settings.overwrite or bool(settings.state and settings.state.exists())
    )
    with holding_destinations(settings):
        look_up("format", settings.format, FORMATS)
        if settings.report:
            plotly()
        source, classifier = open_input(settings), settings.classifier()
        settings = replace(settings, batch_size=settings.batch_size or classifier.batch_size)
        findings = findings_for(classifier, settings.top_k, settings.threshold)
        yield (
            FindingJob(settings, source, classifier, findings)
            if findings
            else Job(settings, source, classifier)
        )
