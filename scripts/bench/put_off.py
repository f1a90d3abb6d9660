"""Tokens sampled for each trained group, with the prompt sampler `put_off` and with plain shuffling. Prints JSON.

Both tasks train the `tiny` model under active sampling, at staleness 0. Tokens are counted over the second half of a
run's steps, and accuracy on 16 new samples of each prompt at its end.

ladder  32 prompts that want from 0 to 7 digits in a reply of 4 tokens. At any time most are always or never solved,
        and which ones changes as the model learns.
tiny    the recipe as it is. Its prompts are all equally hard, so a history says nothing about any of them.
"""

import argparse
import json
import tempfile
from statistics import fmean
from typing import Any

from olmo_core.train import Duration

import olmo_rl
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.metrics import read_metrics
from olmo_rl.store.rollouts import StepRollouts, read_groups


def ladder_rows() -> list[dict[str, Any]]:
    return [{"prompt": f"{number}", "answer": number % 8} for number in range(32)]


def has_enough_digits(completion: str, ground_truth: Any) -> bool:
    return sum(character in "0123456789" for character in completion) >= int(ground_truth)


def train(task: str, sampler: str, seed: int, folder: RunFolder) -> dict[str, float]:
    config = olmo_rl.load_recipe("tiny")
    if task == "ladder":
        config.dataset.sources = [f"{__file__}:ladder_rows"]
        config.data_loader.rewards.verifiers = {"digits": f"{__file__}:has_enough_digits"}
        config.train_module.optim.lr = 3e-3
        config.data_loader.max_tokens = 4
        config.trainer.max_duration = Duration.steps(40)
    config.data_loader.prompt_sampler, config.data_loader.seed, config.data_loader.max_staleness = sampler, seed, 0
    config.eval = olmo_rl.EvalConfig({"all": config.dataset.sources[0]}, samples=16, verifier="digits")
    config.trainer.save_folder = str(folder.path)
    olmo_rl.start_run(config)

    steps = folder.rollout_steps()
    tokens = trained = 0
    for step in steps[len(steps) // 2 :]:
        rollouts = read_groups(folder.rollouts(step), StepRollouts)
        trained += len(rollouts.trained)
        for group in rollouts.trained + rollouts.filtered + rollouts.failed:
            tokens += sum(len(episode.completion.tokens) for episode in group.episodes)
    accuracy = read_metrics(folder.metrics)[-1].get("eval/avg_at_k")
    return {"steps": len(steps), "tokens_a_trained_group": round(tokens / trained, 1), "accuracy": accuracy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=["ladder", "tiny"], default=["ladder", "tiny"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    results: dict[str, Any] = {}
    for task in args.tasks:
        runs: dict[str, list[dict[str, float]]] = {"shuffle": [], "put_off": []}
        for seed in args.seeds:
            for sampler, finished in runs.items():
                with tempfile.TemporaryDirectory() as path:
                    finished.append(train(task, sampler, seed, RunFolder(path)))
        tokens = {sampler: fmean(run["tokens_a_trained_group"] for run in runs[sampler]) for sampler in runs}
        results[task] = runs | {"token_ratio": round(tokens["put_off"] / tokens["shuffle"], 3)}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
