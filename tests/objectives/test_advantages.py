import math

import numpy as np
import pytest

from olmo_rl.errors import UsageError
from olmo_rl.objectives.advantages import AdvantageEstimator
from olmo_rl.types import NO_VERDICT
from tests.groups import episode, group


def advantages(choice, *rewards_by_group, **settings):
    groups = [group(*(episode([1, 2], r) for r in rewards), id=id) for id, rewards in enumerate(rewards_by_group)]
    return np.concatenate(list(AdvantageEstimator(choice, settings)(groups).values())).tolist()


@pytest.mark.parametrize("choice", ["centered", "standard", "maxrl", "batch"])
@pytest.mark.parametrize("reward", [0.3, float(np.float32(0.3)), 0.0])
def test_equal_rewards_have_exactly_no_advantage(choice, reward):
    assert advantages(choice, [reward] * 7) == [0.0] * 7


def test_by_hand():
    assert advantages("centered", [1.0, 0.0, 0.0, 0.0]) == [0.75, -0.25, -0.25, -0.25]
    assert advantages("standard", [1.0, 0.0, 0.0, 0.0]) == pytest.approx([3**0.5] + [-(3**-0.5)] * 3)
    assert advantages("maxrl", [1.0, 0.0, 0.0, 0.0], [1.0, 0.0]) == [3, -1, -1, -1, 1, -1]
    assert advantages("batch", [4.0], [0.0], [0.0], [0.0]) == pytest.approx([3**0.5] + [-(3**-0.5)] * 3)


def test_gdpo_gives_a_small_part_the_weight_of_a_large_one():
    def scored(math, form):
        parts = {"math": math, "form": form, "form/length": 100 * math}
        return episode([1], math + form, verifier_reward=math + form, parts=parts)

    # The standardized parts add up to (2, 0, 0, -2) and (1, -1), whose standard deviation is the root of 10/6.
    groups = [
        group(scored(1, 0.1), scored(1, 0), scored(0, 0.1), scored(0, 0)),
        group(scored(0, 0.1), scored(0, 0), id=1),
    ]
    found = np.concatenate(list(AdvantageEstimator("gdpo")(groups).values()))
    assert found == pytest.approx(np.array([2, 0, 0, -2, 1, -1]) / math.sqrt(10 / 6), abs=1e-5)
    weighted = AdvantageEstimator("gdpo", {"weights": {"math": 3, "form": 1}})(groups[:1])
    assert np.concatenate(list(weighted.values())) == pytest.approx(np.array([4, 2, -2, -4]) / math.sqrt(10))
    with pytest.raises(UsageError, match="Did you mean 'math'"):
        AdvantageEstimator("gdpo", {"weights": {"maths": 1}})(groups)


def test_gdpo_counts_an_environments_reward_once():
    def scored(math, env):
        return episode([1], math + env, verifier_reward=math, parts={"math": math, "env": env})

    groups = [group(scored(1, 1), scored(1, 0), scored(0, 1), scored(0, 0))]
    found = np.concatenate(list(AdvantageEstimator("gdpo")(groups).values()))
    assert found == pytest.approx(np.array([2, 0, 0, -2]) / math.sqrt(2), abs=1e-5)
    without = np.concatenate(list(AdvantageEstimator("gdpo", {"weights": {"math": 1}})(groups).values()))
    assert without == pytest.approx([1, 1, -1, -1])


def test_a_users_function_sees_only_the_episodes_that_have_a_reward():
    def by_place(groups, scale):
        return [[[scale * e.reward] * len(e.completion.tokens) for e in group.episodes] for group in groups]

    unscored = episode([1], 5.0, masked=NO_VERDICT)
    groups = [group(unscored), group(episode([1, 2], 1.0), unscored, episode([3], 2.0), id=1)]
    found = AdvantageEstimator(by_place, {"scale": 2})(groups)
    assert {sample: values.tolist() for sample, values in found.items()} == {"1.0": [2, 2], "1.2": [4]}


class Forgetful:
    def __call__(self, rewards):
        return rewards

    def state_dict(self):
        return {"seen": {1, 2}}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    "choice, message",
    [
        ("centred", "Did you mean 'centered'"),
        ("maxrl", "rewards of 0 or more"),
        (lambda rewards: 1.0, "must return a list"),
        (lambda rewards: [1.0], "returned 1 entries for the 2 rewards of group 0"),
        (lambda rewards: [[1, 2, 3], 0], "or a list of 2"),
        (lambda rewards: [math.nan, 0], "sample 0.0 an advantage that is no finite number"),
        (lambda rewards: [None, 0], "no finite number"),
        (lambda rewards: 1 / 0, "raised ZeroDivisionError"),
        (lambda rewards, scale: rewards, "missing a required argument: 'scale'"),
        (Forgetful, "state_dict that is not JSON"),
    ],
)
def test_a_mistake_is_named(choice, message):
    with pytest.raises(UsageError, match=message):
        advantages(choice, [1.0, -1.0])
