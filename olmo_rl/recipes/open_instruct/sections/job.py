"""The Beaker job, the run's name and its save folder, with what mason.py adds to a command unasked."""

import re
from pathlib import PurePosixPath

from olmo_rl.recipes.open_instruct.draft import Draft

JUDGE_URL_VARIABLE = "HOSTED_VLLM_API_BASE"

_WEKA_BUCKETS = ("oe-adapt-default", "oe-training-default")
_CLUSTERS_WITHOUT_WEKA = ("ai2/augusta",)
_WANDB = "trainer.callbacks.wandb"


def variables(draft: Draft, flag: str) -> dict[str, str]:
    """Those of --env, or of --secret."""
    if not all("=" in pair for pair in draft.flags[flag]):
        draft.refuse(flag, "takes NAME=VALUE")
        return {}
    return dict(pair.split("=", 1) for pair in draft.flags[flag])


def translate_clusters(draft: Draft) -> None:
    flags = draft.flags
    asked = flags["cluster"] or []
    clusters = [name for name in asked if not name.startswith(_CLUSTERS_WITHOUT_WEKA)]
    if clusters != asked:
        left_out = ", ".join(name for name in asked if name not in clusters)
        instead = "is left out" if clusters else "gives way to the default cluster"
        draft.change("cluster", f"{left_out} has no Weka, where a job keeps its checkpoints, and {instead}")
    draft.set("launch.clusters", clusters or None, "cluster")
    draft.set("launch.weka", {bucket: f"/weka/{bucket}" for bucket in _WEKA_BUCKETS}, "cluster")
    if flags["non_resumable"]:
        draft.set("launch.auto_resume", False, "non_resumable")
    if size := flags["shared_memory"]:
        size = re.sub(r"(?i)([kmgt])(i?)b?$", lambda unit: f"{unit[1].upper()}{unit[2].lower()}B", size)
        draft.set("launch.shared_memory", size, "shared_memory")


def translate_variables(draft: Draft) -> None:
    public, secrets = {}, variables(draft, "secret")
    for name, value in variables(draft, "env").items():
        if value.startswith("secret:"):
            secrets[name] = value.removeprefix("secret:")
            draft.credit("launch.secrets", "env")
        elif name != JUDGE_URL_VARIABLE or (value and not draft.flags["llm_judge_model"]):  # else it is judge.url
            public[name] = value
    draft.set("launch.env", public or None, "env")
    draft.set("launch.secrets", secrets or None, "secret")


def _naming_flag(draft: Draft) -> str | None:
    return next((flag for flag in ("run_name", "exp_name", "task_name") if draft.flags[flag]), None)


def _plain(name: str) -> str:
    """As a job or a folder may be called."""
    return re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip(".-") or "experiment"


def translate_names(draft: Draft) -> None:
    flags, naming = draft.flags, _naming_flag(draft)
    if naming:
        draft.set(f"{_WANDB}.name", flags[naming], naming)
        job_naming = "task_name" if flags["task_name"] else naming
        draft.set("launch.name", _plain(flags[job_naming]), job_naming)
    if flags["run_name"] and not flags["wandb_group_name"]:
        draft.set(f"{_WANDB}.group", flags["exp_name"], "exp_name")
    if flags["with_tracking"]:
        draft.set(f"{_WANDB}.project", flags["wandb_project"] or "open_instruct_internal", "with_tracking")
        if flags.is_for_beaker and not flags["wandb_entity"]:
            draft.set(f"{_WANDB}.entity", "ai2-llm", "with_tracking")


def translate_saving(draft: Draft) -> None:
    flags, callbacks = draft.flags, "trainer.callbacks"
    _choose_save_folder(draft)
    keep = flags["keep_last_n_checkpoints"]
    draft.set_or_null(
        f"{callbacks}.checkpointer.max_checkpoints", keep if keep > 0 else None, "keep_last_n_checkpoints"
    )
    if flags["save_freq"] > 0:
        draft.set(f"{callbacks}.export.every", flags["save_freq"], "save_freq")
    if flags["checkpoint_state_freq"] > 0:
        draft.set(f"{callbacks}.checkpointer.save_interval", flags["checkpoint_state_freq"], "checkpoint_state_freq")
    else:
        draft.note("checkpoint_state_freq", "no effect: checkpoints stay on, since a run resumes from them")


def _choose_save_folder(draft: Draft) -> None:
    """On Beaker, as mason.py does, a folder that is not on Weka gives way to one that is."""
    flags = draft.flags
    for flag in ("checkpoint_state_dir", "output_dir"):
        folder = flags[flag]
        if not folder:
            continue
        is_beakers_own = PurePosixPath(folder).is_relative_to("/output")
        if folder.startswith("/weka/") or not (flags.is_for_beaker or is_beakers_own):
            draft.set("trainer.save_folder", folder, flag)
            draft.change(flag, "checkpoints and models both go here. A run resumes from it, so give each its own")
            return
        draft.note(flag, "no effect: it would not outlast the job. `launch` saves in your folder on Weka")

    naming = _naming_flag(draft)
    used = [naming] if naming else []
    parent = "runs"
    for flag in ("auto_output_dir_path", "auto_checkpoint_state_dir"):
        if flags[flag]:
            parent = flags[flag].rstrip("/")
            used.append(flag)
    folder = f"{parent}/{_plain(flags[naming]) if naming else 'experiment'}"
    if flags["artifact_ttl"]:
        folder += f"/tmp-{_plain(flags['artifact_ttl'])}"
        used.append("artifact_ttl")
    draft.set("trainer.save_folder", folder, *used)
