"""What a step's plan trains on, and with what weight."""

import pytest

from olmo_rl.distributed.control import ControlGroup
from olmo_rl.errors import UsageError
from olmo_rl.nn.packing import Packing
from olmo_rl.store.rollouts import StepRollouts
from olmo_rl.train.batch_metrics import batch_metrics
from olmo_rl.train.policy_shares import ShareDealer
from olmo_rl.types import NO_VERDICT, Group, Prompt, Turn
from tests.groups import episode, group, plan_of

GROUPS = [
    group(episode([7, 8, 2], 1.0), episode([9], 0.0), id=0),
    group(episode([4, 4], 0.0), episode([3, 1, 3], 2.0), id=1, prompt=[8]),
    group(episode([1, 1], 1.0), episode([2], 1.0), id=2),
]


def share_of(plan):
    (sequences,) = plan.updates
    return ShareDealer(ControlGroup(), Packing(64), dp_rank=0, model_width=64).deal(sequences)


def losses_of_ones(plan):
    return [inputs["weights"].sum() for inputs in share_of(plan).inputs]


def test_masked_completions_leave_the_denominator():
    plan = plan_of([group(episode([1, 2], 1.0), episode([1] * 6, 0.0, "length", masked="truncated"))])
    assert losses_of_ones(plan) == [1.0]
    assert plan.skipped == {"0.1": "truncated"}


def test_the_loss_covers_exactly_the_completion_even_when_the_prompt_has_its_eos():
    share = share_of(plan_of(GROUPS[:1]))
    assert share.sequences[0].tolist() == [5, 2, 6, 7, 8]
    assert (share.targets[0], share.inputs[0]["target_tokens"].tolist()) == (2, [7, 8, 2])


def test_zero_advantages_need_no_pass_but_stay_in_the_denominator():
    plan = plan_of(GROUPS)
    assert plan.skipped == {"2.0": "zero advantage", "2.1": "zero advantage"}
    assert sum(losses_of_ones(plan)) == pytest.approx(9 / 12)
    assert losses_of_ones(plan_of(GROUPS, average="sequence")) == pytest.approx([1 / 6] * 4)


def test_a_constant_denominator_is_episodes_times_the_limit_unless_it_is_given():
    assert losses_of_ones(plan_of(GROUPS, max_tokens=10, average="constant")) == pytest.approx(
        [3 / 60, 1 / 60, 2 / 60, 3 / 60]
    )
    assert sum(losses_of_ones(plan_of(GROUPS, average="constant", denominator=100))) == pytest.approx(0.09)
    with pytest.raises(UsageError, match="loss.denominator"):
        plan_of(GROUPS, average="constant")


def test_an_episode_with_no_reward_has_no_loss_and_no_part_in_the_mean():
    episodes = [episode([1], 1.0), episode([2] * 9, 0.0, masked=NO_VERDICT), episode([3], 0.0), episode([4], 0.0)]
    plan = plan_of([group(*episodes)])
    share = share_of(plan)
    assert plan.skipped == {"0.1": NO_VERDICT} and share.ids == ["0.0", "0.2", "0.3"]
    assert [inputs["advantages"][0] for inputs in share.inputs] == pytest.approx([2 / 3, -1 / 3, -1 / 3])
    assert losses_of_ones(plan) == pytest.approx([1 / 3] * 3)


def test_the_environments_tokens_are_read_but_are_no_targets_and_in_no_denominator():
    turns = (Turn(2, (90, 91)), Turn(1, (92,), kept=3), Turn(2, (93,)))
    rewritten = episode([10, 11, 12, 13, 14], 1.0, logprobs=[-1.0, -2.0, -3.0, -4.0, -5.0], turns=turns)
    plan = plan_of([group(rewritten, episode([20], 0.0))], lambda rewards: [[1, 2, 3, 4, 5], -1])
    share = share_of(plan)
    assert share.ids == ["0.0", "0.0", "0.1"]
    assert [tokens.tolist() for tokens in share.sequences[:2]] == [[5, 2, 6, 10, 11, 90, 91], [5, 2, 6, 92, 13]]
    assert (share.targets[0].tolist(), share.targets[1]) == ([2, 3, 6], 3)
    for name, expected in [
        ("target_tokens", [[10, 11, 12], [13, 14], [20]]),
        ("logprobs", [[-1, -2, -3], [-4, -5], [-1]]),
        ("advantages", [[1, 2, 3], [4, 5], [-1]]),
    ]:
        assert [inputs[name].tolist() for inputs in share.inputs] == expected
    assert losses_of_ones(plan) == pytest.approx([3 / 6, 2 / 6, 1 / 6])


def test_rewards_are_logged_by_source_verifier_and_part_without_the_unscored():
    def scored(reward, **parts):
        return episode([1], reward, correct=reward == 1, parts={k.replace("_", "/"): v for k, v in parts.items()})

    sums = (scored(1.0, math=1.0), scored(0.0, math=0.0), episode([1], 9.0, masked=NO_VERDICT, fault="error"))
    poems = (scored(0.5, mine=0.5, mine_rhyme=0.25), scored(1.0, mine=1.0, mine_rhyme=0.75))
    groups = (
        Group(0, 0, Prompt("a", (1,), source="sums"), sums),
        Group(1, 0, Prompt("b", (1,), source="poems"), poems),
    )
    metrics = batch_metrics(StepRollouts(1, groups, (), (), 2, (), 1.0, 0))
    assert (
        metrics.items()
        >= {
            "scores": 0.625,
            "objective/verifiable_correct_rate": 0.5,
            "objective/sums_reward": 0.5,
            "objective/poems_reward": 0.75,
            "objective/poems_correct_rate": 0.5,
            "reward/math": 0.5,
            "reward/mine": 0.75,
            "reward/mine/rhyme": 0.5,
            "pass_rate/mine": 0.5,
            "batch/unscored_episodes": 1,
            "batch/episodes": 5,
        }.items()
    )
