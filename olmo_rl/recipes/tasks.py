"""The rows and verifiers of the built-in tasks. Verifier workers import this file, so it imports nothing heavy."""

import random
from typing import Any

DIGITS_WANTED = 8


def digit_requests() -> list[dict[str, Any]]:
    return [{"prompt": f"Digits {n}!", "answer": DIGITS_WANTED} for n in range(64)]


def digit_share(completion: str, ground_truth: Any) -> float:
    """A reward that even a random model earns a little of."""
    return min(1.0, sum(character in "0123456789" for character in completion) / int(ground_truth))


def arithmetic_train() -> list[dict[str, Any]]:
    return _arithmetic(slice(60, None))


def arithmetic_held_out() -> list[dict[str, Any]]:
    return _arithmetic(slice(60))


def _arithmetic(part: slice) -> list[dict[str, Any]]:
    """The sum and the difference of each pair of numbers from 1 to 20. A pair is held out with both its questions."""
    pairs = [(small, large) for small in range(1, 21) for large in range(small, 21)]
    random.Random(0).shuffle(pairs)
    return [
        {"prompt": f"What is {question}?", "answer": answer}
        for small, large in pairs[part]
        for question, answer in ((f"{small} + {large}", small + large), (f"{large} - {small}", large - small))
    ]
