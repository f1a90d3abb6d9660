import asyncio

import pytest
import torch

from olmo_rl.errors import UsageError
from olmo_rl.learner.sampler import Sampler
from olmo_rl.nn.config import LoraConfig
from olmo_rl.types import Datum
from tests.learner.helpers import assert_close, make_learner, train

PROMPTS = [[1, 2, 3], [4, 5], [6]]


def check_on_policy(learner, sampler):
    groups = sampler.sample(PROMPTS, max_tokens=6, samples=2, temperature=0.7)
    for prompt, group in zip(PROMPTS, groups, strict=True):
        assert len({completion.tokens for completion in group}) == 2
        for completion in group:
            tokens = [*prompt, *completion.tokens]
            [logprobs] = learner.forward([Datum(tokens[:-1], {"target_tokens": tokens[1:]})], temperature=0.7)
            assert_close(logprobs[len(prompt) - 1 :], torch.tensor(completion.logprobs), 1e-4)
    return groups


@pytest.mark.parametrize("lora", [None, LoraConfig(4)])
def test_samples_come_from_the_current_weights(lora):
    learner = make_learner(lora=lora)
    sampler = Sampler(learner)
    first = check_on_policy(learner, sampler)
    assert check_on_policy(learner, sampler) != first
    assert check_on_policy(learner, Sampler(learner)) == first
    check_on_policy(train(learner), sampler)
    sampler.close()


def test_it_works_inside_an_event_loop_and_after_a_refusal():
    sampler = Sampler(make_learner())
    for prompts in (["text"], [[]], [[1], [9999]]):
        with pytest.raises(UsageError):
            sampler.sample(prompts, max_tokens=2)

    async def notebook_cell():
        return sampler.sample([[1]], max_tokens=2, stop_tokens=[])

    assert len(asyncio.run(notebook_cell())[0][0].tokens) == 2
