"""The records of a CSV or TSV file, as spreadsheets save them."""

import csv
import itertools
from collections.abc import Collection, Iterator

from olmo_rl.data.records import Record, column_key, warn_once
from olmo_rl.data.text import MAX_ROW_SIZE, row_too_large
from olmo_rl.errors import UsageError

_HEADER_SEARCH_LINES = 50
_DELIMITERS = ",;\t|"
_TOTALS = ("total", "totals", "grand total")


def read_table(name: str, lines: Iterator[str], columns: Collection[str]) -> Iterator[Record]:
    """`columns` are the keys by which the header is known from a title above it."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_SIZE))
    top = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    if not "".join(top).strip():
        return
    above, delimiter, header = _find_header(name, top, columns)

    where, size = name, 0
    row_lines: list[str] = []

    def body() -> Iterator[str]:
        nonlocal size
        for line in itertools.chain(top[above + 1 :], lines):
            size += len(line)
            if size > MAX_ROW_SIZE:
                raise row_too_large(where)
            row_lines.append(line)
            yield line

    reader = csv.reader(body(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        where, size = f"{name}, line {above + reader.line_num + 2}", 0
        row_lines.clear()
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise UsageError(
                f"{where}: a quotation mark is unclosed or misplaced ({error}). Put the whole cell in quotation marks, "
                "and double those inside it."
            ) from None
        if any(cells):
            _check_row(where, cells, header, delimiter)
            _check_not_merged(where, row_lines, len(cells), delimiter)
            yield Record(where, dict(zip(header, cells, strict=False)), delimiter)


def _find_header(name: str, top: list[str], columns: Collection[str]) -> tuple[int, str, list[str]]:
    """How many lines are above the header, the delimiter, and the columns' names."""

    def cells_of(index: int, delimiter: str) -> list[str]:
        return [cell.strip() for cell in next(csv.reader([top[index]], delimiter=delimiter, skipinitialspace=True))]

    def likeness(choice: tuple[int, str]) -> tuple[int, int, int]:
        """The best has known names (two are proof enough), then comes first, then has the most cells."""
        cells = cells_of(*choice)
        known = sum(column_key(cell) in columns for cell in cells)
        return min(2, known), -choice[0], len(cells)

    above, delimiter = max(itertools.product(range(len(top)), _DELIMITERS), key=likeness)
    header = cells_of(above, delimiter)
    while header and not header[-1]:
        header.pop()
    keys = [column_key(cell) for cell in header]
    for key in columns:
        if keys.count(key) > 1:
            raise UsageError(f"{name}, line {above + 1}: two columns are named '{key}'. Rename one.")
    if len(header) == 1 and delimiter == ",":
        delimiter = "\x1f"  # with one column, a comma is part of the text
    return above, delimiter, header


def _check_row(where: str, cells: list[str], header: list[str], delimiter: str) -> None:
    if len(cells) < len(header) or any(cells[len(header) :]):
        raise UsageError(
            f"{where}: the header has {len(header)} cells, but the row that starts {cells[0][:30]!r} has "
            f"{len(cells)}. A cell that holds {delimiter!r} or a line break needs quotation marks around it."
        )
    if cells[: len(header)] == header or cells[0].lower() in _TOTALS:
        raise UsageError(f"{where}: the row that starts {cells[0]!r} is a header or a total, not data. Remove it.")


def _check_not_merged(where: str, lines: list[str], cells: int, delimiter: str) -> None:
    """A quotation mark that was meant as text opens a cell, and a later one closes it: the rows between are gone."""
    lines = [line for line in lines if line.strip()]
    if len(lines) < 2 or cells < 2 or any(line.count(delimiter) != cells - 1 for line in lines):
        return
    message = (
        f"quotation marks join {len(lines)} lines into one row, though each has the cells of a whole row. If they are "
        "rows, put each cell that holds a quotation mark in quotation marks, and double those inside it."
    )
    if delimiter == "\t":
        raise UsageError(f"{where}: {message}")
    if not any(f"{delimiter} " in line for line in lines):  # A comma in prose has a space after it.
        warn_once(where, "merged", message)
