"""Measures the learner, and prints JSON.

shared   forward and backward on a 256-token prompt with 8 replies of 96, with and without shared prefixes;
         its FLOPs a second against the matmul peak; the witness's cost
small    a step of the quickstart's shape, optimizer included
memory   peak memory by length, with a 151,936-word vocabulary on a two-layer model
"""

import argparse
import json
import random
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import psutil
import torch
from torch.distributed._tools.mem_tracker import MemTracker
from transformers import Qwen3Config

from olmo_rl.learner.accumulator import GradientAccumulator
from olmo_rl.learner.config import LearnerConfig
from olmo_rl.learner.core import Learner
from olmo_rl.learner.witness import Witness
from olmo_rl.nn.config import LoraConfig, ModelConfig
from olmo_rl.nn.packing import Pack, Packing
from olmo_rl.nn.tiny import random_model_folder
from olmo_rl.run.process import tune_cpu
from olmo_rl.types import Datum

VOCABULARY = 151_936


def make_data(groups: int, prompt_tokens: int, samples: int, reply_tokens: int, vocabulary: int) -> list[Datum]:
    """Random tokens, so nothing but a group's prompt is shared."""
    rng, data = random.Random(0), []
    for group in range(groups):
        prompt = rng.choices(range(vocabulary), k=prompt_tokens)
        for sample in range(samples):
            tokens = prompt + rng.choices(range(vocabulary), k=reply_tokens)
            inputs = {"target_tokens": tokens[1:], "weights": [1e-3] * (len(tokens) - 1)}
            data.append(Datum(tokens[:-1], inputs, prompt_tokens - 1, f"{group}.{sample}"))
    return data


def seconds(function: Callable[..., object], *args: object) -> float:
    started = time.perf_counter()
    function(*args)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def summary(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def tensor_peak_mib(function: Callable[..., object], *args: object) -> float:
    """The most that its tensors hold at once. The process's peak also counts what the allocator keeps for later."""
    tracker = MemTracker()
    with tracker:
        function(*args)
    return sum(device["Total"] for device in tracker.get_tracker_snapshot("peak").values()) / 2**20


def matmul_rates(device: torch.device) -> tuple[float, float]:
    """The float32 rate of the best single product, and the typical rate at the best size."""
    rates = []
    for size in (512, 1024, 2048):
        a, b, out = torch.randn(3, size, size, device=device)
        rates.append([2 * size**3 / seconds(lambda a=a, b=b, out=out: torch.mm(a, b, out=out)) for _ in range(9)])
    return max(map(max, rates)), max(map(statistics.median, rates))


def useful_flops(learner: Learner, data: list[Datum]) -> int:
    """Forward and backward, with a shared token counted once, and nothing counted for work that is done again."""
    batch, config = learner.policy.read(data, 1.0), learner.policy.hf_config
    pack = Pack(batch.sequences, batch.targets)
    weights = sum(parameter.numel() for parameter in learner.model.blocks.parameters() if parameter.ndim == 2)
    head = len(pack.target_rows.unique()) * config.hidden_size * config.vocab_size
    width = config.num_attention_heads * learner.model.blocks["0"].attention.head_dim
    attention = 2 * width * config.num_hidden_layers * int((pack.positions + 1).sum())
    return 6 * (len(pack.tokens) * weights + head + attention)


def time_witness(learner: Learner, data: list[Datum]) -> float:
    """Its hooks are timed by themselves, since they take far less than two runs differ by."""
    batch = learner.policy.read(data, 1.0, ["weights"])
    total = 0.0
    for work in learner.policy.passes(batch, learner.packing):
        logprobs = torch.zeros(len(work.pack.target_rows), requires_grad=True)
        total += seconds(Witness(0).watch, logprobs, work, batch) + seconds(logprobs.sum().backward)
    return total


def product_seconds(learner: Learner, data: list[Datum]) -> float:
    """What one pass spends in matrix products, by torch's profiler. No fusing of the rest can make it faster."""
    learner.zero_grads()
    with torch.profiler.profile() as profile:
        learner.forward_backward(data, "cross_entropy")
    products = ("aten::mm", "aten::bmm", "aten::addmm", "aten::addmm_")
    return sum(event.self_cpu_time_total for event in profile.key_averages() if event.key in products) / 1e6


def shared(args: argparse.Namespace) -> object:
    learner = LearnerConfig(precision="float32").build(ModelConfig(args.model))
    data = make_data(1, 256, 8, 96, learner.model.vocab_size)

    def run(share: bool, witness: bool = True) -> float:
        learner.zero_grads()
        packing = Packing(learner.config.pack_tokens, share=share)
        learner.accumulator = GradientAccumulator(learner.policy, packing, witnessed=witness)
        return seconds(learner.forward_backward, data, "cross_entropy")

    run(share=True)
    in_products = product_seconds(learner, data)
    rounds = [(*matmul_rates(learner.device), run(True), run(True, False), run(False)) for _ in range(args.repeats)]
    peaks, typical, with_prefix, unwitnessed, without_prefix = zip(*rounds, strict=True)
    flops = useful_flops(learner, data)
    return {
        "seconds": summary(with_prefix),
        "seconds_without_witness": summary(unwitnessed),
        "seconds_without_shared_prefix": summary(without_prefix),
        "speedup": summary([plain / ours for plain, ours in zip(without_prefix, with_prefix, strict=True)]),
        "matmul_peak_gflops": max(peaks) / 1e9,
        "share_of_peak": summary([flops / taken / max(peaks) for taken in with_prefix]),
        "seconds_in_products": in_products,
        "share_of_peak_if_only_products": flops / in_products / max(peaks),
        "share_of_typical": summary([flops / taken / rate for taken, rate in zip(with_prefix, typical, strict=True)]),
        "witness_share": time_witness(learner, data) / statistics.median(with_prefix),
        "peak_mib": peak_mib(),
    }


def small(args: argparse.Namespace) -> object:
    lora = LoraConfig(args.lora_rank) if args.lora_rank else None
    learner = LearnerConfig(max_grad_norm=1.0).build(ModelConfig(args.model, lora))
    data = make_data(8, 25, 8, 10, learner.model.vocab_size)
    rounds = [
        (seconds(learner.forward_backward, data, "cross_entropy"), seconds(learner.optim_step))
        for _ in range(args.repeats + 1)
    ]
    passes, steps = zip(*rounds[1:], strict=True)
    return {"forward_backward_seconds": summary(passes), "optim_step_seconds": summary(steps), "peak_mib": peak_mib()}


def memory(args: argparse.Namespace) -> object:
    shape = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = Qwen3Config(vocab_size=VOCABULARY, num_hidden_layers=2, head_dim=32, tie_word_embeddings=True, **shape)
    folder = random_model_folder("wide-vocabulary", lambda: config)
    learner = LearnerConfig(precision="float32", pack_tokens=8192).build(ModelConfig(str(folder)))
    idle = psutil.Process().memory_info().rss / 2**20
    # Rising, since the process's peak never falls.
    data = {length: make_data(1, 1, 1, length, VOCABULARY) for length in (2048, 4096, 8192, 16384)}
    rows = []
    for length in data:
        learner.forward_backward(data[length], "cross_entropy")
        learner.zero_grads()
        whole_logits = length * VOCABULARY * 4 / 2**20
        rows.append({"tokens": length, "peak_above_idle_mib": peak_mib() - idle, "whole_logits_mib": whole_logits})
    for row, batch in zip(rows, data.values(), strict=True):
        row["tensors_mib"] = tensor_peak_mib(learner.forward_backward, batch, "cross_entropy")
        learner.zero_grads()
    return rows


if __name__ == "__main__":
    cases = {"shared": shared, "small": small, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--lora-rank", type=int, help="for the small case")
    arguments = parser.parse_args()
    tune_cpu(torch.get_num_threads())  # The allocator settings of a run.
    print(json.dumps({"threads": torch.get_num_threads(), arguments.case: cases[arguments.case](arguments)}, indent=2))
