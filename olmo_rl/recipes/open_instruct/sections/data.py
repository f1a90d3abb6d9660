"""The training mix, and the evaluation sets."""

import os
import re
from pathlib import Path
from typing import Any

from olmo_rl.recipes.open_instruct.draft import Draft
from olmo_rl.recipes.open_instruct.parse import DEFAULTS

_COLUMNS = {"sft_messages_key": "prompt_column", "ground_truths_key": "answer_column"}


def translate_training_data(draft: Draft) -> None:
    mixer = "dataset_mixer_list"
    draft.set("dataset.sources", _sources(draft, mixer, "dataset.sources"), mixer, f"{mixer}_splits")
    if mixer not in draft.flags.given:
        draft.change(mixer, f"not given, so the config has {draft.flags[mixer][0]}")


def translate_evaluation(draft: Draft) -> None:
    flags, mixer = draft.flags, "dataset_mixer_eval_list"
    if not flags[mixer] or flags["local_eval_every"] < 1:
        return
    draft.set("eval.sets", _named(_sources(draft, mixer, "eval.sets")), mixer, f"{mixer}_splits")
    draft.set("eval.every", flags["local_eval_every"], "local_eval_every")
    draft.set("eval.samples", flags["eval_pass_at_k"], "eval_pass_at_k")
    draft.set("eval.max_tokens", flags["eval_response_length"], "eval_response_length")
    for key, in_training in (("temperature", "temperature"), ("top_p", "vllm_top_p")):
        flag = in_training if flags[f"eval_{key}"] is None else f"eval_{key}"
        draft.set(f"eval.{key}", flags[flag], flag)


def _sources(draft: Draft, mixer: str, key: str) -> list[dict[str, Any]]:
    """A mixer list alternates names and amounts: `1.0` is every row, and `1` is one."""
    words, splits = _words(draft.flags[mixer]), _words(draft.flags[f"{mixer}_splits"])
    paths, amounts = words[::2], words[1::2]
    if len(paths) != len(amounts) or not all(re.fullmatch(r"\d+\.?\d*|\.\d+", amount) for amount in amounts):
        draft.refuse(mixer, "takes pairs of a dataset and an amount, such as 'owner/name 1.0'")
        return []
    if len(splits) == 1:
        splits *= len(paths)
    elif len(splits) == len(words):  # older scripts give one for each amount too
        splits = splits[::2]
    if len(splits) != len(paths):
        draft.refuse(f"{mixer}_splits", f"takes one split, or one for each of the {len(paths)} datasets")
        return []

    sources, columns = [], _columns(draft, key)
    for path, amount, split in zip(paths, amounts, splits, strict=True):
        source: dict[str, Any] = {"path": path}
        if "." in amount:
            source["fraction"] = float(amount)
        else:
            source["count"] = int(amount)
        is_file = os.path.isfile(path) or path.endswith((".jsonl", ".parquet"))
        if not is_file:
            source["split"] = split
        sources.append(source | columns)
    return sources


def _words(values: list[str]) -> list[str]:
    """A script's variable may hold several words, in quotes."""
    words = []
    for value in values:
        words += [value] if os.path.exists(value) else value.split()
    return words


def _columns(draft: Draft, key: str) -> dict[str, str]:
    """The usual names are left to be found: scripts say `messages` also of Dolci sets, which have a `prompt`."""
    columns = {}
    for flag, setting in _COLUMNS.items():
        if draft.flags[flag] != DEFAULTS[flag]:
            columns[setting] = draft.flags[flag]
            draft.credit(f"{key}.*.{setting}", flag)
        elif flag in draft.flags.given:
            draft.note(flag, "no effect: a column of that name is found by itself")
    return columns


def _named(sources: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Each set gets a name that suits a folder: its dataset's, with its split or a number where that is not enough."""
    paths = [source["path"] for source in sources]
    sets: dict[str, dict[str, Any]] = {}
    for number, source in enumerate(sources, 1):
        name = Path(source["path"]).name.removesuffix(".jsonl")
        if paths.count(source["path"]) > 1:
            name += f"_{source.get('split', '')}"
        name = re.sub(r"[^\w-]+", "_", name).strip("-") or "eval"
        sets[f"{name}_{number}" if name in sets else name] = source
    return sets
