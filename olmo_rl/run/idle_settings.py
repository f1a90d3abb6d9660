"""Settings that do nothing because of another one.

They draw a warning, not a refusal, because a sweep over the other setting is an ordinary thing to run.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from olmo_rl.run.config import BaseRunConfig, RunConfig

log = logging.getLogger(__name__)


class _Rule(NamedTuple):
    keys: str
    """Patterns, with spaces between them."""
    is_idle: Callable[[Any], bool]
    when: str


_FOR_ANY_RUN = [
    _Rule("trainer.load_*_state", lambda run: run.trainer.load_path is None, "without trainer.load_path"),
    _Rule("trainer.checkpoints_to_eval", lambda run: True, "in training: use `olmo-rl eval`"),
    _Rule("trainer.bookkeeping_soft_timeout", lambda run: True, "here: use train_module.watchdog_seconds"),
    _Rule("trainer.async_bookkeeping", lambda run: run.trainer.async_bookkeeping, "here: ranks would fall out of step"),
    _Rule("trainer.device", lambda run: True, "here: learners use the GPUs that CUDA_VISIBLE_DEVICES shows"),
    _Rule("train_module.shared_prefix", lambda run: run.train_module.deterministic, "with train_module.deterministic"),
]
_FOR_A_POLICY = [
    _Rule("eval.*", lambda run: not run.eval.sets, "without eval.sets"),
    _Rule("eval.*", lambda run: run.trainer.no_evals, "with trainer.no_evals"),
    _Rule("eval.top_p", lambda run: run.eval.temperature == 0, "while eval.temperature is 0"),
    _Rule(
        "train_module.loss.kl_estimator train_module.reference.*",
        lambda run: not run.train_module.loss.kl_weight,
        "while train_module.loss.kl_weight is 0",
    ),
    _Rule(
        "train_module.reference.update_rate",
        lambda run: run.train_module.reference.update_every is None,
        "without train_module.reference.update_every",
    ),
    _Rule(
        "train_module.loss.rho_*",
        lambda run: run.train_module.loss.old_from_sampler,
        "with train_module.loss.old_from_sampler",
    ),
    _Rule(
        "data_loader.rewards.overlong_penalty",
        lambda run: not run.data_loader.rewards.overlong_tokens,
        "while data_loader.rewards.overlong_tokens is 0",
    ),
    _Rule(
        "data_loader.max_turns data_loader.max_tool_* data_loader.max_output_tokens data_loader.call_seconds "
        "data_loader.tool_* data_loader.describe_tools",
        lambda run: not run.data_loader.has_turns,
        "without data_loader.tools, mcp_servers or env",
    ),
    _Rule(
        "data_loader.rewards.judge.*",
        lambda run: run.data_loader.rewards.judge.model is None,
        "without data_loader.rewards.judge.model",
    ),
    _Rule(
        "data_loader.engine.gpu_memory data_loader.engine.vllm_args",
        lambda run: run.data_loader.engine.kind != "vllm",
        "unless data_loader.engine.kind is vllm",
    ),
    _Rule(
        "data_loader.engine.verify_weights",
        lambda run: run.data_loader.engine.in_process,
        "on an engine in the learner's process",
    ),
]


def warn_of_idle_settings(config: BaseRunConfig, recipe: BaseRunConfig | None = None) -> None:
    """Of those that differ from the built-in recipe that the config was made from, or else from the defaults."""
    rules = _FOR_ANY_RUN + (_FOR_A_POLICY if isinstance(config, RunConfig) else [])
    for key in _keys_set(config, recipe, ""):
        for rule in rules:
            if any(fnmatchcase(key, pattern) for pattern in rule.keys.split()) and rule.is_idle(config):
                log.warning(f"{key} has no effect {rule.when}.")
                break


def _keys_set(section: Any, baseline: Any, prefix: str) -> Iterator[str]:
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if isinstance(baseline, type(section)):
            usual = getattr(baseline, field.name)
        else:
            usual = field.default_factory() if callable(field.default_factory) else field.default
        if dataclasses.is_dataclass(value):
            yield from _keys_set(value, usual, f"{prefix}{field.name}.")
        elif value != usual and value != {}:
            yield prefix + field.name
