"""The tasks and the arguments of the whole-loop benchmarks, which both sides use. Verifier workers import this file."""

import argparse
import contextlib
import re
import subprocess
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olmo_rl.recipes.tasks import arithmetic_held_out, arithmetic_train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES = 8
PRECISIONS = ("auto", "float32", "bfloat16")


@dataclass(frozen=True)
class Task:
    prompts: int
    max_tokens: int
    steps: int
    """After one step of warm-up. For the target, the most steps to try."""


TASKS = {"arithmetic": Task(8, 16, 3), "few-shot": Task(4, 64, 1), "target": Task(8, 16, 30)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    beside = Path(__file__).resolve().parents[3] / "shared/data/gsm8k_train.jsonl"
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--precision", choices=PRECISIONS, default="auto", help="of both sides")
    parser.add_argument("--gsm8k", default=str(beside) if beside.exists() else "openai/gsm8k", help="JSON lines or hub")
    parser.add_argument("--steps", type=int, help="steps to time; for the target, the most to try")
    parser.add_argument("--target", type=float, default=0.65, help="the held-out accuracy to reach")
    parser.add_argument("--eval-every", type=int, default=3, help="steps between looks at that accuracy")


def driver_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seed", type=int, default=0)
    add_arguments(parser)
    return parser


def total_steps(args: argparse.Namespace) -> int:
    return (args.steps or TASKS[args.task].steps) + (args.task != "target")


@contextlib.contextmanager
def one_busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            yield
        finally:
            busy.kill()


def arithmetic(held_out: bool = False) -> list[dict[str, Any]]:
    system = {"role": "system", "content": "Be brief."}
    return [
        {"prompt": [system, {"role": "user", "content": row["prompt"]}], "answer": row["answer"]}
        for row in (arithmetic_held_out() if held_out else arithmetic_train())
    ]


def is_right(text: str, ended: bool, answer: int) -> bool:
    numbers = re.findall(r"-?\d+", text)
    return ended and bool(numbers) and int(numbers[-1]) == answer


def few_shot(gsm8k: str, tokenizer: Any) -> list[dict[str, Any]]:
    """The same worked examples, then a question: the 64 questions that bring the prompt nearest to 400 tokens."""
    from datasets import Dataset, load_dataset

    rows = Dataset.from_json(gsm8k) if Path(gsm8k).is_file() else load_dataset(gsm8k, "main", split="train")
    rows, examples = rows.select(range(400)).to_list(), ""

    def chat(text: str) -> list[dict[str, str]]:
        return [{"role": "user", "content": text}]

    def length(messages: list[dict[str, str]]) -> int:
        return len(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])

    for row in rows[:20]:
        longer = f"{examples}Question: {row['question']}\nAnswer: {row['answer']}\n\n"
        examples = longer if length(chat(longer)) <= 340 else examples
    chats = [chat(f"{examples}Question: {row['question']}\nAnswer:") for row in rows[20:]]
    chats.sort(key=lambda messages: abs(length(messages) - 400))
    return [{"prompt": messages, "answer": 0} for messages in chats[:64]]


def noise(completion: str, ground_truth: object = None) -> float:
    """A seeded reward that differs between samples, so that none of them has a zero advantage."""
    return zlib.crc32(completion.encode()) / 2**32
