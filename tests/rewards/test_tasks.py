import asyncio

import pytest

from olmo_rl.rewards.tasks import together


def test_the_first_error_keeps_its_cause_and_the_other_calls_have_ended():
    ended = []

    async def call(fails):
        if fails:
            raise ValueError("outer") from KeyError("inner")
        try:
            await asyncio.sleep(30)
        finally:
            ended.append(True)

    async def run():
        with pytest.raises(ValueError, match="outer") as caught:
            await together(call, [(False,), (True,)])
        assert isinstance(caught.value.__cause__, KeyError) and ended

    asyncio.run(run())
