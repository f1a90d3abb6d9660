"""Where records come from: a file, a folder of files, a hub dataset, a Python function or a generated task."""

import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from olmo_rl.data import reasoning_gym
from olmo_rl.data.benchmarks import BENCHMARKS, Benchmark
from olmo_rl.data.fields import find
from olmo_rl.data.files import SUFFIXES, read_file, without_suffix
from olmo_rl.data.folders import choose_files, listed, names_split, splits_in
from olmo_rl.data.hub import dataset_commit, load_splits
from olmo_rl.data.imports import is_import_path, load_object
from olmo_rl.data.records import Record, column_key, warn_once
from olmo_rl.data.text import check_encoding
from olmo_rl.errors import UsageError, suggest
from olmo_rl.notices import NOTICE
from olmo_rl.store.hub import split_revision

log = logging.getLogger(__name__)

MAX_FUNCTION_ROWS = 5_000_000
"""A function that yields more is taken to have no end."""
_MOST_REPORTS = 4


def is_local(source: str) -> bool:
    return source == "-" or os.path.exists(os.path.expanduser(source))


def _is_on_hub(source: str) -> bool:
    return not (is_local(source) or is_import_path(source) or reasoning_gym.is_task(source))


def benchmark_of(source: str) -> Benchmark | None:
    """What a short name stands for, unless there is a file of that name."""
    return None if is_local(source) else BENCHMARKS.get(split_revision(source)[0])


def source_label(source: str) -> str:
    """A short name for metrics and reports."""
    if reasoning_gym.is_task(source):
        return reasoning_gym.task_name(source)
    if is_import_path(source):
        return source.rpartition(":")[2]
    return without_suffix(Path(split_revision(source)[0]).name)


def source_commit(source: str) -> str | None:
    """The hub's commit that this source reads. Other sources have none."""
    if not _is_on_hub(source):
        return None
    check_source(source)
    name, revision = split_revision(source)
    return dataset_commit(BENCHMARKS.get(name, Benchmark(name)).repository, revision)


def check_source(source: str, *, subset: str | None = None, encoding: str | None = None) -> None:
    """Refuses, without reading anything, a name or a setting that can only be a mistake."""
    on_hub = _is_on_hub(source)
    could_be_repository = re.fullmatch(r"\w[\w.-]*/[\w.-]+", split_revision(source)[0])
    if on_hub and not benchmark_of(source) and (source.lower().endswith(SUFFIXES) or not could_be_repository):
        hint = "" if "." in source or "/" in source else f" Nor is it a short name. {suggest(source, BENCHMARKS)}"
        raise UsageError(f"There is no file '{source}'.{hint}")
    if subset is not None and not on_hub:
        raise UsageError(f"Only a hub dataset has subsets, and {source} is none. Remove the subset '{subset}'.")
    if encoding is not None:
        check_encoding(encoding)
        if not is_local(source):
            raise UsageError(f"Only a file has an encoding, and {source} is none. Remove the encoding '{encoding}'.")


class Source:
    """The records of one source, of which there must be some.

    source = Source("data/", columns=["question", "answer"])
    for record in source:
        source.report(record, {"prompt": "question"})
    """

    def __init__(
        self,
        name: str,
        columns: Collection[str],
        *,
        split: str | None = None,
        subset: str | None = None,
        encoding: str | None = None,
        evaluation: bool = False,
    ) -> None:
        """A table's header is known by `columns`. `evaluation` makes "test" the default split."""
        check_source(name, subset=subset, encoding=encoding)
        self._name = "standard input" if name == "-" else name
        self._split = split
        self._parts = ""
        """Which of the source's files or splits are read."""
        self._reported: set[Any] = set()
        self._records: Iterable[Record]
        if os.path.isdir(os.path.expanduser(name)):
            files, ignored = choose_files(name, split, evaluation)
            self._parts = f"files {listed(files)}" + (f"; ignored {listed(ignored)}" if ignored else "")
            self._records = (record for file in files for record in read_file(str(file), columns, encoding))
        elif is_local(name):
            self._records = _of_split(name, read_file(name, columns, encoding), split)
        elif reasoning_gym.is_task(name):
            split = split or ("test" if evaluation else "train")
            self._parts = f"split {split}"
            self._records = _numbered(name, reasoning_gym.generate_rows(name, split))
        elif is_import_path(name):
            self._records = _of_split(name, given_rows(name, load_object(name)), split)
        else:
            self._records = _numbered(name, self._load_from_hub(name, split, subset, evaluation))

    def __iter__(self) -> Iterator[Record]:
        record = None
        for record in self._records:
            yield record
        if record is None:
            raise UsageError(f"{self._name} has no rows" + (f" of the split '{self._split}'." if self._split else "."))

    def report(self, record: Record, used: Mapping[str, str | None], note: str = "") -> None:
        """Says in one line what is read, at the first row and where that changes. `used` gives each part's column."""
        key = (*used.values(), note, record.encoding)
        if key in self._reported or len(self._reported) >= _MOST_REPORTS:
            return
        subject = self._name if not self._reported else record.where
        self._reported.add(key)
        details = [self._parts]
        if record.encoding and not record.encoding.lower().startswith("utf-8"):
            details.append(f"as {record.encoding}")
        if any(details):
            subject += f" ({'; '.join(filter(None, details))})"
        read = [f"{part} from '{column}'" for part, column in used.items() if column]
        taken = {name.partition(".")[0] for column in used.values() if column for name in column.split("+")}
        ignored = [f"{name!s:.40}" for name in record.fields if column_key(name) not in taken]
        line = f"Reading {subject}: {', '.join(filter(None, [*read, note]))}"
        if ignored:
            line += f"; ignored columns: {', '.join(ignored[:20])}" + (", ..." if len(ignored) > 20 else "")
        log.log(NOTICE, "%s.", line)

    def _load_from_hub(self, source: str, split: str | None, subset: str | None, evaluation: bool) -> Iterable[Any]:
        import datasets

        name, revision = split_revision(source)
        benchmark = BENCHMARKS.get(name, Benchmark(name))
        splits = load_splits(benchmark.repository, subset or benchmark.subset, revision)
        if split is None and len(splits) == 1:
            [split] = splits
            if not evaluation and splits_in(split) - {"train"}:
                log.warning("%s has only the split '%s', which is meant for evaluation.", source, split)
        split = split or ("test" if evaluation else "train")
        sizes = {name: len(rows) for name, rows in splits.items()}
        try:
            # `datasets` has its own way to write slices and sums, as in "train[:100]+validation".
            slices = datasets.ReadInstruction.from_spec("+".join(sizes) if split == "all" else split).to_absolute(sizes)
        except ValueError:
            raise UsageError(f"{source} has no split '{split}'. {suggest(split, splits)}") from None
        others = sorted(splits.keys() - {part.splitname for part in slices})
        self._parts = f"split {split}" + (f"; ignored {', '.join(others)}" if others else "")
        chosen = [splits[part.splitname].select(range(part.from_, part.to)) for part in slices]
        return datasets.concatenate_datasets(chosen)


def read_source(source: str, columns: Collection[str], **options: Any) -> Iterator[Record]:
    """All records of a source. The options are those of `Source`."""
    return iter(Source(source, columns, **options))


def _of_split(source: str, records: Iterable[Record], split: str | None) -> Iterator[Record]:
    """One file has splits only if its rows have a column that names them."""
    seen: set[str] = set()
    for record in records:
        own = find(record, ["split"])[1]
        if not isinstance(own, str):
            # open-instruct's scripts give every local file the split "train".
            if split not in (None, "train") and not names_split(Path(source).name, split):
                raise UsageError(f"{record.where}: the split '{split}' is asked for, but no column names a split.")
        elif split is not None:
            if not names_split(own, split):
                continue
        else:
            seen |= splits_in(own)
            if len(seen) > 1:
                mixed = " and ".join(sorted(seen))
                warn_once(
                    record.where, "splits", f"rows of {mixed} are read as one set. Choose with `split` (--split)."
                )
        yield record


def given_rows(source: str, rows: Any) -> Iterator[Record]:
    """The records of a user's rows, or of a function that returns or yields them."""
    for number, record in enumerate(_numbered(source, rows() if callable(rows) else rows), 1):
        if number > MAX_FUNCTION_ROWS:
            raise UsageError(f"{source} gave more than the limit of {MAX_FUNCTION_ROWS:,} rows. Make it stop sooner.")
        yield record


def _numbered(source: str, rows: Any) -> Iterator[Record]:
    """The records of rows that are Python's dicts, as in a list or a `datasets.Dataset`."""
    if isinstance(rows, Mapping | str) or not (isinstance(rows, Iterable) or hasattr(rows, "__getitem__")):
        raise UsageError(f"{source} must give rows, each a dict, but it gave {rows!r:.60}.")
    if hasattr(getattr(rows, "features", None), "arrow_schema"):
        from olmo_rl.data.arrow import dataset_rows

        rows = dataset_rows(rows)
    for number, fields in enumerate(rows, 1):
        if not isinstance(fields, Mapping):
            raise UsageError(f"{source}, row {number}: expected a dict, but found {fields!r:.60}.")
        yield Record(f"{source}, row {number}", dict(fields))
