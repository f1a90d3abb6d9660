"""Instruction following: the share of a row's constraints that the reply meets.

`constraints` has IFEval's own 25, `training_constraints` the 29 that Olmo 3 added for training, and `tulu` the older
set of Tulu 3. Each constraint is a function of the reply, whose docstring gives the instruction that it checks.
"""

from collections.abc import Sequence
from typing import Any

from olmo_rl.rewards import answers
from olmo_rl.rewards.ifeval.rows import Check, read_constraints, read_tulu_constraints


def ifeval(completion: str, ground_truth: Any) -> float:
    """The truth names constraints and their arguments: `{"instruction_id": [...], "kwargs": [...]}`."""
    return _share_met(completion, read_constraints(ground_truth))


def ifeval_old(completion: str, ground_truth: Any) -> float:
    """The truth is Tulu 3's: `{"func_name": ..., ...}`, with the arguments beside the name."""
    return _share_met(completion, read_tulu_constraints(ground_truth))


def check_ifeval(ground_truth: Any) -> None:
    """Raises a `ValueError` that says why, if the row cannot be checked."""
    read_constraints(ground_truth)


def check_ifeval_old(ground_truth: Any) -> None:
    """Raises a `ValueError` that says why, if the row cannot be checked."""
    read_tulu_constraints(ground_truth)


def _share_met(completion: str, checks: Sequence[Check]) -> float:
    reply = answers.after_thinking(completion).replace("<answer>", "").replace("</answer>", "").strip()
    if not reply:  # saying nothing would obey every ban
        return 0.0
    return sum(check(reply) for check in checks) / len(checks)
