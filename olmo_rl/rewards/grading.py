"""The verifiers that compare a final answer with a reference: math, gsm8k, exact and format."""

from typing import Any

from olmo_rl.rewards import answers
from olmo_rl.rewards.equivalence.compare import same_value
from olmo_rl.rewards.equivalence.notation import tidy
from olmo_rl.rewards.equivalence.plain import plain_number
from olmo_rl.rewards.equivalence.units import split_unit


def math(completion: str, ground_truth: Any) -> bool:
    """The last box, or else the last "Answer:" line, has the reference's value."""
    answer, reference = answers.final_answer(completion), str(ground_truth)
    if "\\boxed" in reference:  # a worked solution
        reference = answers.final_answer(reference) or reference
    return answer is not None and same_value(answer, reference)


def gsm8k(completion: str, ground_truth: Any) -> bool:
    """The last number is the reference."""
    result = tidy(str(ground_truth).rpartition("####")[2])
    reference = plain_number(split_unit(result)[0].removesuffix("%").strip())
    if reference is None:
        raise ValueError(f"The gsm8k verifier compares numbers, but the reference is {ground_truth!r}.")
    return plain_number(answers.last_number(completion) or "") == reference


def exact(completion: str, ground_truth: Any) -> bool:
    """The completion, or its marked final answer, is the reference but for white space at its ends."""
    return str(ground_truth).strip() in (answers.conclusion(completion)[0].strip(), answers.final_answer(completion))


def think_format(completion: str, ground_truth: Any) -> bool:
    """</think> is followed, after white space only, by a closed <answer> element."""
    return answers.answer_element(completion) is not None
