"""Run folders written with the real formats and no training, of any size."""

import json
import random
from collections.abc import Callable, Sequence

from olmo_rl.store.checksum import token_checksum
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.rollouts import StepRollouts, write_groups
from olmo_rl.store.witness import WitnessRecord, write_witness_record
from olmo_rl.train.batch_metrics import batch_metrics
from olmo_rl.types import Completion, Episode, Group, Prompt, Visit


def episode(text: str, reward: float, versions: Sequence[int], tokens: Sequence[int] | None = None) -> Episode:
    tokens = tuple(tokens or range(len(versions)))
    return Episode(Completion(tokens, (-1.0,) * len(tokens), tuple(versions), "stop"), text, reward, reward >= 1)


def group(number: int, episodes: Sequence[Episode], question: str = "Why?", source: str = "sums") -> Group:
    prompt = Prompt(f"p{number}", (1, 2, 3), "42", source=source, messages=({"role": "user", "content": question},))
    return Group(number, 0, prompt, tuple(episodes))


def write_run(path, steps: int, batch: Callable[[int], Sequence[Group]], **config) -> RunFolder:
    """`batch(step)` gives that step's groups, numbered on from those before. The folder passes the audit."""
    folder, rows, admitted, noise = RunFolder(path), [], 0, random.Random(str(path))
    for step in range(1, steps + 1):
        groups = tuple(batch(step))
        admitted += len(groups)
        rollouts = StepRollouts(step, groups, (), (), admitted, (), 1.0, 1)
        write_groups(folder.rollouts(step), rollouts)
        visits = [
            Visit(g.sample_id(i), len(tokens), 1.0, token_checksum(range(2, 2 + len(tokens)), tokens), 0)
            for g in groups
            for i, tokens in enumerate(e.completion.tokens for e in g.episodes)
        ]
        write_witness_record(folder.witness(step), WitnessRecord(1, visits=visits))
        times = {"time/total": 4.0, "time/trainer_waiting_for_data": 1.0, "time/training": 2.0, "time/weight_sync": 0.5}
        learner = {"policy/entropy_avg": 2 / step**0.2, "policy/clipfrac_avg": noise.random() / 100}
        rows.append({"step": step} | batch_metrics(rollouts) | times | learner)
    folder.path.mkdir(parents=True, exist_ok=True)
    folder.metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))
    duration = {"max_duration": {"value": steps, "unit": "steps"}, "save_folder": str(path)}
    folder.config.write_text(json.dumps({"model": {"name": "tiny"}, "trainer": duration} | config))
    return folder


def write_evaluation(folder: RunFolder, step: int, name: str, accuracy: float, **more: float) -> None:
    summary = {
        "format": 1,
        "settings": {},
        "avg_at_k": accuracy,
        "avg_at_k_interval": [accuracy - 0.05, accuracy + 0.07],
    }
    folder.evaluation(step, name).mkdir(parents=True)
    (folder.evaluation(step, name) / "summary.json").write_text(json.dumps(summary | more))
