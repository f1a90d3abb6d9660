import json

import pytest

from olmo_rl.chat.renderer import PromptRenderer
from olmo_rl.chat.templates import TEMPLATES
from olmo_rl.cli.main import main
from olmo_rl.nn.hub import load_tokenizer
from olmo_rl.recipes.catalog import load_recipe
from olmo_rl.recipes.open_instruct.translate import Translation
from olmo_rl.run.codec import decode
from olmo_rl.run.config import RunConfig
from olmo_rl.run.config_file import config_data
from tests.rewards.servers import chat_reply, serving

# Prompts a step, response tokens, steps, learners, engines, template, code threshold, and whether there is a judge.
PUBLISHED = {
    "think": (64, 32768, 19531, 16, 16, None, 0.99, True),
    "instruct": (64, 8192, 2000, 8, 56, None, 0.99, True),
    "rlzero-math": (32, 16384, 3000, 16, 56, "answer_line", 0, False),
    "rlzero-code": (32, 16384, 39062, 8, 32, "code_block", 0, False),
    "rlzero-if": (32, 16384, 39062, 8, 32, "answer_line", 0, False),
    "rlzero-general": (32, 16384, 39062, 8, 32, "chatml_think", 0, True),
}
# Staleness, active sampling, mini-batches, the pass rate that retires a prompt, stop strings, and mask_truncated.
PUBLISHED_SAMPLING = {
    "think": (8, False, 1, None, [], False),
    "instruct": (8, True, 4, 0.875, ["</answer>"], False),
    "rlzero-math": (8, True, 1, 0.875, [], False),
    "rlzero-code": (4, False, 1, None, [], True),
    "rlzero-if": (4, False, 1, None, [], True),
    "rlzero-general": (4, False, 1, None, ["</answer>"], True),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_published_values(name):
    config = load_recipe(f"olmo3-7b-{name}")
    config.validate()
    loader = config.data_loader
    assert PUBLISHED[name] == (
        loader.prompts_per_step,
        loader.max_tokens,
        config.trainer.max_duration.value,
        sum(config.launch.learners),
        loader.engine.count,
        config.dataset.chat_template,
        loader.rewards.code.pass_threshold,
        loader.rewards.judge.model == "Qwen/Qwen3-32B" and config.launch.judge is not None,
    )
    assert PUBLISHED_SAMPLING[name] == (
        loader.max_staleness,
        loader.active_sampling,
        config.train_module.mini_batches,
        loader.retire_pass_rate,
        list(loader.stop_strings),
        loader.rewards.mask_truncated,
    )


@pytest.mark.parametrize(
    "name, script",
    [
        ("think", "7b_think_rl.sh"),
        ("instruct", "7b_instruct_rl.sh"),
        ("rlzero-math", "7b_rlzero_math.sh"),
        ("rlzero-code", "7b_rlzero_code.sh"),
        ("rlzero-if", "7b_rlzero_instruction_following.sh"),
        ("rlzero-general", "7b_rlzero_general.sh"),
    ],
)
def test_a_recipe_trains_as_its_script_does(shared, name, script):
    scripts = map(json.loads, (shared / "data/open_instruct_scripts.jsonl").read_text().splitlines())
    (arguments,) = [each["argv"] for each in scripts if each["script"].endswith(f"olmo3/{script}")]
    mix = ["--dataset_mixer_list", "any/rows", "1.0"]  # Instruct's script has lost its own
    theirs = decode(Translation([*arguments, *mix, "--code_max_execution_time", "1"]).data, RunConfig)
    theirs.data_loader.rewards.judge.url = theirs.train_module.scheduler = None
    theirs.data_loader.engine.vllm_args.pop("enable_prefix_caching", None)  # always on here
    ours, theirs = config_data(load_recipe(f"olmo3-7b-{name}")), config_data(theirs)
    for section in ("data_loader", "train_module"):
        assert ours[section] == theirs[section]
    for callback in ("checkpointer", "export"):
        assert ours["trainer"]["callbacks"][callback] == theirs["trainer"]["callbacks"][callback]


def test_the_thinking_template_has_a_default_system_message_and_opens_the_block():
    renderer = PromptRenderer(load_tokenizer("tiny"), TEMPLATES["chatml_think"], add_bos=False)
    question = [{"role": "user", "content": "Why?"}]
    turns = "<|im_end|>\n<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n<think>"
    assert renderer.text(question).startswith("<|im_start|>system\nYou are") and renderer.text(question).endswith(turns)
    assert (
        renderer.text([{"role": "system", "content": "Be brief."}, *question])
        == "<|im_start|>system\nBe brief." + turns
    )
    assert renderer.end_of_turn == "<|im_end|>"


def dolci_rows(verifiers, is_named):
    """As published: the question after `user: `, and lists of one element. The RL-Zero sets name no verifier."""
    truths = {
        "math": "7",
        "code": json.dumps(["assert double(2) == 4"]),
        "code_stdio": json.dumps([{"input": "2", "output": "4"}]),
        "ifeval": repr([{"instruction_id": ["punctuation:no_comma"], "kwargs": [None]}]),
        "general-quality_ref": "A short and friendly greeting is best here.",
    }
    for number in range(2):
        for verifier in verifiers:
            row = {"prompt": f"user: Task {number} of {verifier}.", "ground_truth": [truths[verifier]]}
            yield row | {"dataset": [verifier]} if is_named else row


ALL_FIVE = ["math", "code", "code_stdio", "ifeval", "general-quality_ref"]


@pytest.mark.parametrize(
    "name, verifiers",
    [
        ("instruct", ALL_FIVE),
        ("rlzero-code", ["code", "code_stdio"]),
        pytest.param("think", ALL_FIVE, marks=pytest.mark.full),
        pytest.param("rlzero-math", ["math"], marks=pytest.mark.full),
        pytest.param("rlzero-if", ["ifeval"], marks=pytest.mark.full),
        pytest.param("rlzero-general", ["general-quality_ref"], marks=pytest.mark.full),
    ],
)
def test_a_recipe_trains_a_tiny_model_on_rows_in_its_layout(tmp_path, monkeypatch, name, verifiers):
    """A random model earns little, so replies end early at random, and a length penalty tells them apart."""
    monkeypatch.chdir(tmp_path)
    rows = dolci_rows(verifiers, is_named="rlzero" not in name)
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    overrides = {
        "dataset.sources": ["rows.jsonl"],
        "data_loader": {"prompts_per_step": len(verifiers), "samples_per_prompt": 4, "max_tokens": 24},
        "data_loader.stop_strings": list("abcdefghijklmnopqrstuvwxyz"),
        "data_loader.max_staleness": 1,
        "data_loader.active_sampling": False,
        "data_loader.retire_pass_rate": None,
        "data_loader.engine": {"kind": "torch", "count": 1, "ray": False},
        "data_loader.rewards": {"overlong_tokens": 24, "workers": 1},
        "train_module.pack_tokens": 512,
        "eval.sets": {},
    }
    with serving(lambda *_: chat_reply('{"REASONING": "Fair.", "SCORE": 5}')) as judge:
        if "general-quality_ref" in verifiers:
            overrides["data_loader.rewards.judge"] = {"url": f"{judge}/v1"}
        flags = [f"--{key}={json.dumps(value)}" for key, value in overrides.items()]
        command = ["train", f"olmo3-7b-{name}", "--model=tiny-olmo3", "--steps=3", "--save-folder=run", "--threads=1"]
        assert main([*command, *flags]) == 0
    steps = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [step["step"] for step in steps] == [1, 2, 3] and all(step["optim/grad_norm"] > 0 for step in steps)
    graded = {key.removeprefix("pass_rate/") for step in steps for key in step if key.startswith("pass_rate/")}
    assert graded >= set(verifiers)
    assert main(["audit", "run"]) == 0
