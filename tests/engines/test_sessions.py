"""A later turn reuses the embedded engine's cache of the earlier ones, while the weights stay the same."""

import asyncio
import dataclasses

import pytest

from tests.engines.contract import PROMPT, ask
from tests.engines.test_embedded import passes, policy, serving  # noqa: F401
from tests.engines.waiting import asynchronous


def turn(prompt, samples=1, session="episode", **options):
    return dataclasses.replace(ask(tuple(prompt), samples, max_tokens=5, **options), session=session)


@pytest.mark.parametrize("change", [None, "weights", "session"])
@asynchronous
async def test_only_the_new_tokens_are_computed(policy, passes, change):  # noqa: F811
    async with serving(policy) as engine:
        replies = await engine.generate(turn(PROMPT, samples=2))
        if change == "weights":
            await asyncio.to_thread(engine.publish, 0, policy)
        for reply in replies:
            passes.clear()
            request = turn([*PROMPT, *reply.tokens, 7, 8, 9], session=str(reply) if change == "session" else "episode")
            policy.assert_drew(request, await engine.generate(request))
            # The reply's last token was drawn, but never read.
            assert passes[0] == (len(request.prompt) if change else 1 + 3)
            if change:
                break


@asynchronous
async def test_kept_turns_give_way_when_the_cache_is_full(policy):  # noqa: F811
    async with serving(policy, cache_tokens=256) as engine:
        for number in range(12):
            request = turn([100 + number, *PROMPT], samples=2, session=str(number))
            policy.assert_drew(request, await engine.generate(request))
        assert (await engine.cache_use()).preemptions == 0
