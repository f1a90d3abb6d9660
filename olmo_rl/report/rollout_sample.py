"""As many of a run's rollouts as a page can hold: whole groups, drawn at random, from steps spread over the run."""

import functools
import itertools
import json
import logging
import math
import os
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from olmo_rl import metric_names
from olmo_rl.errors import UsageError
from olmo_rl.nn.hub import load_tokenizer
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.metrics import read_metrics
from olmo_rl.store.rollouts import read_table
from olmo_rl.types import NO_VERDICT

log = logging.getLogger(__name__)

BUDGET = 8_000_000
"""Bytes of text in a page. Each episode is charged a little more, which bounds their number too."""
_EPISODE_COST = 400
_SPREAD = 100
"""The budget is divided among this many steps at most. What is left over goes to more steps."""
_COLUMNS = [
    *("outcome", "group", "prompt_id", "source", "messages", "ground_truth"),
    *("tokens", "versions", "finish", "text", "reward", "correct", "masked", "fault"),
    *("row_id", "parts", "turns", "transcript"),
]


def sample_rollouts(folder: RunFolder, model: str | None, budget: int) -> dict[str, Any]:
    """The page's `groups`, and the `episodes` and `steps` that the whole run has."""
    # An export's tokenizer comes first: it travels with the run folder.
    exported = max(folder.path.glob("hf/step*/tokenizer.json"), default=None)
    steps, cutter = folder.rollout_steps(), _Cutter(str(exported.parent.resolve()) if exported else model)
    episodes = {row["step"]: int(row.get(metric_names.EPISODES) or 0) for row in read_metrics(folder.metrics)}
    groups: list[dict[str, Any]] = []
    spent, unseen = 0, sum(episodes.get(step, 0) for step in steps)
    for step in _coarse_to_fine(steps):
        if spent >= budget:
            break
        try:
            _, table = read_table(folder.rollouts(step), _COLUMNS)
        except UsageError:
            continue  # The audit reports it.
        episodes[step] = len(table)
        by_size = (budget - spent) * len(table) // max(unseen, len(table), 1)
        rows, cost = _draw_groups(table, max(budget // min(len(steps), _SPREAD), by_size), seed=step)
        spent, unseen = spent + cost, unseen - len(table)
        for _, of_group in itertools.groupby(table.take(rows).to_pylist(), lambda row: row["group"]):
            groups.append(_group(step, list(of_group), cutter))
    return {
        "groups": sorted(groups, key=lambda group: (group["step"], group["id"])),
        "episodes": sum(episodes.get(step, 0) for step in steps),
        "steps": len(steps),
        "marksAreExact": cutter.is_exact,
    }


def _coarse_to_fine(steps: Sequence[int]) -> Iterator[int]:
    """The ends, the middle, the quarters and so on, so that any beginning of this order covers the whole run."""
    yield from dict.fromkeys([*steps[-1:], *steps[:1]])
    spans = [(0, len(steps) - 1)]
    while spans := [(low, high) for low, high in spans if high - low > 1]:
        random.Random(0).shuffle(spans)
        yield from (steps[(low + high) // 2] for low, high in spans)
        spans = [half for low, high in spans for half in ((low, (low + high) // 2), ((low + high) // 2, high))]


def _draw_groups(table: pa.Table, allowance: int, seed: int) -> tuple[list[int], int]:
    """The rows of groups drawn until they cost the allowance, and that cost. Size plays no part in who is drawn."""
    prompts = pc.binary_length(table["messages"]).to_pylist()
    # An episode of turns is shown by its transcript, which has its text.
    texts = pc.max_element_wise(pc.binary_length(table["text"]), pc.binary_length(table["transcript"])).to_pylist()
    by_group = defaultdict(list)
    for row, group in enumerate(table["group"].to_pylist()):
        by_group[group].append(row)
    drawn, cost = [], 0
    for rows in random.Random(seed).sample(list(by_group.values()), len(by_group)):
        if cost >= allowance:
            break
        drawn += rows
        cost += prompts[rows[0]] + sum(texts[row] + _EPISODE_COST for row in rows)
    return drawn, cost


def _group(step: int, rows: list[dict[str, Any]], cutter: "_Cutter") -> dict[str, Any]:
    first = rows[0]
    truth = json.loads(first["ground_truth"])
    return {
        "step": step,
        "id": first["group"],
        "outcome": first["outcome"],
        "reason": _why_discarded(rows),
        "dataset": first["source"],
        "promptId": first["row_id"] or first["prompt_id"],
        "messages": [[message["role"], message["content"]] for message in json.loads(first["messages"])],
        "truth": truth if isinstance(truth, str) else json.dumps(truth, ensure_ascii=False),
        "episodes": [_episode(row, cutter) for row in rows],
    }


def _episode(row: dict[str, Any], cutter: "_Cutter") -> dict[str, Any]:
    turns = _messages(row, cutter)
    has_reward = row["masked"] != NO_VERDICT and math.isfinite(row["reward"])
    return {
        "reward": row["reward"] if has_reward else None,
        "parts": [[name, score] for name, score in row["parts"] if math.isfinite(score)],
        "tokens": len(row["tokens"]),
        "versions": list(dict.fromkeys(row["versions"])),
        "notes": _notes(row),
        "turns": turns,
        "pieces": [] if turns else cutter.pieces(row["text"], row["tokens"], row["versions"]),
    }


def _messages(row: dict[str, Any], cutter: "_Cutter") -> list[tuple[str, str, list[tuple[int | None, str]]]]:
    """An episode of turns: each message's role, its tool's name, and its text by weight version."""
    messages, turns, start = [], iter(row["turns"]), 0
    for message in json.loads(row["transcript"]):
        pieces: list[tuple[int | None, str]] = [(None, message["content"])]
        if message["role"] == "assistant":
            end = start + next(turns)["sampled"]
            pieces = cutter.pieces(message["content"], row["tokens"][start:end], row["versions"][start:end])
            start = end
        messages.append((message["role"], message.get("name", ""), pieces))
    return messages


def _why_discarded(rows: list[dict[str, Any]]) -> str:
    if rows[0]["outcome"] == "failed":
        return "no sample could be used"
    if rows[0]["outcome"] != "filtered":
        return ""
    rewards = [row["reward"] for row in rows if row["masked"] != NO_VERDICT]
    if len(rewards) < 2:
        return "too few samples were scored"
    if len(set(rewards)) == 1:
        return f"all rewards equal {rewards[0]:g}"
    return "every sample is masked" if all(row["masked"] for row in rows) else "no sample has an advantage"


def _notes(row: dict[str, Any]) -> list[str]:
    notes = [
        row["correct"] and "correct",
        row["finish"] == "length" and "truncated",
        row["masked"] and f"masked: {row['masked']}",
        row["fault"] and f"verifier {row['fault']}",
    ]
    return [note for note in notes if note]


class _Cutter:
    """Cuts a completion's text where its weight version changes. Versions are recorded by token, so it must decode."""

    def __init__(self, model: str | None) -> None:
        self._model = model
        self.is_exact = True

    @functools.cached_property
    def _tokenizer(self) -> Any:
        try:
            return load_tokenizer(self._model) if self._model else None
        except (UsageError, OSError) as error:
            log.warning(f"The marks where weights changed are approximate, for want of the tokenizer. {error}")
            return None

    def pieces(self, text: str, tokens: list[int], versions: list[int]) -> list[tuple[int | None, str]]:
        if len(set(versions)) < 2:
            return [(versions[0] if versions else None, text)]
        starts = [0, *(i for i in range(1, len(versions)) if versions[i] != versions[i - 1])]
        offsets = itertools.accumulate([0, *(self._offset(text, tokens, i) for i in starts[1:]), len(text)], max)
        return [(versions[i], text[a:b]) for i, (a, b) in zip(starts, itertools.pairwise(offsets), strict=True)]

    def _offset(self, text: str, tokens: list[int], index: int) -> int:
        if self._tokenizer is None:
            self.is_exact = False
            return len(text) * index // len(tokens)
        # A character whose bytes straddle the change goes after the mark.
        before = self._tokenizer.decode(tokens[:index], clean_up_tokenization_spaces=False)
        return len(os.path.commonprefix([text, before]))
