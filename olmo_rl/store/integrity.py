"""Checksums of a checkpoint's files, so that damage is named before anything is loaded from it."""

import functools
import io
import json
import shlex
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from olmo_rl.errors import UsageError
from olmo_rl.store.files import read_json, write_atomically
from olmo_rl.store.folder import LEDGER_FILE, WHOLE_MARK, RunFolder
from olmo_rl.store.formats import Format
from olmo_rl.store.rollouts import read_table

CHECKSUMS_FILE = "checksums.json"
FORMAT: Format[dict[str, Any]] = Format()
_BLOCK_BYTES = 1 << 24
_READERS = 8


class Ranks(Protocol):
    """The processes that share the reading of a checkpoint, which may be hundreds of gigabytes."""

    rank: int
    size: int

    def gather(self, value: Any) -> list[Any]: ...


class _OneProcess:
    rank, size = 0, 1

    def gather(self, value: Any) -> list[Any]:
        return [value]


def write_checksums(checkpoint: Path, ranks: Ranks | None = None) -> None:
    """Records every file that the checkpoint holds by now. All ranks call it, once they have written theirs."""
    ranks = ranks or _OneProcess()
    ranks.gather(None)
    names = []
    for path in sorted(checkpoint.rglob("*")) if ranks.rank == 0 else ():
        # The ledger is written again when a run stops at this step, and has checksums of its own.
        if path.is_file() and path.name != LEDGER_FILE:
            names.append(path.relative_to(checkpoint).as_posix())
    files = _measure(checkpoint, ranks.gather(names)[0], ranks)
    if ranks.rank == 0:
        write_atomically(checkpoint / CHECKSUMS_FILE, json.dumps({"format": FORMAT.version, "files": files}).encode())


def find_damage(checkpoint: Path, ranks: Ranks | None = None) -> str | None:
    """What is wrong with a checkpoint, if anything. All ranks call it, and get the same answer."""
    ranks = ranks or _OneProcess()
    try:
        if (checkpoint / LEDGER_FILE).exists():
            read_table(checkpoint / LEDGER_FILE)
    except UsageError as error:
        return f"{LEDGER_FILE} cannot be read ({error.__cause__ or error})"
    if not (checkpoint / CHECKSUMS_FILE).exists():
        return ranks.gather(_find_damage_in_archives(checkpoint) if ranks.rank == 0 else None)[0]
    try:
        record = read_json(checkpoint / CHECKSUMS_FILE)
    except UsageError:
        return f"{CHECKSUMS_FILE} cannot be read"
    recorded = FORMAT.upgrade(checkpoint / CHECKSUMS_FILE, record.get("format"), record)["files"]
    for name, found in _measure(checkpoint, list(recorded), ranks).items():
        if found is None:
            return f"{name} is missing or cannot be read"
        if found["bytes"] != recorded[name]["bytes"]:
            return f"{name} has {found['bytes']:,} bytes, and was saved with {recorded[name]['bytes']:,}"
        if found["crc32"] != recorded[name]["crc32"]:
            return f"{name} has changed since it was saved"
    return None


def require_whole(checkpoint: Path, ranks: Ranks | None = None) -> None:
    """Refuses a damaged checkpoint, and offers the last whole one of its run."""
    if damage := find_damage(checkpoint, ranks):
        raise damaged_checkpoint(checkpoint, damage, ranks)


def damaged_checkpoint(checkpoint: Path, damage: str, ranks: Ranks | None = None) -> UsageError:
    message = f"The checkpoint {checkpoint} is damaged: {damage}. Restore it from a copy"
    run = RunFolder(checkpoint.parent)
    saved = [run.checkpoint(step) for step in run.checkpoint_steps()]
    if checkpoint not in saved:
        return UsageError(f"{message}.")
    in_the_way = saved[saved.index(checkpoint) :]
    for earlier in reversed(saved[: saved.index(checkpoint)]):
        if find_damage(earlier, ranks) is None:
            moves = [shlex.join(["mv", str(path), str(path.with_name(f"damaged-{path.name}"))]) for path in in_the_way]
            return UsageError(
                f"{message}, or use the last whole one, {earlier}. A run goes on from that after: {'; '.join(moves)}"
            )
        in_the_way.append(earlier)
    return UsageError(f"{message}: the run has no earlier one that is whole.")


def _measure(checkpoint: Path, names: list[str], ranks: Ranks) -> dict[str, dict[str, int] | None]:
    """Each file's size and checksum, on every rank, or None for one that cannot be read."""

    def measure(name: str) -> dict[str, int] | None:
        try:
            status = (checkpoint / name).stat()
            return {"bytes": status.st_size, "crc32": _crc32((checkpoint / name).resolve(), status.st_ctime_ns)}
        except OSError:
            return None

    own = names[ranks.rank :: ranks.size]
    with ThreadPoolExecutor(_READERS) as readers:
        measured = dict(zip(own, readers.map(measure, own), strict=True))
    for part in ranks.gather(measured):
        measured |= part
    return {name: measured[name] for name in names}


@functools.lru_cache(maxsize=4096)
def _crc32(file: Path, changed_at: int) -> int:
    """Remembered until the file changes, since a resume checks both before the model loads and as it reads."""
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _find_damage_in_archives(checkpoint: Path) -> str | None:
    """For a checkpoint with no checksums of ours: torch saves each value as a zip archive, which has its own."""
    from olmo_core.distributed.checkpoint import get_checkpoint_metadata

    name = "model_and_optim/.metadata"
    try:
        for place in get_checkpoint_metadata(checkpoint / "model_and_optim").storage_data.values():
            name = f"model_and_optim/{place.relative_path}"
            with (checkpoint / name).open("rb") as stream:
                stream.seek(place.offset)
                _test_archive(stream.read(place.length))
        if (checkpoint / WHOLE_MARK).exists():  # A Trainer's checkpoint, and not only a Learner's state.
            for file in {checkpoint / "train" / "rank0.pt", *checkpoint.glob("train/rank*.pt")}:
                name = f"train/{file.name}"
                _test_archive(file.read_bytes())
    except Exception as error:  # A damaged pickle can raise anything.
        return f"{name} cannot be read ({error or type(error).__name__})"
    return None


def _test_archive(content: bytes) -> None:
    if zipfile.ZipFile(io.BytesIO(content)).testzip() is not None:
        raise ValueError("its checksum does not match")
