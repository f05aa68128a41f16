"""nnabla's CSV data sets: a header of variables, and a row of numbers or file names per sample."""

from __future__ import annotations

import itertools
import re
from pathlib import Path

import numpy as np

from nnlayers.data.caches import normalized, read_npy
from nnlayers.data.sources import IndexedDataSource, Rng, Sample
from nnlayers.data.table import Row, Table, is_number
from nnlayers.io.files import FileFormatError, FilePath, reading

__all__ = ["CsvDataSource"]

_IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
_FILES = (".csv", ".npy", *_IMAGES)
_HEADING = re.compile(r"(?P<name>[^:]+?)(__(?P<index>\d+))?\s*(:.*)?", re.S)
_MISSING = re.compile(r"NA|#?N/A|n/a|NULL|null|None|[-?.]+")


class CsvDataSource(IndexedDataSource):
    """A CSV file whose header names the variables.

    A heading is `name`, `name:label`, `name__3` for one element of a vector, or `#comment`. A
    cell is a number, or the path from this file to an image, a .npy file or a CSV of numbers.

    Args:
        normalize: scale images to [0, 1].
        decimal: "." or ",", for a file whose numbers leave it open.
    """

    def __init__(
        self,
        filename: FilePath,
        shuffle: bool = False,
        rng: Rng = None,
        normalize: bool = False,
        *,
        decimal: str | None = None,
    ) -> None:
        self._normalize, self._decimal = normalize, decimal
        table = Table(Path(filename), decimal)
        header, *rows = _from_header(table)
        _check_first_heading(table, header, rows)
        columns = _columns(table, header)
        read = sorted(itertools.chain(*columns.values()))
        table.infer_decimal(row.cells[i] for row in rows for i in read if i < len(row.cells))
        self._samples = [_sample(table, row, header, columns) for row in rows]
        super().__init__(len(rows), tuple(columns), shuffle, rng)

    def _load(self, number: int) -> Sample:
        sample = self._samples[number]
        return tuple(self._read(value) if isinstance(value, Path) else value for value in sample)

    def _read(self, path: Path) -> np.ndarray:
        if path.suffix.lower() == ".csv":
            return _read_matrix(Table(path, self._decimal))
        if path.suffix.lower() == ".npy":
            with reading(path, "NumPy", ValueError, EOFError) as file:
                return read_npy(file)
        image = _read_image(path)
        if not self._normalize:
            return image
        return image.astype(np.float32) if image.dtype == bool else normalized(image)


def _is_value(cell: str) -> bool:
    return is_number(cell) or cell.lower().endswith(_FILES)


def _from_header(table: Table) -> list[Row]:
    """The header, and the samples below it. Titles above it are left out."""
    rows = _without_wide_title(table.rows)
    widest = max(range(len(rows)), key=lambda i: len(rows[i].cells))
    has_values = [any(map(_is_value, row.cells)) for row in rows[widest : widest + 2]]
    widest_is_header = has_values == [False, True]

    def is_sample(i: int) -> bool:
        if widest_is_header and i < widest and len(rows[i].cells) == 1:
            return False  # A title such as "2024", or one that ends in a file's name.
        # A title may hold a number too, but it stands above the first row of full width.
        return (any if i >= widest else all)(map(_is_value, rows[i].cells))

    position = next(filter(is_sample, range(len(rows))), None)
    if position is None:
        raise FileFormatError(f"{table.path} has no row of numbers or file names")
    if position == 0:
        raise table.error(rows[0], "a header that names the variables must come before the values")
    above = rows[:position]
    width = max(len(row.cells) for row in above)
    if width == 1:
        if len(above) > 1:
            _check_lone_heading(table, *above[-2:])
        return rows[position - 1 :]
    first = next(i for i, row in enumerate(above) if len(row.cells) == width)
    if first + 1 < position and not any(map(_is_value, (rival := above[first + 1]).cells)):
        raise table.error(
            rival,
            f"{rival.cells[0]!r} is not a number, so this or line {above[first].line} may be the "
            "header: remove the other",
        )
    return rows[first:]


def _check_lone_heading(table: Table, title: Row, header: Row) -> None:
    """In one column, a title looks like a heading, and so does a sample that is no number."""
    could_be_heading = re.fullmatch(r"\S+|\w+:\S.*", title.cells[0], re.S)
    if could_be_heading or _MISSING.fullmatch(header.cells[0]):
        raise table.error(
            header,
            f"this may be the header or a sample: remove line {title.line} if it is a title, or "
            f"else correct {header.cells[0]!r}",
        )


def _without_wide_title(rows: list[Row]) -> list[Row]:
    """Commas may cut a title into more cells than any row below has."""
    title, *below = rows
    wide = below and len(title.cells) > max(len(row.cells) for row in below)
    # So may a header have, if its columns of comments are empty.
    plain = not any(cell.startswith("#") for cell in title.cells[1:])
    return below if wide and plain and not any(map(_is_value, below[0].cells)) else rows


def _check_first_heading(table: Table, header: Row, rows: list[Row]) -> None:
    """np.savetxt starts the header with "# ", which would make a comment of a variable."""
    if header.cells[0].startswith("# ") and all(_is_value(row.cells[0]) for row in rows):
        raise table.error(
            header,
            f"the column {header.cells[0]!r} may be a variable or a comment: if np.savetxt wrote "
            "the '# ', remove it or save with comments=''; if it is a comment, remove the space",
        )


def _columns(table: Table, header: Row) -> dict[str, list[int]]:
    """The columns of each variable, in the order of its elements."""
    found: dict[str, dict[int | None, int]] = {}
    for column, heading in enumerate(header.cells):
        if heading.startswith("#"):
            continue
        match = _HEADING.fullmatch(heading)
        if match is None:
            raise table.error(header, f"column {column + 1} has no name: give it one, or a #")
        name, index = match["name"], None if match["index"] is None else int(match["index"])
        elements = found.setdefault(name, {})
        if index in elements or (elements and None in (index, *elements)):
            raise table.error(header, f"the variable {name!r} appears twice")
        elements[index] = column
    if not found:
        raise table.error(header, "every column is a comment")
    for name, elements in found.items():
        if None not in elements and set(elements) != set(range(len(elements))):
            raise table.error(header, f"the elements of {name!r} must count from {name}__0 up")
    return {name: [e[i] for i in sorted(e, key=lambda i: i or 0)] for name, e in found.items()}


def _sample(
    table: Table, row: Row, header: Row, columns: dict[str, list[int]]
) -> list[np.ndarray | Path]:
    if len(row.cells) > len(header.cells):
        problem = f"{len(row.cells)} cells, but {len(header.cells)} headings"
        if len(header.cells) == 1 and is_number(whole := table.separator.join(row.cells)):
            problem += f": if {whole!r} is one number, pass decimal=','"
        raise table.error(row, problem)
    values: list[np.ndarray | Path] = []
    for positions in columns.values():
        cells = [row.cells[i] if i < len(row.cells) else "" for i in positions]
        if "" in cells:
            raise table.error(row, f"{header.cells[positions[cells.index('')]]!r} has no value")
        if len(cells) == 1 and cells[0].lower().endswith(_FILES):
            values.append(table.path.parent / cells[0].replace("\\", "/"))
        elif text := [cell for cell in cells if not is_number(cell)]:
            raise table.error(
                row,
                f"{text[0]!r} is not a number, an image, a .npy or a .csv file: correct it, or "
                "skip its column with a # before the heading",
            )
        else:
            values.append(_compact([table.number(row, cell) for cell in cells]))
    return values


def _compact(numbers: list[float] | list[list[float]]) -> np.ndarray:
    """As float32, unless that would change a large integer, which may be an index."""
    array = np.array(numbers)
    return array if (np.abs(array) > 2**24).any() else array.astype(np.float32)


def _read_matrix(table: Table) -> np.ndarray:
    def is_title(row: Row) -> bool:
        worded = bool(row.cells[0]) and not is_number(row.cells[0])
        return worded and len(row.cells) < len(table.rows[-1].cells)

    rows = list(itertools.dropwhile(is_title, table.rows))
    table.infer_decimal(cell for row in rows for cell in row.cells)
    width = len(rows[0].cells)
    for row in rows:
        if len(row.cells) != width:
            raise table.error(row, f"{len(row.cells)} cells, but {width} in the first row")
    return _compact([[table.number(row, cell) for cell in row.cells] for row in rows])


def _read_image(path: Path) -> np.ndarray:
    """As (C, H, W)."""
    from PIL import Image

    errors = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
    with reading(path, "picture", *errors) as file, Image.open(file) as picture:
        palette = picture.palette if picture.mode == "P" else None
        pixels = np.array(picture.convert(palette.mode) if palette else picture)
    return np.atleast_3d(pixels).transpose(2, 0, 1)
