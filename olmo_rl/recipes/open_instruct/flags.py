"""Every flag that is known, and what becomes of it. A type in place of a default marks a flag that has none."""

from typing import Any

DIRECT: dict[str, tuple[str, Any]] = {
    "model_name_or_path": ("model.name", "Qwen/Qwen3-4B-Base"),
    "lm_head_fp32": ("model.float32_head", bool),
    "add_bos": ("dataset.add_bos", False),
    "max_prompt_token_length": ("dataset.max_prompt_tokens", 256),
    "num_unique_prompts_rollout": ("data_loader.prompts_per_step", 16),
    "num_samples_per_prompt_rollout": ("data_loader.samples_per_prompt", 4),
    "response_length": ("data_loader.max_tokens", 256),
    "temperature": ("data_loader.temperature", 1.0),
    "vllm_top_p": ("data_loader.top_p", 1.0),
    "stop_strings": ("data_loader.stop_strings", list),
    "async_steps": ("data_loader.max_staleness", 8),
    "active_sampling": ("data_loader.active_sampling", False),
    "no_resampling_pass_rate": ("data_loader.retire_pass_rate", float),
    "seed": ("data_loader.seed", 42),
    "data_loader_seed": ("data_loader.seed", int),
    "vllm_num_engines": ("data_loader.engine.count", 1),
    "vllm_tensor_parallel_size": ("data_loader.engine.tensor_parallel", 1),
    "vllm_gpu_memory_utilization": ("data_loader.engine.gpu_memory", float),
    "vllm_enforce_eager": ("data_loader.engine.vllm_args.enforce_eager", bool),
    "vllm_enable_prefix_caching": ("data_loader.engine.vllm_args.enable_prefix_caching", bool),
    "vllm_attention_backend": ("data_loader.engine.vllm_args.attention_backend", str),
    "inference_batch_size": ("data_loader.engine.max_sequences", int),
    "verification_reward": ("data_loader.rewards.scale", 10.0),
    "mask_truncated_completions": ("data_loader.rewards.mask_truncated", False),
    "learning_rate": ("train_module.optim.lr", 2e-5),
    "weight_decay": ("train_module.optim.weight_decay", 0.0),
    "fused_optimizer": ("train_module.optim.fused", bool),
    "max_grad_norm": ("train_module.max_grad_norm", 1.0),
    "model_dtype": ("train_module.precision", str),
    "compile_model": ("train_module.compile_model", bool),
    "pack_length": ("train_module.pack_tokens", 512),
    "num_mini_batches": ("train_module.mini_batches", 1),
    "num_epochs": ("train_module.epochs", 1),
    "advantage_normalization_type": ("train_module.advantages", "centered"),
    "loss_fn": ("train_module.loss.name", "dapo"),
    "clip_lower": ("train_module.loss.clip_low", 0.2),
    "clip_higher": ("train_module.loss.clip_high", 0.272),
    "beta": ("train_module.loss.kl_weight", 0.05),
    "use_vllm_logprobs": ("train_module.loss.old_from_sampler", bool),
    "ref_policy_update_freq": ("train_module.reference.update_every", int),
    "alpha": ("train_module.reference.update_rate", float),
    "resume_from_checkpoint": ("trainer.load_path", str),
    "with_tracking": ("trainer.callbacks.wandb.enabled", bool),
    "wandb_project": ("trainer.callbacks.wandb.project", str),
    "wandb_entity": ("trainer.callbacks.wandb.entity", str),
    "wandb_group_name": ("trainer.callbacks.wandb.group", str),
    # These are mason.py's, so that a script's whole command can be given.
    "workspace": ("launch.workspace", str),
    "budget": ("launch.budget", str),
    "priority": ("launch.priority", str),
    "preemptible": ("launch.preemptible", bool),
    "max_retries": ("launch.retries", int),
    "hostname": ("launch.hostnames", list),
    "description": ("launch.description", str),
    "timeout": ("launch.timeout", str),
    "min_runtime": ("launch.min_runtime", str),
}
"""Flags whose value is a key's, with open-instruct's default."""

DERIVED: dict[str, Any] = {
    "model_revision": str,
    "tokenizer_name_or_path": str,
    "tokenizer_revision": str,
    "config_name": str,
    "dataset_mixer_list": ["ai2-adapt-dev/rlvr_gsm8k_zs", "1.0"],
    "dataset_mixer_list_splits": ["train"],
    "dataset_mixer_eval_list": [],
    "dataset_mixer_eval_list_splits": ["test"],
    "ground_truths_key": "ground_truth",
    "sft_messages_key": "messages",
    "chat_template_name": str,
    "system_prompt_override_file": str,
    "local_eval_every": 100,
    "eval_pass_at_k": 1,
    "eval_top_p": float,
    "eval_temperature": float,
    "eval_response_length": int,
    "apply_verifiable_reward": True,
    "apply_r1_style_format_reward": False,
    "r1_style_format_reward": 1.0,
    "additive_format_reward": False,
    "non_stop_penalty": False,
    "non_stop_penalty_value": 0.0,
    "remap_verifier": str,
    "code_api_url": str,
    "code_max_execution_time": 1.0,
    "code_pass_rate_reward_threshold": 0.0,
    "code_apply_perf_penalty": False,
    "llm_judge_model": str,
    "llm_judge_max_tokens": 2048,
    "llm_judge_max_context_length": 8192,
    "llm_judge_temperature": 1.0,
    "llm_judge_timeout": 60.0,
    "tools": list,
    "tool_call_names": list,
    "tool_configs": list,
    "tool_parser_type": "legacy",
    "max_steps": 5,
    "per_turn_max_tokens": int,
    "pass_tools_to_chat_template": True,
    "mask_tool_use": True,
    "only_reward_good_outputs": False,
    "reward_aggregator": "last",
    "filter_zero_std_samples": True,
    "inflight_updates": True,
    "load_ref_policy": True,
    "kl_estimator": "2",
    "loss_denominator": "token",
    "masked_mean_axis": int,
    "use_rho_correction": True,
    "rho_clamp_lower_bound": 0.0,
    "rho_clamp_upper_bound": 2.0,
    "rho_mask_lower_bound": 0.0,
    "rho_mask_upper_bound": 0.0,
    "rho_mask_sequence_level": False,
    "rho_mask_tv_divergence": False,
    "set_weight_decay_on_bias_and_norm": True,
    "lr_scheduler_type": "linear",
    "warmup_ratio": 0.0,
    "warm_up_steps": 0,
    "num_learners_per_node": ["1"],
    "single_gpu_mode": False,
    "deepspeed_stage": int,
    "fsdp_shard_degree": int,
    "fsdp_num_replicas": int,
    "gradient_checkpointing": False,
    "activation_memory_budget": 1.0,
    "sequence_parallel_size": 1,
    "cp_degree": 1,
    "total_episodes": 100000,
    "exp_name": str,
    "run_name": str,
    "output_dir": str,
    "checkpoint_state_dir": str,
    "checkpoint_state_freq": 200,
    "keep_last_n_checkpoints": 3,
    "save_freq": 200,
    # mason.py's.
    "cluster": list,
    "task_name": str,
    "shared_memory": str,
    "non_resumable": False,
    "auto_output_dir_path": str,
    "auto_checkpoint_state_dir": str,
    "artifact_ttl": str,
    "env": [],
    "secret": [],
}
"""Flags that one of `sections/` works out, with open-instruct's default."""

OTHER_NAMES = {
    "chat_template": "chat_template_name",
    "active_fill_completions": "active_sampling",
    "fill_completions": "active_sampling",
    "no_resample_solve_rate": "no_resampling_pass_rate",
    "truncated_importance_sampling_ratio_cap": "rho_clamp_upper_bound",
    "tis_mask_lower": "rho_mask_lower_bound",
    "tis_mask_upper": "rho_mask_upper_bound",
    "wandb_project_name": "wandb_project",
    "max_tool_calls": "max_steps",
    "eval_freq": "local_eval_every",
    "tokenizer_name": "tokenizer_name_or_path",
}
"""Mostly those of older versions."""

NO_EFFECT = {
    "passes are sized by pack_length, and gradients add up over the batch": (
        "per_device_train_batch_size gradient_accumulation_steps local_rollout_forward_batch_size allow_world_padding"
    ),
    "the prompt and the response each have a limit of their own": "max_token_length max_seq_length",
    "async_steps alone decides how far sampling runs ahead": "async_mode",
    "with evaluation sets, step 0 is always evaluated": "eval_on_step_0",
    "evaluation runs every local_eval_every steps": "num_evals",
    "it is always recorded": "save_traces rollouts_save_path record_entropy logging_steps",
    "nothing is uploaded; models are in hf/ in the save folder": (
        "push_to_hub hf_entity hf_repo_id hf_repo_revision hf_repo_url try_auto_save_to_beaker gs_bucket_path "
        "gs_checkpoint_state_dir gs_model_name"
    ),
    "no evaluation jobs are started; run `olmo-rl eval` on a checkpoint": (
        "try_launch_beaker_eval_jobs_on_weka try_launch_beaker_eval_jobs oe_eval_tasks oe_eval_max_length "
        "oe_eval_beaker_image oe_eval_gpu_multiplier eval_priority eval_workspace beaker_eval_freq"
    ),
    "progress goes to the terminal, the log, the report and W&B": (
        "send_slack_alerts verbose report_to update_progress_every enable_queue_dashboard queue_dashboard_port"
    ),
    "learners use FSDP, with no offloading": (
        "deepspeed_zpg deepspeed_offload_param deepspeed_offload_optimizer deepspeed_checkpoint_load_universal"
    ),
    "weights travel in buckets, by the transport that suits the hardware": "gather_whole_model vllm_sync_backend",
    "kernels are chosen from what is installed, and logits are computed in chunks": (
        "attn_implementation use_liger_grpo_loss liger_grpo_loss_chunk_size loss_implementation "
        "low_cpu_mem_usage activation_checkpointing_mode activation_checkpointing_modules"
    ),
    "the cache has the engine's precision; see data_loader.engine.vllm_args": "use_fp8_kv_cache",
    "see train_module.watchdog_seconds and data_loader.engine.stall_seconds": "backend_timeout",
    "data is tokenized at each start, and nothing is cached": (
        "dataset_transform_fn dataset_cache_mode dataset_local_cache_dir dataset_config_hash dataset_config_eval_hash "
        "dataset_skip_cache cache_dataset_only no_auto_dataset_cache shuffle_eval_dataset"
    ),
    "the model's own tokenizer is used, and none of its code is run": (
        "use_fast use_slow_tokenizer trust_remote_code get_tokenizer_fn"
    ),
    "each episode calls its tools by itself; see data_loader.tool_workers": "pool_size",
    "the tool python runs in olmo-rl's own sandbox": "code_tool_api_endpoint",
    "it is worked out from the other flags": "num_nodes gpus world_size num_training_steps",
    "`olmo-rl launch` installs olmo-rl in OLMo-core's image, and sets up its network and cache": (
        "image pure_docker_mode no_host_networking no_hf_cache_env no_mount_nfs"
    ),
    "programs run in a sandbox that needs no Docker": "mount_docker_socket",
}
"""Each reason, and its flags."""

REFUSED = {
    r"\w*rubric\w*": (
        "olmo-rl has no evolving rubrics. For a fixed one, set data_loader.rewards.verifiers.NAME.judge_prompt"
    ),
    r"max_length_verifier_\w+|(up_to_)?max_length": (
        "olmo-rl has no length verifiers. Give a function of your own under data_loader.rewards.verifiers"
    ),
    r"search_api_endpoint|number_documents_to_search": (
        "search needs an outside service. Write it as a typed Python function under data_loader.tools"
    ),
    r"beaker_datasets": "a job mounts no Beaker datasets. Put the files on Weka",
}
"""A pattern for the names of flags and verifiers, and why they are refused."""
