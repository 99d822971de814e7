"""The report's tables, as plain text that `markup` turns into each format."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from staysharp.apps.pages.tables import ABSENT, Cell, Table
from staysharp.bench.report.groups import Comparison, Experiment
from staysharp.bench.results import Run

MOST_DOMAINS = 40


def spread(values: list[float]) -> tuple[float, float | None]:
    """The mean, and the sample deviation if there are several values."""
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


def accuracy_table(comparison: Comparison) -> Table:
    """Accuracy overall and in each domain."""
    experiments = comparison.experiments
    domains = list(dict.fromkeys(name for each in experiments for run in each.runs for name in run.domains))
    note = "In percent: mean ± sample deviation over seeds, with each column's best in bold."
    if len(domains) > MOST_DOMAINS:
        note += f" The {len(domains):,} domains are in domains.csv."
        domains = []
    if caveat := comparison.caveat:
        note += f" {caveat}"
    further = list(experiments[0].runs[0].score.figures)[1:]
    overall, *by_domain = (partial(_accuracy, domain) for domain in [None, *domains])
    rows = ranked_rows(comparison, [overall, *(partial(_figure, name) for name in further), *by_domain])
    for each, row in zip(experiments, rows, strict=True):
        row.insert(1, Cell(str(len(each.runs))))
    header = ["Method", "Seeds", "Overall", *(f"Overall {name}" for name in further), *domains]
    return Table(
        f"{comparison.metric} on {comparison.title}", f"{note} Setting: {comparison.setting}", header, rows
    )


def ranked_rows(
    comparison: Comparison, measures: Iterable[Callable[[Run], float | None]]
) -> list[list[Cell]]:
    """For each experiment, its label and each measure over the seeds that have it."""
    experiments = comparison.experiments
    contends = [not each.too_short for each in experiments]
    columns = [
        _ranked([[x for x in map(measure, each.runs) if x is not None] for each in experiments], contends)
        for measure in measures
    ]
    return [[Cell(each.label), *cells] for each, *cells in zip(experiments, *columns, strict=True)]


def _accuracy(domain: str | None, run: Run) -> float | None:
    score = run.score if domain is None else run.domains.get(domain)
    return score.accuracy if score else None


def _figure(name: str, run: Run) -> float:
    return run.score.figures[name]


def reset_table(comparison: Comparison) -> Table:
    """Resets against the true boundaries, where those are known, and calibration and cost."""
    cells = [_reset_cells(each) for each in comparison.experiments]
    header = [name for name in cells[0] if any(row[name] != ABSENT for row in cells)]
    note = "Means over seeds. Speed counts the method's own time, without the wait for images."
    if "Hits" in header:
        note += (
            " A hit is the first reset soon after a true boundary, and any other reset is a false alarm."
            " Delay is the mean over hits."
        )
    rows = [[row[name] for name in header] for row in cells]
    return Table(f"Resets and cost on {comparison.title}", note, header, rows)


def _reset_cells(experiment: Experiment) -> dict[str, Cell]:
    runs = experiment.runs
    found = [run.detection for run in runs if run.detection and (run.reset != "none" or run.resets)]
    delays = [each.mean_delay for each in found if each.mean_delay is not None for _ in range(each.hits)]
    precisions = sorted({run.precision for run in runs if run.precision})
    return {
        "Method": Cell(experiment.label),
        "Resets": _mean(run.resets for run in runs),
        "Boundaries": _mean(each.boundaries for each in found),
        "Hits": _mean(each.hits for each in found),
        "False alarms": _mean(each.false_alarms for each in found),
        "Delay (batches)": _mean(delays),
        "Calibration error (%)": _mean(
            run.calibration_error for run in runs if run.calibration_error is not None
        ),
        "Images/s": _mean(run.images_per_s for run in runs),
        "Precision": Cell(", ".join(precisions)) if precisions else ABSENT,
        "Peak memory (MB)": _mean(round(run.peak_memory_mb) for run in runs if run.peak_memory_mb),
        "Trained parameters": _mean(run.trainable_parameters for run in runs),
    }


def _mean(values: Iterable[float]) -> Cell:
    """To one decimal, unless the values are counts with a whole mean."""
    numbers = list(values)
    if not numbers:
        return ABSENT
    mean = statistics.mean(numbers)
    return Cell(f"{mean:,}" if isinstance(mean, int) else f"{mean:,.1f}")


def _ranked(column: list[list[float]], contends: Sequence[bool]) -> list[Cell]:
    """Each row's mean and deviation, marking the highest contender as printed if it has a rival."""
    rows = list(zip(column, contends, strict=True))
    means = [round(statistics.fmean(values), 1) for values, contender in rows if values and contender]
    highest = max(means) if len(means) > 1 else None

    def cell(values: list[float], contender: bool) -> Cell:
        mean, deviation = spread(values)
        best = contender and round(mean, 1) == highest
        return Cell(f"{mean:.1f}", "" if deviation is None else f"{deviation:.1f}", best)

    return [cell(values, contender) if values else ABSENT for values, contender in rows]
