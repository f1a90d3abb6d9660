"""What a user's `Env` can do, and what its faults cost."""

import runpy

import pytest

from olmo_rl import PromptDatasetConfig, RolloutConfig, RunError, UsageError, load_tokenizer
from olmo_rl.envs import user_code
from olmo_rl.types import NO_VERDICT
from tests.conftest import ROOT
from tests.rollout.scripted import roll_out

MINE = "tests.envs.mine"


def test_turns_share_a_first_request_and_only_the_last_reply_is_graded():
    rollout = roll_out(["yes", "no"], ["a", "yes"], env=f"{MINE}:TwoTurns", columns={"answer": 8})
    first, second = rollout.result
    assert [len(request.seeds) for request in rollout.engine.requests] == [2, 1, 1]
    assert (first.text, first.correct, first.reward, first.parts) == ("no", False, 31, {"env": 31})
    assert (second.text, second.correct, second.reward) == ("yes", True, 132)

    (sequence,) = first.sequences(rollout.prompt.tokens)
    tokenizer, code = load_tokenizer("tiny"), rollout.prompt.messages[-1]["content"]
    assert tokenizer.decode(sequence.tokens) == (
        f"<|im_start|>user\nGo.<|im_end|><|im_start|>user\n{code}<|im_end|><|im_start|>assistant\nyes<|im_end|>"
        "<|im_start|>user\n8 more<|im_end|><|im_end|><|im_start|>assistant\nno<|im_end|>"
    )
    # The environment wrote one of those six as text.
    assert sequence.tokens.count(tokenizer.eos_token_id) == 5
    assert [tokenizer.decode(sequence.tokens[a:b]) for a, b in sequence.spans] == ["yes<|im_end|>", "no<|im_end|>"]


def test_a_fault_costs_its_own_episode_and_every_environment_is_closed(tmp_path, caplog):
    scripts = [["again", action] for action in ("raise", "exit", "hang", "tuple", "nan", "fine")]
    settings = {"env": f"{MINE}:Scripted", "call_seconds": 2, "verifiers": ("passthrough",)}
    *failed, fine = roll_out(*scripts, columns={"log": str(tmp_path / "log")}, **settings).result
    assert (fine.masked, fine.reward, fine.correct) == (None, 1.25, True)
    causes = ["ZeroDivisionError", "SystemExit", "within 2 s", "must return an olmo_rl.EnvStep", "finite number"]
    for episode, cause in zip(failed, causes, strict=True):
        assert episode.masked == NO_VERDICT and cause in episode.transcript[-1]["content"]
    assert "1 / 0" in caplog.text
    # That of the one that hangs is called from another thread.
    assert (tmp_path / "log").read_text() == "closed\n" * 6


def test_a_cancellation_inside_an_environment_costs_its_own_episode():
    cancelled, fine = roll_out(["cancel"], ["fine"], env=f"{MINE}:Cancelling", verifiers=("passthrough",)).result
    assert cancelled.masked == NO_VERDICT and "CancelledError" in cancelled.transcript[-1]["content"]
    assert (fine.masked, fine.reward) == (None, 1.0)


def test_a_coroutine_that_blocks_does_not_hold_up_later_episodes(monkeypatch):
    monkeypatch.setattr(user_code, "_ANSWER_SECONDS", 0.2)
    shared = user_code.SharedLoop()
    monkeypatch.setattr("olmo_rl.envs.environments.SharedLoop", lambda: shared)
    monkeypatch.setattr(shared, "close", lambda: None)
    assert roll_out(["block"], env=f"{MINE}:Blocking", call_seconds=0.5).result[0].masked == NO_VERDICT
    assert roll_out(["fine"], env=f"{MINE}:Blocking", call_seconds=10).result[0].reward == 1


def test_turns_and_tokens_are_limited_and_a_long_message_leaves_room_to_answer():
    settings = {"env": f"{MINE}:Scripted"}
    (episode,) = roll_out(["again"] * 9, max_turns=3, **settings).result
    assert len(episode.turns) == 3 and episode.reward == 0.75 and not episode.completion.truncated

    rollout = roll_out(["long", "yes"], ["again"] * 9, max_tokens=100, **settings)
    answered, ran_out = rollout.result
    shown = answered.transcript[1]["content"]
    assert answered.correct and shown.startswith("start") and shown.endswith(" end") and len(shown) <= 47
    assert ran_out.completion.truncated
    assert len(ran_out.sequences(rollout.prompt.tokens)[0].tokens) <= len(rollout.prompt.tokens) + 100

    (episode,) = roll_out(["again and more", "yes"], max_turn_tokens=5, **settings).result
    assert [turn.sampled for turn in episode.turns] == [5, 4] and episode.correct


def test_a_row_picks_its_environment():
    env = {"two": f"{MINE}:TwoTurns", "scripted": f"{MINE}:Scripted"}
    assert roll_out(["a"], env=env, columns={"env": "scripted"}).result[0].reward == 1
    assert roll_out(["a"], env=env, columns={"env": None}).result[0].turns == ()


def test_the_example_game_passes_its_checks_and_can_be_won():
    recipe = runpy.run_path(str(ROOT / "scripts" / "examples" / "guess_number.py"))["recipe"]()
    recipe.data_loader.check(recipe.dataset.build(load_tokenizer("tiny")))
    settings = {"env": recipe.data_loader.env, "columns": {"answer": 5}, "verifiers": ("passthrough",)}
    (episode,) = roll_out(["8", "4", "5"], **settings).result
    assert [message["content"] for message in episode.transcript] == ["8", "Lower.", "4", "Higher.", "5"]
    assert episode.correct and episode.reward == 1


def test_a_group_must_face_one_task():
    with pytest.raises(RunError, match="different messages.*parameter `seed`"):
        roll_out(["a"], ["b"], env=f"{MINE}:Unseeded")


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"env": "TwoTurns"}, "as file.py:Name"),
        ({"env": f"{MINE}:TwoTurn"}, "Did you mean 'TwoTurns'"),
        ({"env": f"{MINE}:os"}, "must name a class"),
        ({"env": f"{MINE}:HalfSaved"}, "only one of save and restore"),
        ({"env": f"{MINE}:TwoTurns"}, r"rows.csv.*TwoTurns.__init__.*'answer'"),
        ({"env": {"guess": f"{MINE}:Scripted"}}, "rows.csv.*has no 'gess'. Did you mean 'guess'"),
        ({"tools": ["calc"]}, "takes 'python', file.py:name or module:name"),
        ({"tools": ["python"], "max_turns": 1}, "no tool would ever run"),
        ({"tools": ["tests.envs.my_tools:add", "tests.envs.my_tools:add"]}, "have one name"),
        ({"tools": ["tests.envs.my_tools:positional"]}, "'numbers' cannot be passed by name"),
        ({"tools": ["tests.envs.my_tools:untypable"]}, "signature that JSON cannot express"),
        ({"tools": ["tests.envs.my_tools:add"]}, "rows.csv.*has no 'ad'. Did you mean 'add'"),
        ({"max_turns": 0}, "at least 1"),
    ],
)
def test_mistakes_are_refused_before_any_model_loads(tmp_path, settings, message):
    (tmp_path / "rows.csv").write_text("question,ground_truth,env,tools\nWhat?,1,gess,ad\n")
    dataset = PromptDatasetConfig([str(tmp_path / "rows.csv")]).build(load_tokenizer("tiny"))
    with pytest.raises(UsageError, match=message):
        RolloutConfig(**settings).check(dataset)
