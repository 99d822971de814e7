"""`--pick`: from a run to a CSV file and a page to label in."""

import csv
import shlex
from array import array
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from staysharp.apps.audit.design import Answers, draw
from staysharp.apps.audit.past import PastRun
from staysharp.apps.audit.sheet import HEADER, Sample, label_cells
from staysharp.apps.pages import shell
from staysharp.apps.pages.pictures import jpeg
from staysharp.apps.run.destinations import require_writable
from staysharp.apps.run.loop import likeliest
from staysharp.domains import Array
from staysharp.errors import InputError, OptionError
from staysharp.spreadsheet import as_text

MOST_COMPUTED, SIDE = 4000, 640
UNKNOWN = -1


def pick(
    run: PastRun, count: int, output: Path, seed: int, advance: Callable[[int, int], None]
) -> list[tuple[str, str]]:
    """`advance` is told how many frozen answers have been computed, and of how many."""
    page = output.with_suffix(".html")
    if output.suffix.lower() != ".csv":
        raise OptionError(f"--output takes a name that ends in .csv, not {output}.")
    for path in (output, page):
        if path.exists():
            raise OptionError(f"{path} exists already, and may hold labels. Choose another --output.")
        require_writable(path, overwrite=False)
    run.require_files()
    random = np.random.default_rng(seed)
    places, answers, rows = _pool(run, random, advance)
    design = draw(answers, rows, count, random)
    picks = [each._replace(place=int(places[each.place])) for each in design.picks]
    sample = Sample(run.checksum, replace(design, picks=picks))
    shown = {
        place: (frame.title, [as_text(frame.name), frame.number], jpeg(run.whole(frame, SIDE), SIDE))
        for place, frame in run.pictures({each.place for each in picks})
    }
    items: list[dict[str, Any]] = [
        {
            "title": title,
            "cells": [key, *cells],
            "jpeg": picture,
            "guesses": sorted({each.adapted, each.frozen}),
        }
        for key, each in zip(sample.ids(), picks, strict=True)
        for title, cells, picture in [shown[each.place]]
    ]
    *classes, unclear = map(as_text, label_cells(run.classifier))
    content: dict[str, Any] = {
        "key": sample.key,
        "items": items,
        "header": HEADER,
        "cells": classes,
        "unclear": unclear,
    }
    content |= {"names": run.classifier.class_names, "run": shlex.quote(str(run.path)), "file": output.name}
    sample.save(run)
    with output.open("x", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows([HEADER, *([*item["cells"], ""] for item in items)])
    page.write_text(shell.filled("labelling.html", content=shell.as_json(content)), encoding="utf-8")
    changed, pool = sum(each.adapted != each.frozen for each in picks), design.same + design.changed
    basis = f", going by {pool:,} rows drawn at random" if pool < rows else ""
    command = shlex.join(["staysharp", "audit", str(run.path), "--labels", str(output)])
    return [
        ("Changed", f"{design.changed / pool:.1%} of the answers differ from the frozen model's{basis}"),
        ("Picked", f"{len(picks):,} of {rows:,} rows, {changed:,} of them with a changed answer"),
        ("Label", f"in the last column of {output}, or in {page}, which saves a copy to pass instead"),
        ("Order", "go from the top, and stop when you like"),
        ("Then", command),
    ]


def _pool(
    run: PastRun, random: np.random.Generator, advance: Callable[[int, int], None]
) -> tuple[Array, Answers, int]:
    """The places and answers of all rows, or of a random part that lacks about `MOST_COMPUTED` frozen answers."""
    numbers = array("d")
    for place, own, frozen in run.answers():
        numbers.extend((place, *own, *(frozen or (UNKNOWN, 0))))
    table = np.frombuffer(numbers).reshape(-1, 5)
    rows, lacking = len(table), int((table[:, 3] == UNKNOWN).sum())
    if lacking > MOST_COMPUTED:
        table = table[np.sort(random.choice(rows, rows * MOST_COMPUTED // lacking, replace=False))]
    missing = {int(table[at, 0]): at for at in np.flatnonzero(table[:, 3] == UNKNOWN)}
    model, done = run.settings.frozen(run.classifier), 0
    frames = ((place, run.loaded(frame)) for place, frame in run.pictures(missing))
    while batch := dict(islice(frames, run.settings.batch_size)):
        for place, guesses in zip(batch, likeliest(model, run.batch(batch.values()), 1), strict=True):
            table[missing[place], 3:] = guesses[0] if guesses else (UNKNOWN, 0)
        advance(done := done + len(batch), len(missing))
    if not len(table := table[table[:, 3] != UNKNOWN]):
        raise InputError(f"{run.path} has no row that both models can answer.")
    places, own_class, confidence, frozen_class, frozen_confidence = table.T
    return (
        places,
        Answers(own_class.astype(int), confidence, frozen_class.astype(int), frozen_confidence),
        rows,
    )
