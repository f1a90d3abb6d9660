import json
import random
from collections import Counter

import pytest

from olmo_rl.errors import UsageError
from olmo_rl.rollout.cursor import PromptCursor
from olmo_rl.rollout.filtering import classify_group, has_signal
from olmo_rl.rollout.ledger import Ledger
from olmo_rl.rollout.prompt_samplers.cursor import SamplerCursor
from olmo_rl.types import NO_VERDICT, Prompt
from tests.groups import episode, group

PROMPTS = [Prompt(str(index), (1,)) for index in range(20)]


def backwards(epoch):
    return range(len(PROMPTS))[::-1]


def cursor_of(sampler, **settings):
    return SamplerCursor(sampler, settings, PROMPTS, backwards, seed=0)


def play(cursor, count):
    """Prompts 0 to 4 give mixed rewards, 5 to 9 are always solved, and the rest never."""
    places = []
    for _ in range(count):
        places.append(cursor.next())
        index = places[-1][1]
        scored = group(episode([1], float(index < 10), correct=index < 10), episode([1], float(5 <= index < 10)))
        cursor.note(index, scored, 0, has_signal(scored))
    return places


def through_json(state):
    return json.loads(json.dumps(state))


class Rotating:
    """It draws with replacement, and has a state of its own."""

    def __init__(self, size=7):
        self.size, self.offset = size, 0

    def __call__(self, history, rng):
        self.offset += 1 + round(history.pass_rate(3))
        return (rng.integers(3, size=self.size) + self.offset) % len(history)

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]


@pytest.mark.parametrize("sampler", ["in_order", "put_off", Rotating])
def test_a_saved_cursor_goes_on_alike_and_no_draw_repeats_an_epoch(sampler):
    whole = play(cursor_of(sampler), 120)
    assert len(set(whole)) == len(whole)
    for cut in random.Random(0).sample(range(120), 5):
        first, second = cursor_of(sampler), cursor_of(sampler)
        before = play(first, cut)
        second.load(through_json(first.state()))
        assert before + play(second, 120 - cut) == whole


def test_a_run_may_change_its_sampler_and_still_repeats_no_epoch():
    places, state = [], PromptCursor(backwards).state()
    for cursor in (PromptCursor(backwards), cursor_of(Rotating), cursor_of("in_order"), PromptCursor(backwards)):
        cursor.load(state)
        places += play(cursor, 33)
        state = through_json(cursor.state())
    assert len(set(places)) == len(places)
    assert [index for _, index in places[66:69]] == [0, 1, 2]


def test_put_off_spends_most_draws_where_rewards_differ_and_still_revisits_the_rest():
    cursor = cursor_of("put_off")
    assert sorted(index for _, index in play(cursor, 20)) == list(range(20))
    play(cursor, 100)
    draws = Counter(index for _, index in play(cursor, 1000))
    # Each round has the 5 useful prompts, and 15 x 0.05 others.
    assert sum(draws[index] for index in range(5)) == pytest.approx(1000 * 5 / 5.75, rel=0.05)
    assert len(draws) == 20


def test_the_history_has_the_last_scored_groups():
    seen = []
    cursor = cursor_of(lambda history, rng: seen.append((history.step, history.results[2])) or [2])
    unscored = episode([1], 9.0, masked=NO_VERDICT)
    for step in range(10):
        cursor.note(2, group(episode([1], 1.0, correct=True), episode([1], 0.5), unscored), step, True)
    cursor.note(2, group(unscored), 10, False)
    cursor.next(11)
    assert seen == [(11, tuple((step, 0.75, 0.5, True) for step in range(2, 10)))]


@pytest.mark.parametrize(
    "then, message",
    [
        (lambda: [], "one or more prompt indices"),
        (lambda: [0.5], "one or more prompt indices"),
        (lambda: None, "one or more prompt indices"),
        (lambda: [-1], "chose prompt -1"),
        (lambda: [20], "indices run from 0 to 19"),
        (lambda: [7], "retired"),
        (lambda: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_sampler_that_fails_loses_no_admitted_group(then, message):
    cursor = cursor_of(lambda history, rng: then() if any(history.draws) else [1, 2])
    cursor.retired.add(7)
    ledger = Ledger(cursor, 4, 0)
    assert [ticket.prompt_index for ticket in ledger.admit()] == [1, 2] and len(ledger.pending) == 2
    assert isinstance(cursor.failure, UsageError) and message in str(cursor.failure)


def test_equal_sums_of_different_parts_have_a_signal_only_where_parts_count():
    mixed = group(episode([1], 1.0, parts={"a": 1.0, "b": 0.0}), episode([1], 1.0, parts={"a": 0.0, "b": 1.0}))
    assert (classify_group(mixed, True), classify_group(mixed, True, compare_parts=True)) == ("filtered", "finished")
