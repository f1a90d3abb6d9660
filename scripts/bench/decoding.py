"""Decoding against this machine's limits. `Sampler.sample` is timed whole: 16 prompt tokens, 64 new ones. Prints JSON.

few_rows   8 rows: weight bytes read a second, against summing 400 MB
many_rows  64 rows: FLOPs a second, against a 2,048-square product in the same precision
crowded    8 rows beside one busy process, against an idle machine
"""

import argparse
import json
import time
from collections.abc import Callable

import torch
import workloads

from olmo_rl import LearnerConfig, ModelConfig, Sampler
from olmo_rl.engines.embedded.threads import release_cpu_threads
from olmo_rl.run.process import tune_cpu

PROMPT, NEW_TOKENS = list(range(100, 116)), 64


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def machine_limits(dtype: torch.dtype) -> tuple[float, float]:
    """Bytes and FLOPs a second, each the best of five."""
    numbers, (a, b, out) = torch.ones(100_000_000), torch.randn(3, 2048, 2048).to(dtype)
    bandwidth = numbers.nbytes / min(seconds(numbers.sum) for _ in range(5))
    peak = 2 * 2048**3 / min(seconds(lambda: torch.mm(a, b, out=out)) for _ in range(5))
    release_cpu_threads()
    return bandwidth, peak


def measure(model: str, precision: str, repeats: int) -> dict[str, list[float]]:
    learner = LearnerConfig(precision=precision).build(ModelConfig(model))
    sampler, dtype = Sampler(learner), learner.policy.dtype
    weights = sum(parameter.numel() for parameter in learner.model.parameters())

    def decode(rows: int, tokens: int = NEW_TOKENS) -> float:
        return seconds(lambda: sampler.sample([PROMPT], samples=rows, max_tokens=tokens, stop_tokens=[]))

    decode(64, 4)
    rounds = []
    for _ in range(repeats):
        bandwidth, peak = machine_limits(dtype)
        few, many = decode(8), decode(64)
        with workloads.one_busy_process():
            crowded = decode(8)
        rounds.append(
            {
                "few_rows": NEW_TOKENS * weights * dtype.itemsize / few / bandwidth,
                "many_rows": NEW_TOKENS * 64 * 2 * weights / many / peak,
                "crowded": few / crowded,
                "few_rows_seconds": few,
                "many_rows_seconds": many,
                "gigabytes_a_second": bandwidth / 1e9,
                "gflops": peak / 1e9,
            }
        )
    return {name: [one[name] for one in rounds] for name in rounds[0]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--precision", choices=workloads.PRECISIONS, default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    tune_cpu(torch.get_num_threads())
    print(json.dumps(measure(args.model, args.precision, args.repeats)))
