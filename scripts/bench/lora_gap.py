"""The mean gap between an engine's and the learner's log-probs in bfloat16, under LoRA. Prints JSON.

base    before any training, which is what rounding alone gives
apart   after a few steps on the quickstart's sums, with the adapter beside the engine's weights
merged  the same adapter, added to the weights and rounded with them
"""

import argparse
import asyncio
import json
from statistics import fmean

import torch
import workloads

import olmo_rl as rl
from olmo_rl.engines.embedded.engine import TorchEngine
from olmo_rl.engines.protocol import Request, Sampling
from olmo_rl.engines.updates.adapters import unmerged
from olmo_rl.nn.hub import model_folder
from olmo_rl.types import Weights

TEMPERATURE = 1.3


def trained_state(model: rl.ModelConfig, steps: int) -> dict[str, object]:
    """In float32, which is faster where bfloat16 is emulated."""
    learner, tokenizer = rl.LearnerConfig(precision="float32").build(model), rl.load_tokenizer(model.name)
    rows = workloads.arithmetic()
    for step in range(steps):
        data = []
        for row in rows[8 * step : 8 * step + 8]:
            prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
            tokens = [*prompt, *tokenizer.encode(f"It is {row['answer']}."), tokenizer.eos_token_id]
            inputs = {"target_tokens": tokens[1:], "weights": [1.0] * (len(tokens) - 1)}
            data.append(rl.Datum(tokens[:-1], inputs, len(prompt) - 1))
        learner.forward_backward(data, "cross_entropy")
        learner.optim_step(lr=1e-4)
    return learner.state_dict(optim=False)


async def gap(learner: rl.Learner, weights: Weights) -> float:
    model = learner.model_config
    chat = workloads.arithmetic(held_out=True)[0]["prompt"]
    prompt = tuple(rl.load_tokenizer(model.name).apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
    engine = TorchEngine(model.engine_config(), model_folder(model.name), dtype=torch.bfloat16, max_length=128)
    await engine.start()
    try:
        await asyncio.to_thread(engine.publish, 0, weights)
        replies = await engine.generate(Request("gap", prompt, tuple(range(32)), Sampling(8, TEMPERATURE)))
    finally:
        await engine.close()
    sequences = [[*prompt, *reply.tokens] for reply in replies]
    data = [rl.Datum(tokens[:-1], {"target_tokens": tokens[1:]}, len(prompt) - 1) for tokens in sequences]
    gaps = []
    for reply, logprobs in zip(replies, learner.forward(data, temperature=TEMPERATURE), strict=True):
        gaps += (logprobs[len(prompt) - 1 :] - torch.tensor(reply.logprobs)).abs().tolist()
    return fmean(gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--steps", type=int, default=4)
    args = parser.parse_args()
    model = rl.ModelConfig(args.model, rl.LoraConfig(32))
    learner = rl.LearnerConfig(precision="bfloat16").build(model)
    result = {"base": asyncio.run(gap(learner, unmerged(learner.weights())))}
    learner.load_state_dict(trained_state(model, args.steps))
    result["apart"] = asyncio.run(gap(learner, unmerged(learner.weights())))
    result["merged"] = asyncio.run(gap(learner, learner.weights()))
    print(json.dumps(result))


if __name__ == "__main__":
    main()
