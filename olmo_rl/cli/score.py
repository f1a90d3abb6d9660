"""Grade completions with the verifiers of training, and print each row with `correct` and `reward`."""

import argparse
import json
import sys
from collections import Counter, deque
from collections.abc import Collection, Iterator
from typing import Any

from olmo_rl.cli.data import add_verifier_arguments, defined_verifiers
from olmo_rl.errors import RunError, UsageError
from olmo_rl.types import Completion, Prompt

EXAMPLE = """echo '{"completion": "Answer: 3/4", "ground_truth": "0.75"}' | olmo-rl score -"""
_ROWS_AHEAD = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        metavar="FILE",
        help="rows with `completion`, `ground_truth` and perhaps `verifier`, in any data format; - is standard input",
    )
    add_verifier_arguments(parser)
    parser.add_argument("--timeout", type=float, default=5.0, metavar="SECONDS", help="for one row (default: 5)")


def run(args: argparse.Namespace) -> None:
    import asyncio

    from olmo_rl.rewards.scorer import Scorer
    from olmo_rl.rewards.settings import RewardSettings

    settings = RewardSettings(timeout=args.timeout)
    settings.validate()
    scorer = Scorer(settings, defined_verifiers(args))
    counts: Counter[str] = Counter()
    pending: deque[tuple[dict[str, Any], asyncio.Task[Any]]] = deque()

    async def print_first() -> None:
        fields, task = pending.popleft()
        [episode] = await task
        counts.update(["rows", *["correct"] * episode.correct, *filter(None, [episode.fault])])
        fields = {key: value for key, value in fields.items() if key != "fault"}
        fields |= {"correct": episode.correct, "reward": episode.reward}
        print(json.dumps(fields | ({"fault": episode.fault} if episode.fault else {}), default=str))

    async def score_all() -> None:
        try:
            await scorer.start()
            for fields, prompt, completion, text in _read(args, scorer.functions):
                pending.append((fields, asyncio.create_task(scorer.score(prompt, [completion], [text]))))
                if len(pending) > _ROWS_AHEAD:
                    await print_first()
            while pending:
                await print_first()
        finally:
            for _, task in pending:
                task.cancel()
            await asyncio.gather(*(task for _, task in pending), return_exceptions=True)
            await scorer.close()

    asyncio.run(score_all())
    faults = ", ".join(f"{kind} {counts[kind]}" for kind in ("timeout", "crash", "error") if counts[kind])
    print(
        f"{counts['correct']} of {counts['rows']} correct.{faults and f' Verifier faults: {faults}.'}", file=sys.stderr
    )
    if counts["error"] == counts["rows"] and scorer.functions:
        raise RunError("The verifier raised an exception on every row. The first is above.")


def _read(
    args: argparse.Namespace, defined: Collection[str]
) -> Iterator[tuple[dict[str, Any], Prompt, Completion, str]]:
    from olmo_rl.data.fields import as_messages, find, missing
    from olmo_rl.data.rows import (
        ANSWER_COLUMNS,
        PROMPT_COLUMNS,
        find_prompt,
        ground_truth,
        needs_answer,
        verifier_names,
    )
    from olmo_rl.data.sources import read_source
    from olmo_rl.rewards.verifiers import resolve

    for number, record in enumerate(read_source(args.file, ("completion", *ANSWER_COLUMNS)), 1):
        key, text = find(record, ["completion"])
        if key is None:
            raise missing(record, ["completion"], "completion")
        if isinstance(text, bool) or not isinstance(text, str | int | float):
            raise UsageError(f"{record.where}: the completion must be text, but it is {text!r:.60}.")
        names = verifier_names(record.where, args.verifier or find(record, ["verifier"])[1])
        for name in names:
            resolve(name, defined, record.where)
        key, answer = find(record, ANSWER_COLUMNS)
        if key is None and needs_answer(names):
            raise missing(record, ANSWER_COLUMNS, "ground truth")
        key, question = find_prompt(record, PROMPT_COLUMNS) if defined else (None, None)
        messages = as_messages(record.where, key, question) if key and question else ()
        prompt = Prompt(str(number), (), ground_truth(record, answer, names), names, args.file, messages)
        truncated = str(find(record, ["truncated"])[1]).lower() == "true"
        yield record.fields, prompt, Completion(finish="length" if truncated else "stop"), str(text)
