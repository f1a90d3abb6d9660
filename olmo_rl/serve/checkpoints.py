"""The server's folder of named checkpoints, which outlive their sessions and the server.

training_runs/SESSION.train.N/run.json
training_runs/SESSION.train.N/weights/NAME/           a PEFT adapter, optimizer.safetensors and checkpoint.json
training_runs/SESSION.train.N/sampler_weights/NAME/   the same with no optimizer
"""

import contextlib
import dataclasses
import json
import logging
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from olmo_rl.errors import UsageError
from olmo_rl.store.files import damaged, explaining_write_errors, read_json, write_atomically
from olmo_rl.store.formats import Format
from olmo_rl.store.integrity import find_damage, write_checksums
from olmo_rl.store.origin import Origin

log = logging.getLogger(__name__)

TRAINING, SAMPLER = "weights", "sampler_weights"
OPTIMIZER_FILE = "optimizer.safetensors"
FORMAT: Format[dict[str, Any]] = Format()
"""Of `run.json` and `checkpoint.json`."""
_RUN_FILE, _RECORD_FILE = "run.json", "checkpoint.json"
_MODEL_ID = re.compile(r"[0-9a-f]{32}:train:[0-9]{1,18}")
_REPLACED = ".replaced-"
_NAME_BYTES = 200
_NOT_IN_A_NAME = set("/\\#?%")
"""The SDK puts a name in a URL unquoted, so deleting `a#2` would delete `a`."""


@dataclass(frozen=True)
class Address:
    """A checkpoint's place. Making one checks that it stays inside the folder."""

    model_id: str
    kind: str
    name: str

    def __post_init__(self) -> None:
        name = self.name
        is_plain = name.isprintable() and not name.startswith(".") and not _NOT_IN_A_NAME & set(name)
        if not (is_plain and 0 < len(name.encode()) <= _NAME_BYTES):
            raise UsageError(
                f"A checkpoint cannot be named {name[:_NAME_BYTES]!r}. "
                f"Use 1 to {_NAME_BYTES} bytes of plain text, with none of / \\ # ? % and no dot in front."
            )
        if self.kind not in (TRAINING, SAMPLER) or not _MODEL_ID.fullmatch(self.model_id):
            raise UsageError(f"This server has no checkpoint {self}.")

    @classmethod
    def parse(cls, path: str) -> Self:
        parts = path.removeprefix("tinker://").split("/")
        if not path.startswith("tinker://") or len(parts) != 3:
            raise UsageError(f"'{path}' is no checkpoint's path. One looks like tinker://MODEL_ID/weights/NAME.")
        return cls(*parts)

    def __str__(self) -> str:
        return f"tinker://{self.model_id}/{self.kind}/{self.name}"


@dataclass(frozen=True)
class RunRecord:
    """One training client."""

    model_id: str
    base_model: str
    lora: dict[str, Any]
    created: float
    user_metadata: dict[str, Any] | None


@dataclass(frozen=True)
class CheckpointRecord:
    base_model: str
    lora: dict[str, Any]
    created: float
    expires: float | None
    user_metadata: dict[str, str] | None

    @property
    def has_expired(self) -> bool:
        return self.expires is not None and self.expires <= time.time()


Record = TypeVar("Record", RunRecord, CheckpointRecord)


class CheckpointStore:
    """Any thread may call it. The caller holds the folder's lock."""

    def __init__(self, folder: Path) -> None:
        self._runs, self._drafts = folder / "training_runs", folder / ".drafts"
        self._lock = threading.RLock()
        shutil.rmtree(self._drafts, ignore_errors=True)
        for replaced in self._runs.glob(f"*/*/{_REPLACED}*"):
            self._finish_replacing(replaced)

    def add_run(self, run: RunRecord) -> None:
        _write(self._run_folder(run.model_id) / _RUN_FILE, run)

    def run(self, model_id: str) -> RunRecord:
        if not _MODEL_ID.fullmatch(model_id) or not self._run_folder(model_id).is_dir():
            raise UsageError(f"This server has no training run '{model_id}'.")
        return _read(self._run_folder(model_id) / _RUN_FILE, RunRecord)

    def runs(self) -> list[RunRecord]:
        """The newest first."""
        runs = []
        for file in self._runs.glob(f"*/{_RUN_FILE}"):
            with _leaving_out_damage():
                run = _read(file, RunRecord)
                if file.parent != self._run_folder(run.model_id):
                    raise UsageError(
                        f"{file.parent} is left out: it must be named {self._run_folder(run.model_id).name}."
                    )
                runs.append(run)
        return sorted(runs, key=lambda run: -run.created)

    def checkpoints(self, model_id: str) -> list[tuple[Address, CheckpointRecord]]:
        """Of a run, the newest first. Those past their time are deleted here."""
        found = []
        with self._lock:
            for file in self._run_folder(self.run(model_id).model_id).glob(f"*/[!.]*/{_RECORD_FILE}"):
                with _leaving_out_damage():
                    address = Address(model_id, file.parent.parent.name, file.parent.name)
                    record = _read(file, CheckpointRecord)
                    if record.has_expired:
                        self.delete(address)
                    else:
                        found.append((address, record))
        return sorted(found, key=lambda entry: -entry[1].created)

    def delete_expired(self) -> None:
        for run in self.runs():
            self.checkpoints(run.model_id)

    def folder(self, address: Address) -> Path:
        return self._run_folder(address.model_id) / address.kind / address.name

    def exists(self, address: Address) -> bool:
        with self._lock:
            file = self.folder(address) / _RECORD_FILE
            return file.parent.exists() and not _read(file, CheckpointRecord).has_expired

    def size(self, address: Address) -> int:
        with self._lock:
            return sum(file.stat().st_size for file in self.folder(address).glob("*"))

    def record(self, address: Address) -> CheckpointRecord:
        with self._lock:
            if self.exists(address):
                return _read(self.folder(address) / _RECORD_FILE, CheckpointRecord)
        raise UsageError(f"This server has no checkpoint {address}. It may have been deleted, or have expired.")

    @contextlib.contextmanager
    def reading(self, address: Address) -> Iterator[tuple[Path, CheckpointRecord]]:
        """A checkpoint that is whole, and stays as it is meanwhile."""
        with self._lock:
            record = self.record(address)
            if damage := find_damage(self.folder(address)):
                raise UsageError(f"The checkpoint {address} is damaged: {damage}. Use another, or restore it.")
            yield self.folder(address), record

    def new_draft(self) -> Path:
        """A name for a folder to `commit`. One that is left behind is removed at the next start."""
        return self._drafts / uuid.uuid4().hex

    def commit(self, draft: Path, address: Address, record: CheckpointRecord, origin: Origin) -> None:
        """Whenever the server dies, the name holds a whole checkpoint: this one, or the one before."""
        target = self.folder(address)
        with explaining_write_errors(target), _removing(draft):
            for file in draft.iterdir():
                with file.open("rb") as stream:
                    os.fsync(stream.fileno())
            origin.write(draft)
            write_checksums(draft)
            _write(draft / _RECORD_FILE, record)  # After the checksums, since its time to live may change.
            with self._lock:
                target.parent.mkdir(exist_ok=True)
                replaced = target.with_name(_REPLACED + target.name)
                if target.exists():
                    target.rename(replaced)
                try:
                    draft.rename(target)
                finally:
                    self._finish_replacing(replaced)

    def set_expiry(self, address: Address, expires: float | None) -> None:
        with self._lock:
            _write(self.folder(address) / _RECORD_FILE, dataclasses.replace(self.record(address), expires=expires))

    def delete(self, address: Address) -> None:
        """Deleting what is not there is no error: a client that lost our answer asks again."""
        with self._lock, _removing(self.new_draft()) as discarded, explaining_write_errors(self.folder(address)):
            if self.folder(address).exists():
                discarded.parent.mkdir(exist_ok=True)
                self.folder(address).rename(discarded)

    def _run_folder(self, model_id: str) -> Path:
        return self._runs / model_id.replace(":", ".")

    def _finish_replacing(self, replaced: Path) -> None:
        target = replaced.with_name(replaced.name.removeprefix(_REPLACED))
        if replaced.exists() and not target.exists():
            replaced.rename(target)
        shutil.rmtree(replaced, ignore_errors=True)


def expiry(ttl_seconds: int | None) -> float | None:
    if ttl_seconds is not None and not 0 < ttl_seconds < 10**10:
        raise UsageError(f"ttl_seconds must be above 0 and below 10^10, or None to keep it, not {ttl_seconds}.")
    return None if ttl_seconds is None else time.time() + ttl_seconds


def _write(file: Path, record: RunRecord | CheckpointRecord) -> None:
    write_atomically(file, json.dumps({"format": FORMAT.version, **dataclasses.asdict(record)}).encode())


def _read(file: Path, kind: type[Record]) -> Record:
    fields = read_json(file)
    try:
        return kind(**FORMAT.upgrade(file, fields.pop("format", None), fields))
    except TypeError as error:
        raise damaged(file, error) from error


@contextlib.contextmanager
def _removing(folder: Path) -> Iterator[Path]:
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _leaving_out_damage() -> Iterator[None]:
    """One bad file must not hide every other checkpoint."""
    try:
        yield
    except UsageError as error:
        log.warning("%s", error)
