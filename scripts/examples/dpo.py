"""Direct preference optimization through a custom loss, with LoRA. Usage: python dpo.py [MODEL]"""

import sys
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from olmo_rl import Datum, LearnerConfig, LoraConfig, ModelConfig, ReferenceConfig, load_tokenizer

BETA = 0.1


def main(model: str = "tiny", steps: int = 12, lr: float = 3e-3) -> list[float]:
    tokenizer = load_tokenizer(model)
    learner = LearnerConfig().build(ModelConfig(model, LoraConfig(rank=8)))

    data = []  # Each chosen reply, then its rejected one.
    for thing in ("salt", "bread", "water", "map"):
        messages = [{"role": "user", "content": f"Pass the {thing}."}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        for reply in ("Here you are.", "Get it yourself."):
            tokens = prompt + tokenizer.encode(reply, add_special_tokens=False) + [tokenizer.eos_token_id]
            data.append(Datum(tokens[:-1], {"target_tokens": tokens[1:]}, first_target=len(prompt) - 1))
    # Under LoRA the reference is the same model with its adapters off.
    reference = torch.stack([logprobs.sum() for logprobs in ReferenceConfig().build(learner).forward(data)])

    def dpo_loss(data: Sequence[Datum], logprobs: list[Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        rewards = BETA * (torch.stack([values.sum() for values in logprobs]) - reference)
        margins = rewards[0::2] - rewards[1::2]
        return -F.logsigmoid(margins).mean(), {"margin": margins.mean()}

    history = []
    for step in range(steps):
        result = learner.forward_backward_custom(data, dpo_loss)
        learner.optim_step(lr=lr)
        history.append(result.metrics["margin"])
        print(f"step {step}: loss {result.loss:.3f}, margin {history[-1]:.3f}")
    return history


if __name__ == "__main__":
    main() if len(sys.argv) == 1 else main(sys.argv[1], lr=1e-4)
