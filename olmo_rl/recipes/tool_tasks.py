"""The rows, tools and environments of the built-in tasks with tools. Tool workers import it, so it stays light."""

import ast
import operator
import random
import string
from collections.abc import Callable
from typing import Any

from olmo_rl.envs.protocol import Env, EnvStep
from olmo_rl.types import Message

_ALPHABETS = {"digits": string.digits, "capitals": string.ascii_uppercase}
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def sealed_requests() -> list[dict[str, Any]]:
    """The prompts say nothing of what is wanted."""
    return [{"prompt": f"{number // 2}?", "answer": list(_ALPHABETS)[number % 2]} for number in range(64)]


class Sealed(Env):
    """A sealed note says whether to reply in digits or in capitals. Without a look, a reply is right by chance."""

    def __init__(self, answer: str) -> None:
        self.wanted = _ALPHABETS[answer]
        self.unwanted = "".join(_ALPHABETS.values()).replace(self.wanted, "")
        self.tools = [self.peek]

    def peek(self) -> str:
        """Shows the note."""
        return self.wanted[0] * 64  # Long, so that a random model, which attends to all alike, is swayed by it.

    def step(self, message: Message) -> EnvStep:
        if message.get("tool_calls"):
            # A random model cannot read the note yet, so at first this is its only reason to look.
            return EnvStep(reward=0.5)
        text = message["content"]
        balance = sum(letter in self.wanted for letter in text) - sum(letter in self.unwanted for letter in text)
        return EnvStep(reward=balance / 8, done=True)


def calc(expression: str) -> str:
    """Computes with numbers, + - * / and parentheses.

    Args:
        expression: Such as 12 * 34.
    """
    return str(_value(ast.parse(expression.replace(",", ""), mode="eval").body))


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return node.value
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_value(node.operand)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_value(node.left), _value(node.right))
    raise ValueError("use only numbers and + - * /")


def products_train() -> list[dict[str, Any]]:
    return _products(slice(64, None))


def products_held_out() -> list[dict[str, Any]]:
    return _products(slice(64))


def _products(part: slice) -> list[dict[str, Any]]:
    """Products of two 4-digit numbers, after one worked example. No factor appears twice."""
    example = [
        {"role": "system", "content": "Use the calculator."},
        {"role": "user", "content": "What is 12 * 34?"},
        {"role": "assistant", "content": "<calc>12 * 34</calc>"},
        {"role": "tool", "content": "408"},
        {"role": "assistant", "content": "The answer is 408."},
    ]
    factors = random.Random(0).sample(range(1000, 10_000), 4096)
    rows = []
    for left, right in list(zip(factors[::2], factors[1::2], strict=True))[part]:
        question = {"role": "user", "content": f"What is {left} * {right}?"}
        rows.append({"messages": [*example, question], "answer": left * right})
    return rows
