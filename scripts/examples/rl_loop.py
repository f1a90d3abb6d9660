"""A whole RL loop: reward replies for being made of digits. Usage: python rl_loop.py [MODEL]"""

import sys
from collections.abc import Sequence
from statistics import fmean

from olmo_rl import Datum, LearnerConfig, ModelConfig, Sampler, load_tokenizer

MAX_TOKENS = 8


def main(model: str = "tiny", steps: int = 20, lr: float = 1e-2) -> list[float]:
    tokenizer = load_tokenizer(model)
    learner = LearnerConfig().build(ModelConfig(model))
    sampler = Sampler(learner)
    chats = [[{"role": "user", "content": f"Digits {number}!"}] for number in range(4)]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    def reward(tokens: Sequence[int]) -> float:
        return min(1.0, sum(letter in "0123456789" for letter in tokenizer.decode(tokens)) / MAX_TOKENS)

    history = []
    for step in range(steps):
        data, means = [], []
        for prompt, group in zip(prompts, sampler.sample(prompts, max_tokens=MAX_TOKENS, samples=8), strict=True):
            means.append(fmean(reward(completion.tokens) for completion in group))
            for completion in group:
                tokens = [*prompt, *completion.tokens]
                inputs = {
                    "target_tokens": tokens[1:],
                    "logprobs": [0.0] * (len(prompt) - 1) + list(completion.logprobs),
                    "advantages": [reward(completion.tokens) - means[-1]] * (len(tokens) - 1),
                }
                data.append(Datum(tokens[:-1], inputs, first_target=len(prompt) - 1))
        learner.forward_backward(data, "importance_sampling")
        learner.optim_step(lr=lr)
        history.append(fmean(means))
        print(f"step {step}: reward {history[-1]:.3f}")
    return history


if __name__ == "__main__":
    main() if len(sys.argv) == 1 else main(sys.argv[1], lr=3e-5)
