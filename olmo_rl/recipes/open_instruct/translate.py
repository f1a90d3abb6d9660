"""The flags as config keys. Each flag that was given ends with a key or a note: none is dropped in silence."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from olmo_rl.data.text import read_text
from olmo_rl.errors import UsageError
from olmo_rl.recipes.open_instruct.flags import DIRECT, TEMPLATES
from olmo_rl.recipes.open_instruct.parse import REASONS, Flags, refused_feature

_SCHEDULERS = {"linear": "linear_with_warmup", "cosine": "cos_with_warmup", "constant": "constant_with_warmup"}
_OLD_KL_NAMES = {"kl1": "0", "kl2": "1", "kl3": "2", "kl4": "3"}


class Translation:
    def __init__(self, arguments: Sequence[str]) -> None:
        self.flags = flags = Flags(arguments)
        self.data: dict[str, Any] = {}
        """The config, as a file holds it."""
        self.keys: dict[str, list[str]] = {}
        """The keys that each flag has set."""
        self.notes: dict[str, str] = {}
        """What else there is to say of a flag."""
        if not flags.given:
            raise UsageError("There are no flags. Give them after `--`, as in: olmo-rl convert -- --beta 0.0")
        self._refuse()
        for name, (key, _) in DIRECT.items():
            self._set(key, flags[name], name)
        for section in (
            self._data,
            self._eval,
            self._rewards,
            self._loss,
            self._schedule,
            self._hardware,
            self._saving,
        ):
            section()
        for name in flags.given.keys() - self.keys.keys() - self.notes.keys():
            self.notes[name] = f"no effect: {REASONS.get(name, 'the other flags leave it nothing to change')}."

    def report(self) -> list[str]:
        """A line for each key that a given flag set, and then the notes."""
        given, command = self.flags.given, " ".join(self.flags.command)
        return [
            *(f"{spelt} -> {', '.join(self.keys[name])}" for name, spelt in given.items() if name in self.keys),
            *([f"note: skipped the words that start a program: {command}"] if command else []),
            *(f"note: {given.get(name, f'--{name}')}: {note}" for name, note in sorted(self.notes.items())),
        ]

    def _set(self, key: str, value: Any, *names: str) -> None:
        if value is not None or key.endswith(("rho_cap", "max_checkpoints")):
            *sections, last = key.split(".")
            place = self.data
            for section in sections:
                place = place.setdefault(section, {})
            place[last] = value
            for name in names:
                self.keys.setdefault(name, []).append(key)

    def _refuse(self) -> None:
        flags, refused = self.flags, dict(self.flags.refused)
        for name in ("sequence_parallel_size", "cp_degree"):
            if flags[name] > 1:
                refused[flags.given[name]] = "sequence parallelism"
        if feature := refused_feature((flags["remap_verifier"] or "").partition("=")[2].lower()):
            refused["--remap_verifier"] = feature
        if refused:
            listed = "; ".join(
                f"{feature} ({', '.join(flag for flag in refused if refused[flag] == feature)})"
                for feature in dict.fromkeys(refused.values())
            )
            raise UsageError(f"olmo-rl does not have {listed}. Remove those flags to convert the rest.")

    def _mix(self, name: str, key: str) -> list[dict[str, Any]]:
        """A mixer list alternates names and amounts: `1.0` is every row, and `1` is one."""
        flags = self.flags
        words, splits = ([part for word in flags[n] for part in _split(word)] for n in (name, f"{name}_splits"))
        paths, amounts = words[::2], words[1::2]
        if len(paths) != len(amounts) or not all(re.fullmatch(r"\d+\.?\d*|\.\d+", amount) for amount in amounts):
            raise UsageError(f"--{name} takes pairs of a dataset and an amount, such as 'owner/name 1.0'.")
        splits = splits * len(paths) if len(splits) == 1 else splits[::2] if len(splits) == len(words) else splits
        if len(splits) != len(paths):
            raise UsageError(f"--{name}_splits takes one split, or one for each of the {len(paths)} datasets.")
        columns = {}
        for flag, column, usual in (
            ("sft_messages_key", "prompt_column", "messages"),
            ("ground_truths_key", "answer_column", "ground_truth"),
        ):
            if flags[flag] != usual or flag in flags.given:
                columns[column] = flags[flag]
                self.keys.setdefault(flag, []).append(f"{key}.*.{column}")
        return [
            {"path": path, **({"fraction": float(amount)} if "." in amount else {"count": int(amount)})}
            | ({} if os.path.isfile(path) else {"split": split})
            | columns
            for path, amount, split in zip(paths, amounts, splits, strict=True)
        ]

    def _data(self) -> None:
        flags, mixer = self.flags, "dataset_mixer_list"
        self._set("dataset.sources", self._mix(mixer, "dataset.sources"), mixer, f"{mixer}_splits")
        for name in {"model_name_or_path", mixer} - flags.given.keys():
            self.notes[name] = f"not given, so the config has {flags[name][0] if name == mixer else flags[name]}."
        if "://" in flags["model_name_or_path"]:
            self.notes["model_name_or_path"] = "models are not read from buckets: copy it, and give --model FOLDER."
        if file := flags["system_prompt_override_file"]:
            self._set("dataset.system_prompt", read_text(file).strip(), "system_prompt_override_file")
        if (template := flags["chat_template_name"]) is not None:
            is_file = os.path.isfile(template)
            self._set("dataset.chat_template", template if is_file else TEMPLATES.get(template), "chat_template_name")
            ours = f"'{TEMPLATES[template]}'" if template in TEMPLATES else "the tokenizer's own template"
            if not is_file:
                self.notes["chat_template_name"] = (
                    f"'{template}' becomes {ours}, whose wording may differ. For the original, save its Jinja text "
                    "from open_instruct/dataset_transformation.py in a file, and give --dataset.chat_template=FILE."
                )
        if not flags["active_sampling"] and flags["filter_zero_std_samples"]:
            self.notes["filter_zero_std_samples"] = (
                "without active sampling, groups with equal rewards stay in the batch here, with advantage 0."
            )

    def _eval(self) -> None:
        flags, mixer = self.flags, "dataset_mixer_eval_list"
        if not flags[mixer] or flags["local_eval_every"] < 1:
            return
        sources = self._mix(mixer, "eval.sets")
        sets: dict[str, Any] = {}
        for source in sources:
            twice = sum(other["path"] == source["path"] for other in sources) > 1
            name = Path(source["path"]).name.removesuffix(".jsonl") + (f"_{source.get('split', '')}" if twice else "")
            name = re.sub(r"[^\w-]+", "_", name).strip("-") or "eval"
            sets[f"{name}_{len(sets) + 1}" if name in sets else name] = source
        self._set("eval.sets", sets, mixer, f"{mixer}_splits")
        self._set("eval.every", flags["local_eval_every"], "local_eval_every")
        self._set("eval.samples", flags["eval_pass_at_k"], "eval_pass_at_k")
        self._set("eval.max_tokens", flags["eval_response_length"], "eval_response_length")
        for key, training in (("temperature", "temperature"), ("top_p", "vllm_top_p")):
            name = training if flags[f"eval_{key}"] is None else f"eval_{key}"
            self._set(f"eval.{key}", flags[name], name)

    def _rewards(self) -> None:
        flags, rewards = self.flags, "data_loader.rewards"
        verified = flags["apply_verifiable_reward"]
        self._set(f"{rewards}.scale", flags["verification_reward"] if verified else 0.0, "apply_verifiable_reward")
        if flags["apply_r1_style_format_reward"]:
            names = ("apply_r1_style_format_reward", "additive_format_reward")
            if flags["additive_format_reward"] or not verified:
                self._set(f"{rewards}.format_reward", flags["r1_style_format_reward"], *names, "r1_style_format_reward")
            else:
                self._set(f"{rewards}.require_format", True, *names)
        if flags["non_stop_penalty"]:
            names = ("non_stop_penalty", "non_stop_penalty_value")
            self._set(f"{rewards}.truncated_reward", flags["non_stop_penalty_value"], *names)
        if remap := flags["remap_verifier"]:
            old, _, new = remap.lower().partition("=")
            if not old or not new:
                raise UsageError(f"--remap_verifier takes OLD=NEW, not '{remap}'.")
            new = {"strict_math": "math", "string_matcher": "exact"}.get(new, new)
            self._set(f"{rewards}.verifiers", {old: new}, "remap_verifier")

    def _loss(self) -> None:
        flags, loss = self.flags, "train_module.loss"
        if not flags["load_ref_policy"] and flags["beta"] and "beta" in flags.given:
            raise UsageError(f"--beta {flags['beta']} needs the reference that --load_ref_policy turns off.")
        self._set(f"{loss}.kl_weight", flags["beta"] if flags["load_ref_policy"] else 0.0, "load_ref_policy")
        estimator = _OLD_KL_NAMES.get(flags["kl_estimator"], flags["kl_estimator"])
        self._set(f"{loss}.kl_estimator", int(estimator) if estimator.isdecimal() else estimator, "kl_estimator")
        by_sequence = flags["masked_mean_axis"] is not None
        self._set(f"{loss}.average", "sequence" if by_sequence else "token", "masked_mean_axis")
        if flags["loss_denominator"] != "token":
            self.notes["loss_denominator"] = "no effect: THE LOSS DIFFERS: it is divided by the batch's tokens."

        if flags["use_vllm_logprobs"]:
            return
        masks = flags["rho_mask_lower_bound"] or flags["rho_mask_upper_bound"]
        kind = "mask" if masks else "clamp"
        lower, upper = f"rho_{kind}_lower_bound", f"rho_{kind}_upper_bound"
        if not flags["use_rho_correction"] or not (flags[lower] or flags[upper]):
            # No correction is a ratio held at 1.
            names = ("use_rho_correction", upper)
            self._set(f"{loss}.rho_floor", 1.0, *names)
            self._set(f"{loss}.rho_cap", 1.0, *names)
            return
        self._set(f"{loss}.rho_floor", flags[lower] or None, lower)
        self._set(f"{loss}.rho_cap", flags[upper] or None, upper, "use_rho_correction")
        if masks:
            self._set(f"{loss}.rho_outside", "mask", lower, upper)
            self.notes["rho_clamp_upper_bound"] = "no effect: the ratio is masked or clamped here, not both."

    def _schedule(self) -> None:
        flags, kind = self.flags, self.flags["lr_scheduler_type"].removesuffix("_with_warmup")
        batch = flags["num_unique_prompts_rollout"] * flags["num_samples_per_prompt_rollout"]
        if not 0 < batch <= flags["total_episodes"]:
            raise UsageError(f"--total_episodes must cover one step, whose prompts times samples are {batch}.")
        steps = flags["total_episodes"] // batch
        self._set("trainer.max_duration", {"value": steps, "unit": "steps"}, "total_episodes")
        if kind not in _SCHEDULERS:
            raise UsageError(f"--lr_scheduler_type must be one of {', '.join(_SCHEDULERS)}, not '{kind}'.")
        warmup = int(steps * flags["warmup_ratio"]) or flags["warm_up_steps"]
        schedule = {"type": _SCHEDULERS[kind], "warmup": warmup} | ({} if kind == "constant" else {"alpha_f": 0.0})
        if kind == "constant" and not warmup:
            schedule = {"type": "constant"}
        self._set("train_module.scheduler", schedule, "lr_scheduler_type", "warmup_ratio", "warm_up_steps")

    def _hardware(self) -> None:
        flags, engine = self.flags, "data_loader.engine"
        if not all(count.isdecimal() for count in flags["num_learners_per_node"] or []):
            raise UsageError("--num_learners_per_node takes a whole number for each node.")
        learners = [int(count) for count in flags["num_learners_per_node"] or [1]]
        self._set("launch.learners", learners)
        self._set(f"{engine}.kind", "vllm")
        self._set(f"{engine}.{'take_turns' if flags['single_gpu_mode'] else 'ray'}", True, "single_gpu_mode")
        shards, replicas = flags["fsdp_shard_degree"], flags["fsdp_num_replicas"]
        if shards is not None and shards < sum(learners) or (replicas or 1) > 1:
            layout = {"name": "hsdp", "shard_degree": shards, "num_replicas": replicas}
        else:
            layout = {"name": "ddp" if flags["deepspeed_stage"] == 0 and not shards else "fsdp"}
        self._set("train_module.dp_config", layout, "deepspeed_stage", "fsdp_shard_degree", "fsdp_num_replicas")
        budget, names = flags["activation_memory_budget"], ("activation_memory_budget", "gradient_checkpointing")
        if budget < 1 and flags["compile_model"] is not False:
            self._set("train_module.ac_config", {"mode": "budget", "activation_memory_budget": budget}, *names)
            self._set("train_module.compile_model", True, "activation_memory_budget")
        elif flags["gradient_checkpointing"]:
            self._set("train_module.ac_config", {"mode": "full"}, "gradient_checkpointing")
        for name, key in (("env", "launch.env"), ("secret", "launch.secrets")):
            if not all("=" in pair for pair in flags[name]):
                raise UsageError(f"--{name} takes NAME=VALUE.")
            self._set(key, dict(pair.split("=", 1) for pair in flags[name]) or None, name)

    def _saving(self) -> None:
        flags, callbacks = self.flags, "trainer.callbacks"
        naming = "exp_name" if flags["run_name"] is None else "run_name"
        self._set(f"{callbacks}.wandb.name", flags[naming], naming)
        if flags["run_name"] and not flags["wandb_group_name"]:
            self._set(f"{callbacks}.wandb.group", flags["exp_name"], "exp_name")
        if source := next((name for name in ("checkpoint_state_dir", "output_dir") if flags[name]), None):
            self._set("trainer.save_folder", flags[source], source)
            self.notes[source] = "checkpoints and models both go here. A run resumes from it, so give each its own."
        else:
            self._set("trainer.save_folder", f"runs/{flags[naming] or 'experiment'}", naming)
        keep = flags["keep_last_n_checkpoints"]
        self._set(f"{callbacks}.checkpointer.max_checkpoints", keep if keep > 0 else None, "keep_last_n_checkpoints")
        for name, key in (("checkpoint_state_freq", "checkpointer.save_interval"), ("save_freq", "export.every")):
            self._set(f"{callbacks}.{key}", flags[name] if flags[name] > 0 else None, name)
        if flags["checkpoint_state_freq"] < 1:
            self.notes["checkpoint_state_freq"] = "no effect: checkpoints stay on, since a run resumes from them."


def _split(word: str) -> list[str]:
    """A script's variable may hold several words, in quotes."""
    return [word] if os.path.exists(word) else word.split()
