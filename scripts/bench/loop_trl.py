"""TRL's GRPOTrainer on one of the benchmark's tasks, in our precision. Prints JSON."""

import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
import workloads
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from olmo_rl.nn.hub import model_folder
from olmo_rl.nn.precision import compute_dtype

MICRO_BATCHES = {"arithmetic": (8, 16, 32, 64), "target": (8, 16, 32, 64), "few-shot": (1, 2, 4)}
"""Generation always takes the whole batch at once."""


class Stopwatch(TrainerCallback):
    """Each step's wall time, without the evaluations."""

    def __init__(self, evaluate: Callable[[], float] | None, every: int, target: float) -> None:
        self.evaluate, self.every, self.target = evaluate, every, target
        self.seconds, self.accuracies, self.reached = [], [], False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.seconds.append(time.perf_counter() - self.started)
        if self.evaluate and state.global_step % self.every == 0:
            self.accuracies.append(self.evaluate())
            self.reached = self.accuracies[-1] >= self.target
            control.should_training_stop |= self.reached
        self.started = time.perf_counter()


def time_micro_batches(
    trainer: GRPOTrainer, prompt: list[int], task: workloads.Task, sizes: tuple[int, ...]
) -> dict[int, float]:
    """The seconds that TRL's loss and its gradient take for a sequence, at each size. The sizes take turns."""
    trainer.current_gradient_accumulation_steps = 1
    model, times = trainer.model.train(), {size: [] for size in sizes}
    for size in sizes * 2:
        inputs = {"advantages": torch.ones(size), "num_items_in_batch": torch.tensor(size * task.max_tokens)}
        for name, ids in ("prompt", prompt), ("completion", prompt[: task.max_tokens]):
            inputs[f"{name}_ids"] = torch.tensor([ids] * size)
            inputs[f"{name}_mask"] = torch.ones_like(inputs[f"{name}_ids"])
        started = time.perf_counter()
        trainer.compute_loss(model, {name: value.to(model.device) for name, value in inputs.items()}).backward()
        next(model.parameters()).grad.sum().item()  # Waits for a GPU.
        times[size].append((time.perf_counter() - started) / size)
    return {size: min(values) for size, values in times.items()}


def main() -> None:
    parser = workloads.driver_parser(__doc__)
    parser.add_argument("--micro-batch", type=int, default=8, help="sequences in one forward and backward pass")
    parser.add_argument("--tune", action="store_true", help="only time each micro-batch")
    args = parser.parse_args()
    task, is_few_shot = workloads.TASKS[args.task], args.task == "few-shot"
    tokenizer = AutoTokenizer.from_pretrained(model_folder(args.model), padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(model_folder(args.model), dtype=torch.float32)
    rows = workloads.few_shot(args.gsm8k, tokenizer) if is_few_shot else workloads.arithmetic()
    prompt = tokenizer.apply_chat_template(rows[0]["prompt"], add_generation_prompt=True)["input_ids"]
    if is_few_shot:
        rows = workloads.arithmetic()[: task.prompts] + rows  # Warming up on long prompts would take minutes.

    def reward(completion_ids: list[list[int]], answer: list[int], **_: Any) -> list[float]:
        texts = tokenizer.decode(completion_ids, skip_special_tokens=True)
        if is_few_shot:
            return [workloads.noise(text) for text in texts]
        ended = [tokenizer.eos_token_id in ids for ids in completion_ids]
        return [float(workloads.is_right(*sample)) for sample in zip(texts, ended, answer, strict=True)]

    def accuracy() -> float:
        held_out = workloads.arithmetic(held_out=True)
        chats = [row["prompt"] for row in held_out]
        batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "use_cache": True}
        out = model.eval().generate(**batch.to(model.device), max_new_tokens=task.max_tokens, **sampling)
        model.train()
        return fmean(reward(out[:, batch["input_ids"].shape[1] :].tolist(), [row["answer"] for row in held_out]))

    watch = Stopwatch(accuracy if args.task == "target" else None, args.eval_every, args.target)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        config = GRPOConfig(
            output_dir=folder,
            seed=args.seed,
            max_steps=workloads.total_steps(args),
            num_generations=workloads.SAMPLES,
            max_completion_length=task.max_tokens,
            generation_kwargs={"use_cache": True} | ({"min_new_tokens": task.max_tokens} if is_few_shot else {}),
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=task.prompts * workloads.SAMPLES // args.micro_batch,
            shuffle_dataset=not is_few_shot,
            gradient_checkpointing=False,
            use_cpu=not torch.cuda.is_available(),
            bf16=compute_dtype(args.precision) == torch.bfloat16,
            optim="adamw_torch_fused",
            learning_rate=3e-5,
            lr_scheduler_type="constant",
            beta=0.0,
            logging_steps=1,
            disable_tqdm=True,
            report_to="none",
            save_strategy="no",
        )
        trainer = GRPOTrainer(
            model, reward, config, Dataset.from_list(rows), processing_class=tokenizer, callbacks=[watch]
        )
        if args.tune:
            times = time_micro_batches(trainer, prompt, task, MICRO_BATCHES[args.task])
            best = min(size for size in times if times[size] <= 1.02 * min(times.values()))  # A tie goes to memory.
            print(json.dumps({"best": best, "seconds_a_sequence": times}), file=sys.__stdout__)
            return
        trainer.train()

    first = 0 if args.task == "target" else 1
    lengths = [row["completions/mean_length"] for row in trainer.state.log_history if "completions/mean_length" in row]
    seconds = watch.seconds[first:]
    result = {"seconds": sum(seconds), "steps": len(seconds), "mean_tokens": fmean(lengths[first:])}
    if args.task == "target":
        result |= {"reached": watch.reached, "accuracies": watch.accuracies}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
