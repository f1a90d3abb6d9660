"""The public service in a loop of the user's own, with real engines and verifiers."""

import asyncio

import pytest

import olmo_rl as rl
from olmo_rl.rewards.scorer import Scorer
from olmo_rl.store.rollouts import SavedLedger, read_groups

MODEL = rl.ModelConfig("tiny")


@pytest.fixture(scope="module")
def dataset():
    return rl.load_recipe("tiny").dataset.build(rl.load_tokenizer("tiny"))


@pytest.fixture(scope="module")
def learner():
    return rl.LearnerConfig().build(MODEL)


def config_with(verifier, **settings):
    rewards = rl.RewardConfig(verifiers={"digits": f"{verifier}:score"}, workers=1)
    settings = {"max_tokens": 8, "max_staleness": 3} | settings
    return rl.RolloutConfig(prompts_per_step=1, samples_per_prompt=2, rewards=rewards, **settings)


def test_a_loop_resumes_and_pending_groups_get_the_reward_that_holds_then(tmp_path, dataset, learner, caplog):
    verifier, ledger = tmp_path / "mine.py", tmp_path / "ledger.parquet"
    verifier.write_text("import zlib\ndef score(completion, truth): return zlib.crc32(completion.encode()) / 2**32")
    with rl.RolloutService(config_with(verifier), dataset, MODEL) as service:
        with pytest.raises(rl.UsageError, match="Call publish"):
            service.next_batch()
        service.publish(learner.weights())
        first = service.next_batch()
        with pytest.raises(rl.UsageError, match="between steps"):
            service.snapshot(ledger)
        service.borrow(lambda _: until(lambda: service.coordinator.ledger.finished == 3))
        service.publish(learner.weights())
        service.pause()
        service.snapshot(ledger)
        assert service.version == 1 and service.metrics["batch/retired_prompts"] == 0
    pending = read_groups(ledger, SavedLedger).finished
    assert len(pending) == 3 and first.trained[0].id not in [group.id for group in pending]

    def resumed_group(**settings):
        with rl.RolloutService(config_with(verifier, **settings), dataset, MODEL, resume_from=ledger) as service:
            service.publish(learner.weights())
            batch = service.next_batch()
        assert batch.step == 2
        return batch.trained[0]

    assert resumed_group(max_tokens=9) in pending and "scored again" not in caplog.text
    verifier.write_text(verifier.read_text() + " + 100")
    rescored = resumed_group()
    assert "the 3 groups that were waiting to be trained on are scored again" in caplog.text
    assert all(episode.reward >= 100 for episode in rescored.episodes)
    with pytest.raises(rl.UsageError, match=r"max_tokens \(8, now 7\)"):
        resumed_group(max_tokens=7)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def test_a_start_that_never_ends_is_an_error(dataset, monkeypatch):
    monkeypatch.setattr(Scorer, "start", lambda self: asyncio.Event().wait())
    config = rl.load_recipe("tiny").data_loader.replace(idle_seconds=3)
    with pytest.raises(rl.RunError, match="for 3 s while starting.*idle_seconds"):
        rl.RolloutService(config, dataset, MODEL).__enter__()


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"max_staleness": 10**9}, "max_staleness must be at most 1,024"),
        ({"prompts_per_step": 10**7}, "prompts_per_step must be at most"),
        ({"samples_per_prompt": 10**9}, "samples_per_prompt must be at most"),
        ({"max_tokens": 10**12}, "max_tokens must be at most"),
        ({"prompts_per_step": 1000, "samples_per_prompt": 1000}, "2,000,000 episodes under way"),
    ],
)
def test_absurd_sizes_are_refused(settings, message):
    with pytest.raises(rl.UsageError, match=message):
        rl.RolloutConfig(**settings).validate()
