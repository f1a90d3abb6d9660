"""Tinker's own cookbook, unmodified, on a real model."""

import importlib.util
import json
import os
import random
import subprocess
import sys
from statistics import mean

import pytest
import torch

from tests.serve.server import KEY, Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STAY_HERE = {"HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
STAY_HERE |= dict.fromkeys(("https_proxy", "HTTPS_PROXY"), "http://127.0.0.1:1")
"""The RL loop asks Tinker's website for prices. The server has fetched the tokenizer by the time that a recipe runs."""
pytestmark = [
    pytest.mark.full,
    pytest.mark.timeout(1500),
    pytest.mark.skipif(not importlib.util.find_spec("tinker_cookbook"), reason="`make test-full` installs it"),
]


def serving(folder):

    return Server(folder / "server", model=MODEL, prepare=use_both_cores)


def use_both_cores():
    torch.set_num_threads(2)


def run_recipe(server, recipe, logs, **settings):
    """Returns the metrics of every step so far."""
    settings = {"model_name": MODEL, "renderer_name": "role_colon", "log_path": logs, "eval_every": 0} | settings
    arguments = [f"{name}={value}" for name, value in settings.items()]
    done = subprocess.run(
        [sys.executable, "-m", f"tinker_cookbook.recipes.{recipe}", "behavior_if_log_dir_exists=resume", *arguments],
        env=os.environ | {"TINKER_BASE_URL": server.url, "TINKER_API_KEY": KEY} | STAY_HERE,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return [json.loads(line) for line in (logs / "metrics.jsonl").read_text().splitlines()]


def test_the_supervised_recipe_lowers_its_loss(tmp_path):
    generator, rows = random.Random(0), []
    for _ in range(64):
        number = generator.randrange(1000)
        turns = [("user", f"Order {number}"), ("assistant", f"Aye, order {number} be aboard, captain.")]
        rows.append(json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}))
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    settings = {"dataset": tmp_path / "rows.jsonl", "batch_size": 8, "learning_rate": 1e-3, "lora_rank": 8}
    with serving(tmp_path) as server:
        losses = [row["train_mean_nll"] for row in run_recipe(server, "chat_sl.train", tmp_path / "logs", **settings)]
    print("Losses:", losses)
    assert len(losses) == 8 and losses[-1] < losses[0] / 3


def test_math_rl_raises_its_reward_and_resumes_on_a_new_server(tmp_path):
    """With its default loss, stable_reinforce."""
    settings = {"env": "arithmetic", "group_size": 8, "groups_per_batch": 8, "learning_rate": 3e-4, "save_every": 5}
    for steps in (10, 15):
        with serving(tmp_path) as server:
            rows = run_recipe(server, "math_rl.train", tmp_path / "logs", max_steps=steps, **settings)
    rows = [row for row in rows if "progress/batch" in row]  # The last has only totals.
    rewards = [row["env/all/reward/total"] for row in rows]
    print("Rewards:", rewards)
    assert [row["progress/batch"] for row in rows] == list(range(15))
    assert mean(rewards[10:]) > mean(rewards[:4]) + 0.1
