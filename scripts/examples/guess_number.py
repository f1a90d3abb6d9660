"""A game as an environment: find a number from 1 to 16 by guessing, with hints.

olmo-rl train scripts/examples/guess_number.py
"""

import re
from typing import Any

from olmo_rl import Env, EnvStep

HIGHEST = 16


class GuessNumber(Env):
    def __init__(self, answer: int) -> None:
        self.secret = int(answer)

    def step(self, message: Any) -> EnvStep:
        numbers = re.findall(r"\d{1,9}", message["content"])
        if not numbers:
            return EnvStep("Reply with one number.")
        guess = int(numbers[-1])
        if guess == self.secret:
            return EnvStep(reward=1.0, done=True)
        return EnvStep("Higher." if guess < self.secret else "Lower.")


def rows() -> list[dict[str, Any]]:
    prompt = f"I am thinking of a number from 1 to {HIGHEST}. Guess it. Reply with only a number."
    return [{"prompt": prompt, "answer": secret} for secret in range(1, HIGHEST + 1)]


def recipe() -> Any:
    from olmo_rl import EvalConfig, PromptDatasetConfig, load_recipe

    config: Any = load_recipe("quickstart")
    config.dataset = PromptDatasetConfig([f"{__file__}:rows"], verifier="passthrough")
    config.data_loader = config.data_loader.replace(
        env=f"{__file__}:GuessNumber", max_turns=5, max_turn_tokens=6, max_tokens=160
    )
    config.eval = EvalConfig()
    config.trainer.save_folder = "runs/guess-number"
    return config
