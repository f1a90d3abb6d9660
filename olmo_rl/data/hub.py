"""Datasets of the Hugging Face hub. One process fetches, and leaves a note that leads the others to its files."""

import contextlib
import json
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

from olmo_rl.errors import UsageError
from olmo_rl.store.hub import cause_of, fetching, is_commit, with_retries

BRANCH_SECONDS = 600
"""How long a branch is taken to stay at the commit last seen: long enough for all ranks of a job to start."""


def dataset_commit(repository: str, revision: str | None) -> str | None:
    """The commit that a branch or a tag stands for. Out of the hub's reach it is the one last seen, if any."""
    import datasets
    from huggingface_hub import HfApi

    if is_commit(revision):
        return revision
    note = _note(repository, f"branch {revision or 'main'}")
    with fetching(repository):
        seen = _read_note(note)
        if datasets.config.HF_HUB_OFFLINE or time.time() - seen.get("time", 0) < BRANCH_SECONDS:
            return seen.get("commit")
        try:
            commit = with_retries(repository, lambda: HfApi().dataset_info(repository, revision=revision).sha)
        except Exception:  # Loading meets the same error, and reports it.
            return seen.get("commit")
        _write_note(note, {"commit": commit, "time": time.time()})
        return commit


def load_splits(repository: str, subset: str | None, revision: str | None) -> dict[str, Any]:
    """Each split's `datasets.Dataset`."""
    import datasets

    commit = dataset_commit(repository, revision)
    note = _note(repository, f"files {subset or ''} {commit}")
    wanted = commit or revision
    pinned = {"revision": wanted} if wanted else {}

    def load() -> dict[str, Any]:
        splits = datasets.load_dataset(repository, subset, split=None, **pinned)
        # When the hub fails, `datasets` hands back the newest copy in its cache, in a folder named by its commit.
        found = {Path(file).parent.name for files in _arrow_files(splits).values() for file in files}
        if commit and any(is_commit(name) and name != commit for name in found):
            raise UsageError(f"the hub did not answer, and the cache holds another revision than {commit}")
        return dict(splits)

    with fetching(repository):
        cached = _read_note(note).get("splits")
        if cached and all(Path(file).is_file() for files in cached.values() for file in files):
            return {
                split: datasets.concatenate_datasets([datasets.Dataset.from_file(file) for file in files])
                for split, files in cached.items()
            }
        try:
            splits = with_retries(repository, load)
        except Exception as error:  # the hub's client and each format's reader have errors of their own
            raise UsageError(
                f"There is no such local file, and the hub dataset {repository} did not load: {cause_of(error)}"
            ) from None
        if commit and all(_arrow_files(splits).values()):
            _write_note(note, {"splits": _arrow_files(splits)})
        return splits


def _arrow_files(splits: dict[str, Any]) -> dict[str, list[str]]:
    return {split: [file["filename"] for file in rows.cache_files] for split, rows in splits.items()}


def _note(repository: str, subject: str) -> Path:
    import datasets

    return Path(datasets.config.HF_DATASETS_CACHE, "olmo-rl-v1", quote(f"{repository} {subject}.json", safe=""))


def _read_note(note: Path) -> dict[str, Any]:
    try:
        return json.loads(note.read_bytes())
    except (OSError, ValueError):
        return {}


def _write_note(note: Path, content: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):  # Without it, the next process asks the hub itself.
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps(content))
