"""`olmo-rl serve` with the real SDK, against calling `Learner` and `Sampler` directly. Prints JSON.

step     sampling 8 x 8 replies of 16 tokens from the newest weights, a pass over them and Adam, with LoRA of rank 32
clients  tokens a second of four clients, each with its own adapter and 4 replies of 64 tokens, against one of them
singles  the same, with one reply each
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tinker
import torch
import workloads

import olmo_rl as rl
from olmo_rl.engines.embedded.threads import release_cpu_threads
from olmo_rl.run.process import tune_cpu

PROMPTS, NEW_TOKENS, LEARNING_RATE = 8, 16, 1e-5


@contextlib.contextmanager
def service(model: str, precision: str) -> Iterator[Any]:
    os.environ["TINKER_TELEMETRY"] = "0"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "olmo_rl", "serve", model, "--port=0", f"--save-folder={folder}"]
        command += [f"--learner.precision={precision}", f"--engine.precision={precision}"]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=os.environ | {"OLMO_RL_API_KEY": ""}
        ) as server:
            try:
                url, key = re.findall(r"=(\S+)", server.stdout.readline())
                with tinker.ServiceClient(base_url=url, api_key=key) as client:
                    yield client
            finally:
                server.terminate()


def datum_fields(prompt: Sequence[int], reply: Any, advantage: float) -> tuple[list[int], dict[str, list[Any]]]:
    tokens, before = [*prompt, *reply.tokens], [0.0] * (len(prompt) - 1)
    advantages = before + [advantage] * len(reply.tokens)
    return tokens[:-1], {
        "target_tokens": tokens[1:],
        "logprobs": before + list(reply.logprobs),
        "advantages": advantages,
    }


def direct_step(learner: rl.Learner, sampler: rl.Sampler, prompts: list[list[int]]) -> None:
    groups = sampler.sample(prompts, samples=workloads.SAMPLES, max_tokens=NEW_TOKENS, stop_tokens=[])
    data = []
    for prompt, replies in zip(prompts, groups, strict=True):
        data += [rl.Datum(*datum_fields(prompt, reply, index - 3.5)) for index, reply in enumerate(replies)]
    learner.forward_backward(data, "importance_sampling")
    learner.optim_step(lr=LEARNING_RATE)
    release_cpu_threads()


def served_step(client: Any, prompts: list[list[int]]) -> None:
    sampler = client.save_weights_and_get_sampling_client().result()
    futures = [ask(sampler, prompt, workloads.SAMPLES, NEW_TOKENS) for prompt in prompts]
    data = []
    for prompt, future in zip(prompts, futures, strict=True):
        for index, reply in enumerate(future.result().sequences):
            tokens, inputs = datum_fields(prompt, reply, index - 3.5)
            data.append(tinker.Datum(tinker.ModelInput.from_ints(tokens), inputs))
    passed = client.forward_backward(data, "importance_sampling")
    stepped = client.optim_step(tinker.AdamParams(learning_rate=LEARNING_RATE))
    passed.result(), stepped.result()


def ask(sampler: Any, prompt: list[int], samples: int, tokens: int) -> Any:
    return sampler.sample(
        tinker.ModelInput.from_ints(prompt), samples, tinker.SamplingParams(max_tokens=tokens, stop=[])
    )


def sample_together(samplers: list[Any], prompts: list[list[int]], replies: int) -> None:
    for future in [ask(sampler, prompt, replies, 64) for sampler, prompt in zip(samplers, prompts, strict=False)]:
        future.result()


def seconds(work: Callable[..., object], *arguments: Any) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def gain_of_four(samplers: list[Any], prompts: list[list[int]], replies: int) -> float:
    one, four = (seconds(sample_together, samplers[:count], prompts, replies) for count in (1, 4))
    return 4 * one / four


def measure(model: str, precision: str, repeats: int) -> dict[str, list[float]]:
    tokenizer = rl.load_tokenizer(model)
    chats = [row["prompt"] for row in workloads.arithmetic()[:PROMPTS]]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    learner = rl.LearnerConfig(precision=precision).build(rl.ModelConfig(model, lora=rl.LoraConfig(rank=32)))
    sampler, rounds = rl.Sampler(learner), []
    with service(model, precision) as client:
        trainers = [client.create_lora_training_client(model, rank=32, seed=seed).result() for seed in range(4)]
        samplers = [trainer.save_weights_and_get_sampling_client().result() for trainer in trainers]
        for _ in range(1 + repeats):
            direct, served = seconds(direct_step, learner, sampler, prompts), seconds(served_step, trainers[0], prompts)
            rounds.append(
                {
                    "step": served / direct,
                    "clients": gain_of_four(samplers, prompts, 4),
                    "singles": gain_of_four(samplers, prompts, 1),
                    "direct_seconds": direct,
                }
            )
    return {name: [one[name] for one in rounds[1:]] for name in rounds[0]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--precision", choices=workloads.PRECISIONS, default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    tune_cpu(torch.get_num_threads())
    print(json.dumps(measure(args.model, args.precision, args.repeats)))
