"""Grade completions with the verifiers of training, and print each row with `correct` and `reward`."""

import argparse
import dataclasses
import json
import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from olmo_rl.cli.data import add_verifier_arguments, defined_verifiers
from olmo_rl.errors import RunError, UsageError
from olmo_rl.types import NO_VERDICT, Completion, Episode, Prompt

if TYPE_CHECKING:
    from olmo_rl.data.records import Record
    from olmo_rl.rewards.registry import Registry
    from olmo_rl.rewards.scorer import Scorer

EXAMPLE = """echo '{"completion": "Answer: 3/4", "ground_truth": "0.75"}' | olmo-rl score -
  olmo-rl score programs.jsonl --verifier code --rewards.code.pass_threshold=0.99"""
TAKES_OVERRIDES = True
_ROWS_AHEAD = 256
_JUDGE_PATIENCE = 30.0
"""Seconds for a judge that does not answer. A run waits longer, for one that starts beside it."""


class _Row(NamedTuple):
    where: str
    verifiers: tuple[str, ...]
    ground_truth: Any
    columns: dict[str, Any]
    fields: dict[str, Any]
    """As they are printed again."""
    messages: tuple[Any, ...]
    text: str
    truncated: bool
    opened_thinking: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        metavar="FILE",
        help="rows with `completion`, `ground_truth` and perhaps `verifier`, in any data format; - is standard input",
    )
    add_verifier_arguments(parser)
    add(
        "--timeout", type=float, metavar="SECONDS", help="for one row (default: 5), one test, or one request to a judge"
    )
    add("--thinking", action="store_true", help="the prompts ended with <think>, so the completions begin inside it")
    add("--encoding", metavar="NAME", help="of a text file, if it is not found")


def run(args: argparse.Namespace) -> None:
    import asyncio

    counts = asyncio.run(_score_file(args, _build_scorer(args)))
    summary = f"{counts['correct']} of {counts['rows']} correct."
    if counts["graded"] and counts["reward"] != counts["correct"]:
        summary += f" Mean reward {counts['reward'] / counts['graded']:.4g}."
    if faults := [f"{kind} {counts[kind]}" for kind in ("timeout", "crash", "error") if counts[kind]]:
        summary += f" Verifier faults: {', '.join(faults)}."
    print(summary, file=sys.stderr)
    if counts["error"] == counts["rows"]:
        raise RunError("The verifier failed on every row. The first is above.")


def _build_scorer(args: argparse.Namespace) -> "Scorer":
    from olmo_rl.rewards.scorer import Scorer
    from olmo_rl.rewards.settings import RewardSettings

    settings = RewardSettings()
    settings.judge.outage_seconds = _JUDGE_PATIENCE
    if args.timeout is not None:
        settings.timeout = settings.code.cpu_seconds = settings.judge.timeout = args.timeout
    settings.validate()
    if not args.overrides:  # Only these need OLMo-core, which takes seconds to import.
        return Scorer(settings, defined_verifiers(args))

    from olmo_rl.rewards.config import RewardConfig
    from olmo_rl.run.codec import decode
    from olmo_rl.run.overrides import parse_flags

    config = RewardConfig(**{each.name: getattr(settings, each.name) for each in dataclasses.fields(settings)})
    for key, value in parse_flags(args.overrides):
        section, *names = key.split(".")
        if section != "rewards" or not names:
            raise UsageError(f"There is no option --{key}. The reward's settings look like --rewards.scale=10.")
        if names[0] in ("overlong_tokens", "overlong_penalty", "mask_truncated"):
            raise UsageError(f"--{key} has no effect here, where there are no tokens and no loss.")
        change: Any = value
        for name in reversed(names):
            change = {name: change}
        config = decode(change, RewardConfig, "rewards", config)
    config.verifiers |= defined_verifiers(args, [name.lower() for name in config.verifiers])
    return config.build(max_tokens=0)


async def _score_file(args: argparse.Namespace, scorer: "Scorer") -> dict[Any, float]:
    import asyncio

    counts: dict[Any, float] = defaultdict(int)
    pending: deque[tuple[_Row, asyncio.Task[tuple[Episode, ...]]]] = deque()

    async def print_first() -> None:
        row, task = pending.popleft()
        [episode] = await task
        counts["rows"] += 1
        counts[episode.fault] += 1
        counts["graded"] += episode.has_reward
        counts["correct"] += episode.correct
        counts["reward"] += episode.reward
        print(json.dumps(_with_verdict(row.fields, episode), allow_nan=False))

    try:
        await scorer.start()
        for number, row in enumerate(_read_rows(args, scorer.registry), 1):
            await scorer.registry.check_row(row)
            prompt = Prompt(str(number), (), row.ground_truth, row.verifiers, args.file, row.messages, row.columns)
            completion = Completion(finish="length" if row.truncated else "stop")
            scoring = scorer.score(prompt, [completion], [row.text], opened_thinking=row.opened_thinking)
            pending.append((row, asyncio.create_task(scoring)))
            if len(pending) > _ROWS_AHEAD:
                await print_first()
        while pending:
            await print_first()
    finally:
        for _, task in pending:
            task.cancel()
        await asyncio.gather(*(task for _, task in pending), return_exceptions=True)
        await scorer.close()
    return counts


def _with_verdict(fields: dict[str, Any], episode: Episode) -> dict[str, Any]:
    """The row may have been scored before, and nothing of that verdict may remain."""
    printed = {key: value for key, value in fields.items() if key != "fault" and (key, value) != ("masked", NO_VERDICT)}
    printed |= {"correct": episode.correct, "reward": episode.reward}
    if len(episode.parts) > 1 or isinstance(fields.get("parts"), dict):
        printed["parts"] = episode.parts
    if episode.fault:
        printed["fault"] = episode.fault
    if not episode.has_reward:
        printed["masked"] = NO_VERDICT
    return printed


def _read_rows(args: argparse.Namespace, registry: "Registry") -> Iterator[_Row]:
    """The verifier and the ground truth are found by the very code that finds them for training."""
    from olmo_rl.data.fields import as_json, find, is_blank, missing
    from olmo_rl.data.prompts import PROMPT_COLUMNS, find_prompt, read_prompt
    from olmo_rl.data.rows import ANSWER_COLUMNS, in_common_layout, read_grading, record_columns, verifier_names
    from olmo_rl.data.sources import Source
    from olmo_rl.rewards.built_in import JUDGES

    source = Source(args.file, ("completion", *ANSWER_COLUMNS), encoding=args.encoding)
    for original in source:
        key, text = find(original, ["completion"])
        if key is None:
            raise missing(original, ["completion"], "completion")
        if isinstance(text, bool) or not isinstance(text, str | int | float):
            raise UsageError(f"{original.where}: the completion must be text, but it is {text!r:.60}.")
        record = in_common_layout(original, args.verifier)
        try:
            grading = read_grading(record, args.verifier, source=args.file)
        except UsageError:
            if find(record, ANSWER_COLUMNS)[0] is not None:
                raise
            verifier_names(record.where, args.verifier or find(record, ["verifier"])[1])
            raise missing(record, ANSWER_COLUMNS, "ground truth") from None  # This command has no --answer-column.

        is_judged = any(registry.resolve(name, record.where) in JUDGES for name in grading.verifiers)
        prompt_key = None
        messages: tuple[Any, ...] = ()
        if is_judged or (registry.definitions and not is_blank(find_prompt(record, PROMPT_COLUMNS)[1])):
            prompt_key, messages = read_prompt(record, None)
        used = {"completion": key, "prompt": prompt_key, "answer": grading.answer_column}
        used |= {"verifier": grading.verifier_column, "truncation": find(record, ["truncated"])[0]}
        used["open thinking"] = find(record, ["opened_thinking"])[0]
        source.report(record, used, "" if grading.verifier_column else f"graded by {', '.join(grading.verifiers)}")
        nested = record.fields.get("columns")  # As an evaluation's samples hold them.
        yield _Row(
            where=record.where,
            verifiers=grading.verifiers,
            ground_truth=grading.ground_truth,
            columns=record_columns(record) | (nested if isinstance(nested, dict) else {}),
            fields=as_json(original.fields),
            messages=tuple(messages),
            text=str(text),
            truncated=_is_true(record, "truncated"),
            opened_thinking=args.thinking or _is_true(record, "opened_thinking"),
        )


def _is_true(record: "Record", column: str) -> bool:
    from olmo_rl.data.fields import find, is_blank

    value = find(record, [column])[1]
    word = "no" if is_blank(value) else str(value).strip().lower()
    if word in ("true", "t", "yes", "y", "1", "1.0"):
        return True
    if word in ("false", "f", "no", "n", "0", "0.0"):
        return False
    raise UsageError(f"{record.where}: `{column}` must be true or false, but it is {value!r:.60}.")
