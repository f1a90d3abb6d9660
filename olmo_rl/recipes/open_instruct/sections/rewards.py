"""Verifiers, code and judges."""

import re

from olmo_rl.recipes.open_instruct.draft import Draft
from olmo_rl.recipes.open_instruct.parse import refusal
from olmo_rl.recipes.open_instruct.sections.job import JUDGE_URL_VARIABLE, variables

_REWARDS = "data_loader.rewards"
_VERIFIER_NAMES = {"strict_math": "math", "string_matcher": "exact"}
_CODE = {
    "code_max_execution_time": "cpu_seconds",
    "code_pass_rate_reward_threshold": "pass_threshold",
    "code_apply_perf_penalty": "time_penalty",
}
_JUDGE = {
    "llm_judge_max_tokens": "max_tokens",
    "llm_judge_max_context_length": "context_tokens",
    "llm_judge_temperature": "temperature",
    "llm_judge_timeout": "timeout",
}


def translate_rewards(draft: Draft) -> None:
    flags = draft.flags
    is_verified = flags["apply_verifiable_reward"]
    draft.set(f"{_REWARDS}.scale", flags["verification_reward"] if is_verified else 0.0, "apply_verifiable_reward")
    if flags["apply_r1_style_format_reward"]:
        names = ("apply_r1_style_format_reward", "additive_format_reward")
        if flags["additive_format_reward"] or not is_verified:
            draft.set(f"{_REWARDS}.format_reward", flags["r1_style_format_reward"], *names, "r1_style_format_reward")
        else:
            draft.set(f"{_REWARDS}.require_format", True, *names)
    if flags["non_stop_penalty"]:
        names = ("non_stop_penalty", "non_stop_penalty_value")
        draft.set(f"{_REWARDS}.truncated_reward", flags["non_stop_penalty_value"], *names)
    if remap := flags["remap_verifier"]:
        old, _, new = remap.lower().partition("=")
        if not old or not new:
            draft.refuse("remap_verifier", f"takes OLD=NEW, not '{remap}'")
        elif reason := refusal(new):
            draft.refuse("remap_verifier", reason)
        draft.set(f"{_REWARDS}.verifiers", {old: _VERIFIER_NAMES.get(new, new)}, "remap_verifier")


def translate_code(draft: Draft) -> None:
    flags = draft.flags
    if not flags.given.keys() & {*_CODE, "code_api_url"}:
        return
    for flag, key in _CODE.items():
        draft.set(f"{_REWARDS}.code.{key}", flags[flag], flag)
    if flags["code_api_url"]:
        draft.change(
            "code_api_url",
            "programs run in olmo-rl's own sandbox, with real pipes and a limit on CPU time, so some are graded "
            f"otherwise. To use the service instead, set {_REWARDS}.code.url",
        )


def translate_judge(draft: Draft) -> None:
    flags = draft.flags
    if not flags.given.keys() & {*_JUDGE, "llm_judge_model"}:
        return
    for flag, key in _JUDGE.items():
        draft.set(f"{_REWARDS}.judge.{key}", flags[flag], flag)
    if not flags["llm_judge_model"]:
        draft.change("llm_judge_model", f"not given, and there is no default judge: set {_REWARDS}.judge.model")
        return

    # LiteLLM's names begin with the provider, but for OpenAI's.
    provider, _, model = flags["llm_judge_model"].partition("/")
    if not model:
        provider, model = "openai", provider
    draft.set(f"{_REWARDS}.judge.model", model, "llm_judge_model")
    draft.change("llm_judge_model", "the judge is asked in other words, and a sample that it fails on is masked, not 0")
    if provider == "openai":
        draft.set(f"{_REWARDS}.judge.url", "https://api.openai.com/v1", "llm_judge_model")
        draft.set(f"{_REWARDS}.judge.api_key_env", "OPENAI_API_KEY", "llm_judge_model")
    elif provider != "hosted_vllm":
        draft.refuse(
            "llm_judge_model",
            "a judge needs an OpenAI-compatible endpoint. Name it as hosted_vllm/MODEL, and give its address as "
            f"--env {JUDGE_URL_VARIABLE}=URL",
        )
    elif url := variables(draft, "env").get(JUDGE_URL_VARIABLE):
        draft.set(f"{_REWARDS}.judge.url", url, "env")
    else:
        learner_gpus = sum(int(count) for count in flags["num_learners_per_node"] if count.isdecimal())
        engine_gpus = flags["vllm_num_engines"] * flags["vllm_tensor_parallel_size"]
        gpus = _judge_gpus(model, has_own_node=learner_gpus + engine_gpus > 8)
        draft.set("launch.judge.gpus", gpus, "llm_judge_model")
        draft.change(
            "llm_judge_model",
            f"the script gives no {JUDGE_URL_VARIABLE}, so `launch` serves the judge on {gpus} more GPU(s). To use "
            f"one that is running, set {_REWARDS}.judge.url and remove launch.judge",
        )


def _judge_gpus(model: str, has_own_node: bool) -> int:
    """By the size in its name. A large model has enough attention heads to spread over a whole node."""
    size = re.search(r"(?i)(?<![a-z\d.])(\d+(?:\.\d+)?)b\b", model)
    billions = float(size[1]) if size else 0
    if billions < 20:
        return 1
    return 8 if has_own_node or billions > 40 else 2
