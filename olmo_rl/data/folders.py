"""Which files of a folder are one split's. Reading a test file as training data would be a silent leak."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from olmo_rl.data.files import SUFFIXES, without_suffix
from olmo_rl.errors import UsageError, suggest

_SPLIT_WORDS = {
    "train": r"train(ing)?|trn",
    "test": r"test(ing|s)?|tst",
    "validation": r"val(id|idation)?|dev|eval(uation|s)?|heldout|holdout|held",
}
_NOT_ROWS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "metadata.json")


class Chosen(NamedTuple):
    files: list[Path]
    ignored: list[Path]


def choose_files(source: str, split: str | None, evaluation: bool) -> Chosen:
    """`evaluation` makes "test" the default split."""
    try:
        entries = sorted(entry for entry in Path(source).expanduser().iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise UsageError(f"Cannot read the folder {source}: {error.strerror}.") from None
    files = [file for file in entries if file.name.lower().endswith(SUFFIXES) and file.name not in _NOT_ROWS]
    if not files:
        raise UsageError(f"The folder {source} has no JSON, CSV, TSV or Parquet file. Name the file itself.")

    known = sorted({name for file in files for name in splits_in(file.name)})
    if split is None and known:
        split = _default_split(source, files, known, evaluation)
    if split is None:
        _refuse_splits_inside_words(source, files)
    else:
        files = [file for file in files if names_split(file.name, split)]
        if not files:
            raise UsageError(f"{source} has no split '{split}'. {suggest(split, known) if known else 'Give no split.'}")

    stems = [without_suffix(file.name) for file in files]
    copies = [file for file, stem in zip(files, stems, strict=True) if stems.count(stem) > 1]
    if copies:
        raise UsageError(f"{source} holds {listed(copies)}, which may be the same rows. Name the file to read.")
    return Chosen(files, [entry for entry in entries if entry not in files])


def splits_in(name: str) -> set[str]:
    """The splits that the words of a name stand for, as in "math_training", "TestSet" and "train2"."""
    splits = set()
    for word in _words(name):
        for split, spellings in _SPLIT_WORDS.items():
            if re.fullmatch(rf"({spellings})(set|data|split)?", word):
                splits.add(split)
    return splits


def names_split(name: str, split: str) -> bool:
    """Whether a file's name, or a row's `split`, says that it is of this split."""
    as_whole_words = rf"(?<![a-z0-9]){re.escape(split.lower())}(?![a-z0-9])"
    return split.lower() in splits_in(name) or re.search(as_whole_words, name.lower()) is not None


def listed(files: Sequence[Path], most: int = 6) -> str:
    names = ", ".join(file.name for file in files[:most])
    return names if len(files) <= most else f"{names} and {len(files) - most:,} more"


def _default_split(source: str, files: list[Path], known: list[str], evaluation: bool) -> str:
    unclear = [file for file in files if len(splits_in(file.name)) != 1]
    if unclear:
        marked = [file for file in files if splits_in(file.name)]
        raise UsageError(
            f"In {source}, the names of {listed(marked)} speak of a split, and it is unclear which split holds "
            f"{listed(unclear)}. Choose a split ({', '.join(known)}) with `split` (--split), or name each file."
        )
    if evaluation:
        return known[0] if len(known) == 1 else "test"
    if "train" not in known:
        raise UsageError(
            f"{source} has no training file, only {listed(files)}. To read these all the same, give the split "
            f"({', '.join(known)}) with `split` (--split), or name the file."
        )
    return "train"


def _refuse_splits_inside_words(source: str, files: list[Path]) -> None:
    """Alone, "mathtest" says no more than "contest" does. Beside "mathtrain" it is the test file."""
    by_stem = {without_suffix(file.name).lower(): file for file in files}
    for stem, file in by_stem.items():
        for other in ("test", "val", "valid", "validation", "dev", "eval"):
            twin = by_stem.get(re.sub("train(ing)?", other, stem), file)
            if twin != file:
                raise UsageError(f"In {source}, {listed([file, twin])} seem to be two splits. Name the file to read.")


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
