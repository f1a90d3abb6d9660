"""Useful tokens a second of the embedded engine, or of transformers' `generate`. Prints JSON.

lengths     8 prompts of 60 tokens x 8 samples, with seeded lengths from 8 to 128
quickstart  8 of the quickstart's prompts x 8 samples of at most 16 tokens (ours only)
few-shot    4 prompts of 400 tokens that share 340, x 8 samples of 64 tokens
"""

import argparse
import asyncio
import json
import random
import time
from collections.abc import Sequence

import torch
import workloads
from transformers import AutoModelForCausalLM

from olmo_rl.engines.embedded.engine import TorchEngine
from olmo_rl.engines.protocol import Request, Sampling
from olmo_rl.nn.hub import load_hf_config, load_tokenizer, model_folder, stop_tokens
from olmo_rl.nn.precision import compute_dtype
from olmo_rl.nn.weights import FolderWeights
from olmo_rl.run.process import tune_cpu


def workload(case: str, model: str) -> list[Request]:
    """Requests. Lengths are set by `max_tokens`, so samples that differ in it are requests of their own."""
    rng, vocabulary = random.Random(0), range(load_hf_config(model).vocab_size)
    if case == "lengths":
        prompts = [tuple(rng.choices(vocabulary, k=60)) for _ in range(8)]
        return [Request(str(n), prompts[n // 8], (n,), Sampling(rng.randint(8, 128))) for n in range(64)]
    if case == "few-shot":
        examples = rng.choices(vocabulary, k=340)
        prompts, sampling = [examples + rng.choices(vocabulary, k=60) for _ in range(4)], Sampling(64)
    else:
        questions = [f"What is {rng.randint(1, 20)} + {rng.randint(1, 20)}?" for _ in range(8)]
        chats = [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": q}] for q in questions]
        prompts = load_tokenizer(model).apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        sampling = Sampling(16, stop_tokens=stop_tokens(model))
    return [Request(str(n), tuple(p), tuple(range(8 * n, 8 * n + 8)), sampling) for n, p in enumerate(prompts)]


async def ours(model: str, dtype: torch.dtype, requests: list[Request]) -> tuple[int, float]:
    engine = TorchEngine(load_hf_config(model), model_folder(model), dtype=dtype, max_length=512)
    await engine.start()
    try:
        await asyncio.to_thread(engine.publish, 0, FolderWeights(model_folder(model)))
        await engine.generate(Request("warm-up", (1,) * 60, tuple(range(64)), Sampling(2)))
        started = time.perf_counter()
        groups = await asyncio.gather(*map(engine.generate, requests))
        return sum(len(sample.tokens) for group in groups for sample in group), time.perf_counter() - started
    finally:
        await engine.close()


def peer(model: str, dtype: torch.dtype, requests: list[Request], batch_size: int) -> tuple[int, float]:
    """A batch runs for as long as its longest sample. Nobody knows the lengths ahead, so they are not sorted.

    Its static cache is slower than the default one on a CPU.
    """
    policy = AutoModelForCausalLM.from_pretrained(model_folder(model), dtype=dtype)
    samples = [(request.prompt, request.sampling.max_tokens) for request in requests for _ in request.seeds]

    def generate(prompts: Sequence[Sequence[int]], length: int) -> None:
        ids = torch.tensor(prompts)
        settings = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "eos_token_id": None}
        out = policy.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, **settings)
        assert out.shape[1] == ids.shape[1] + length

    generate([(1,) * 4] * batch_size, 2)
    started = time.perf_counter()
    for first in range(0, len(samples), batch_size):
        prompts, lengths = zip(*samples[first : first + batch_size], strict=True)
        generate(prompts, max(lengths))
    return sum(length for _, length in samples), time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("side", choices=["ours", "peer"])
    parser.add_argument("case", choices=["lengths", "quickstart", "few-shot"], nargs="?", default="lengths")
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--precision", choices=workloads.PRECISIONS, default="auto")
    parser.add_argument("--batch-size", type=int, default=64, help="the peer's")
    args = parser.parse_args()
    if (args.side, args.case) == ("peer", "quickstart"):
        parser.error("the quickstart case is for our engine only")
    tune_cpu(torch.get_num_threads())
    work = (args.model, compute_dtype(args.precision), workload(args.case, args.model))
    tokens, seconds = asyncio.run(ours(*work)) if args.side == "ours" else peer(*work, args.batch_size)
    print(json.dumps({"tokens": tokens, "seconds": seconds, "tokens_per_second": tokens / seconds}))
