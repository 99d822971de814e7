"""Each class's scores and the confusion matrix, which keep to the classes that matter when there are many."""

from collections import Counter
from collections.abc import Mapping, Sequence
from html import escape

from staysharp.apps.pages import shell
from staysharp.apps.pages.tables import ABSENT, Cell, Table
from staysharp.apps.wording import class_name
from staysharp.class_metrics import NO_CLASS, ClassScore, Confusion

MOST_CLASSES = 20
_UNSEEN = ClassScore(0, 0, 0)


def class_table(
    confusions: Mapping[str, Confusion], names: Sequence[str] | None, frozen: str | None = None
) -> Table:
    """Recall and precision by class, for one or more methods.

    Args:
        confusions: By the method's name. The first gives the number of images.
        names: Of the classes, by index.
        frozen: The name under which `confusions` has the frozen model, if it does.
    """
    scores = {method: confusion.classes() for method, confusion in confusions.items()}
    shown = sorted(set().union(*scores.values()))
    note = "In percent. Recall is the share of a class's images that were found. Precision is the share of "
    note += "its predictions that were right."
    if len(shown) > MOST_CLASSES:
        baseline = scores[frozen] if frozen is not None and len(scores) > 1 else {}
        judged = [each for each in scores.values() if each is not baseline]
        fault = "the lowest gain in recall over the frozen model" if baseline else "the lowest recall"
        note += f" Of {len(shown):,} classes, these {MOST_CLASSES} have {fault}."
        shown = sorted(shown, key=lambda index: _weakness(index, judged, baseline))[:MOST_CLASSES]

    header, first = ["Class", "Images"], next(iter(scores.values()))
    rows = [
        [Cell(class_name(index, names)), Cell(f"{first.get(index, _UNSEEN).images:,}")] for index in shown
    ]
    for measure in ("recall", "precision"):
        for method, classes in scores.items():
            header.append(f"{measure.title()}: {method}" if len(scores) > 1 else measure.title())
            for index, row in zip(shown, rows, strict=True):
                value = getattr(classes.get(index, _UNSEEN), measure)
                row.append(ABSENT if value is None else Cell(f"{value:.1f}"))
    return Table("Classes", note, header, rows)


def confusion_matrix(confusion: Confusion, names: Sequence[str] | None) -> str:
    """HTML with a row for each label and a column for each prediction, shaded by the share of the row."""
    classes = confusion.classes()
    shown, note = list(classes), "Images by label (rows) and prediction (columns)."
    if len(classes) > MOST_CLASSES:
        errors = Counter({pair: count for pair, count in confusion.counts.items() if pair[0] != pair[1]})
        involved = [index for pair, _ in errors.most_common() for index in pair if index != NO_CLASS]
        shown = list(dict.fromkeys(involved + shown))[:MOST_CLASSES]
        note += f" Of {len(classes):,} classes, these {MOST_CLASSES} take part in the commonest mistakes."

    counts = {
        label: [confusion.counts[label, each] for each in shown] for label in shown if classes[label].images
    }
    header = [class_name(index, names) for index in shown]
    if any(sum(row) < classes[label].images for label, row in counts.items()):
        header.append("(other)")
        counts = {label: [*row, classes[label].images - sum(row)] for label, row in counts.items()}
    rows = "".join(
        f"<tr><td>{_clipped(class_name(label, names))}</td>"
        + "".join(
            _shaded(count, classes[label].images, right=column == shown.index(label))
            for column, count in enumerate(row)
        )
        + "</tr>"
        for label, row in counts.items()
    )
    head = "".join(f"<th>{_clipped(name)}</th>" for name in ["", *header])
    grid = f'<table class="confusion"><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table>'
    return f'{shell.note(note)}<div class="table">{grid}</div>'


def _weakness(
    index: int, judged: Sequence[Mapping[int, ClassScore]], baseline: Mapping[int, ClassScore]
) -> tuple[float, int]:
    """A sort key: the least of recall − the baseline's recall over the methods, then the most images."""
    scores = [each.get(index, _UNSEEN) for each in judged]
    lowest = min((each.recall for each in scores if each.recall is not None), default=float("inf"))
    return lowest - (baseline.get(index, _UNSEEN).recall or 0), -scores[0].images


def _clipped(name: str) -> str:
    return f'<span title="{escape(name)}">{escape(name)}</span>'


def _shaded(count: int, total: int, *, right: bool) -> str:
    if not count:
        return "<td></td>"
    share, colour = count / total, "0 114 178" if right else "213 94 0"
    style = f"background:rgb({colour}/{0.6 * share**0.5:.2f})"  # the root lets a few percent show
    return f'<td style="{style}" title="{share:.1%} of the row">{count:,}</td>'
