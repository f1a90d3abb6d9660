"""A real run with an environment of two turns keeps every guarantee."""

import functools

from olmo_rl.store.folder import LEDGER_FILE, RunFolder
from olmo_rl.store.rollouts import SavedLedger, StepRollouts, read_groups
from olmo_rl.store.witness import read_witness_record
from tests.jobs import Job, assert_whole, same_weights, train_tiny
from tests.run.test_resume import count_tokens_at_close, stored_groups

FLAGS = ["--steps=3", "--max-tokens=80", "--data_loader.max_turn_tokens=12", "--data_loader.samples_per_prompt=4"]
FLAGS += ["--data_loader.env=tests.envs.mine:TwoTurns", "--data_loader.engine.max_sequences=6"]
FLAGS += ["--eval.sets.digits={path: 'olmo_rl.recipes.tasks:digit_requests', count: 2}", "--eval.verifier=digits"]


def test_it_resumes_between_turns_audits_clean_and_replays_to_the_same_bits(tmp_path):
    folder, count = RunFolder(tmp_path / "run"), tmp_path / "count"
    prepare = functools.partial(count_tokens_at_close, count)
    job = train_tiny(folder.path, *FLAGS, "--eval.sets={}", prepare=prepare, environment={"SIGNAL_AT_STEP": "9"})
    assert job.wait() == [143], job.output()
    before = stored_groups(folder)
    assert sum(len(e.completion.tokens) for g in before.values() for e in g.episodes) == int(count.read_text())
    saved = read_groups(folder.checkpoint(folder.checkpoint_steps()[-1]) / LEDGER_FILE, SavedLedger)
    running = [episode for group in saved.running for episode in group.episodes]
    assert any(len(episode.turns) == 1 for episode in running)
    assert any(episode.completion.finish and not episode.turns for episode in running)

    train_tiny(folder.path, *FLAGS).succeed()
    assert_whole(folder.path, 3)
    assert (folder.evaluation(3, "digits") / "summary.json").read_text().count('"mean_turns": 2.0') == 1
    after = stored_groups(folder)
    for group in before.values():
        for old, new in zip(group.episodes, after[group.id].episodes, strict=True):
            assert new.completion.tokens[: len(old.completion.tokens)] == old.completion.tokens
            assert new.completion.logprobs[: len(old.completion.tokens)] == old.completion.logprobs
            assert new.turns[: len(old.turns)] == old.turns and len(new.turns) == 2 and new.parts["env"] >= 30

    # The loss covers what was sampled, and none of what the environment added.
    groups = read_groups(folder.rollouts(1), StepRollouts).trained
    episodes = {group.sample_id(index): episode for group in groups for index, episode in enumerate(group.episodes)}
    visits = read_witness_record(folder.witness(1)).visits
    assert visits and all(episodes[visit.sample].turns[0].added for visit in visits)
    assert all(visit.tokens == len(episodes[visit.sample].completion.tokens) for visit in visits)

    Job(tmp_path / "replay", "replay", folder.path).succeed()
    assert same_weights(folder.path, tmp_path / "replay")
