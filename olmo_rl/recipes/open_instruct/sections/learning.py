"""Which rollouts are trained on, with what loss, and for how long."""

import math

from olmo_rl.recipes.open_instruct.draft import Draft

_LOSS = "train_module.loss"
_OLD_KL_NAMES = {"kl1": "0", "kl2": "1", "kl3": "2", "kl4": "3"}
_SCHEDULERS = {"linear": "linear_with_warmup", "cosine": "cos_with_warmup", "constant": "constant_with_warmup"}


def translate_sampling(draft: Draft) -> None:
    """These flags are keys as they stand. What is left to do is to say where they work otherwise."""
    flags = draft.flags
    draft.change("async_steps", "a rollout that would be too stale is waited for. open-instruct drops it")
    if not flags["inflight_updates"]:
        draft.change("inflight_updates", "weights always change in mid-generation here")
    elif "inflight_updates" in flags.given:
        draft.note("inflight_updates", "no effect: weights always change in mid-generation")
    if flags["filter_zero_std_samples"] and not flags["active_sampling"]:
        draft.change(
            "filter_zero_std_samples",
            "without active sampling, groups with equal rewards stay in the batch here, with advantage 0",
        )
    if flags["no_resampling_pass_rate"] is not None:
        draft.change(
            "no_resampling_pass_rate",
            "it is compared with the share of samples that are wholly right, and not with their mean score",
        )


def translate_loss(draft: Draft) -> None:
    flags = draft.flags
    if not flags["load_ref_policy"] and flags["beta"] and "beta" in flags.given:
        draft.refuse("beta", f"{flags['beta']} needs the reference that --load_ref_policy turns off")
    draft.set(f"{_LOSS}.kl_weight", flags["beta"] if flags["load_ref_policy"] else 0.0, "load_ref_policy")
    estimator = _OLD_KL_NAMES.get(flags["kl_estimator"], flags["kl_estimator"])
    draft.set(f"{_LOSS}.kl_estimator", int(estimator) if estimator.isdecimal() else estimator, "kl_estimator")

    if flags["loss_denominator"] == "token":
        average = "token" if flags["masked_mean_axis"] is None else "sequence"
        draft.set(f"{_LOSS}.average", average, "masked_mean_axis", "loss_denominator")
    elif (denominator := _positive_number(flags["loss_denominator"])) is None:
        draft.refuse("loss_denominator", f"takes 'token' or a number above 0, not '{flags['loss_denominator']}'")
    elif flags["masked_mean_axis"] is not None:
        draft.refuse("masked_mean_axis", "averages by sequence, which a constant --loss_denominator rules out")
    else:
        draft.set(f"{_LOSS}.average", "constant", "loss_denominator")
        draft.set(f"{_LOSS}.denominator", denominator, "loss_denominator")

    if flags["weight_decay"] and not flags["set_weight_decay_on_bias_and_norm"]:
        draft.change(
            "set_weight_decay_on_bias_and_norm",
            "weight decay applies to every parameter; see train_module.optim.group_overrides",
        )


def _positive_number(text: str) -> float | None:
    try:
        return float(text) if 0 < float(text) < math.inf else None
    except ValueError:
        return None


def translate_ratio(draft: Draft) -> None:
    """The correction by the learner-to-sampler ratio. In open-instruct a bound of 0 is no bound."""
    flags = draft.flags
    if flags["use_vllm_logprobs"]:  # the ratio is then 1
        return
    has_mask = flags["rho_mask_lower_bound"] or flags["rho_mask_upper_bound"]
    has_clamp = flags["rho_clamp_lower_bound"] or flags["rho_clamp_upper_bound"]
    # The older flag's 0 turned the whole correction off.
    is_off_by_cap = not has_clamp and flags.spelling("rho_clamp_upper_bound").startswith("--truncated")
    if not flags["use_rho_correction"] or is_off_by_cap:
        for key in ("rho_floor", "rho_cap"):  # no correction is a ratio held at 1
            draft.set(f"{_LOSS}.{key}", 1.0, "use_rho_correction", "rho_clamp_upper_bound")
        if not flags["use_rho_correction"]:
            return
    else:
        draft.set(f"{_LOSS}.rho_floor", flags["rho_clamp_lower_bound"] or None, "rho_clamp_lower_bound")
        cap = flags["rho_clamp_upper_bound"] or None
        draft.set_or_null(f"{_LOSS}.rho_cap", cap, "rho_clamp_upper_bound", "use_rho_correction")
    draft.set(f"{_LOSS}.rho_mask_low", flags["rho_mask_lower_bound"] or None, "rho_mask_lower_bound")
    draft.set(f"{_LOSS}.rho_mask_high", flags["rho_mask_upper_bound"] or None, "rho_mask_upper_bound")
    draft.set(f"{_LOSS}.rho_per_sequence", flags["rho_mask_sequence_level"] or None, "rho_mask_sequence_level")
    if has_mask and flags["rho_mask_tv_divergence"]:
        draft.set(f"{_LOSS}.rho_mask_by_tv", True, "rho_mask_tv_divergence")


def translate_schedule(draft: Draft) -> None:
    flags = draft.flags
    batch = flags["num_unique_prompts_rollout"] * flags["num_samples_per_prompt_rollout"]
    if not 0 < batch <= flags["total_episodes"]:
        draft.refuse("total_episodes", f"must cover one step, whose prompts times samples are {batch}")
        return
    steps = flags["total_episodes"] // batch
    draft.set("trainer.max_duration", {"value": steps, "unit": "steps"}, "total_episodes")

    kind = flags["lr_scheduler_type"].removesuffix("_with_warmup")
    if kind not in _SCHEDULERS:
        draft.refuse("lr_scheduler_type", f"must be one of {', '.join(_SCHEDULERS)}, not '{kind}'")
        return
    warmup = int(steps * flags["warmup_ratio"]) or flags["warm_up_steps"]
    schedule = {"type": _SCHEDULERS[kind], "warmup": warmup}
    if kind != "constant":
        schedule["alpha_f"] = 0.0
    elif not warmup:
        schedule = {"type": "constant"}
    draft.set("train_module.scheduler", schedule, "lr_scheduler_type", "warmup_ratio", "warm_up_steps")
