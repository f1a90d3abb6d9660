"""Scoring speed on integer answers, against plain math-verify, and what a step costs the coordinator. Prints JSON.

python scripts/bench/rewards.py [--graded FILE]
"""

import argparse
import asyncio
import json
import random
import time
from pathlib import Path

from math_verify import parse, verify

from olmo_rl.rewards.scorer import Scorer
from olmo_rl.rewards.settings import RewardSettings
from olmo_rl.types import Completion, Prompt

STEP = r"Multiplying both sides by {0} gives \( {0}x = {1} \), so \[ x = \frac{{{1}}}{{{0}}}. \] "


def made_up_groups(count: int, size: int, characters: int) -> list[tuple[str, list[str]]]:
    """References and their completions, of which half are right."""
    rng, groups = random.Random(0), []
    for _ in range(count):
        truth, step = rng.randrange(1000), STEP.format(rng.randrange(2, 99), rng.randrange(999))
        answers = [rng.choice([truth, rng.randrange(1000)]) for _ in range(size)]
        work = step * (characters // len(step))
        groups.append((str(truth), [rf"{work}The answer is $\boxed{{{answer}}}$." for answer in answers]))
    return groups


async def ours(groups: list[tuple[str, list[str]]]) -> tuple[list[bool], float, float]:
    """Verdicts, seconds, and this process's CPU seconds. One worker, so that no second core helps."""
    scorer = Scorer(RewardSettings(workers=1))
    await scorer.start()
    try:
        await scorer.score(Prompt("warm-up", (), "2"), [Completion()], [r"\boxed{\sqrt{4}}"])
        started, cpu = time.perf_counter(), time.process_time()
        scored = await asyncio.gather(
            *(scorer.score(Prompt("p", (), truth), [Completion()] * len(texts), texts) for truth, texts in groups)
        )
        seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
    finally:
        await scorer.close()
    return [episode.correct for group in scored for episode in group], seconds, cpu


def against_math_verify(groups: list[tuple[str, list[str]]]) -> dict[str, float]:
    verify(parse("$2$"), parse(r"\boxed{\sqrt{4}}"))
    started, theirs = time.perf_counter(), []
    for truth, texts in groups:
        reference = parse(f"${truth}$")
        theirs += [verify(reference, parse(text)) for text in texts]
    plain = time.perf_counter() - started
    verdicts, seconds, _ = asyncio.run(ours(groups))
    return {
        "samples": len(verdicts),
        "same_verdict": sum(a == b for a, b in zip(verdicts, theirs, strict=True)),
        "math_verify_per_second": round(len(verdicts) / plain),
        "olmo_rl_per_second": round(len(verdicts) / seconds),
        "speedup": round(plain / seconds, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graded", type=Path, help="real outputs too: JSON lines with `answer` and a list `response`")
    args = parser.parse_args()
    results = {"made_up": against_math_verify(made_up_groups(64, 16, 1500))}
    if args.graded:
        rows = [json.loads(line) for line in args.graded.read_text().splitlines()]
        results["real"] = against_math_verify([(r["answer"], r["response"]) for r in rows if r["answer"].isdigit()])
    for characters in (1500, 24_000):
        _, seconds, cpu = asyncio.run(ours(made_up_groups(64, 16, characters) * 16))
        results[f"16384_episodes_of_{characters}_characters"] = {
            "seconds": round(seconds, 2),
            "coordinator_cpu_seconds": round(cpu, 2),
        }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
