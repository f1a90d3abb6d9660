"""Finding a completion's final answer.

A policy may write anything, so each search here takes time in proportion to the text.
"""

import re
from collections.abc import Sequence
from typing import Any

from olmo_rl.rewards.equivalence.notation import spelling, tidy
from olmo_rl.rewards.equivalence.plain import MAX_ANSWER_SIZE, plain_number, words
from olmo_rl.rewards.equivalence.shapes import read_choice
from olmo_rl.rewards.equivalence.units import split_unit

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_ANSWER_LABEL = re.compile(r"(?i)answer[*_ ]{0,4}[:：]")
_BOLD = re.compile(r"(?<![\w)])\*\*|\*\*(?![\w(-])")  # and not the power in 2**5
_IN_PROSE = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:\\frac\{\d+\}\{\d+\}|(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:/\d+)?|(?<![\w.])\.\d+)"
)
_PROMPT_TAIL = 16
"""How many of a prompt's last tokens are searched for a <think> tag."""


def opens_thinking(prompt_tokens: Sequence[int], tokenizer: Any) -> bool:
    """Whether the reply begins inside a <think> block. Only the very end counts: a prompt may well speak of the tag."""
    tail = tokenizer.decode(list(prompt_tokens[-_PROMPT_TAIL:]), skip_special_tokens=False)
    return tail.rstrip().endswith("<think>")


def answer_element(text: str) -> str | None:
    """What is inside the <answer> element that directly follows the last </think>."""
    inside, closed, _ = after_thinking(text).lstrip().partition("</answer>")
    if "</think>" in text and closed and inside.startswith("<answer>"):
        return inside.removeprefix("<answer>")
    return None


def after_thinking(text: str) -> str:
    """What follows the last </think>. While a <think> is still open there is nothing yet."""
    text = text.rpartition("</think>")[2]
    return "" if "<think>" in text else text


def conclusion(text: str) -> tuple[str, bool]:
    """The part that counts: what follows the thinking, or else its last <answer> element, and whether it is that."""
    text = after_thinking(text)
    before, closed, _ = text.rpartition("</answer>")
    _, opened, inside = before.rpartition("<answer>")
    return (inside, True) if opened and closed else (text, False)


def final_answer(text: str) -> str | None:
    """The last box; with no box, the last "Answer:" line, or all of an <answer> element."""
    text, is_element = conclusion(text)
    if box := _BOX.match(text, max(text.rfind("\\boxed"), text.rfind("\\fbox"), 0)):
        return _box_content(text, box.end())
    if labels := [label.end() for label in _ANSWER_LABEL.finditer(text)]:
        return _answer_line(text[labels[-1] :])
    if is_element:
        return text.strip() or None
    return None


def _answer_line(text: str) -> str | None:
    text = text.lstrip("*_ \t\r\n")
    if closer := {"\\[": "\\]", "$$": "$$"}.get(text[:2]):  # display math may take several lines
        line = text[2:].partition(closer)[0]
    else:
        line = text.partition("\n")[0]
    line = _BOLD.sub("", line).strip()
    return re.sub(r"(?i)^the (final )?answer is:?| I hope it is correct\.?$", "", line).strip() or None


def _box_content(text: str, start: int) -> str | None:
    if not text.startswith("{", start):
        bare = re.match(r"[^\s$]+", text[start : start + MAX_ANSWER_SIZE])
        return bare[0] if bare else None
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start + 1 : brace.start()].strip() or None
    return None


def last_number(text: str) -> str | None:
    text = conclusion(text)[0].replace("−", "-").replace("{,}", ",").replace(",\\!", ",").replace("\\$", "$")
    numbers = _IN_PROSE.findall(text.replace("\\dfrac", "\\frac"))
    return numbers[-1].replace("$", "") if numbers else None


def vote(answer: str | None) -> str | None:
    """A key that the usual spellings of one answer share."""
    if answer is None or len(answer) > MAX_ANSWER_SIZE:
        return answer and answer[:MAX_ANSWER_SIZE]
    answer = tidy(answer)
    if choice := read_choice(answer):
        return choice[0]
    answer = split_unit(answer)[0].removesuffix("%").strip()
    number = plain_number(answer)
    return str(number) if number is not None else words(answer) or spelling(answer)
