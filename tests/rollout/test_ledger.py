import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from olmo_rl.rollout.cursor import PromptCursor
from olmo_rl.rollout.ledger import Ledger
from olmo_rl.rollout.seeds import sample_seeds


def make(batch_size, bound, last_step=None, prompts=7):
    cursor = PromptCursor(lambda epoch: random.Random(epoch).sample(range(prompts), prompts))
    return Ledger(cursor, batch_size, bound, last_step)


def is_legal(ledger, finished):
    """The rule, spelled out with no shortcuts."""
    batch = sorted(finished)[: ledger.batch_size]
    rest = [ticket for ticket in ledger.pending.values() if ticket.id not in batch]
    return len(batch) == ledger.batch_size and all(
        sum(ticket.deadline <= ledger.version + k for ticket in rest) <= k * ledger.batch_size
        for k in range(ledger.max_staleness + 2)
    )


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.integers(1, 4), st.integers(0, 4), st.floats(0, 0.8), st.booleans(), st.integers(0, 10**6))
def test_it_progresses_and_no_group_is_lost_doubled_or_late(batch_size, bound, discard_rate, knows_end, seed):
    rng, steps = random.Random(seed), 12
    ledger = make(batch_size, bound, steps if knows_end else None)
    admitted_at, places, running, finished, trained, discarded, training = {}, [], [], set(), [], [], False
    while ledger.version < steps:
        for ticket in ledger.admit():
            admitted_at[ticket.id] = ledger.version
            places.append((ticket.epoch, ticket.prompt_index))
            running.append(ticket.id)
        assert len(ledger.pending) + training * batch_size <= (bound + 1) * batch_size
        assert ledger.ready() == (not training and is_legal(ledger, finished))
        moves = ["end"] * bool(running) + ["take"] * ledger.ready() + ["publish"] * training
        assert moves, "the ledger is stuck"
        move = rng.choice(moves)
        if move == "end":
            # Mostly the youngest, so that the old ones straggle.
            group = running.pop(-1 if rng.random() < 0.7 else rng.randrange(len(running)))
            if rng.random() < discard_rate:
                ledger.discard(group)
                discarded.append(group)
            else:
                ledger.finish(group)
                finished.add(group)
        elif move == "take":
            batch, training = [ticket.id for ticket in ledger.take()], True
            assert batch == sorted(finished)[:batch_size]
            assert all(ledger.version - admitted_at[group] <= bound for group in batch)
            finished -= set(batch)
            trained += batch
        else:
            ledger.publish()
            training = False
            if rng.random() < 0.3:
                state, ledger = json.dumps(ledger.state()), make(batch_size, bound, ledger.last_step)
                ledger.load(json.loads(state))
    assert sorted(trained + discarded + list(ledger.pending)) == list(range(ledger.admitted))
    assert len(trained) == steps * batch_size
    assert not (knows_end and ledger.pending)
    order = [(epoch, index) for epoch in range(len(places)) for index in random.Random(epoch).sample(range(7), 7)]
    assert places == order[: len(places)]


def test_a_straggler_is_overtaken_until_its_deadline():
    ledger = make(batch_size=1, bound=1)
    slow, quick = ledger.admit()
    ledger.finish(quick.id)
    assert ledger.take() == [quick]
    ledger.publish()
    (third,) = ledger.admit()
    ledger.finish(third.id)
    assert not ledger.ready()
    ledger.finish(slow.id)
    assert ledger.take() == [slow]


@pytest.mark.parametrize("retired, expected", [({1}, [0, 2, 0, 2]), ({0, 1, 2}, [None] * 4)])
def test_retired_prompts_are_passed_over(retired, expected):
    cursor = PromptCursor(lambda epoch: range(3))
    cursor.retired = retired
    assert [(place := cursor.next()) and place[1] for _ in range(4)] == expected


def test_seeds_differ_by_run_epoch_prompt_and_sample():
    seeds = [s for key in [(0, 0, "a"), (1, 0, "a"), (0, 1, "a"), (0, 0, "b")] for s in sample_seeds(*key, 8)]
    assert len(set(seeds)) == 32 and all(0 <= seed < 2**63 for seed in seeds)
    assert sample_seeds(0, 0, "a", 2) == tuple(seeds[:2])
