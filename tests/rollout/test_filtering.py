import asyncio
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from olmo_rl.envs.single_turn import SingleTurnEnv
from olmo_rl.rewards.config import RewardConfig
from olmo_rl.rollout.filtering import explain_drought, judge
from olmo_rl.types import NON_FINITE_LOGPROB, Group, Prompt
from tests.groups import episode, group, plan_of


def test_a_group_without_signal_is_filtered():
    equal = group(*[episode([1], float(np.float32(0.3)))] * 7)
    assert judge(equal, active_sampling=True) == "filtered"
    assert judge(equal, active_sampling=False) == "finished"
    assert judge(group(episode([1], 1), episode([1], 0)), True) == "finished"
    assert judge(group(episode([1], 1, masked="truncated"), episode([1], 0, masked="truncated")), True) == "filtered"
    assert judge(group(episode([1], 0, fault="timeout"), episode([1], 0, fault="crash")), False) == "failed"


def test_a_drought_shows_completions_and_causes():
    verdict = explain_drought([group(*[episode([1], 0, "length", text="and so\x1b[2J on")] * 2)])
    assert not verdict.solved
    assert "--max-tokens" in str(verdict) and "and so\\x1b[2J on" in str(verdict)
    assert explain_drought([group(*[episode([1], 1, correct=True)] * 2)]).solved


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
            return await SingleTurnEnv(tokenizer, scorer).rollout(prompt, None, SimpleNamespace(generate=generate))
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
