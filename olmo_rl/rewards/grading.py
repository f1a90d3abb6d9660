"""The verifiers that compare a final answer with a reference: math, gsm8k, exact and format."""

import functools
import re
from fractions import Fraction
from typing import Any

from olmo_rl.rewards import answers, clock


@functools.cache
def _symbolic() -> Any:
    with clock.untimed():
        from olmo_rl.rewards import symbolic

        symbolic.warm_up()
    return symbolic


def same_value(answer: str, reference: str) -> bool:
    """Plain numbers, words and equal spellings are settled here, without importing math-verify."""
    if answer == reference or max(len(answer), len(reference)) > answers.MAX_ANSWER_SIZE:
        return answer == reference
    if all(text.isascii() and text.isdigit() for text in (answer, reference)):
        return int(answer) == int(reference)
    answer, reference = answers.tidy(answer), answers.tidy(reference)
    given, wanted = (answers.plain_number(text.removesuffix("\\%").strip()) for text in (answer, reference))
    if given is not None and wanted is not None:
        # 35% is 35, with its mark ignored, and it is 0.35.
        scale = Fraction(100) ** (reference.endswith("%") - answer.endswith("%"))
        # A reference with this many digits went through a float, which cannot hold 1/3.
        rounded = "." in reference and len(reference.replace(".", "").lstrip("-0")) >= 15
        return wanted in (given, given * scale) or (rounded and abs(given - wanted) <= abs(wanted) / 10**14)
    spelt, spelt_reference = answers.spelling(answer), answers.spelling(reference)
    if not spelt or spelt == spelt_reference:
        return bool(spelt)
    if re.fullmatch(r"[^\W\d_]{4,}", spelt_reference) and spelt.isalpha():  # as a product, "east" would equal "seat"
        return False
    # The parser would add up 6 7, and drop the base of 52_8.
    bases = {match[1] for text in (spelt, spelt_reference) if (match := re.fullmatch(r"[\d.]+_\{?(\d+)\}?", text))}
    if len(bases) > 1 or re.fullmatch(r"-?\d+( \d+)+", spelt):
        return False
    return _symbolic().equivalent(answer, reference)


def math(completion: str, ground_truth: Any) -> bool:
    """The last box, or else the last "Answer:" line, has the reference's value."""
    answer, reference = answers.final_answer(completion), str(ground_truth)
    if "\\boxed" in reference:  # a worked solution
        reference = answers.final_answer(reference) or reference
    return answer is not None and same_value(answer, reference)


def gsm8k(completion: str, ground_truth: Any) -> bool:
    """The last number is the reference."""
    reference = answers.plain_number(answers.tidy(str(ground_truth).rpartition("####")[2]).removesuffix("\\%"))
    if reference is None:
        raise ValueError(f"The gsm8k verifier compares numbers, but the reference is {ground_truth!r}.")
    return answers.plain_number(answers.last_number(completion) or "") == reference


def exact(completion: str, ground_truth: Any) -> bool:
    """The completion, or its marked final answer, is the reference but for white space at its ends."""
    return str(ground_truth).strip() in (answers.conclusion(completion)[0].strip(), answers.final_answer(completion))


def think_format(completion: str, ground_truth: Any) -> bool:
    """</think> is followed, after white space only, by a closed <answer> element."""
    return answers.answer_element(completion) is not None
