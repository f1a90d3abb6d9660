"""Writes one of each kind of folder that users keep. Run it with a release installed, in a new /tmp/release:

    python make_fixtures.py && tar czf VERSION.tar.gz --format=posix --owner=0 --group=0 --numeric-owner *

The model is a very small one in the folder itself, so that the archive stays small and needs no download.
"""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from olmo_rl import Datum, LearnerConfig, ModelConfig, load_tokenizer
from olmo_rl.cli.main import main
from olmo_rl.engines.pool import EnginePool

DIGITS = "olmo_rl.recipes.tasks"
TINY = ["train", "tiny", "--model=model", "--data_loader.prompts_per_step=2", "--data_loader.samples_per_prompt=4"]
EVALUATION = ["eval", "model", "--data=problems.jsonl", "--samples=2", "--max-tokens=120", "--out=evaluation"]
EVALUATION += ["--engine.max_sequences=4"]


def write_model():
    tokenizer = load_tokenizer("tiny")
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id, "bos_token_id": None}
    config = AutoConfig.for_model("llama", vocab_size=260, tie_word_embeddings=True, **shape, **ids)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained("model")
    tokenizer.save_pretrained("model")


def write_data():
    problems = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(12)]
    pairs = [{"prompt": f"Say {n}.", "chosen": f" {n}", "rejected": " No."} for n in range(40)]
    for name, rows in (("problems.jsonl", problems), ("pairs.jsonl", pairs)):
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def run(*argv, status=0, stop_after=None):
    """Runs a command in a process of its own. With `stop_after`, SIGTERM comes when that many requests have ended."""

    def command():
        generate, ended = EnginePool.generate, []

        async def counting(pool, request):
            completions = await generate(pool, request)
            ended.append(request.id)
            if len(ended) == stop_after:
                os.kill(os.getpid(), signal.SIGTERM)
            return completions

        EnginePool.generate = counting
        sys.exit(main(argv))

    process = multiprocessing.get_context("fork").Process(target=command)
    process.start()
    process.join()
    assert process.exitcode == status, (argv, process.exitcode)


def write_learner_state():
    learner = LearnerConfig().build(ModelConfig("model"))
    data = [Datum([1, 2, 3], {"target_tokens": [2, 3, 4], "weights": [1, 1, 1]})]
    learner.forward_backward(data, "cross_entropy")
    learner.optim_step(lr=1e-2)
    learner.save_state("learner-state")
    Path("learner-logprobs.json").write_text(json.dumps(learner.forward(data)[0].tolist()))


if __name__ == "__main__":
    write_model()
    write_data()
    overlapped = ["--max-staleness=2", "--data_loader.engine.take_turns=false", "--data_loader.engine.max_sequences=10"]
    long = ["--steps=5", "--max-tokens=400", "--no-active-sampling", "--save-every=2"]
    run(*TINY, *overlapped, *long, "--save-folder=asynchronous", status=143, stop_after=7)
    evaluated = [f"--eval.sets.digits={{path: '{DIGITS}:digit_requests', count: 4}}", "--eval.verifier=digits"]
    run(*TINY, *evaluated, "--lora-rank=2", "--steps=2", "--train_module.loss.kl_weight=0.1", "--save-folder=lora")
    run("export", "lora", "adapter")
    run("replay", "lora", "--save-folder=replay", "--train_module.loss.name=cispo")
    run("train", "reward-model", "--model=model", "--data=pairs.jsonl", "--steps=2", "--save-folder=reward-model")
    run(*EVALUATION, status=143, stop_after=5)
    write_learner_state()
    for log in Path().glob("*/train.log"):
        log.unlink()  # It names the paths of the machine.
