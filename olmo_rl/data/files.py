"""The records of a JSON, JSON lines, CSV, TSV or Parquet file, one at a time, each with its place in the file.

`datasets` reads the hub, but not these: its readers give a column one type (so `025` becomes 25, and numbers beside
strings fail) and cannot name the line of a broken row.
"""

import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from typing import IO

from olmo_rl.data.records import Record, no_room_for_rows
from olmo_rl.data.tables import read_table
from olmo_rl.data.text import MAX_ROW_SIZE, decode, detect_encoding, open_bytes, row_too_large, split_lines
from olmo_rl.errors import UsageError

SUFFIXES = tuple(f".{kind}{gz}" for kind in ("jsonl", "ndjson", "json", "parquet", "csv", "tsv") for gz in ("", ".gz"))
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


def without_suffix(name: str) -> str:
    for suffix in SUFFIXES:
        if name.lower().endswith(suffix):
            return name[: -len(suffix)]
    return name


def read_file(path: str, columns: Collection[str], encoding: str | None = None) -> Iterator[Record]:
    """`columns` are the keys by which a table's header is known from a title above it."""
    name = "standard input" if path == "-" else path
    suffix = path.lower().removesuffix(".gz").rpartition(".")[2]
    with open_bytes(path) as (head, stream):
        if head.startswith(b"PAR1"):
            if encoding is not None:
                raise UsageError(f"{name} is a Parquet file, which has no encoding to choose. Remove '{encoding}'.")
            yield from _read_parquet(name, head, stream)
            return
        if suffix == "parquet" and head:
            raise UsageError(f"{name} is not a Parquet file, despite its name.")
        encoding = encoding or detect_encoding(head)
        chunks = decode(name, head, stream, encoding)
        first = next(chunks, "")
        chunks = itertools.chain([first], chunks)
        if suffix in ("json", "jsonl", "ndjson") or re.match(r'\s*(\{\s*"|\[\s*\{)', first):
            records = _read_json(name, chunks)
        else:
            records = read_table(name, split_lines(name, chunks), columns)
        for record in records:
            yield record._replace(encoding=encoding)


def _read_parquet(name: str, head: bytes, stream: IO[bytes]) -> Iterator[Record]:
    from olmo_rl.data.arrow import read_parquet

    if hasattr(stream, "raw") and stream.seekable():
        yield from read_parquet(name, stream)
        return
    # It is gzipped or piped, and Parquet is read from its end.
    with tempfile.TemporaryFile(buffering=0) as copy:
        try:
            copy.write(head)
            shutil.copyfileobj(stream, copy)
        except OSError as error:
            if error.errno is None:  # gzip's own
                raise
            raise no_room_for_rows(error) from None
        yield from read_parquet(name, copy)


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
