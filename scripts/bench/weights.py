"""What one update to several bfloat16 engines costs the learner, with the relay and without. Prints JSON.

Bytes are those of all its TCP connections, calls included, in copies of the model. Where Linux allows, each engine has
a network namespace and a link of limited speed, and times are taken there; otherwise all is on loopback.

whole    the first update, which holds every value
changed  after one step of Adam at a rate of 1e-6
lora     after one step on a rank-32 adapter
direct   the whole model to each engine, as without the relay
"""

import argparse
import asyncio
import json
import time
from typing import Any

import torch
import workloads
from namespaces import NamespaceSite, run_again_in_a_namespace
from traffic import bytes_sent

from olmo_rl import Datum, EngineConfig, Learner, LearnerConfig, LoraConfig, ModelConfig, load_tokenizer
from olmo_rl.engines.layout import remote_pool
from olmo_rl.engines.updates.direct import DirectPublisher
from olmo_rl.nn.hub import load_hf_config, model_folder


def take_a_step(learner: Learner, model: str, rate: float) -> None:
    """Adam's first step moves every weight by the full rate, which no later one does."""
    tokens = load_tokenizer(model).encode("What is 12 + 7? Seven more than twelve is nineteen. Answer: 19")
    inputs = {"target_tokens": tokens[1:], "weights": [1.0] * (len(tokens) - 1)}
    learner.forward_backward([Datum(tokens[:-1], inputs)], "cross_entropy")
    learner.optim_step(lr=rate)


@torch.no_grad()
def spread_within_rounding(learner: Learner) -> None:
    """As later in a run. At its start each weight is a bfloat16 number, and so as far as can be from changing."""
    generator = torch.Generator().manual_seed(0)
    for parameter in learner.model.parameters():
        spacing = 2.0 ** (parameter.abs().log2().floor() - 7)
        parameter += spacing * (torch.rand(parameter.shape, generator=generator) - 0.5)


async def measure(args: argparse.Namespace, site: NamespaceSite | None) -> dict[str, Any]:
    config = EngineConfig(count=args.engines, precision="bfloat16", relay=True, max_sequences=1, max_restarts=0)
    pool = remote_pool(config, load_hf_config(args.model), model_folder(args.model), 64, learners=1, site=site)
    learner = LearnerConfig().build(ModelConfig(args.model))
    model_bytes = 2 * sum(parameter.numel() for parameter in learner.model.parameters())
    versions = iter(range(100))

    async def publish() -> dict[str, float]:
        before, started = bytes_sent(), time.perf_counter()
        await asyncio.to_thread(pool.publish, next(versions), learner.weights())
        return {"seconds": time.perf_counter() - started, "copies": (bytes_sent() - before) / model_bytes}

    results: dict[str, Any] = {"engines": args.engines, "megabits": args.megabits if site else None}
    await pool.start()
    try:
        spread_within_rounding(learner)
        results["whole"] = await publish()
        await asyncio.to_thread(take_a_step, learner, args.model, 1e-6)
        results["changed"] = await publish()

        # An adapter on a tied head would need other engines.
        learner = LearnerConfig().build(ModelConfig(args.model, LoraConfig(32, unembedding=False)))
        await asyncio.to_thread(take_a_step, learner, args.model, 1e-3)  # The first moves only one of its factors.
        await publish()
        await asyncio.to_thread(take_a_step, learner, args.model, 1e-3)
        adapter_bytes = 2 * sum(one.numel() for one in learner.model.parameters() if one.requires_grad)
        results["lora"] = await publish() | {"adapter_copies": adapter_bytes / model_bytes}

        pool.publisher = DirectPublisher(torch.bfloat16)
        results["direct"] = await publish()
    finally:
        await pool.close()
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--engines", type=int, default=8)
    parser.add_argument("--megabits", type=int, default=1000, help="each link's speed, a second")
    args = parser.parse_args()
    model_folder(args.model)  # While there is a network.
    site = NamespaceSite(args.engines, args.megabits) if run_again_in_a_namespace() else None
    print(json.dumps(asyncio.run(measure(args, site))))
