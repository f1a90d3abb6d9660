"""The learner's tokens a second and MFU on this machine's first GPU, with random weights in a published shape."""

import argparse
import logging
import time

import numpy as np
import torch

from olmo_rl import metric_names
from olmo_rl.learner.config import LearnerConfig
from olmo_rl.learner.gpu_usage import take_gpu_metrics
from olmo_rl.nn.config import ModelConfig
from olmo_rl.nn.tiny import random_model_folder
from olmo_rl.rehearsal.shapes import offline_hf_config
from olmo_rl.types import Datum


def make_step(vocab_size: int, length: int, seed: int) -> list[Datum]:
    """Four groups of eight replies, whose prompt is an eighth of the longest sequence."""
    random, data = np.random.default_rng(seed), []
    for _ in range(4):
        prompt = random.integers(vocab_size, size=length // 8)
        for _ in range(8):
            reply = random.integers(vocab_size, size=random.integers(length // 4, length - len(prompt)))
            tokens = np.concatenate([prompt, reply])
            inputs = {"target_tokens": tokens[1:], "weights": np.full(len(tokens) - 1, 1e-5)}
            data.append(Datum(tokens[:-1], inputs, len(prompt) - 1))
    return data


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="qwen3_0_6B", help="whose shape to take")
    parser.add_argument("--length", type=int, default=4096, help="of the longest sequence; a pack holds two")
    args = parser.parse_args(arguments)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("olmo_rl.nn.kernel_choice").setLevel(logging.INFO)

    hf_config = offline_hf_config(ModelConfig(args.model))
    folder = random_model_folder(f"shape-of-{args.model.replace('/', '-')}", lambda: hf_config)
    learner = LearnerConfig(pack_tokens=2 * args.length, compile_model=True).build(ModelConfig(str(folder)))
    on_gpu = learner.device.type == "cuda"

    def train(steps: list[list[Datum]]) -> float:
        started = time.perf_counter()
        for data in steps:
            learner.forward_backward(data, "cross_entropy")
            learner.optim_step()
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - started

    warm_up, *steps = (make_step(hf_config.vocab_size, args.length, seed) for seed in range(4))
    take_gpu_metrics(learner.ranks, train([warm_up]))  # It compiles.
    seconds = train(steps)
    metrics = take_gpu_metrics(learner.ranks, seconds)
    tokens = sum(len(datum.model_input) - datum.first_target for data in steps for datum in data)

    device = torch.cuda.get_device_name() if on_gpu else "a CPU"
    print(f"{args.model} on {device}, with {learner.model.kernel} attention:")
    if on_gpu:
        print(f"  peak memory {metrics[metric_names.GPU_PEAK_GIB]:.1f} GiB")
    mfu = f"{metrics[metric_names.MFU]:.1%}" if metric_names.MFU in metrics else "unknown for this device"
    print(f"  {tokens / seconds:,.0f} trained tokens a second, MFU {mfu}")


if __name__ == "__main__":
    main()
