"""Where records come from: a file, a folder of files, a hub dataset or a Python function."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from olmo_rl.data.files import SUFFIXES, Record, read_file
from olmo_rl.data.hub import dataset_commit, load_splits
from olmo_rl.data.imports import is_import_path, load_object
from olmo_rl.errors import UsageError, suggest
from olmo_rl.store.hub import split_revision


class Benchmark(NamedTuple):
    repository: str
    subset: str | None = None
    verifier: str | None = None


BENCHMARKS = {
    "aime2024": Benchmark("HuggingFaceH4/aime_2024"),
    "aime2025": Benchmark("MathArena/aime_2025"),
    "brumo2025": Benchmark("MathArena/brumo_2025"),
    "math500": Benchmark("HuggingFaceH4/MATH-500"),
    "gsm8k": Benchmark("openai/gsm8k", "main", "gsm8k"),
}


def is_local(source: str) -> bool:
    return source == "-" or os.path.exists(os.path.expanduser(source))


def source_label(source: str) -> str:
    """A short name for metrics and reports."""
    if is_import_path(source):
        return source.rpartition(":")[2]
    name = Path(split_revision(source)[0]).name
    return next((name[: -len(suffix)] for suffix in SUFFIXES if name.lower().endswith(suffix)), name)


def check_source(source: str) -> None:
    """Refuses, without reading anything, a name that can only be a mistake."""
    if is_local(source) or benchmark_of(source) or is_import_path(source):
        return
    if source.lower().endswith(SUFFIXES) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", split_revision(source)[0]):
        hint = "" if "." in source or "/" in source else f" Nor is it a short name. {suggest(source, BENCHMARKS)}"
        raise UsageError(f"There is no file '{source}'.{hint}")


def read_source(
    source: str,
    columns: Collection[str],
    *,
    split: str | None = None,
    subset: str | None = None,
    evaluation: bool = False,
) -> Iterator[Record]:
    """All records of a source, of which there must be some. `evaluation` makes "test" the default split."""
    check_source(source)
    records: Iterable[Record]
    if is_local(source):
        files = _files(source, split, evaluation)
        records = (record for file in files for record in read_file(file, columns))
    elif is_import_path(source):
        records = _numbered(source, load_object(source)())
    else:
        records = _numbered(source, _load_from_hub(source, split, subset, evaluation))
    record = None
    for record in records:
        yield record
    if record is None:
        raise UsageError(f"{'Standard input' if source == '-' else source} has no rows.")


def _files(source: str, split: str | None, evaluation: bool) -> list[str]:
    folder = Path(source).expanduser()
    if not folder.is_dir():
        return [source]
    files = [file for file in sorted(folder.iterdir()) if file.name.lower().endswith(SUFFIXES) and file.name[0] != "."]
    if not files:
        raise UsageError(f"The folder {source} has no JSON, CSV, TSV or Parquet file. Name the file itself.")
    # Reading train.jsonl and test.jsonl as one set would be a silent leak.
    words = {file: re.split(r"[^a-z0-9]+", file.name.lower()) for file in files}
    splits = {word for name in words.values() for word in name} & {"train", "test", "validation", "val", "dev", split}
    if splits or split:
        split = _choose_split(source, [str(name) for name in splits], split, evaluation)
    return [str(file) for file in files if split is None or split in words[file]]


def _choose_split(source: str, splits: list[str], split: str | None, evaluation: bool) -> str:
    split = split or (splits[0] if len(splits) == 1 else "test" if evaluation else "train")
    if split not in splits:
        raise UsageError(f"{source} has no split '{split}'. {suggest(split, splits) if splits else 'Give no split.'}")
    return split


def _load_from_hub(source: str, split: str | None, subset: str | None, evaluation: bool) -> Iterable[Any]:
    name, revision = split_revision(source)
    benchmark = BENCHMARKS.get(name, Benchmark(name))
    splits = load_splits(benchmark.repository, subset or benchmark.subset, revision)
    return splits[_choose_split(source, list(splits), split, evaluation)]


def source_commit(source: str) -> str | None:
    """The hub's commit that this source reads. Other sources have none."""
    if is_local(source) or is_import_path(source):
        return None
    check_source(source)
    name, revision = split_revision(source)
    return dataset_commit(BENCHMARKS.get(name, Benchmark(name)).repository, revision)


def benchmark_of(source: str) -> Benchmark | None:
    """What a short name stands for, unless there is a file of that name."""
    return None if is_local(source) else BENCHMARKS.get(split_revision(source)[0])


def _numbered(source: str, rows: Any) -> Iterator[Record]:
    if not isinstance(rows, Iterable) and not hasattr(rows, "__getitem__"):
        raise UsageError(f"{source} must return or yield rows, each a dict, but it returned {rows!r:.60}.")
    for number, fields in enumerate(rows, 1):
        if not isinstance(fields, Mapping):
            raise UsageError(f"{source}, row {number}: expected a dict, but found {fields!r:.60}.")
        yield Record(f"{source}, row {number}", dict(fields))
