"""A model's or a tokenizer's files, from the Hugging Face hub into its cache."""

import functools
from pathlib import Path

from olmo_rl.errors import UsageError
from olmo_rl.nn.folder import has_tokenizer, has_weights
from olmo_rl.store.hub import cause_of, fetching, with_retries

_TEXT_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHT_FILES = ["model*.safetensors"]


def download(repository: str, revision: str | None, weights: bool, main_file: str = "config.json") -> Path:
    """The cache comes first, so that a run works offline, and only the first of a job's processes asks the hub."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    patterns = _TEXT_FILES + (_WEIGHT_FILES if weights else [])
    with fetching(repository):
        try:
            cached = try_to_load_from_cache(repository, main_file, revision=revision)
            if isinstance(cached, str):
                # The weights must come from the commit of the config, even if its branch has moved on since.
                folder = Path(cached).parent
                revision = folder.name
                if _is_fetched(repository, folder, weights):
                    return folder
            fetch = functools.partial(snapshot_download, repository, revision=revision, allow_patterns=patterns)
            folder = Path(with_retries(repository, fetch))
        except Exception as error:  # The hub's client raises many kinds, its HTTP library's among them.
            raise UsageError(
                f"The model '{repository}' is not a folder, and could not be fetched from the Hugging Face hub "
                f"({cause_of(error)}). Check the name, the revision and the connection; a gated model needs HF_TOKEN."
            ) from error
    if not (folder / main_file).is_file():
        raise UsageError(f"The hub repository '{repository}' has no {main_file}, so transformers cannot load it.")
    return folder


def _is_fetched(repository: str, folder: Path, weights: bool) -> bool:
    from huggingface_hub import snapshot_download

    try:
        # This fails if a download was cut short: without it, a missing chat template would go unnoticed.
        snapshot_download(repository, revision=folder.name, allow_patterns=_TEXT_FILES, local_files_only=True)
    except OSError:
        return False
    return has_tokenizer(folder) and (not weights or has_weights(folder))
