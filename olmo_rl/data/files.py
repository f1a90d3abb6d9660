"""The records of a JSON, JSON lines, CSV, TSV or Parquet file, one at a time, each with its place in the file.

`datasets` reads the hub, but not these: its readers give a column one type (so `025` becomes 25, and numbers beside
strings fail) and cannot name the line of a broken row.
"""

import csv
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from typing import IO, Any, NamedTuple

from olmo_rl.data.text import MAX_ROW_SIZE, decode, open_bytes, row_too_large, split_lines
from olmo_rl.errors import UsageError

SUFFIXES = tuple(f".{kind}{gz}" for kind in ("jsonl", "ndjson", "json", "parquet", "csv", "tsv") for gz in ("", ".gz"))
_HEADER_SEARCH_LINES = 50
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


class Record(NamedTuple):
    where: str
    """Such as "train.jsonl, line 7"."""
    fields: dict[str, Any]
    delimiter: str = ""
    """Between the cells, if the file is a table."""


def column_key(name: object) -> str:
    """A column's name, whatever its letter case and spacing."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def read_file(path: str, columns: Collection[str]) -> Iterator[Record]:
    """`columns` are the keys by which a table's header is known from a title above it."""
    name = "standard input" if path == "-" else path
    suffix = path.lower().removesuffix(".gz").rpartition(".")[2]
    with open_bytes(path) as (head, stream):
        if head.startswith(b"PAR1"):
            yield from _read_parquet(name, stream)
            return
        chunks = decode(name, head, stream)
        first = next(chunks, "")
        if suffix == "parquet" and first:
            raise UsageError(f"{name} is not a Parquet file, despite its name.")
        chunks = itertools.chain([first], chunks)
        if suffix in ("json", "jsonl", "ndjson") or re.match(r'\s*(\{\s*"|\[\s*\{)', first):
            yield from _read_json(name, chunks)
        else:
            yield from _read_table(name, split_lines(name, chunks), columns)


def _read_json(name: str, chunks: Iterator[str]) -> Iterator[Record]:
    """Objects one after another, in an array or not, however they are spread over lines."""
    parse = json.JSONDecoder().raw_decode
    buffer, position, line, in_array = "", 0, 1, False
    while True:
        start = _BETWEEN_VALUES.match(buffer, position).end()  # type: ignore[union-attr]
        line += buffer.count("\n", position, start)
        position, where = start, f"{name}, line {line}"
        if start == len(buffer):
            buffer, position = next(chunks, ""), 0
            if not buffer and in_array:
                raise UsageError(f"{where}: the file ends before the array's closing ']'. Was it cut short?")
            if not buffer:
                return
        elif buffer[start] == ("]" if in_array else "["):
            in_array, position = not in_array, start + 1
        elif buffer[start] != "{":
            found = buffer[start : start + 40].partition("\n")[0]
            raise UsageError(f"{where}: expected a JSON object, {{...}}, but found {found!r}. Remove or mend it.")
        else:
            try:
                fields, position = parse(buffer, start)
            except json.JSONDecodeError as error:
                if error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16:  # perhaps just a chunk's end
                    if len(buffer) - start > MAX_ROW_SIZE:
                        raise row_too_large(where) from None
                    if more := next(chunks, ""):
                        buffer, position = buffer[start:] + more, 0
                        continue
                at = line + buffer.count("\n", start, error.pos)
                near = buffer[max(start, error.pos - 30) : error.pos + 10]
                raise UsageError(
                    f"{where}: the row is not valid JSON. {error.msg.removesuffix(' at')} on line {at}, near {near!r}."
                ) from None
            except (RecursionError, ValueError) as error:
                raise UsageError(f"{where}: the row cannot be read as JSON: {error}") from None
            if position - start > MAX_ROW_SIZE:
                raise row_too_large(where)
            yield Record(where, fields)
            line += buffer.count("\n", start, position)


def _read_table(name: str, lines: Iterator[str], columns: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_SIZE))
    top = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    if not "".join(top).strip():
        return

    def cells_of(index: int, delimiter: str) -> list[str]:
        return [cell.strip() for cell in next(csv.reader([top[index]], delimiter=delimiter, skipinitialspace=True))]

    def likeness(choice: tuple[int, str]) -> tuple[int, int, int]:
        cells = cells_of(*choice)
        return min(2, sum(column_key(cell) in columns for cell in cells)), -choice[0], len(cells)

    above, delimiter = max(itertools.product(range(len(top)), ",;\t|"), key=likeness)
    header = cells_of(above, delimiter)
    while header and not header[-1]:
        header.pop()
    for key in columns:
        if [column_key(cell) for cell in header].count(key) > 1:
            raise UsageError(f"{name}, line {above + 1}: two columns are named '{key}'. Rename one.")
    if len(header) == 1 and delimiter == ",":
        delimiter = "\x1f"  # with one column, a comma is part of the text

    where, size = name, 0

    def body() -> Iterator[str]:
        nonlocal size
        for line in itertools.chain(top[above + 1 :], lines):
            if (size := size + len(line)) > MAX_ROW_SIZE:
                raise row_too_large(where)
            yield line

    reader = csv.reader(body(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        where, size = f"{name}, line {above + reader.line_num + 2}", 0
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise UsageError(
                f"{where}: a quotation mark is unclosed or misplaced ({error}). Put the whole cell in quotation marks, "
                "and double those inside it."
            ) from None
        if not any(cells):
            continue
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise UsageError(
                f"{where}: the header has {len(header)} cells, but the row that starts {cells[0][:30]!r} has "
                f"{len(cells)}. A cell that holds {delimiter!r} or a line break needs quotation marks around it."
            )
        if cells[: len(header)] == header or cells[0].lower() in ("total", "totals", "grand total"):
            raise UsageError(f"{where}: the row that starts {cells[0]!r} is a header or a total, not data. Remove it.")
        yield Record(where, dict(zip(header, cells, strict=False)), delimiter)


def _read_parquet(name: str, stream: IO[bytes]) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    with tempfile.TemporaryFile() as copy:
        if not hasattr(stream, "raw") or not stream.seekable():  # gzipped or piped, and Parquet is read from its end
            shutil.copyfileobj(stream, copy)
            stream = copy
        try:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            for batch in file.iter_batches(256, use_threads=False):
                if batch.nbytes > MAX_ROW_SIZE:
                    for index in range(len(batch)):
                        if batch.slice(index, 1).nbytes > MAX_ROW_SIZE:
                            raise row_too_large(f"{name}, row {number + index + 1}")
                for fields in batch.to_pylist():
                    number += 1
                    yield Record(f"{name}, row {number}", fields)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise UsageError(f"{name} is a damaged or unfinished Parquet file: {error}") from None
