"""A run folder at a URL. The run works in a local copy, since it locks, appends and renames, and uploads from that."""

import contextlib
import hashlib
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from olmo_core import io

from olmo_rl.store.cache import cache_root
from olmo_rl.store.files import move_aside
from olmo_rl.store.folder import WHOLE_MARK, RunFolder

log = logging.getLogger(__name__)

SCHEMES = ("s3", "gs", "r2", "weka")
_BLOCK_BYTES = 1 << 26
_TRANSFERS = 8
_STILL_GROWING = ("metrics.jsonl", "train.log", "samples.jsonl")
_NEVER_UPLOADED = re.compile(r"\.lock|.*[.-]tmp|tmp\w{8}|.*\.unfinished")
_CHECKPOINT = re.compile(r"step(\d+)/")
_EXPORT = re.compile(r"hf/step(\d+)/")
_MARK = re.compile(rf"step\d+/{re.escape(WHOLE_MARK)}|hf/step\d+/config\.json|eval/.*/summary\.json")
"""The file that makes its folder count as whole."""

Stamp = tuple[int, int]
"""A local file's size and time of change."""


def is_url(folder: str | Path) -> bool:
    return "://" in str(folder)


class Mirror:
    """Keeps `url` up to date with the folder `local`. The file that marks a folder as whole always goes last."""

    def __init__(self, url: str, work_dir: str | None = None) -> None:
        self.url = url.rstrip("/")
        root = Path(work_dir) if work_dir else cache_root() / "runs"
        self.local = root / hashlib.sha256(self.url.encode()).hexdigest()[:12] / PurePosixPath(self.url).name
        self._uploaded: dict[str, Stamp | None] = {}
        """The remote files that follow their local ones, each with the stamp that it was last equal at."""

    def download(self) -> None:
        """Makes the local folder what the URL holds, but for what a resume never touches: old exports and leftovers."""
        self.try_writing()
        names = [url.removeprefix(f"{self.url}/") for url in io.list_directory(self.url, True, include_dirs=False)]
        names = [name for name in names if not name.endswith("/") and ".." not in name.split("/")]
        whole = {name.rpartition("/")[0] + "/" for name in names if _MARK.fullmatch(name)}
        last_step = max((int(match[1]) for match in map(_CHECKPOINT.fullmatch, whole) if match), default=0)
        self._clear_local(last_step)

        wanted = []
        for name in names:
            export = _EXPORT.match(name)
            if name.startswith("earlier-"):
                (self.local / name.partition("/")[0]).mkdir(exist_ok=True)  # So that its number is not used again.
            elif export is not None and export[0] not in whole:
                self._uploaded[name] = None  # Of an upload that was cut short: the next one replaces or removes it.
            elif export is None or int(export[1]) >= last_step:
                wanted.append(name)  # A checkpoint with no mark too: the run moves that aside.
        _in_parallel(self._download_file, wanted)

    def upload(self) -> None:
        """Sends what has changed, and then removes what the run has moved or, as an old checkpoint, deleted."""
        stamps = self._local_stamps()
        changed = [name for name, stamp in stamps.items() if self._uploaded.get(name) != stamp]
        # Checkpoints come last of all, since each stands for the records of its steps too.
        marks = sorted(filter(_MARK.fullmatch, changed), key=lambda name: name.endswith(WHOLE_MARK))
        # A folder that is about to be overwritten is not whole meanwhile.
        _in_parallel(self._remove_file, [name for name in marks if name in self._uploaded])
        _in_parallel(lambda name: self._upload_file(name, stamps[name]), set(changed) - set(marks))
        for name in marks:
            self._upload_file(name, stamps[name])
        if any(name not in self._uploaded for name in marks):
            return  # The run is ahead of the uploads, and the URL must keep the checkpoints that it has.

        gone = [name for name in self._uploaded if not (self.local / name).exists()]
        _in_parallel(self._remove_file, [name for name in gone if _MARK.fullmatch(name)])
        _in_parallel(self._remove_file, [name for name in gone if not _MARK.fullmatch(name)])

    def try_writing(self) -> None:
        """A bucket that can only be read should stop the run now, and not at its first checkpoint."""
        with tempfile.NamedTemporaryFile() as empty:
            io.upload(empty.name, f"{self.url}/.lock", save_overwrite=True, quiet=True)
        io.remove_file(f"{self.url}/.lock")

    def _clear_local(self, last_uploaded_step: int) -> None:
        """An earlier attempt on this machine left a copy. It is only a copy, unless its upload was cut short."""
        contents = [path for path in self.local.iterdir() if path.name != ".lock"]
        if max(RunFolder(self.local).checkpoint_steps(), default=0) > last_uploaded_step:
            aside = move_aside(contents, self.local.parent)
            log.warning(f"This machine has a later checkpoint than {self.url}, which is now in {aside}.")
            return
        for path in contents:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def _local_stamps(self) -> dict[str, Stamp]:
        # Checkpoints are listed first, so that the records of all their steps are among the files found after them.
        folder = RunFolder(self.local)
        whole = {folder.checkpoint(step).name for step in folder.checkpoint_steps()}
        stamps = {}
        for directory, _, files in os.walk(self.local):
            for file in files:
                name = Path(directory, file).relative_to(self.local)
                is_unfinished = re.fullmatch(r"step\d+", name.parts[0]) and name.parts[0] not in whole
                if not is_unfinished and not any(map(_NEVER_UPLOADED.fullmatch, name.parts)):
                    with contextlib.suppress(FileNotFoundError):
                        stamps[name.as_posix()] = _stamp(self.local / name)
        return stamps

    def _download_file(self, name: str) -> None:
        url, path = f"{self.url}/{name}", self.local / name
        path.parent.mkdir(parents=True, exist_ok=True)
        size = io.get_file_size(url)
        with path.open("wb") as file:
            for start in range(0, size, _BLOCK_BYTES):
                file.write(io.get_bytes_range(url, start, min(_BLOCK_BYTES, size - start)))
        self._uploaded[name] = _stamp(path)

    def _upload_file(self, name: str, stamp: Stamp) -> None:
        path = self.local / name
        with tempfile.TemporaryDirectory() as scratch:
            try:
                source = shutil.copy(path, scratch) if path.name in _STILL_GROWING else path
                io.upload(source, f"{self.url}/{name}", save_overwrite=True, quiet=True)
            except Exception:
                if path.exists():
                    raise
                # The run removed an old checkpoint meanwhile. Its mark went first, so it is never taken for whole.
                return
        self._uploaded[name] = stamp

    def _remove_file(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            io.remove_file(f"{self.url}/{name}")
        del self._uploaded[name]


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _in_parallel(transfer: Callable[[str], None], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(_TRANSFERS) as threads:
        list(threads.map(transfer, names))
