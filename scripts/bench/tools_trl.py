"""The whole loop with a slow tool, against TRL's GRPO trainer with `tools=`. Prints JSON.

A tiny model is first taught to call one tool in Qwen2.5's format. Each episode then has four turns, and three calls
that take a log-normal time. Both sides get the same asynchronous function, and train on 8 x 8 episodes a step.
"""

import argparse
import asyncio
import contextlib
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

PROMPTS, SAMPLES, TURNS, MAX_TOKENS, TEMPERATURE = 8, 8, 4, 640, 0.3
MEDIAN_SECONDS, SIGMA = 0.2, 1.0
CHAT = [{"role": "system", "content": "Work."}, {"role": "user", "content": "Go."}]


# With a return type, the two sides' prompts would differ, and the tiny model knows only one by heart.
async def wait():
    """Waits."""
    await asyncio.sleep(MEDIAN_SECONDS * random.lognormvariate(0, SIGMA))
    return "Done."


def noise(completion: str, ground_truth: object = None) -> float:
    return random.random()


def teach_the_call(folder: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl.chat_template_utils import qwen2_5_chat_template

    from olmo_rl.nn.hub import model_folder

    tokenizer = AutoTokenizer.from_pretrained(model_folder("tiny"))
    tokenizer.chat_template = qwen2_5_chat_template
    model = AutoModelForCausalLM.from_pretrained(model_folder("tiny"), dtype=torch.float32)
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "wait", "arguments": {}}}]}
    chat = [*CHAT, *[call, {"role": "tool", "content": "Done."}] * TURNS]
    start = len(tokenizer.apply_chat_template(CHAT, tools=[wait], add_generation_prompt=True)["input_ids"])
    tokens = torch.tensor([tokenizer.apply_chat_template(chat, tools=[wait])["input_ids"]])
    labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < start, -100)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(300):
        model(tokens, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def rate(step_ends: list[float]) -> float:
    """Episodes a second, after the first step."""
    return PROMPTS * SAMPLES * (len(step_ends) - 1) / (step_ends[-1] - step_ends[0])


def run_ours(model: Path, folder: Path, steps: int, max_staleness: int) -> dict[str, float]:
    from olmo_core.train import Duration
    from olmo_core.train.callbacks import Callback

    import olmo_rl as rl
    from olmo_rl.store.metrics import read_metrics

    step_ends = []

    class Stopwatch(Callback):
        def post_step(self) -> None:
            step_ends.append(time.perf_counter())

    config: Any = rl.load_recipe("tiny")
    config.model.name, config.threads, config.train_module.optim.lr = str(model), None, 1e-7
    config.dataset = rl.PromptDatasetConfig([{"messages": CHAT, "answer": 0}] * 64, verifier="noise")
    config.data_loader = rl.RolloutDataLoaderConfig(
        PROMPTS,
        SAMPLES,
        MAX_TOKENS,
        temperature=TEMPERATURE,
        max_staleness=max_staleness,
        active_sampling=False,
        tools=[f"{__file__}:wait"],
        max_turns=TURNS,
        rewards=rl.RewardConfig(verifiers={"noise": f"{__file__}:noise"}),
    )
    config.trainer = config.trainer.replace(save_folder=str(folder), max_duration=Duration.steps(steps))
    rl.start_run(config, {"stopwatch": Stopwatch()})
    calls = fmean(row["episode/turns"] - 1 for row in read_metrics(folder / "metrics.jsonl"))
    return {"episodes_a_second": rate(step_ends), "calls_an_episode": calls}


def run_trl(model: Path, folder: Path, steps: int) -> dict[str, float]:
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    step_ends = []

    class Stopwatch(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            step_ends.append(time.perf_counter())

    config = GRPOConfig(
        output_dir=str(folder),
        max_steps=steps,
        num_generations=SAMPLES,
        per_device_train_batch_size=SAMPLES,
        gradient_accumulation_steps=PROMPTS,
        max_completion_length=MAX_TOKENS,
        max_tool_calling_iterations=TURNS - 1,
        temperature=TEMPERATURE,
        learning_rate=1e-7,
        generation_kwargs={"use_cache": True},
        gradient_checkpointing=False,
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        disable_tqdm=True,
        report_to="none",
        save_strategy="no",
    )
    trainer = GRPOTrainer(
        str(model),
        lambda completions, **_: [noise("") for _ in completions],
        config,
        Dataset.from_list([{"prompt": CHAT}] * 64),
        processing_class=AutoTokenizer.from_pretrained(model, padding_side="left"),
        tools=[wait],
        callbacks=[Stopwatch()],
    )
    trainer.train()
    calls = fmean(row["tools/call_frequency"] for row in trainer.state.log_history if "tools/call_frequency" in row)
    return {"episodes_a_second": rate(step_ends), "calls_an_episode": calls}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as temporary, contextlib.redirect_stdout(sys.stderr):
        folder = Path(temporary)
        teach_the_call(folder / "model")
        result = {"trl": run_trl(folder / "model", folder / "trl", steps)}
        for max_staleness in (0, 1):
            ours = run_ours(folder / "model", folder / f"ours{max_staleness}", steps, max_staleness)
            if abs(ours["calls_an_episode"] - result["trl"]["calls_an_episode"]) > 0.1:
                sys.exit(f"The two sides did different work: {ours}, and TRL {result['trl']}")
            ours["ratio"] = ours["episodes_a_second"] / result["trl"]["episodes_a_second"]
            result[f"staleness_{max_staleness}"] = ours
    print(json.dumps(result))


if __name__ == "__main__":
    main()
