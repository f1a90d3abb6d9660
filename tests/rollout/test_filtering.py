import asyncio
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from olmo_rl.engines.protocol import Sampling
from olmo_rl.rewards.config import RewardConfig
from olmo_rl.rollout.filtering import classify_group, explain_useless_groups, pass_rate
from olmo_rl.rollout.group import GroupRollout
from olmo_rl.types import NO_VERDICT, NON_FINITE_LOGPROB, Group, Prompt
from tests.groups import episode, group, plan_of
from tests.rollout.workers import make_workers


def test_a_group_without_signal_is_filtered():
    equal = group(*[episode([1], float(np.float32(0.3)))] * 7)
    assert classify_group(equal, active_sampling=True) == "filtered"
    assert classify_group(equal, active_sampling=False) == "finished"
    assert classify_group(group(episode([1], 1), episode([1], 0)), True) == "finished"
    assert (
        classify_group(group(episode([1], 1, masked="truncated"), episode([1], 0, masked="truncated")), True)
        == "filtered"
    )
    assert classify_group(group(episode([1], 0, fault="timeout"), episode([1], 0, fault="crash")), False) == "failed"


def test_an_episode_with_no_reward_is_no_signal_and_no_miss():
    unscored, right = episode([1], 0, fault="error", masked=NO_VERDICT), episode([1], 1, correct=True)
    assert classify_group(group(right, right, unscored), True) == "filtered"
    assert classify_group(group(right, episode([1], 0), unscored), True) == "finished"
    assert classify_group(group(*[episode([], 0, masked=NO_VERDICT)] * 2), False) == "failed"
    assert pass_rate(group(right, unscored)) == 1
    assert explain_useless_groups([group(right, right, unscored)]).solved
    assert not explain_useless_groups([group(right, unscored, unscored)]).solved


def test_useless_groups_are_explained_by_completions_and_causes():
    verdict = explain_useless_groups([group(*[episode([1], 0, "length", text="and so\x1b[2J on")] * 2)])
    assert not verdict.solved
    assert "--max-tokens" in str(verdict) and "and so\\x1b[2J on" in str(verdict)
    assert explain_useless_groups([group(*[episode([1], 1, correct=True)] * 2)]).solved


def test_sampled_ids_are_kept_and_a_nan_logprob_costs_one_sample():
    vocabulary = Tokenizer(models.BPE({"x": 0, "y": 1, "z": 2, "a": 3, "b": 4, "ab": 5}, [("a", "b")]))
    vocabulary.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=vocabulary)
    assert tokenizer.encode("ab") == [5]
    prompt = Prompt("row", (0, 1), "ab", ("exact",))

    async def generate(request):
        samples = [([3, 4], [-0.5, -0.25]), ([4], [-1.0]), ([3, 3], [-1.0, float("nan")])]
        return tuple(episode(tokens, 0, logprobs=logprobs).completion for tokens, logprobs in samples)

    async def roll_out():
        scorer = RewardConfig().build(max_tokens=4)
        await scorer.start()
        try:
            workers = make_workers(SimpleNamespace(generate=generate), scorer, tokenizer, "{{ messages }}")
            return await GroupRollout(workers, "group", prompt, (1, 2, 3), Sampling(4)).run()
        finally:
            await scorer.close()

    episodes = asyncio.run(roll_out())
    assert [(e.text, e.reward) for e in episodes] == [("ab", 1), ("b", 0), ("aa", 0)]
    plan = plan_of([Group(0, 0, prompt, episodes)])
    (sequences,) = plan.updates
    assert plan.skipped == {"0.2": NON_FINITE_LOGPROB}
    assert sequences[0].tokens[2:].tolist() == [3, 4]
    assert sequences[0].logprobs.tolist() == [-0.5, -0.25]
    assert all(np.isfinite(sequence.logprobs).all() for sequence in sequences)
