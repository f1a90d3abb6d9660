"""What every engine checks before it accepts a request or new weights."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from olmo_rl.engines.protocol import Request
from olmo_rl.engines.updates.adapters import adapter_shapes
from olmo_rl.errors import RunError, UsageError
from olmo_rl.nn.families import architecture_of
from olmo_rl.types import Completion, Weights

if TYPE_CHECKING:
    import torch


def check_request(request: Request, *, vocab_size: int, max_length: int) -> None:
    """Refuses a request that would crash an engine, or never end."""
    problem = next(_request_problems(request, vocab_size, max_length), None)
    if problem:
        raise UsageError(f"Request '{request.id}': {problem}.")


def _request_problems(request: Request, vocab_size: int, max_length: int) -> Iterator[str]:
    sampling = request.sampling
    if not request.prompt:
        yield "the prompt is empty"
    if not request.seeds or not all(0 <= seed < 2**63 for seed in request.seeds):
        yield "give one seed for each sample, at least one, each from 0 to 2**63 - 1"
    if sampling.max_tokens < 1:
        yield f"max_tokens is {sampling.max_tokens}, and must be at least 1"
    if not 0 <= sampling.temperature < math.inf:
        yield f"temperature is {sampling.temperature}, and must be 0 or a positive number"
    if not 0 < sampling.top_p <= 1:
        yield f"top_p is {sampling.top_p}, and must be above 0 and at most 1"
    if request.top_k is not None and request.top_k < 1:
        yield f"top_k is {request.top_k}, and must be at least 1"
    if request.top_logprobs and request.partial:
        yield "a request with top_logprobs cannot go on from partial completions"
    if not 0 <= request.top_logprobs <= vocab_size:
        yield f"it asks for the {request.top_logprobs} likeliest tokens of a vocabulary of {vocab_size}"
    if "" in sampling.stop_strings:
        yield "a stop string is empty"
    if len(request.prompt) + sampling.max_tokens > max_length:
        yield (
            f"its {len(request.prompt)} prompt tokens and max_tokens={sampling.max_tokens} exceed the engine's limit "
            f"of {max_length} tokens. Shorten the prompt or lower max_tokens"
        )
    if request.partial and len(request.partial) != len(request.seeds):
        yield f"it has {len(request.partial)} partial completions for {len(request.seeds)} seeds"
    if any(not len(part.tokens) == len(part.logprobs) == len(part.versions) for part in request.partial):
        yield "a partial completion needs one log-prob and one version for each token"
    for ids in (request.prompt, sampling.stop_tokens, *(part.tokens for part in request.partial)):
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < vocab_size:
                yield (
                    f"token id {token} is outside the model's vocabulary of {vocab_size}. "
                    "Use the tokenizer that belongs to this model"
                )


def starting_completions(request: Request) -> list[Completion]:
    """Where each sample starts. One that has no room left for another token is already finished."""
    return [
        replace(part, finish="length") if not part.finish and len(part.tokens) >= request.sampling.max_tokens else part
        for part in request.partial or [Completion()] * len(request.seeds)
    ]


def check_weights(shapes: Mapping[str, tuple[int, ...]], hf_config: Any) -> None:
    """Refuses, with a `ValueError`, an update that would leave part of an engine's model as it was."""
    _check_shapes(shapes, _expected_shapes(shapes, hf_config))


def _expected_shapes(announced: Mapping[str, tuple[int, ...]], hf_config: Any) -> dict[str, tuple[int, ...]]:
    model = architecture_of(hf_config).shapes()
    return model | adapter_shapes(announced, model)


def _check_shapes(shapes: Mapping[str, tuple[int, ...]], expected: Mapping[str, tuple[int, ...]]) -> None:
    problems = [f"{name} is missing" for name in expected if name not in shapes]
    for name, shape in shapes.items():
        if name not in expected:
            problems.append(f"{name} is not part of the model")
        elif tuple(shape) != expected[name]:
            problems.append(f"{name} has the shape {tuple(shape)}, not {expected[name]}")
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise ValueError(f"The new weights do not fit the engine's model: {'; '.join(problems[:3])}{more}.")


def checked_tensors(weights: Weights, hf_config: Any) -> Iterator[tuple[str, "torch.Tensor"]]:
    """Runs `weights.tensors()` to its end, then fails unless the tensors that really came were a whole update."""
    expected, seen = _expected_shapes(weights.shapes, hf_config), {}
    for name, tensor in weights.tensors():
        seen[name] = tuple(tensor.shape)
        if seen[name] == expected.get(name):
            yield name, tensor
    try:
        _check_shapes(seen, expected)
    except ValueError as error:
        raise RunError(str(error)) from None  # No longer a refusal: the caller has already taken the other tensors.
