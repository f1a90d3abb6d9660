"""Where the learners and engines run, and how a learner saves memory."""

from typing import Any

from olmo_rl.recipes.open_instruct.draft import Draft


def translate_placement(draft: Draft) -> None:
    flags, engine = draft.flags, "data_loader.engine"
    if not all(count.isdecimal() for count in flags["num_learners_per_node"]):
        draft.refuse("num_learners_per_node", "takes a whole number for each node")
        return
    learners = [int(count) for count in flags["num_learners_per_node"]]
    draft.set("launch.learners", learners, "num_learners_per_node")
    draft.set(f"{engine}.kind", "vllm")
    draft.set(f"{engine}.{'take_turns' if flags['single_gpu_mode'] else 'ray'}", True, "single_gpu_mode")

    # DeepSpeed's name and OLMo-core's for one thing.
    degrees = {flag: flags[flag] for flag in ("sequence_parallel_size", "cp_degree") if flags[flag] != 1}
    if len(set(degrees.values())) > 1:
        draft.refuse("cp_degree", "differs from --sequence_parallel_size. Give one of them")
    for flag, degree in degrees.items():
        if degree < 1 or sum(learners) % degree:
            draft.refuse(flag, f"must divide the {sum(learners)} learner(s) of --num_learners_per_node")
        draft.set("train_module.cp_config.degree", degree, flag)

    shards, replicas = flags["fsdp_shard_degree"], flags["fsdp_num_replicas"]
    layout: dict[str, Any] = {"name": "fsdp"}
    if (shards is not None and shards * max(degrees.values(), default=1) < sum(learners)) or (replicas or 1) > 1:
        layout = {"name": "hsdp", "shard_degree": shards, "num_replicas": replicas}
    elif flags["deepspeed_stage"] == 0 and not shards and not degrees:
        layout = {"name": "ddp"}
    draft.set("train_module.dp_config", layout, "deepspeed_stage", "fsdp_shard_degree", "fsdp_num_replicas")


def translate_memory(draft: Draft) -> None:
    flags = draft.flags
    budget = flags["activation_memory_budget"]
    if budget < 1 and flags["compile_model"] is not False:
        checkpointing = {"mode": "budget", "activation_memory_budget": budget}
        draft.set("train_module.ac_config", checkpointing, "activation_memory_budget", "gradient_checkpointing")
        draft.set("train_module.compile_model", True, "activation_memory_budget")
    elif flags["gradient_checkpointing"]:
        draft.set("train_module.ac_config", {"mode": "full"}, "gradient_checkpointing")
