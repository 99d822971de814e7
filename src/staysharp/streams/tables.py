"""Small tables that people type, read as spreadsheets save them, and the classes in their cells."""

import codecs
import csv
import io
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from staysharp.errors import InputError
from staysharp.streams.labels import caseless, class_indices
from staysharp.zoo import Classifier

LARGEST_TABLE = 2**24
"""In bytes."""
_HEADER_LINES, _DELIMITERS = 20, ",;\t"
_WHOLE = re.compile(r"[0-9]{1,15}([.,]00?)?|[0-9](\.[0-9]+)?[eE]\+0[0-9]")


@dataclass(frozen=True)
class Record:
    """A row. It has a cell for each column that was asked for, which is empty if the table lacks it."""

    path: Path
    line: int
    cells: Mapping[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells[column]

    def refusal(self, cause: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}: {cause}")

    def whole_number(self, column: str) -> int:
        if digits := _digits(self[column]):
            return int(digits)
        raise self.refusal(f"{column} must be a whole number from 0, in digits alone, not {self[column]!r}.")


def read_table(
    path: Path,
    columns: Mapping[str, Sequence[str]],
    optional: Collection[str] = (),
    *,
    needs_header: bool = True,
) -> list[Record]:
    """The rows that are not blank. Titles above the header, and other columns, are passed over.

    Args:
        path: UTF-8, or UTF-16 with its mark, with commas, semicolons or tabs between the cells.
        columns: The name of each, and its other headings in lower case with spaces between the words.
        optional: Those that may be missing.
        needs_header: If not, a table without one has the columns in order, with all optional ones or none.
    """
    lines, required = text_lines(path), [name for name in columns if name not in optional]
    known = {heading: name for name, others in columns.items() for heading in (_heading(name), *others)}
    beginnings = [
        (line, delimiter, cells)
        for line, text in enumerate(lines[:_HEADER_LINES], 1)
        for delimiter in _DELIMITERS
        for _, cells in _rows(path, [text], delimiter, line - 1)
    ]
    for line, delimiter, cells in beginnings:
        header = [known.get(_heading(cell), "") for cell in cells]
        if set(required) <= set(header):
            if twice := [name for name in columns if header.count(name) > 1]:
                raise InputError(f"{path}, line {line}: two columns could be {twice[0]}. Rename one.")
            return list(_records(path, lines, delimiter, line, header, columns))
    for line, delimiter, cells in () if needs_header else beginnings[: len(_DELIMITERS)]:
        for header in (required, list(columns)):
            if len(cells) == len(header) and any(map(_digits, cells)):
                return list(_records(path, lines, delimiter, line - 1, header, columns))
    raise InputError(f"{path} needs a header row with the columns {', '.join(required)}.")


def classes_in(records: Sequence[Record], column: str, classifier: Classifier) -> list[int]:
    """The model's output that each record names in `column`, by class name, wnid or index.

    One reading of all cells comes first, since 1 may be both a class's name and another's index.
    """
    names = classifier.class_names or ()
    cells = (record[column] for record in records)
    labels = [cell if cell in names else _digits(cell) or cell for cell in cells]
    indices: dict[str, int] = {}
    with suppress(InputError):
        indices = class_indices(labels, classifier)
    for record, label in zip(records, labels, strict=True):
        if label not in indices:
            try:
                indices |= class_indices([label], classifier)
            except InputError as error:
                raise record.refusal(str(error)) from error
    return [indices[label] for label in labels]


def _digits(cell: str) -> str:
    """Of a whole number, which programs may write as 3.0 or 3.0e+00. Not of 1.000, which may be a thousand."""
    number = float(cell.replace(",", ".")) if _WHOLE.fullmatch(cell) else None
    return str(int(number)) if number is not None and number.is_integer() else ""


def text_lines(path: Path) -> list[str]:
    with path.open("rb") as file:
        content = file.read(LARGEST_TABLE + 1)
    if len(content) > LARGEST_TABLE:
        raise InputError(f"{path} is larger than the limit of {LARGEST_TABLE // 2**20} MiB.")
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := content.decode("utf-16" if is_wide else "utf-8-sig")):
            return io.StringIO(text, newline=None).readlines()
    raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".')


def _heading(cell: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", caseless(cell)))


def _rows(path: Path, lines: Sequence[str], delimiter: str, before: int) -> Iterator[tuple[int, list[str]]]:
    """The first line and the cells of each row that has any."""
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), before + 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = before + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line} is not valid CSV: {error}.") from error


def _records(
    path: Path, lines: list[str], delimiter: str, before: int, header: list[str], columns: Collection[str]
) -> Iterator[Record]:
    for line, cells in _rows(path, lines[before:], delimiter, before):
        named = dict(zip(header, cells, strict=False))
        # The apostrophe is that of `spreadsheet.as_text`.
        record = Record(
            path, line, {name: re.sub(r"^'(?=\s*[=+@-])", "", named.get(name, "")) for name in columns}
        )
        if any(cells[len(header) :]):
            raise record.refusal(
                f"it has too many cells. Put quotes around text that contains {delimiter!r}."
            )
        if any(rest.count(delimiter) > 1 for cell in cells for rest in cell.split("\n")[1:]):
            raise record.refusal('a cell opens with " and runs on over later rows. Remove the ".')
        yield record
