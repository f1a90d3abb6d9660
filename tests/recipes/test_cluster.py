import importlib.util
import json
import os
import subprocess
import sys

import pytest

from olmo_rl.cli.main import main
from olmo_rl.recipes.catalog import load_recipe
from tests.engines.vllm_on_cpu import ENVIRONMENT, VLLM_ARGS
from tests.ranks import free_port


def test_qwen3_4b_dapo_math_has_open_instructs_values(capsys):
    assert main(["train", "qwen3-4b-dapo-math", "--dry-run"]) == 0
    config = json.loads(capsys.readouterr().out)
    expected = {
        "model": {"name": "Qwen/Qwen3-4B-Base", "lora": None},
        "dataset": {"sources": ["hamishivi/DAPO-Math-17k-Processed_filtered"], "max_prompt_tokens": 2048},
        "dataset.": {"chat_template": "chatml_boxed", "system_prompt": None},
        "data_loader": {"prompts_per_step": 8, "samples_per_prompt": 16, "max_tokens": 8192, "seed": 1},
        "data_loader.": {"max_staleness": 4, "active_sampling": True, "temperature": 1, "top_p": 1},
        "data_loader.engine": {"kind": "vllm", "count": 4, "tensor_parallel": 1, "ray": True},
        "data_loader.rewards": {"scale": 10, "mask_truncated": False, "truncated_reward": None},
        "train_module": {"max_grad_norm": 1, "pack_tokens": 10240, "scheduler": None, "advantages": "centered"},
        "train_module.optim": {"type": "adamw", "lr": 1e-6, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0},
        "train_module.loss": {"name": "dapo", "clip_low": 0.2, "clip_high": 0.272, "kl_weight": 0, "rho_cap": 2},
        "train_module.loss.": {"average": "token", "rho_outside": "clamp", "old_from_sampler": False},
        "train_module.dp_config": {"name": "fsdp"},
        "train_module.ac_config": {"mode": "budget", "activation_memory_budget": 0.5},
        "eval": {"samples": 32, "top_p": 0.95, "every": 100, "temperature": 1},
        "eval.sets.aime2025": {"path": "allenai/aime_2025_openinstruct", "split": "train"},
        "eval.sets.brumo2025": {"path": "allenai/brumo_2025_openinstruct", "split": "train"},
        "trainer.max_duration": {"value": 128_000 // (8 * 16), "unit": "steps"},
        "launch": {"learners": [4], "clusters": ["ai2/jupiter", "ai2/ceres"], "preemptible": True},
    }
    for path, values in expected.items():
        section = config
        for name in filter(None, path.split(".")):
            section = section[name]
        assert {key: section[key] for key in values} == values


@pytest.mark.full
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("recipe", "model", "data", "engines", "kept"),
    [
        ("qwen3-4b-dapo-math", "tiny-qwen3", "dapo_math_17k.parquet", 1, None),
        ("olmo3-7b-math", "tiny-olmo3", "dapo_math_17k.parquet", 2, 2),
        ("one-gpu", "tiny-qwen3", "gsm8k_train.jsonl", 1, 1),
        ("qwen3-4b-dapo-math", "tiny-qwen3", "made_up.jsonl", 1, None),
    ],
)
def test_a_recipe_on_two_learners_and_vllm_under_ray(request, tmp_path, recipe, model, data, engines, kept):
    """A random model solves no problem, so a verifier that it can satisfy is added to the real one."""
    if not all(map(importlib.util.find_spec, ("ray", "vllm"))):
        pytest.skip("needs ray and vllm")
    files = {"aime2025": "aime_2025.jsonl", "brumo2025": "brumo_2025.jsonl", "gsm8k": "gsm8k_test.jsonl"}
    if data == "made_up.jsonl":
        folder, files = tmp_path, dict.fromkeys(files, data)
        rows = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(32)]
        (folder / data).write_text("\n".join(map(json.dumps, rows)))
    else:
        folder = request.getfixturevalue("shared") / "data"
    sets = {name: {"path": str(folder / files[name]), "split": None, "count": 2} for name in files}
    sets = {name: sets[name] for name in load_recipe(recipe).eval.sets}
    (tmp_path / "rewards.py").write_text("def letters(text, truth):\n    return sum(map(str.isalpha, text)) / 16\n")
    overrides = {
        "dataset.sources": [{"path": str(folder / data), "count": 32}],
        "dataset.verifier": ["gsm8k" if recipe == "one-gpu" else "math", "letters"],
        "dataset.max_prompt_tokens": 768,
        "data_loader": {"prompts_per_step": 2, "samples_per_prompt": 4, "max_tokens": 16, "retire_pass_rate": None},
        "data_loader.engine": {"count": engines, "ray": True, "precision": "float32", "max_restarts": 0},
        # On a CPU, vLLM fails when it splits the prompt of a seeded request over two steps.
        "data_loader.engine.vllm_args": VLLM_ARGS | {"max_num_batched_tokens": 32768},
        "data_loader.rewards": {"verifiers": {"letters": "rewards.py:letters"}, "mask_truncated": False, "workers": 1},
        "train_module.pack_tokens": 1024,
        "eval": {"sets": sets, "samples": 2},
        "trainer.callbacks": {"checkpointer": {"max_checkpoints": kept}, "export": {"every": 2}},
    }
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", "-m", "olmo_rl", "train", recipe, f"--model={model}"]
    command += ["--steps=4", "--save-every=1", "--save-folder=run"]
    command += [f"--{key}={json.dumps(value)}" for key, value in overrides.items()]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | ENVIRONMENT) as torchrun:
        try:
            assert torchrun.wait(500) == 0
        finally:
            torchrun.terminate()

    run = tmp_path / "run"
    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in steps] == [1, 2, 3, 4]
    assert all(row["optim/grad_norm"] > 0 and row["debug/vllm_vs_local_logprob_diff_mean"] < 0.01 for row in steps)
    assert {key.split("/")[1] for key in steps[-1] if key.startswith("eval/")} >= set(sets)
    assert len(list(run.glob("eval/step*/*/summary.json"))) == 2 * len(sets)
    saved = {path.name for path in run.glob("step*")} - {"step0"}
    assert saved == {f"step{step}" for step in [1, 2, 3, 4][-(kept or 4) :]}
    assert sorted(path.parent.name for path in run.glob("hf/*/config.json")) == ["step000002", "step000004"]
    assert main(["audit", str(run)]) == 0
