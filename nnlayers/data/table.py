"""Reading a CSV file as spreadsheets save it: any separator, padding, and a title on top."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from nnlayers.io.files import FileFormatError

_SEPARATORS = ",;\t|"
_ROWS_TO_JUDGE = 200
_NUMBER = re.compile(r"[-+−]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?|[-+]?(nan|inf|infinity)", re.I)
_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")


class Row(NamedTuple):
    line: int
    cells: list[str]


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


class Table:
    """The rows of a file that hold anything, without the columns that hold nothing.

    Args:
        decimal: "." or ","; None leaves it to `infer_decimal`.
    """

    def __init__(self, path: Path, decimal: str | None = None) -> None:
        if decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', got {decimal!r}")
        self.path = path
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise FileFormatError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from error
        if hint := re.match(r'"?sep=(.)"?\n', text):  # Excel's way to name the separator.
            self.separator, text = hint[1], text[hint.end() - 1 :]
        elif decimal == "," and _is_one_column(text):
            self.separator = ";"
        else:
            self.separator = max(_SEPARATORS, key=lambda separator: _merit(text, separator))
        try:
            self.rows = _without_empty_columns(list(_split(text, self.separator, strict=True)))
        except csv.Error as error:
            raise FileFormatError(f"{path} is cut off or not a CSV file: {error}") from error
        if not self.rows:
            raise FileFormatError(f"{path} is empty")
        self._decimal = decimal

    def error(self, row: Row, problem: str) -> FileFormatError:
        return FileFormatError(f"{self.path}, line {row.line}: {problem}")

    def infer_decimal(self, cells: Iterable[str]) -> None:
        """Unless a decimal mark was given, take the one that `cells` show."""
        self._decimal = self._decimal or self._shown_decimal(cells)

    def number(self, row: Row, cell: str) -> float:
        if self._decimal is None and _GROUPED.fullmatch(cell):
            raise self.error(
                row, f"{cell!r} may be a fraction or thousands: pass decimal='.' or decimal=','"
            )
        decimal = self._decimal or "."
        if not is_number(cell):
            raise self.error(row, f"{cell!r} is not a number")
        if ("," if decimal == "." else ".") in cell or cell.count(decimal) > 1:
            raise self.error(
                row,
                f"{cell!r} is not a number with the decimal mark {decimal!r}: remove thousands "
                "separators, or pass decimal=",
            )
        return float(cell.replace(decimal, ".").replace("−", "-"))

    def _shown_decimal(self, cells: Iterable[str]) -> str | None:
        has_comma = False
        for cell in filter(is_number, cells):
            marks = re.findall("[.,]", cell)
            if len(marks) == 1 and not _GROUPED.fullmatch(cell):
                return str(marks[0])
            has_comma |= "," in marks
        return None if self.separator == ";" or has_comma else "."


def _split(text: str, separator: str, strict: bool) -> Iterator[Row]:
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict
    )
    for cells in reader:
        if any(stripped := [cell.strip() for cell in cells]):
            yield Row(reader.line_num, stripped)


def _is_one_column(text: str) -> bool:
    """Whether, from the header down, a line with a separator in it is a single number."""
    lines = list(filter(None, map(str.strip, text.splitlines())))
    first = next((i for i, line in enumerate(lines) if is_number(line)), 0)
    worded = itertools.filterfalse(is_number, lines[max(first - 1, 0) :])
    return not any(separator in line for line in worded for separator in _SEPARATORS)


def _merit(text: str, separator: str) -> tuple[bool, int, bool, int]:
    """The right separator cuts the rows into equally many cells, and its header too."""
    try:
        rows = list(itertools.islice(_split(text, separator, strict=False), _ROWS_TO_JUDGE))
    except csv.Error:
        rows = []
    widths = [len(row.cells) for row in rows] or [0]
    width, count = max(Counter(widths).items(), key=lambda item: (item[1], item[0]))
    # In "1,5;2,5" a comma would do as well, but leaves cells that are no numbers.
    numbers = sum(is_number(cell) for row in rows for cell in row.cells)
    cells = sum(bool(cell) for row in rows for cell in row.cells)
    return width > 1, count, separator == "," or width > 1, numbers * 1000 // max(cells, 1)


def _without_empty_columns(rows: list[Row]) -> list[Row]:
    used = sorted({i for row in rows for i, cell in enumerate(row.cells) if cell})
    return [
        Row(line, _trimmed(cells[i] for i in used[: len(cells)] if i < len(cells)))
        for line, cells in rows
    ]


def _trimmed(cells: Iterable[str]) -> list[str]:
    kept = list(cells)
    while not kept[-1]:
        kept.pop()
    return kept
