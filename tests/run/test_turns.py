"""A real run with an environment of two turns keeps every guarantee."""

import functools

import pytest

from olmo_rl.store.folder import LEDGER_FILE, RunFolder
from olmo_rl.store.rollouts import SavedLedger, StepRollouts, read_groups
from olmo_rl.store.witness import read_witness_record
from tests.engines import vllm_on_cpu
from tests.jobs import Job, assert_whole, metric, same_weights, train_tiny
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


TOOL_FLAGS = ["--model=tiny-agent", "--steps=2", "--max-tokens=160", "--data_loader.max_turn_tokens=40"]
TOOL_FLAGS += ["--data_loader.tools=[tests/envs/my_tools.py:peek]", "--data_loader.tool_format=tags"]
TOOL_FLAGS += ["--data_loader.describe_tools=false"]


@pytest.mark.full
def test_killed_tools_cost_a_sharded_lora_run_nothing_but_their_calls(tmp_path):
    flags = ["--lora-rank=4", "--train_module.dp_config.name=fsdp", "--data_loader.samples_per_prompt=16"]
    train_tiny(tmp_path / "run", *TOOL_FLAGS, *flags, ranks=2).succeed()
    assert_whole(tmp_path / "run", 2)
    episodes = [episode for group in stored_groups(RunFolder(tmp_path / "run")).values() for episode in group.episodes]
    results = {message["content"] for each in episodes for message in each.transcript if message["role"] == "tool"}
    assert results == {"12345678", "Error: The tool crashed."}
    assert max(metric(tmp_path / "run", "tools/error_rate")) > 0


@pytest.mark.full
def test_tools_work_on_vllm(tmp_path):
    flags = [flag.replace("--engine", "--data_loader.engine") for flag in vllm_on_cpu.OVERRIDES]
    train_tiny(tmp_path / "run", *TOOL_FLAGS, *flags, environment=vllm_on_cpu.ENVIRONMENT).succeed(300)
    assert_whole(tmp_path / "run", 2)
    assert max(metric(tmp_path / "run", "episode/turns")) > 1


@pytest.mark.full
def test_tiny_tools_learns_what_only_its_tool_can_tell(tmp_path):
    Job(tmp_path / "run", "train", "tiny-tools").succeed(300)
    scores = metric(tmp_path / "run", "scores")
    # Looking earns 0.5. More takes a reply that follows the note.
    assert sum(scores[:5]) / 5 < 0.1 and sum(scores[-5:]) / 5 > 1, scores
