"""Supervised fine-tuning: teach a model to spell out digits. Usage: python sft.py [MODEL [OUT]]

For conversations in a file, use `olmo-rl train sft`.
"""

import sys

from olmo_rl import Datum, LearnerConfig, ModelConfig, load_tokenizer

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def main(model: str = "tiny", steps: int = 20, lr: float = 3e-3, out: str | None = None) -> list[float]:
    tokenizer = load_tokenizer(model)
    learner = LearnerConfig().build(ModelConfig(model))

    data = []
    for digit, word in enumerate(WORDS):
        messages = [{"role": "user", "content": f"Spell {digit}."}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        tokens = prompt + tokenizer.encode(word, add_special_tokens=False) + [tokenizer.eos_token_id]
        inputs = {"target_tokens": tokens[1:], "weights": [1.0] * (len(tokens) - 1)}
        # The prompt's last position predicts the reply's first token. Earlier ones get no loss.
        data.append(Datum(tokens[:-1], inputs, first_target=len(prompt) - 1))
    targets = sum(len(datum.model_input) - datum.first_target for datum in data)

    history = []
    for step in range(steps):
        result = learner.forward_backward(data, "cross_entropy")
        learner.optim_step(lr=lr)
        history.append(result.loss / targets)
        print(f"step {step}: loss per token {history[-1]:.3f}")
    if out is not None:
        learner.export(out)
    return history


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main(out="spelling-model")
    else:
        main(sys.argv[1], lr=3e-5, out=sys.argv[2] if len(sys.argv) > 2 else "spelling-model")
