"""A simulation: seconds a step when the real ledger forms batches, and when groups go in strict admission order.

A step is 8 groups of 16 samples with log-normal lengths, half of the groups are filtered, and the bound is 4.
"""

import argparse
import heapq
import json
import random
from statistics import median

from olmo_rl.rollout.cursor import PromptCursor
from olmo_rl.rollout.ledger import Ledger

GROUPS, SAMPLES, BOUND, MAX_TOKENS = 8, 16, 4, 16_384
DECODED_A_SECOND, TRAINED_A_SECOND, FILTERED = 50, 40_000, 0.5


def simulate(strict: bool, seed: int, steps: int) -> tuple[float, int]:
    """Seconds a step, and the groups that were dropped or trained on late."""
    rng, ledger = random.Random(seed), Ledger(PromptCursor(lambda epoch: range(1000)), GROUPS, BOUND)
    events: list[tuple[float, int]] = []  # A group's end, or with id -1 a step's.
    tokens: dict[int, float] = {}
    useless: set[int] = set()
    finished: set[int] = set()
    now, late, settled = 0.0, 0, 0
    while ledger.version < steps:
        for ticket in ledger.admit():
            typical = 2000 * rng.lognormvariate(0, 0.6)
            lengths = [min(MAX_TOKENS, typical * rng.lognormvariate(0, 0.5)) for _ in range(SAMPLES)]
            tokens[ticket.id] = sum(lengths)
            useless |= {ticket.id} if rng.random() < FILTERED else set()
            heapq.heappush(events, (now + max(lengths) / DECODED_A_SECOND, ticket.id))
        if ledger.ready() and (not strict or finished.issuperset(list(ledger.pending)[:GROUPS])):
            batch = ledger.take()
            late += sum(ticket.deadline < ledger.version for ticket in batch)
            settled += len(batch)
            heapq.heappush(events, (now + sum(tokens[ticket.id] for ticket in batch) / TRAINED_A_SECOND, -1))
        now, group = heapq.heappop(events)
        if group == -1:
            ledger.publish()
        elif group in useless:
            ledger.discard(group)
            settled += 1
        else:
            ledger.finish(group)
            finished.add(group)
    return now / steps, late + ledger.admitted - settled - len(ledger.pending)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    ours, strict = ([simulate(rule, seed, args.steps) for seed in range(args.repeats)] for rule in (False, True))
    ratios = [theirs / own for (own, _), (theirs, _) in zip(ours, strict, strict=True)]
    result = {
        "ours_seconds": [seconds for seconds, _ in ours],
        "peer_seconds": [seconds for seconds, _ in strict],
        "speedup": {"median": median(ratios), "min": min(ratios), "max": max(ratios)},
        "dropped": sum(dropped for _, dropped in ours),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
