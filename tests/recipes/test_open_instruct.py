import json
import shlex
from pathlib import Path

import pytest

from olmo_rl.cli.main import main
from olmo_rl.errors import UsageError
from olmo_rl.launch.checks import offline_checks
from olmo_rl.nn.hub import load_tokenizer
from olmo_rl.recipes.catalog import load_recipe
from olmo_rl.recipes.open_instruct.flags import OTHER_NAMES
from olmo_rl.recipes.open_instruct.parse import DEFAULTS, REASONS
from olmo_rl.recipes.open_instruct.translate import Translation
from olmo_rl.run.codec import decode
from olmo_rl.run.config import RunConfig
from olmo_rl.run.config_file import config_data, read_config

QWEN = """
--model_name_or_path Qwen/Qwen3-4B-Base --chat_template qwen_instruct_user_boxed_math --seed 1 --exp_name qwen
--dataset_mixer_list hamishivi/DAPO-Math-17k-Processed_filtered 1.0 --dataset_mixer_list_splits train
--dataset_mixer_eval_list allenai/aime_2025_openinstruct 1.0 allenai/brumo_2025_openinstruct 1.0
--dataset_mixer_eval_list_splits train --local_eval_every 100 --eval_pass_at_k 32 --eval_top_p 0.95 --eval_on_step_0
--max_prompt_token_length 2048 --response_length 8192 --pack_length 10240 --per_device_train_batch_size 1
--num_unique_prompts_rollout 8 --num_samples_per_prompt_rollout 16 --total_episodes 128000 --num_mini_batches 1
--learning_rate 1e-6 --lr_scheduler_type constant --beta 0.0 --load_ref_policy False --clip_higher 0.272
--async_steps 4 --active_sampling --inflight_updates --advantage_normalization_type centered --temperature 1.0
--apply_verifiable_reward true --non_stop_penalty False --mask_truncated_completions False --vllm_top_p 1.0
--num_learners_per_node 4 --vllm_num_engines 4 --vllm_tensor_parallel_size 1 --fsdp_shard_degree 4
--fsdp_num_replicas 1 --activation_memory_budget 0.5 --gradient_checkpointing --run_name qwen_1
--save_freq 100 --checkpoint_state_freq 100 --keep_last_n_checkpoints -1 --send_slack_alerts --push_to_hub false
"""


@pytest.fixture
def convert(capsys, tmp_path, monkeypatch):
    """The config as `train --dry-run` reads it, as a look-up by dotted key; and the messages."""
    monkeypatch.chdir(tmp_path)

    def run(flags, status=0):
        code = main(["convert", "--", *shlex.split(flags)])
        out, err = capsys.readouterr()
        assert code == status, err
        if status:
            assert not out
            return err
        (tmp_path / "run.yaml").write_text(out)
        assert main(["train", "run.yaml", "--dry-run"]) == 0
        config = json.loads(capsys.readouterr().out)

        def at(key):
            value = config
            for name in key.split("."):
                value = value[int(name) if isinstance(value, list) else name]
            return value

        return at, err

    return run


def test_the_qwen_script_becomes_the_recipe(convert, tmp_path):
    at, messages = convert(QWEN)
    ours, theirs = config_data(load_recipe("qwen3-4b-dapo-math")), config_data(read_config(tmp_path / "run.yaml"))
    assert theirs["train_module"].pop("scheduler")["type"] == "constant" and not ours["train_module"].pop("scheduler")
    for section in ("model", "data_loader", "train_module"):
        assert theirs[section] == ours[section]
    assert theirs["eval"] | {"sets": 0} == ours["eval"] | {"sets": 0}
    assert [source["path"] for source in at("eval.sets").values()] == [s["path"] for s in ours["eval"]["sets"].values()]
    for name in ("checkpointer", "export"):
        assert theirs["trainer"]["callbacks"][name] == ours["trainer"]["callbacks"][name]
    assert (at("trainer.max_duration.value"), at("launch.learners")) == (1000, [4])
    assert "becomes 'chatml_boxed', whose wording" in messages and "--dataset.chat_template=FILE" in messages
    assert all(f"{flag} ->" in messages or f"{flag}:" in messages for flag in QWEN.split() if flag.startswith("--"))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--seed 3",  # What is not given keeps open-instruct's default, not ours.
            {
                "train_module.loss.kl_weight": 0.05,
                "data_loader.rewards.scale": 10,
                "data_loader.active_sampling": False,
                "train_module.scheduler.type": "linear_with_warmup",
                "train_module.scheduler.alpha_f": 0,
            },
        ),
        (
            "--dataset_mixer_list a/b 1 c/d 0.5 --dataset_mixer_list_splits train extra --ground_truths_key gold",
            {
                "dataset.sources.0.count": 1,
                "dataset.sources.1.fraction": 0.5,
                "dataset.sources.1.split": "extra",
                "dataset.sources.1.answer_column": "gold",
            },
        ),
        (
            "--dataset_mixer_eval_list 'a/b 1.0 a/b 16' --dataset_mixer_eval_list_splits x x y y --temperature .7",
            {"eval.sets.b_x.split": "x", "eval.sets.b_y.count": 16, "eval.temperature": 0.7},
        ),
        ("--dataset_mixer_eval_list a/b 1 --local_eval_every -1", {"eval.sets": {}}),
        (
            "--apply_r1_style_format_reward --stop_strings '</answer>' 'no: 1' --non_stop_penalty True "
            "--non_stop_penalty_value -1 --chat_template_name r1_simple_chat_postpend_think",
            {
                "data_loader.rewards.require_format": True,
                "data_loader.rewards.format_reward": 0,
                "data_loader.rewards.truncated_reward": -1,
                "data_loader.stop_strings": ["</answer>", "no: 1"],
                "dataset.chat_template": "think_answer",
            },
        ),
        (
            "--apply_r1_style_format_reward --additive_format_reward --remap_verifier math_dapo=math",
            {"data_loader.rewards.format_reward": 1, "data_loader.rewards.verifiers": {"math_dapo": "math"}},
        ),
        (
            "--kl_estimator kl4 --beta=0.1 --ref-policy-update-freq 5 --alpha 0.3 --masked_mean_axis 1 --loss_fn cispo",
            {
                "train_module.loss.kl_estimator": 3,
                "train_module.loss.average": "sequence",
                "train_module.loss.name": "cispo",
                "train_module.reference.update_rate": 0.3,
            },
        ),
        ("--sequence_parallel_size 2 --num_learners_per_node 4", {"train_module.cp_config.degree": 2}),
        (
            "--tools python --tool_call_names code --tool_configs '{\"timeout\": 7}' --max_tool_calls 2",
            {
                "data_loader.tools": {"code": "python"},
                "data_loader.tool_format": "inline",
                "data_loader.call_seconds": 7,
                "data_loader.max_tool_calls": 2,
                "data_loader.max_turns": 3,
            },
        ),
        (
            "--tools generic_mcp generic_mcp --tool_parser_type vllm_olmo3 --per_turn_max_tokens 64 --tool_configs "
            """'{"server_url": "http://127.0.0.1:9/mcp"}' '{"transport": "stdio", "command": "x", "args": ["a b"]}'""",
            {
                "data_loader.mcp_servers": ["http://127.0.0.1:9/mcp", "x 'a b'"],
                "data_loader.tool_format": "olmo3",
                "data_loader.describe_tools": True,
                "data_loader.max_turn_tokens": 64,
            },
        ),
        ("--cp_degree 4 --num_learners_per_node 4", {"train_module.cp_config.degree": 4}),
        ("--truncated_importance_sampling_ratio_cap 5", {"train_module.loss.rho_cap": 5}),
        ("--no_use_rho_correction", {"train_module.loss.rho_floor": 1, "train_module.loss.rho_cap": pytest.approx(1)}),
        (
            "--rho_mask_lower_bound 0.5",
            {
                "train_module.loss.rho_mask_low": 0.5,
                "train_module.loss.rho_mask_high": None,
                "train_module.loss.rho_cap": 2,
            },
        ),
        (
            "--rho_mask_upper_bound 0.1 --rho_mask_tv_divergence --rho_mask_sequence_level --rho_clamp_upper_bound 0",
            {
                "train_module.loss.rho_mask_by_tv": True,
                "train_module.loss.rho_per_sequence": True,
                "train_module.loss.rho_cap": None,
            },
        ),
        (
            "--truncated_importance_sampling_ratio_cap 0 --loss_denominator 4096",
            {
                "train_module.loss.rho_floor": 1,
                "train_module.loss.rho_cap": 1,
                "train_module.loss.average": "constant",
                "train_module.loss.denominator": 4096,
            },
        ),
        (
            "--model_name_or_path a/b --model_revision step5 --add_bos --lm_head_fp32 --sft_messages_key messages",
            {
                "model.revision": "step5",
                "model.float32_head": True,
                "dataset.add_bos": True,
                "dataset.sources.0.prompt_column": None,
            },
        ),
        (
            "--code_pass_rate_reward_threshold 0.99 --code_api_url $CODE_API_URL/run --remap_verifier rules=ifeval",
            {
                "data_loader.rewards.code.pass_threshold": 0.99,
                "data_loader.rewards.code.cpu_seconds": 1,
                "data_loader.rewards.code.url": None,
                "data_loader.rewards.verifiers": {"rules": "ifeval"},
            },
        ),
        (
            "--env HOSTED_VLLM_API_BASE=http://127.0.0.1:9/v1 --llm_judge_model hosted_vllm/a/b --llm_judge_timeout 9",
            {
                "data_loader.rewards.judge.model": "a/b",
                "data_loader.rewards.judge.url": "http://127.0.0.1:9/v1",
                "data_loader.rewards.judge.timeout": 9,
                "data_loader.rewards.judge.temperature": 1,
                "launch.judge": None,
            },
        ),
        (
            "--env HOSTED_VLLM_API_BASE= --llm_judge_model hosted_vllm/Qwen/Qwen3-32B",
            {"data_loader.rewards.judge.url": None, "launch.judge.gpus": 2, "launch.env": {}},
        ),
        ("--llm_judge_model hosted_vllm/a/b-32B --num_learners_per_node 8", {"launch.judge.gpus": 8}),
        (
            "--llm_judge_model hosted_vllm/a/b-32B --vllm_num_engines 2 --vllm_tensor_parallel_size 4",
            {"launch.judge.gpus": 8},
        ),
        (
            "uv run --no-sync python mason.py --cluster ai2/augusta ai2/ceres --task_name 'my job' --timeout 2h "
            "--min_runtime 30m --hostname h1 --shared_memory 20gb --non_resumable --description 'A: b' "
            "--env A_API_KEY=secret:mine --artifact_ttl 1d --mount_docker_socket --no_mount_nfs "
            "-- uv run --extra x open_instruct/grpo.py --exp_name e --output_dir /output --with_tracking",
            {
                "launch.clusters": ["ai2/ceres"],
                "launch.name": "my-job",
                "launch.timeout": "2h",
                "launch.min_runtime": "30m",
                "launch.hostnames": ["h1"],
                "launch.shared_memory": "20GB",
                "launch.auto_resume": False,
                "launch.description": "A: b",
                "launch.secrets": {"A_API_KEY": "mine"},
                "launch.weka.oe-adapt-default": "/weka/oe-adapt-default",
                "trainer.save_folder": "runs/e/tmp-1d",
                "trainer.callbacks.wandb.project": "open_instruct_internal",
                "trainer.callbacks.wandb.entity": "ai2-llm",
            },
        ),
        (
            "--active_fill_completions --no_resample_solve_rate 0.9 --no_load_ref_policy --chat_template olmo_thinker",
            {
                "data_loader.active_sampling": True,
                "data_loader.retire_pass_rate": 0.9,
                "train_module.loss.kl_weight": 0,
                "dataset.chat_template": "chatml_think",
            },
        ),
        (
            "--num_learners_per_node 8 8 --fsdp_shard_degree 8 --gradient_checkpointing --sequence_parallel_size 1",
            {"launch.learners": [8, 8], "train_module.dp_config.name": "hsdp", "train_module.ac_config.mode": "full"},
        ),
        (
            "--single_gpu_mode --vllm_gpu_memory_utilization 0.3 --vllm_enforce_eager --deepspeed_stage 0",
            {
                "data_loader.engine.take_turns": True,
                "data_loader.engine.ray": False,
                "data_loader.engine.vllm_args": {"enforce_eager": True},
                "train_module.dp_config.name": "ddp",
            },
        ),
        (
            "--lr_scheduler_type cosine --warmup_ratio 0.1 --total_episodes 6400 --with_tracking --output_dir out",
            {
                "train_module.scheduler.warmup": 10,
                "trainer.callbacks.wandb.enabled": True,
                "trainer.save_folder": "out",
            },
        ),
        (
            "python mason.py --cluster ai2/a --cluster ai2/b --num_nodes 9 --env A=b=c --preemptible --priority high "
            "-- source setup.sh '&&' uv run --active open_instruct/grpo_fast.py --seed 7 --oe_eval_tasks x,y",
            {"launch.clusters": ["ai2/a", "ai2/b"], "launch.env": {"A": "b=c"}, "data_loader.seed": 7},
        ),
    ],
)
def test_translations(convert, flags, expected):
    at, _ = convert(flags)
    assert {key: at(key) for key in expected} == expected


def test_every_flag_of_the_fact_sheet_is_known(shared):
    text = (shared / "facts/recipes.md").read_text()
    listed = text[text.index("`dataset_mixer_list`,") : text.index("The rest are defined")].split("`")[1::2]
    assert len(listed) > 50
    assert {name for name in listed if name not in {*DEFAULTS, *REASONS, *OTHER_NAMES}} == {
        "no_filter_zero_std_samples"
    }
    assert Translation(["--no_filter_zero_std_samples"]).flags["filter_zero_std_samples"] is False


def test_no_flag_passes_in_silence(tmp_path):
    (tmp_path / "system.txt").write_text("Be brief.")
    special = {
        "system_prompt_override_file": str(tmp_path / "system.txt"),
        "lr_scheduler_type": "cosine",
        "total_episodes": "999",
        "tools": "python",
        "tool_configs": "{}",
        "tool_parser_type": "legacy",
        "llm_judge_model": "hosted_vllm/a/b",
        **dict.fromkeys(["dataset_mixer_list", "dataset_mixer_eval_list"], "a/b 1"),
        **dict.fromkeys(["remap_verifier", "env", "secret"], "a=math"),
    }
    for name in (*DEFAULTS, *REASONS, *OTHER_NAMES):
        lines = Translation(["--tools", "python", f"--{name}", special.get(name, "1")]).report()
        beginnings = (f"--{name} -> ", f"note: --{name}: ", f"warning: --{name}: ")
        assert any(line.startswith(beginnings) for line in lines), name


def test_changes_of_meaning_come_first_and_apart(convert):
    _, messages = convert("--seed 1 --push_to_hub --inflight_updates false --tokenizer_name_or_path other/one")
    changes, rest = messages.split("\n\n", 1)
    assert changes.startswith("Changes of meaning") and "warning" not in rest
    assert "--inflight_updates:" in changes and "other/one" in changes
    assert "--seed" not in changes and "--push_to_hub" not in changes


def test_all_problems_are_reported_at_once(convert):
    message = convert("--zzzz --beta much --yyyy 1 --max_active_rubrics 3 --lr_scheduler_type steps", status=2)
    assert all(flag in message for flag in ("--zzzz", "--yyyy", "--beta", "--max_active_rubrics", "--lr_scheduler"))


@pytest.mark.parametrize(
    ("flags", "has_bos", "has_system"),
    [
        ("--chat_template_name tulu", False, True),
        ("--chat_template_name tulu --add_bos", True, True),
        ("--chat_template_name qwen_instruct_user_boxed_math", False, False),
    ],
)
def test_prompts_keep_bos_and_system_messages_as_the_original_does(convert, tmp_path, flags, has_bos, has_system):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1 + 1?"}]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": messages, "ground_truth": "2", "dataset": "math"}))
    convert(f"--dataset_mixer_list rows.jsonl 1.0 {flags}")
    tokenizer = load_tokenizer("tiny")
    tokenizer.bos_token = tokenizer.eos_token
    tokens = list(read_config(tmp_path / "run.yaml").dataset.build(tokenizer)[0].tokens)
    assert (tokens[0] == tokenizer.bos_token_id, "Be brief." in tokenizer.decode(tokens)) == (has_bos, has_system)


def test_the_published_scripts_convert_and_pass_the_checks_of_a_launch(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    converted, refused, not_launched = [], [], {}
    for line in (shared / "data/open_instruct_scripts.jsonl").read_text().splitlines():
        script = json.loads(line)
        try:
            config = decode(Translation(script["argv"]).data, RunConfig)
        except UsageError:
            refused.append(script["script"])
            continue
        converted.append(script["script"])
        if failed := [check.name for check in offline_checks(config) if check.status == "failed"]:
            not_launched[script["script"]] = failed
    assert len(converted) >= 38 and not_launched == {}
    assert [Path(name).name for name in refused if "/olmo3/" in name] == [
        "7b_instruct_hybrid_rl.sh",
        "7b_instruct_rl.sh",
    ]


def test_a_template_and_a_system_prompt_in_files(convert, tmp_path):
    (tmp_path / "system.txt").write_text("Be: brief\n")
    (tmp_path / "original.jinja").write_text("{{ messages }}")
    at, _ = convert("--system_prompt_override_file system.txt --chat_template_name original.jinja")
    assert (at("dataset.system_prompt"), at("dataset.chat_template")) == ("Be: brief", "original.jinja")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tools python serper_search", "serper_search needs a paid or outside service. Write it as a typed"),
        ("--tools generic_sandbox", "generic_sandbox needs Docker"),
        ("--tools python --tool_parser_type dr_tulu", "and not dr_tulu"),
        ("--tools python --tool_configs '{' ", "a JSON object for each"),
        ("--tools generic_mcp", "server_url"),
        ("--max_steps 3 --tool_parser_type vllm_hermes", "Env class"),
        ("--llm_judge_model azure/x", "OpenAI-compatible endpoint"),
        ("--remap_verifier a=rubric", "no evolving rubrics"),
        ("--sequence_parallel_size 2", "must divide the 1 learner"),
        ("--model_name_or_path allenai/Olmo-Hybrid-7B", "recurrent layers"),
        ("--beaker_datasets /models:01ABC", "Put the files on Weka"),
        ("--dataset_mixer_list --seed 1", "Is a variable of the script unset?"),
        ("--loss_denominator words", "'token' or a number"),
        ("--learning_rat_e 1", "Did you mean '--learning_rate'"),
        ("--zzzz", "--zzzz: not a known flag"),
        ("--beta much", "--beta: takes one number"),
        ("--beta nan", "--beta: takes one number"),
        ("--seed 1 2", "--seed: takes one whole number"),
        ("--active_sampling maybe", "true or false"),
        ("--dataset_mixer_list a/b", "pairs"),
        ("--dataset_mixer_list a/b 1 --dataset_mixer_list_splits x y z", "one split"),
        ("--total_episodes 3", "one step"),
        ("--beta 0.1 --load_ref_policy false", "needs the reference"),
        ("--num_samples_per_prompt_rollout 1", "See --num_samples_per_prompt_rollout"),
        ("--system_prompt_override_file absent.txt", "absent.txt"),
        ("", "no flags"),
    ],
)
def test_refusals(convert, flags, message):
    assert message in convert(flags, status=2)


def test_a_converted_script_passes_the_checks_of_a_launch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = decode(Translation(shlex.split(QWEN)).data, RunConfig)
    assert [check.name for check in offline_checks(config) if check.status == "failed"] == []


@pytest.mark.parametrize("is_real", [False, True], ids=["made up", "real"])
def test_a_converted_config_trains(convert, request, tmp_path, is_real):
    if is_real:
        rows = request.getfixturevalue("shared") / "data/layouts/open_instruct_rlvr.jsonl"
    else:
        rows = tmp_path / "rows.jsonl"
        with rows.open("w") as file:
            for n in range(8):
                messages = [{"role": "user", "content": f"What is {n} + 1?"}]
                print(json.dumps({"messages": messages, "ground_truth": str(n + 1), "dataset": "math"}), file=file)
    convert(
        f"--model_name_or_path tiny --dataset_mixer_list {rows} 8 --dataset_mixer_eval_list {rows} 2 --async_steps 1 "
        "--max_prompt_token_length 8192 --response_length 4 --num_unique_prompts_rollout 1 --total_episodes 8 "
        "--chat_template_name tulu --ground_truths_key ground_truth --sft_messages_key messages --learning_rate 1e-3 "
        "--gradient_checkpointing --output_dir run --no_use_rho_correction --tools python --tool_call_names code"
    )
    on_this_cpu = ["--data_loader.engine.kind=torch", "--data_loader.engine.ray=false", "--threads=1"]
    assert main(["train", "run.yaml", *on_this_cpu, "--dataset.verifier=math", "--eval.verifier=math"]) == 0
    metrics = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert [row["lr"] for row in metrics if row["step"]] == pytest.approx([5e-4, 0])
