"""Rows from Arrow's tables, which is how Parquet files and hub datasets are read."""

from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow
import pyarrow.parquet

from olmo_rl.data.records import Record
from olmo_rl.data.text import MAX_ROW_SIZE, row_too_large
from olmo_rl.errors import UsageError

BATCH_ROWS = 256


def read_parquet(name: str, stream: IO[bytes]) -> Iterator[Record]:
    number = 0
    try:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        for batch in file.iter_batches(BATCH_ROWS, use_threads=False):
            if batch.nbytes > MAX_ROW_SIZE:
                for index in range(len(batch)):
                    if batch.slice(index, 1).nbytes > MAX_ROW_SIZE:
                        raise row_too_large(f"{name}, row {number + index + 1}")
            for fields in _rows(batch):
                number += 1
                yield Record(f"{name}, row {number}", fields)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UsageError(f"{name} is a damaged or unfinished Parquet file: {error}") from None


def dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    """The rows of a `datasets.Dataset`, as it would give them itself."""
    narrow = _narrow_columns(dataset.features.arrow_schema)
    for fields in dataset:
        yield _keep_widths(fields, narrow)


def _rows(batch: Any) -> Iterator[dict[str, Any]]:
    narrow = _narrow_columns(batch.schema)
    for fields in batch.to_pylist():
        yield _keep_widths(fields, narrow)


def _narrow_columns(schema: Any) -> list[Any]:
    """Those that hold float32 or float16 at any depth. Arrow calls these "float", and float64 "double"."""
    return [column for column in schema if "float" in str(column.type)]


def _keep_widths(fields: dict[str, Any], columns: list[Any]) -> dict[str, Any]:
    for column in columns:
        if column.name in fields:
            fields[column.name] = _in_own_width(fields[column.name], column.type)
    return fields


def _in_own_width(value: Any, kind: Any) -> Any:
    """As a Python float, float32's 0.1 prints as 0.10000000149011612. NumPy's own types print it as 0.1."""
    if isinstance(value, float) and pyarrow.types.is_float32(kind):
        return np.float32(value)
    if isinstance(value, float) and pyarrow.types.is_float16(kind):
        return np.float16(value)
    if isinstance(value, dict) and pyarrow.types.is_struct(kind):
        return _keep_widths(value, list(kind))
    if hasattr(kind, "value_type"):  # a list, or a dictionary-encoded column
        if isinstance(value, list):
            return [_in_own_width(item, kind.value_type) for item in value]
        return _in_own_width(value, kind.value_type)
    return value
