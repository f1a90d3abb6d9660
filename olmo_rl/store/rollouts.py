"""Groups on disk: Parquet with one row an episode, for a step's rollouts and for a checkpoint's ledger."""

import dataclasses
import functools
import io
import itertools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from olmo_rl.store.files import damaged, open_atomically
from olmo_rl.store.formats import Format
from olmo_rl.store.packed import Packed
from olmo_rl.types import Completion, Episode, Group, Prompt, Turn


def _allow_turns(header: dict[str, Any]) -> dict[str, Any]:
    """Format 2 only adds columns, which have defaults. A reader that ignored `turns` would misread an episode."""
    if "settings" in header:
        header["settings"] |= {"data_loader.env": "", "data_loader.tools": ""}
    return header


FORMAT = Format(_allow_turns)
_HEADER_KEY = b"olmo_rl"
_IDS = pa.list_(pa.int32())
_TURN = pa.struct({"sampled": pa.int32(), "added": _IDS, "kept": pa.int32()})
SCHEMA = pa.schema(
    {
        "outcome": pa.string(),
        "group": pa.int64(),
        "sample": pa.int32(),
        "epoch": pa.int32(),
        "prompt_id": pa.string(),
        "source": pa.string(),
        "messages": pa.string(),
        "ground_truth": pa.string(),
        "verifiers": pa.list_(pa.string()),
        "prompt_tokens": _IDS,
        "tokens": _IDS,
        "logprobs": pa.list_(pa.float32()),
        "versions": _IDS,
        "finish": pa.string(),
        "text": pa.string(),
        "reward": pa.float64(),
        "correct": pa.bool_(),
        "verifier_reward": pa.float64(),
        "masked": pa.string(),
        "fault": pa.string(),
        "row_id": pa.string(),
        "columns": pa.string(),
        "parts": pa.map_(pa.string(), pa.float64()),
        "turns": pa.list_(_TURN),
        "transcript": pa.string(),
        "env_state": pa.string(),
        "routes": pa.list_(pa.binary()),
    }
)
_DEFAULTS: dict[str, Any] = {
    "row_id": None,
    "columns": "{}",
    "parts": [],
    "turns": [],
    "transcript": "[]",
    "env_state": None,
    "routes": [],
}
"""The value of each column in a file that was written before it existed."""
_EPISODE_COLUMNS = ("text", "reward", "correct", "verifier_reward", "masked", "fault", "env_state")
_PER_TOKEN = {"prompt_tokens": "i", "tokens": "i", "logprobs": "f", "versions": "i"}
"""These columns pass through arrays, by type code: a large step has too many numbers to handle one at a time."""
_LARGE_TOKENS = 4_000_000
_ROW_GROUP_TOKENS = 500_000
_OUTCOMES = ("trained", "finished", "running", "filtered", "failed")


@dataclass(frozen=True)
class StepRollouts:
    """A step's batch, the groups discarded on the way to it, and those left over.

    for group in service.next_batch().trained:
        print(group.prompt.id, [episode.reward for episode in group.episodes])
    """

    step: int
    trained: tuple[Group, ...]
    filtered: tuple[Group, ...]
    failed: tuple[Group, ...]
    admitted: int
    """How many groups the run had admitted when the batch was taken."""
    pending: tuple[int, ...]
    temperature: float
    max_staleness: int
    max_tokens: int | None = None
    """The limit on an episode's sampled tokens. Files of format 1 do not say."""


@dataclass(frozen=True)
class SavedLedger:
    """Every admitted group that no step's file holds yet. The episodes of a running group are partial and unscored."""

    state: dict[str, Any]
    running: tuple[Group, ...]
    finished: tuple[Group, ...]
    filtered: tuple[Group, ...]
    failed: tuple[Group, ...]
    settings: dict[str, Any] = field(default_factory=dict)
    """What must not change while these groups are pending."""
    rewards: str | None = None
    """A fingerprint of how the finished groups were scored. Files of format 1 have none."""


Record = TypeVar("Record", StepRollouts, SavedLedger)


def write_groups(path: Path, record: StepRollouts | SavedLedger) -> None:
    """Fields that hold groups become rows, and the others a JSON header in the file's metadata."""
    header: dict[str, Any] = {"format": FORMAT.version}
    rows = []
    for name, value in vars(record).items():
        if name in _OUTCOMES:
            rows += [row for group in value for row in _rows(name, group)]
        else:
            header[name] = value
    schema = SCHEMA.with_metadata({_HEADER_KEY: json.dumps(header)})
    tokens = sum(len(row["tokens"]) for row in rows)
    compression = dict.fromkeys(_leaf_names(), "zstd")
    if tokens > _LARGE_TOKENS:
        # Compressing these would save two fifths of the file, and double the time.
        compression |= dict.fromkeys(["tokens.list.element", "logprobs.list.element", "text"], "none")
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    with open_atomically(path) as file, pq.ParquetWriter(file, schema, compression=compression, **options) as writer:
        # A little at a time, so that a large step is never held twice.
        at_once = max(1, len(rows) * _ROW_GROUP_TOKENS // max(1, tokens))
        for start in range(0, len(rows), at_once):
            part = rows[start : start + at_once]
            columns = [_column([row[column.name] for row in part], column) for column in SCHEMA]
            writer.write_table(pa.table(columns, schema))


@functools.cache
def _leaf_names() -> list[str]:
    """Parquet's own names for the columns, by which it takes settings: a list's is that of its elements."""
    sink = io.BytesIO()
    pq.write_table(SCHEMA.empty_table(), sink)
    return [column.path for column in pq.read_metadata(sink).schema]


def read_table(path: Path, columns: list[str] | None = None) -> tuple[dict[str, Any], pa.Table]:
    """The header, and the rows with only the columns asked for."""
    try:
        file = pq.ParquetFile(path, page_checksum_verification=True)
        header = json.loads(file.schema_arrow.metadata[_HEADER_KEY])
        wanted = SCHEMA.names if columns is None else columns
        absent = [name for name in wanted if name in _DEFAULTS and name not in file.schema_arrow.names]
        table = file.read([name for name in wanted if name not in absent])
    except (OSError, pa.ArrowException, KeyError, TypeError, ValueError) as error:
        raise damaged(path, error) from error
    header = FORMAT.upgrade(path, header.pop("format", None), header)
    for name in absent:
        column = SCHEMA.field(name)
        table = table.append_column(column, pa.array([_DEFAULTS[name]] * file.metadata.num_rows, column.type))
    return header, table


def read_groups(path: Path, kind: type[Record]) -> Record:
    header, table = read_table(path)
    groups: dict[str, list[Group]] = {f.name: [] for f in dataclasses.fields(kind) if f.name in _OUTCOMES}
    columns = {name: _values(name, table[name]) for name in SCHEMA.names}
    every_row = (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
    for (outcome, _), rows in itertools.groupby(every_row, lambda row: (row["outcome"], row["group"])):
        groups[outcome].append(_group(list(rows)))
    fields: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in (header | groups).items()}
    return kind(**fields)


def _column(values: list[Any], column: pa.Field) -> pa.Array:
    if column.name in _PER_TOKEN:
        ends = np.cumsum([0, *map(len, values)], dtype=np.int32)
        # An empty tuple has no type of its own.
        numbers = np.concatenate(values, dtype=_PER_TOKEN[column.name], casting="unsafe")
        return pa.ListArray.from_arrays(ends, numbers)
    return pa.array(values, column.type)


def _values(name: str, column: pa.ChunkedArray) -> list[Any]:
    if name not in _PER_TOKEN:
        return column.to_pylist()
    return [Packed(_PER_TOKEN[name], numbers.tobytes()) for numbers in column.to_numpy()]


def _rows(outcome: str, group: Group) -> list[dict[str, Any]]:
    prompt = group.prompt
    shared = {
        "outcome": outcome,
        "group": group.id,
        "epoch": group.epoch,
        "prompt_id": prompt.id,
        "source": prompt.source,
        "messages": json.dumps([dict(message) for message in prompt.messages]),
        "ground_truth": json.dumps(prompt.ground_truth),
        "verifiers": prompt.verifiers,
        "prompt_tokens": np.asarray(prompt.tokens, np.int32),
        "row_id": prompt.row_id,
        "columns": json.dumps(dict(prompt.columns)),
    }
    return [shared | {"sample": index} | _episode_row(episode) for index, episode in enumerate(group.episodes)]


def _episode_row(episode: Episode) -> dict[str, Any]:
    row = {name: getattr(episode, name) for name in _EPISODE_COLUMNS}
    for name in ("tokens", "logprobs", "versions", "finish", "routes"):
        row[name] = getattr(episode.completion, name)
    row["parts"] = list(episode.parts.items())
    row["turns"] = [{"sampled": turn.sampled, "added": list(turn.added), "kept": turn.kept} for turn in episode.turns]
    row["transcript"] = json.dumps(episode.transcript)
    return row


def _group(rows: list[dict[str, Any]]) -> Group:
    first = rows[0]
    prompt = Prompt(
        id=first["prompt_id"],
        tokens=tuple(first["prompt_tokens"]),
        ground_truth=json.loads(first["ground_truth"]),
        verifiers=tuple(first["verifiers"]),
        source=first["source"],
        messages=tuple(json.loads(first["messages"])),
        columns=json.loads(first["columns"]),
        row_id=first["row_id"],
    )
    return Group(first["group"], first["epoch"], prompt, tuple(_episode(row) for row in rows))


def _episode(row: dict[str, Any]) -> Episode:
    return Episode(
        Completion(row["tokens"], row["logprobs"], row["versions"], row["finish"], tuple(row["routes"])),
        parts=dict(row["parts"]),
        turns=tuple(Turn(turn["sampled"], tuple(turn["added"]), turn["kept"]) for turn in row["turns"]),
        transcript=tuple(json.loads(row["transcript"])),
        **{name: row[name] for name in _EPISODE_COLUMNS},
    )
