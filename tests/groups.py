"""Hand-made groups."""

from olmo_rl.objectives.advantages import AdvantageEstimator
from olmo_rl.objectives.policy import PolicyLossConfig
from olmo_rl.train.policy_batch import plan_step
from olmo_rl.types import Completion, Episode, Group, Prompt


def episode(tokens, reward, finish="stop", logprobs=None, **fields):
    completion = Completion(tuple(tokens), tuple(logprobs or [-1.0] * len(tokens)), (0,) * len(tokens), finish)
    return Episode(completion, fields.pop("text", "text"), reward, **fields)


def group(*episodes, id=0, prompt=(5, 2, 6)):
    return Group(id, 0, Prompt(f"row{id}", tuple(prompt), ground_truth="7"), episodes)


def plan_of(groups, advantages="centered", max_tokens=None, **loss):
    return plan_step(groups, AdvantageEstimator(advantages)(groups), PolicyLossConfig(**loss), max_tokens=max_tokens)
